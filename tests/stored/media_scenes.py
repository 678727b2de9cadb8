"""The worker that fills a store with media in results, and with all that is kept of a reply.

It prints a line when it may be killed.
"""

import sys

import trio

from trioagent import (
    Agent,
    Citation,
    ContextOverflow,
    File,
    Image,
    MediaRefused,
    ModelReply,
    Runner,
    Text,
    ToolContext,
    Usage,
    effect,
    tool,
)
from trioagent.testing import call

SHOT = Image(b"\x89PNG\x00\xff")
REPORT = File(b"%PDF\xfb", name="r\u00e9sum\u00e9.pdf")
LINK = Image(url="https://pictures.example/a.jpg", media_type="image/jpeg")
SCAN = Image(b"II*", "image/tiff")
USAGE = Usage(
    input_tokens=10, output_tokens=5, cache_read_tokens=4, cache_write_tokens=2, reasoning_tokens=3
)
SOURCE = Citation(url="https://a.example", title="A", quote="It was seen.", start=0, end=4)


class Picky:
    """A model that calls the tools which the user names, and takes no TIFF and no long text."""

    def __init__(self):
        self.sent = []

    async def generate(self, request, emit):
        told = request.transcript()
        media = [part for each in told for part in each.parts if isinstance(part, Image | File)]
        self.sent.append(media)
        if SCAN in media:
            raise MediaRefused("no TIFF")
        if any(len(str(getattr(each, "value", ""))) > 3000 for each in told):
            raise ContextOverflow("too long")
        asked = [each for each in told if each.author == "user"][-1].text.split()
        if request.step < len(asked):
            parts, facts = [call(asked[request.step])], {"finish": "tool_calls"}
        else:
            parts, facts = [Text("Seen.")], {"finish": "stop", "citations": [SOURCE]}
        return ModelReply(parts, usage=USAGE, model="picky-2030", **facts)


@effect
async def render(ctx) -> Image:
    ctx.deps.append("rendered")
    return SHOT


def agent(model, entered=None):
    @tool
    async def look():
        return ["The page:", SHOT, {"report": REPORT, "link": LINK}, b"\x00raw"]

    @tool
    async def scan():
        return SCAN

    @tool
    async def dump():
        return "long " * 2000

    @tool(background=True)
    async def watch(ctx: ToolContext):
        ctx.emit(SHOT)
        return REPORT

    @tool
    async def ask_elsewhere():
        async with Runner(Agent("other", model=Picky())) as runner:
            return (await runner.run("")).text

    @tool
    async def hold():
        if entered is not None:
            entered.set()
            await trio.sleep_forever()

    @tool
    async def draw(ctx: ToolContext):
        shot = await render(ctx)
        await ctx.ask("Is it good?")
        return shot

    tools = [look, scan, dump, watch, ask_elsewhere, hold, draw]
    return Agent("looker", model=model, tools=tools)


async def main(store):
    entered = trio.Event()
    async with Runner(agent(Picky(), entered), store=store, effects=[render]) as runner:
        await runner.run("draw", run_id="drawn", session="drawn", deps=[])
        await runner.run("watch", run_id="background", session="background")
        await runner.run("ask_elsewhere", run_id="elsewhere", session="elsewhere")
        for run_id, message in ("refused", ["", SCAN]), ("too_long", "dump"):
            try:
                await runner.run(message, run_id=run_id, session="trimmed")
            except (MediaRefused, ContextOverflow):
                await runner.run("", run_id=f"after_{run_id}", session="trimmed")
        await runner.run("look scan", run_id="looked", session="media")
        async with runner.start("look scan hold", run_id="killed", session="media"):
            await entered.wait()
            print("ready", flush=True)
            await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
