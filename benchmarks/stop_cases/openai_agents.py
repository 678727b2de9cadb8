"""The OpenAI Agents SDK, with its Chat Completions model, `SQLiteSession` and `RunState`."""

import json
from dataclasses import dataclass
from functools import partial

from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    Runner,
    RunState,
    SQLiteSession,
    function_tool,
)
from agents.tool_context import ToolContext
from openai import AsyncOpenAI
from openai.types.responses import ResponseTextDeltaEvent

from ._script import NEXT_TURN, TASK
from ._stage import (
    FROM_APPROVAL,
    KILLED,
    PLAIN_SCENES,
    TOOL_RAISES,
    TOOL_SCENES,
    Stop,
    Way,
    kill,
    refund_by_caller,
)

NAME = "OpenAI Agents SDK"
PACKAGES = ["openai-agents", "openai"]
BACKEND = "asyncio"
LAZY_IMPORTS = ["openai.resources.chat"]


@dataclass
class Request:
    request: str


def build(stage):
    @function_tool
    async def quick(ctx: ToolContext) -> str:
        return await stage.work("quick", ctx.tool_call_id)

    # By default a tool's error goes to the model, and the run goes on.
    fatal = {"failure_error_function": None} if "raises" in stage.options else {}

    @function_tool(needs_approval=stage.options.get("gated", False), **fatal)
    async def slow(ctx: ToolContext) -> str:
        return await stage.work("slow", ctx.tool_call_id)

    client = AsyncOpenAI(base_url=stage.url)

    def agent(name, *tools):
        model = OpenAIChatCompletionsModel(name, client)
        return Agent(name, model=model, tools=[quick, slow, *tools])

    child = agent("child").as_tool("child", "Asks another agent.", parameters=Request, **fatal)
    return agent("parent", child)


def session(stage):
    return SQLiteSession("s", stage.folder / "session.db")


def heard(stage, event):
    data = getattr(event, "data", None)
    return isinstance(data, ResponseTextDeltaEvent) and stage.hear(data.delta)


async def read(stage, result):
    async for event in result.stream_events():
        heard(stage, event)
    return result


def save(stage, result):
    (stage.folder / "items.json").write_text(json.dumps(result.to_input_list()))
    (stage.folder / "state.json").write_text(result.to_state().to_string())


async def stop(mode, stage):
    result = Runner.run_streamed(build(stage), TASK, session=session(stage))
    await stage.stop_midway(partial(read, stage, result), mode and partial(result.cancel, mode))
    save(stage, result)


async def stop_after_approval(stage):
    """Pause before the call for an approval that is always given, to have a state to go back to."""
    agent = build(stage)
    paused = await read(stage, Runner.run_streamed(agent, TASK, session=session(stage)))
    state = paused.to_state()
    for call in paused.interruptions:
        state.approve(call)
    (stage.folder / "state.json").write_text(state.to_string())
    result = Runner.run_streamed(agent, state, session=session(stage))
    halt = kill if stage.scene == "charging" else result.cancel
    await stage.stop_midway(partial(read, stage, result), halt)


async def crash(stage):
    result = Runner.run_streamed(build(stage), TASK, session=session(stage))
    await stage.stop_midway(partial(read, stage, result), kill)


async def stored(stage):
    return await session(stage).get_items()


async def next_turn(stage):
    await Runner.run(build(stage), NEXT_TURN, session=session(stage))


async def next_turn_from_items(stage):
    items = json.loads((stage.folder / "items.json").read_text())
    await Runner.run(build(stage), [*items, {"role": "user", "content": NEXT_TURN}])


async def resume(stage):
    agent = build(stage)
    state = await RunState.from_string(agent, (stage.folder / "state.json").read_text())
    await Runner.run(agent, state, session=session(stage))


async def leave(stage, *, closing=False, cancelling=False):
    result = Runner.run_streamed(build(stage), TASK)
    events = result.stream_events()
    async for event in events:
        if heard(stage, event):
            stage.stopping()
            break
    if cancelling:
        result.cancel()
    if closing:
        await events.aclose()
    del events, result  # As in a plain `async for`, nothing else holds the generator.
    await stage.linger()


RESUMES = [Way("RunState", resume)]
SEQUELS = {
    "next_turns": [
        Way("a new message in the session", next_turn),
        Way("to_input_list() and a new message", next_turn_from_items),
    ],
    "resumes": RESUMES,
}
STOPS = [
    Stop(
        "cancel()",
        partial(stop, "immediate"),
        scenes=[*PLAIN_SCENES, "charged", "aborted"],
        **SEQUELS,
    ),
    Stop('cancel("after_turn")', partial(stop, "after_turn"), **SEQUELS),
    Stop(
        "the tool raises",
        partial(stop, None),
        TOOL_RAISES,
        scenes=TOOL_SCENES,
        options={"raises": InterruptedError},
        **SEQUELS,
    ),
    Stop(
        "a stop after an approval",
        stop_after_approval,
        FROM_APPROVAL,
        scenes=[*TOOL_SCENES, "charged", "charging"],
        options={"gated": True},
        resumes=RESUMES,
    ),
    Stop("SIGKILL", crash, KILLED, scenes=["abandoned"], give_ups=[refund_by_caller(stored)]),
]
LEAVE = [
    Way("break", leave),
    Way("break and aclose()", partial(leave, closing=True)),
    Way("break and cancel()", partial(leave, cancelling=True), "if the caller also cancels"),
]
