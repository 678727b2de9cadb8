"""An agent that does what each message names, for the tests of both protocols."""

import collections
import contextlib

import trio

from tests.server.serving import serving
from trioagent import (
    Agent,
    AgentTool,
    Citation,
    Deferred,
    File,
    Image,
    ModelError,
    ModelReply,
    Reasoning,
    Runner,
    Text,
    ToolContext,
    UserMessage,
    effect,
    tool,
)
from trioagent.testing import ScriptedModel, call

ACCOUNT = 1234567890123456789
CITATIONS = (Citation(url="https://a.example/", title="A"), Citation(url="javascript:alert(1)"))


class Bench:
    """`made` lists what the tools have done. "slow" says "So far " and waits for `release`."""

    def __init__(self):
        self.made, self.requests = [], []
        self.release = trio.Event()
        self._asked = collections.Counter()

        @effect
        async def charge(ctx) -> str:
            self.made.append("charge")
            return "charged"

        @charge.undo
        async def refund(ctx, receipt) -> None:
            self.made.append("refund")

        async def look(ctx: ToolContext, city: str):
            self.made.append("look")
            ctx.state["city"] = city
            return "sunny"

        @tool(confirm=True)
        async def pay(account: int, currency: str = "EUR"):
            self.made.append("pay")
            return "paid"

        @tool(confirm=True)
        async def deliver(ctx: ToolContext):
            return await ctx.ask("Which day?")

        async def locate():
            return Deferred()

        async def draw():
            return [Image(b"png"), File(b"<script>", "text/html", name="a.html")]

        async def crash():
            raise LookupError("no such thing")

        async def nap(ctx: ToolContext):
            await ctx.sleep(3600)

        async def search(ctx: ToolContext):
            ctx.emit("searching")
            await self.release.wait()
            ctx.state.pop("old", None)
            ctx.state["a/b"] = 2
            return "found"

        async def watch(ctx: ToolContext):
            return "seen"

        script = ScriptedModel(lambda r: "Paid." if r.step else call("pay", account=7))
        clerk = AgentTool(Agent("clerk", model=script, tools=[pay]))
        helper = AgentTool(Agent("helper", model=self))
        tools = [charge, look, pay, deliver, locate, draw, crash, nap, search, clerk, helper]
        self.agent = Agent("bench", model=self, tools=[*tools, tool(watch, background=True)])

    def heard(self):
        """Return what the model was last shown of the user's messages."""
        return [each.text for each in self.requests[-1].messages if isinstance(each, UserMessage)]

    async def generate(self, request, emit):
        self.requests.append(request)
        said = self.heard()[-1]
        self._asked[said] += 1
        if said == "slow":
            emit(Reasoning("Hmm."))
            emit(Text("So far "))
            await self.release.wait()
            return ModelReply([Reasoning("Hmm."), Text("So far so good.")])
        return await ScriptedModel(lambda _: self._reply(said, request)).generate(request, emit)

    def _reply(self, said, request):
        if said == "flaky":
            if not request.step:
                return call("look", city="Oslo")
            return ["Half ", ModelError("it is down")] if self._asked[said] == 2 else "Whole."
        if request.step:
            return f"Got {getattr(request.messages[-1], 'value', None)}."
        arguments = {
            "look": {"city": "Oslo"},
            "pay": {"account": ACCOUNT},
            "clerk": {"request": "Pay."},
            "helper": {"request": "slow"},
        }
        if said == "think":
            return ModelReply([Reasoning("Let me see."), Text("It is so.")], citations=CITATIONS)
        if said == "ramble":
            return ModelReply([Text("And then")], finish="length")
        if said.islower() and said:
            return ["One moment.", *(call(n, **arguments.get(n, {})) for n in said.split())]
        return f"Answer {len(self.requests)}."


@contextlib.asynccontextmanager
async def served(**options):
    """Give a bench whose `runner` is served, and whose `client` leads there."""
    bench = Bench()
    bench.runner = Runner(bench.agent)
    async with serving(bench.runner, **options) as bench.client:
        yield bench


async def until(runner, run_id, status):
    with trio.fail_after(60):
        while True:
            if (await runner.get(run_id)).status == status:
                return
            await trio.sleep(0.01)
