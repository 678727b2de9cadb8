"""The code that the stored runs belong to. Agents may be added here, and never changed."""

import math
import threading

import attrs
import trio

from trioagent import (
    Agent,
    AgentTool,
    Compaction,
    Deferred,
    Image,
    Loop,
    ModelError,
    ModelReply,
    Parallel,
    Reasoning,
    Runner,
    Sequential,
    Summary,
    Text,
    ToolCall,
    ToolContext,
    ToolReport,
    ToolResult,
    Usage,
    Workflow,
    cleanup,
    exit_loop,
    tool,
)
from trioagent.testing import call

AWKWARD = "nul\0 half\ud83d whole\U0001f600 'single' \"double\" back\\slash\nline\u2028"


@attrs.define
class World:
    """The deps of every run. While the store is `making`, tools and models get stuck."""

    making: bool = False
    # The calls that were entered, and the runs whose abort handler was.
    entered: list = attrs.Factory(list)
    handled: list = attrs.Factory(list)
    stuck: trio.Semaphore = attrs.Factory(lambda: trio.Semaphore(0))

    async def stick(self):
        if self.making:
            self.stuck.release()
            await trio.sleep_forever()

    def runner(self, name, store, **options):
        options |= {"make_deps": lambda record: self, "on_abort": undo}
        return Runner(AGENTS[name], store=store, **options)


def enter(ctx):
    ctx.deps.entered.append(ctx.call_id)


class Script:
    """A model that gives `replies`, and then tells of the results that it has been shown."""

    def __init__(self, *replies):
        self._replies = replies

    async def generate(self, request, emit):
        if request.step < len(self._replies):
            reply = self._replies[request.step]
        else:
            reply = Text(" ".join(filter(None, map(_retell, request.messages))))
        parts = reply if isinstance(reply, list) else [reply]
        return ModelReply(parts, usage=Usage(input_tokens=10, output_tokens=3))


def _retell(message):
    match message:
        case Summary():
            return message.text
        case ToolResult() | ToolReport() if message.error_code or isinstance(message.value, str):
            return f"{message.name}({message.error_code or message.value})"
    return None


class Stalling:
    async def generate(self, request, emit):
        emit(Reasoning("Let me think"))
        emit(Text("Half an ans"))
        return await trio.sleep_forever()


class Failing:
    async def generate(self, request, emit):
        raise ModelError(f"the model is away {AWKWARD}")


async def note(key: str, ctx: ToolContext) -> str:
    enter(ctx)
    ctx.state[key] = ctx.state.get(key, 0) + 1
    return key


async def hold(ctx: ToolContext) -> str:
    enter(ctx)
    await ctx.deps.stick()
    return f"try {ctx.attempt} sees {'+'.join(sorted(ctx.state)) or 'nothing'}"


async def cling(ctx: ToolContext) -> None:
    enter(ctx)
    with cleanup(600):
        await ctx.deps.stick()


def block(ctx: ToolContext) -> str:
    enter(ctx)
    if ctx.deps.making:
        trio.from_thread.run_sync(ctx.deps.stuck.release)
        threading.Event().wait()
    return f"try {ctx.attempt}"


async def odd(text: str, ctx: ToolContext) -> dict:
    enter(ctx)
    value = {text: [None, True, 0, -0.5, 2**70, math.nan, math.inf], "type": "Text", "data": ""}
    ctx.state.update({text: value, f"user:{text}": value, "app:plan": "free", "temp:x": 1})
    del ctx.state["old"], ctx.state["app:old"]
    return value


@tool(confirm=True)
async def pay(cents: int, ctx: ToolContext) -> str:
    enter(ctx)
    return f"{cents} paid"


async def order(ctx: ToolContext) -> Deferred:
    enter(ctx)
    ctx.state["ordered"] = True
    return Deferred({"job": 7})


async def ask(ctx: ToolContext) -> Deferred | str:
    enter(ctx)
    return ctx.answer or Deferred("Which colour?", call_again=True)


