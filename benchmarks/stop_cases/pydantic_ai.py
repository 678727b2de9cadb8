"""Pydantic AI, with `OpenAIChatModel`. It has no store on disk, so its messages go to a file."""

import asyncio
from functools import partial

from pydantic_ai import (
    Agent,
    CallDeferred,
    CancellationToken,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessagesTypeAdapter,
    PartDeltaEvent,
    PartStartEvent,
    RunCancelled,
    RunContext,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from ._asyncio import cancel_midway
from ._script import CRASH_SCENES, NEXT_TURN, TASK
from ._stage import KILLED, PLAIN_SCENES, TOOL_PAUSES, Stop, Way, kill, refund_by_caller

NAME = "Pydantic AI"
PACKAGES = ["pydantic-ai-slim"]
BACKEND = "asyncio"
LAZY_IMPORTS = ["openai.resources.chat", "genai_prices.data"]

HISTORY = "messages.json"


def build(stage):
    async def quick(ctx: RunContext) -> str:
        return await stage.work("quick", ctx.tool_call_id)

    async def slow(ctx: RunContext) -> str:
        return await stage.work("slow", ctx.tool_call_id)

    async def child(ctx: RunContext, request: str) -> str:
        start = partial(agent("child").run, usage=ctx.usage)
        if not stage.options.get("saves_child"):
            return (await start(request)).output
        file = stage.folder / f"{ctx.tool_call_id}.json"
        inputs = approving_open_calls(load(file)) if file.exists() else {"user_prompt": request}
        return (await saving(file, start(**inputs))).output

    provider = OpenAIProvider(base_url=stage.url)

    def agent(name, *tools):
        model = OpenAIChatModel(name, provider=provider)
        output = [str, DeferredToolRequests]
        return Agent(model, name=name, tools=[quick, slow, *tools], output_type=output)

    return agent("parent", child)


def heard(stage, event):
    match event:
        case PartStartEvent(part=TextPart(content=text)):
            return stage.hear(text)
        case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
            return stage.hear(text)
    return False


async def run(stage, **more):
    async def read(ctx, events):
        async for event in events:
            heard(stage, event)

    await saving(stage.folder / HISTORY, build(stage).run(TASK, event_stream_handler=read, **more))


async def saving(file, running):
    try:
        result = await running
    except (RunCancelled, asyncio.CancelledError) as error:
        file.write_bytes(RunCancelled.from_cancellation(error).all_messages_json())
        raise
    file.write_bytes(result.all_messages_json())
    return result


def load(file):
    return ModelMessagesTypeAdapter.validate_json(file.read_bytes())


def approving_open_calls(messages):
    parts = [part for message in messages for part in message.parts]
    calls = {part.tool_call_id for part in parts if isinstance(part, ToolCallPart)}
    answered = {part.tool_call_id for part in parts if isinstance(part, ToolReturnPart)}
    approvals = DeferredToolResults(approvals=dict.fromkeys(calls - answered, True))
    return {"message_history": messages, "deferred_tool_results": approvals}


async def cancel_token(stage):
    token = CancellationToken()
    await stage.stop_midway(partial(run, stage, cancellation_token=token), token.cancel)


async def cancel_task(stage):
    await cancel_midway(stage, partial(run, stage))


async def defer(stage):
    await stage.stop_midway(partial(run, stage))


async def crash(stage):
    async def save_at_each_node():
        async with build(stage).iter(TASK) as running:
            async for _ in running:
                (stage.folder / HISTORY).write_bytes(running.all_messages_json())

    await stage.stop_midway(save_at_each_node, kill)


async def stored(stage):
    return load(stage.folder / HISTORY)


async def go_on(text, stage):
    await build(stage).run(text, message_history=load(stage.folder / HISTORY))


async def approve(stage):
    await build(stage).run(**approving_open_calls(load(stage.folder / HISTORY)))


async def leave(stage):
    async with build(stage).run_stream_events(TASK) as events:
        async for event in events:
            if heard(stage, event):
                stage.stopping()
                break
    await stage.linger()


AS_IT_IS = Way("the history and no message", partial(go_on, None))
APPROVE = Way("the open calls approved in DeferredToolResults", approve)
SEQUELS = {
    "next_turns": [Way("the history and a new message", partial(go_on, NEXT_TURN))],
    "resumes": [APPROVE, AS_IT_IS],
}
STOPS = [
    Stop(
        "CancellationToken", cancel_token, scenes=[*PLAIN_SCENES, "charged", "aborted"], **SEQUELS
    ),
    Stop(
        "SIGKILL",
        crash,
        KILLED,
        scenes=CRASH_SCENES,
        give_ups=[refund_by_caller(stored)],
        **SEQUELS,
    ),
    Stop("task.cancel()", cancel_task, **SEQUELS),
    Stop(
        "the tool raises CallDeferred",
        defer,
        TOOL_PAUSES,
        scenes=["tool", "parallel"],
        options={"raises": CallDeferred},
        next_turns=[],
        resumes=[AS_IT_IS],
    ),
    Stop(
        "CancellationToken, with a tool that saves its child's history",
        cancel_token,
        "if the tool saves and reloads the child",
        scenes=["nested"],
        options={"saves_child": True},
        next_turns=[],
        resumes=[APPROVE],
    ),
]
LEAVE = [Way("break out of run_stream_events()", leave)]
