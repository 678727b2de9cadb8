"""Google ADK: a resumable app, with its Gemini client and its SQLite sessions."""

import asyncio
from contextlib import aclosing
from functools import partial

import attrs
from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.apps import App, ResumabilityConfig
from google.adk.models import Gemini
from google.adk.runners import Runner
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import AgentTool, ToolContext
from google.genai import types

from ._asyncio import cancel_midway
from ._script import CRASH_SCENES, NEXT_TURN, TASK
from ._stage import (
    KILLED,
    PLAIN_SCENES,
    TOOL_PAUSES,
    TOOL_RAISES,
    TOOL_SCENES,
    Stop,
    Way,
    kill,
    refund_by_caller,
)

NAME = "Google ADK"
PACKAGES = ["google-adk", "google-genai"]
BACKEND = "asyncio"
LAZY_IMPORTS = [
    "google.adk.auth.auth_preprocessor",
    "google.adk.workflow._node_runner_utils",
    "google.adk.flows.llm_flows.auto_flow",
]


class Pause(Exception):
    pass


def open_runner(stage):
    async def quick(tool_context: ToolContext) -> str:
        return await stage.work("quick", tool_context.function_call_id)

    async def slow(tool_context: ToolContext) -> str:
        call_id, state = tool_context.function_call_id, tool_context.state
        try:
            if stage.scene != "charged":
                return await stage.work("slow", call_id)
            if "receipt" not in state:
                state["receipt"] = await stage.charge(call_id)
            return await stage.finish("slow", call_id)
        except Pause:
            tool_context.request_confirmation(hint="Go on?")
            tool_context.actions.skip_summarization = True
            return "Paused."

    def agent(name, *tools, **more):
        model = Gemini(model=f"gemini-{name}", base_url=stage.url)
        return LlmAgent(name=name, model=model, tools=[quick, slow, *tools], **more)

    nesting = stage.options.get("nesting", "single_turn")
    if nesting == "AgentTool":
        parent = agent("parent", AgentTool(agent("child")))
    else:
        parent = agent("parent", sub_agents=[agent("child", mode=nesting)])
    resumable = ResumabilityConfig(is_resumable=True)
    return Runner(
        app=App(name="app", root_agent=parent, resumability_config=resumable),
        session_service=SqliteSessionService(str(stage.folder / "sessions.db")),
        auto_create_session=True,
    )


def events_of(runner, message, **more):
    return runner.run_async(
        user_id="u",
        session_id="s",
        new_message=message and types.UserContent(message),
        run_config=RunConfig(streaming_mode=StreamingMode.SSE),
        **more,
    )


def heard(stage, event):
    parts = event.content.parts if event.content else ()
    return stage.hear("".join(part.text or "" for part in parts))


async def run(stage, message, **more):
    async with open_runner(stage) as runner:
        async for event in events_of(runner, message, **more):
            heard(stage, event)


async def abort(stage):
    signal = asyncio.Event()
    await stage.stop_midway(partial(run, stage, TASK, abort_signal=signal), signal.set)


async def cancel(stage):
    await cancel_midway(stage, partial(run, stage, TASK))


async def close_at_the_call(stage):
    """The run waits for its reader, so the last event at which to leave is the call itself."""
    async with open_runner(stage) as runner, aclosing(events_of(runner, TASK)) as events:
        async for event in events:
            if not event.partial and "slow" in [call.name for call in event.get_function_calls()]:
                stage.stopping()
                break


async def stop_with(stop, stage):
    await stage.stop_midway(partial(run, stage, TASK), stop)


async def next_turn(stage):
    await run(stage, NEXT_TURN)


async def stored(stage):
    async with open_runner(stage) as runner:
        sessions = runner.session_service
        return (await sessions.get_session(app_name="app", user_id="u", session_id="s")).events


async def resume(stage):
    events = await stored(stage)
    yes = {"confirmed": True}
    confirmations = [
        types.Part(function_response={"id": call.id, "name": call.name, "response": yes})
        for event in events
        for call in event.get_function_calls()
        if call.name == "adk_request_confirmation"
    ]
    await run(stage, confirmations or None, invocation_id=events[0].invocation_id)


async def leave(stage, *, closing=False):
    async with open_runner(stage) as runner:
        events = events_of(runner, TASK)
        async for event in events:
            if heard(stage, event):
                stage.stopping()
                break
        if closing:
            await events.aclose()
        del events  # As in a plain `async for`, nothing else holds the generator.
        await stage.linger()


def nested_as(nesting, way):
    name, options = f"{way.name} (child as {nesting})", {**way.options, "nesting": nesting}
    return attrs.evolve(way, name=name, scenes=["nested"], options=options, next_turns=[])


NEXT_TURNS = [Way("a new message", next_turn)]
RESUMES = [Way("run_async(invocation_id=...)", resume)]
stop = partial(Stop, next_turns=NEXT_TURNS, resumes=RESUMES, give_ups=[refund_by_caller(stored)])
CRASH = stop(
    "SIGKILL", partial(stop_with, kill), KILLED, scenes=[*PLAIN_SCENES, *CRASH_SCENES, "charged"]
)
CLOSE = stop("aclose() at the call", close_at_the_call, scenes=["tool", "nested"], next_turns=[])
CONFIRM = stop(
    "the tool calls request_confirmation()",
    partial(stop_with, None),
    TOOL_PAUSES,
    scenes=[*TOOL_SCENES, "charged"],
    options={"raises": Pause},
    next_turns=[],
)
STOPS = [
    stop("abort_signal", abort, scenes=[*PLAIN_SCENES, "charged", "aborted"]),
    stop("task.cancel()", cancel, scenes=[*PLAIN_SCENES, "charged", "aborted"]),
    CLOSE,
    CONFIRM,
    CRASH,
    stop(
        "the tool raises",
        partial(stop_with, None),
        TOOL_RAISES,
        scenes=["tool", "parallel"],
        options={"raises": InterruptedError},
    ),
    *(nested_as("task", way) for way in (CRASH, CLOSE, CONFIRM)),
    # Its events do not reach the caller, who so cannot leave at its call.
    *(nested_as("AgentTool", way) for way in (CRASH, CONFIRM)),
]
LEAVE = [Way("break", leave), Way("break and aclose()", partial(leave, closing=True))]
