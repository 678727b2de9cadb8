"""The `useChat` example, built as its package says and driven in Chromium under uvicorn."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.page.driving import PATIENCE, expect

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples/use_chat"


@pytest.fixture
def built(tmp_path):
    if not (clients := os.environ.get("TRIOAGENT_CHAT_CLIENTS")):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up('TRIOAGENT_CHAT_CLIENTS is unset: eval "$(.ci/chat-clients)"')
    left_out = shutil.ignore_patterns("node_modules", "dist", "runs.db*")
    folder = shutil.copytree(EXAMPLE, tmp_path / "example", ignore=left_out)
    (folder / "node_modules").symlink_to(Path(clients) / "node_modules")
    build = json.loads((folder / "package.json").read_text())["scripts"]["build"]
    path = os.pathsep.join([clients, f"{clients}/node_modules/.bin", os.environ["PATH"]])
    subprocess.run(build.split(), cwd=folder, env={**os.environ, "PATH": path}, check=True)
    return folder


@contextlib.contextmanager
def uvicorn(folder, listener):
    """Serve on a socket that outlasts the process. Leaving sends SIGTERM, and waits for the end."""
    command = [sys.executable, "-m", "uvicorn", "app:app", f"--fd={listener.fileno()}"]
    with (folder / "log").open("a") as log:
        process = subprocess.Popen(
            command, cwd=folder, pass_fds=[listener.fileno()], stdout=log, stderr=log
        )
    try:
        yield
        process.terminate()
        process.wait(120)
    finally:
        process.kill()
        process.wait()
    assert "Traceback" not in (folder / "log").read_text()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def counted(page):
    """Return how far the first answer has counted, which it must have done once and in order."""
    words = " ".join(page.locator(".assistant p").all_text_contents()).split()
    assert words == [str(number + 1) for number in range(len(words))]
    return len(words)


def wait_for_more(page, than):
    expect(page.locator(".assistant")).to_contain_text(f" {than + 3} ")
    return counted(page)


def wait_until_the_turn_rests(page):
    """Read the turn's stream to its end, which comes once the run has been stored as waiting."""
    assert '"waiting"' in page.request.get(f"{page.url}agent/ai-sdk/demo/stream").text()


@pytest.mark.slow
def test_a_reload_a_deploy_a_stop_and_an_approval(built, browser):
    faults = []
    with socket.create_server(("127.0.0.1", 0)) as listener, browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        with uvicorn(built, listener):
            page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}")
            say(page, "count")
            before = wait_for_more(page, 0)
            page.reload()
            before = wait_for_more(page, before)
            wait_for_more(page, before)
        expect(page.get_by_role("status")).to_have_text("Reconnecting…")
        before = counted(page)
        with uvicorn(built, listener):
            wait_for_more(page, before)
            page.get_by_role("button", name="Stop").click()
            expect(page.get_by_text("Stopped")).to_be_visible()
            stopped_at = counted(page)
            page.reload()
            expect(page.get_by_text("Stopped")).to_be_visible()
            assert counted(page) == stopped_at

            say(page, "refund my order")
            expect(page.locator("code")).to_contain_text("42")
            wait_until_the_turn_rests(page)
            page.reload()
            page.get_by_role("button", name="Approve").click()
            expect(page.get_by_text("Order 42 is refunded.")).to_be_visible()
            say(page, "refund it again")
            page.get_by_role("button", name="Decline").click()
            expect(page.get_by_text("I have left it as it is.")).to_be_visible()
            expect(page.locator("article")).to_have_count(6)
    assert faults == []


def test_the_example_has_the_client_that_the_docs_give():
    page = (ROOT / "docs/guides/ai-sdk.md").read_text()
    [code] = re.findall(r'```js title="chat.js"\n(.*?)```', page, re.DOTALL)
    assert (EXAMPLE / "chat.js").read_text() == code
