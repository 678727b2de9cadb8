"""The page's own files, changed only so that no test races one of their waits or sits it out."""

from pathlib import Path

import trioagent.server

PAGE = Path(trioagent.server.__file__).with_name("page")

# The guard's clock gains a second each time that it is read, unless a test holds it.
BEFORE_THE_PAGE = """
window.guardClock = {
  time: 0,
  isHeld: false,
  now() { return (this.time += this.isHeld ? 0 : 1000); },
};
Object.defineProperty(Event.prototype, "timeStamp", { get: () => guardClock.now() });
// The guard stops a click that it refuses before it gets this far.
document.addEventListener("click", ({ target }) => {
  window.pressed = target.closest("button");
}, true);
"""

CHANGES = {
    "guard.js": ("performance.now()", "guardClock.now()"),
    # On a busy machine a reload can take longer than a run is let linger.
    "presence.js": ("LINGER = 5;", "LINGER = window.linger ?? 3600;"),
    "session.js": ("RESTING_POLL = 1500;", "RESTING_POLL = 400;"),
    "conversations.js": ("POLL = 3000;", "POLL = 1000;"),
}


def retimed(app):
    from starlette.responses import Response

    files = {}
    for name, (old, new) in CHANGES.items():
        text = (PAGE / name).read_text()
        assert old in text, f"{name} no longer has {old}"
        files[name] = Response(text.replace(old, new), media_type="text/javascript")

    async def serve(scope, receive, send):
        await files.get(scope.get("path", "").partition("/page/")[2], app)(scope, receive, send)

    return serve


def hold_guard(page):
    page.evaluate("guardClock.isHeld = true")


def pass_time(page, milliseconds):
    """Move the held clock on, and let the guard look at the page before and after."""
    page.evaluate(
        """async (milliseconds) => {
          const { checkGuards } = await import("./page/guard.js");
          checkGuards();
          guardClock.time += milliseconds;
          checkGuards();
        }""",
        milliseconds,
    )