@tool(background=True)
async def watch(ctx: ToolContext) -> str:
    enter(ctx)
    if ctx.attempt == 1:
        ctx.emit({"price": 1})
    await ctx.deps.stick()
    return f"try {ctx.attempt}"


async def delegate(ctx: ToolContext) -> str:
    """Start two children that only their occurrence tells apart, and then a third."""
    enter(ctx)
    message, state = [AWKWARD, Image(b"\x89PNG\0")], {"z": 1, "m": [AWKWARD]}
    async with Runner(Agent("helper", model=Script(NOTE), tools=[note])) as runner:
        first = await runner.run(message, state=state)
        second = await runner.run(message, state=state)
    async with Runner(worker("child")) as runner:
        return f"{first.text} {second.text} {(await runner.run(message, state=state)).text}"


async def undo(state, ctx):
    ctx.deps.handled.append(ctx.record.id)
    if ctx.record.agent == "handling":
        await ctx.deps.stick()
    return {"undone": state.get("a")}


async def route(ctx):
    ticket = (await ctx.run(TRIAGE)).output
    ctx.state["topic"] = ticket.topic
    # The step changes this key, so a resume must be shown it as it was.
    chosen = PAGER if ctx.state["user:pages"] == 0 else TRIAGE
    return {"urgent": ticket.urgent, "said": (await ctx.run(chosen)).text}


@attrs.frozen
class Ticket:
    urgent: bool
    topic: str


NOTE, HOLD = call("note", key="a"), call("hold")
TOOLS = [note, hold, tool(hold, name="once", replay=False), cling, block, odd, pay, order, ask]


def scripted(name, *replies, tools=(), **options):
    return Agent(name, model=Script(*replies), tools=[*TOOLS, *tools], **options)


def worker(name):
    return scripted(name, NOTE, [call("note", key="b"), HOLD])


def parent(name, child):
    return scripted(name, call(child.name, request="go"), tools=[AgentTool(child)])


TRIAGE = scripted(
    "triage", Text("Urgent!"), Text('{"urgent": true, "topic": "outage"}'), output_type=Ticket
)
PAGER = scripted("pager", call("note", key="user:pages"), HOLD)
_THOUGHT = [
    Reasoning(AWKWARD, extra={"signature": "c2ln"}),
    Text(AWKWARD),
    ToolCall(name="odd", args={"text": AWKWARD}, extra={"signature": "c2ln"}),
    ToolCall(name="odd", error="the arguments were cut off"),
    call("gone"),
]
_STAGES = [
    Parallel("both", [scripted("quick", call("note", key="q")), worker("slow")]),
    Loop("again", [scripted("last", call("exit_loop"), tools=[exit_loop])], max_iterations=2),
    scripted("closer", call("hold")),
]
AGENTS = {
    agent.name: agent
    for agent in (
        *map(worker, ["detached", "over_budget", "aborted", "handling", "rolled_back"]),
        scripted("odd", _THOUGHT),
        scripted(
            "chat", compaction=Compaction(after_messages=4, keep=2, model=Script(Text("Gist.")))
        ),
        TRIAGE,
        scripted("partial", Text("A whole answer.")),
        scripted("failed", Text("Back again.")),
        scripted("pending", call("block")),
        scripted("crashed", NOTE, [HOLD, call("once")]),
        scripted("stopping", NOTE, call("cling")),
        scripted("confirm", [call("pay", cents=1), call("pay", cents=2), call("pay", cents=3)]),
        scripted("deferred", [call("order"), call("ask")], HOLD),
        scripted("background", call("watch"), tools=[watch]),
        scripted("nested", call("delegate"), tools=[delegate]),
        parent("handed_over", worker("child")),
        parent("asks_below", scripted("cashier", NOTE, call("pay", cents=4))),
        scripted(
            "desk", call("transfer_to_agent", agent_name="expert"), sub_agents=[worker("expert")]
        ),
        Sequential("composed", _STAGES),
        Workflow("workflow", route, [TRIAGE, PAGER]),
    )
}
