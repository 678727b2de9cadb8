"""Agno, with `OpenAIChat`, `SqliteDb` and a checkpoint after each batch of tool calls."""

import asyncio
import json
from functools import partial

from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.exceptions import StopAgentRun
from agno.models.message import Message
from agno.models.openai import OpenAIChat
from agno.run.agent import RunOutput
from agno.run.team import TeamRunOutput
from agno.team import Team
from agno.tools import tool

from ._asyncio import cancel_midway
from ._script import CRASH_SCENES, NEXT_TURN, TASK
from ._stage import (
    FROM_APPROVAL,
    KILLED,
    PLAIN_SCENES,
    SETTLE,
    TOOL_RAISES,
    TOOL_SCENES,
    Stop,
    Way,
    kill,
    refund_by_caller,
)

NAME = "Agno"
PACKAGES = ["agno"]
BACKEND = "asyncio"
LAZY_IMPORTS = ["openai.resources.chat"]

RUN = {"run_id": "r", "session_id": "s"}


def build(stage):
    """Build an agent, or for the nested scene a team with the child as its member."""

    async def quick(fc) -> str:
        return await stage.work("quick", fc.call_id)

    @tool(requires_confirmation=stage.options.get("gated", False))
    async def slow(fc) -> str:
        return await stage.work("slow", fc.call_id)

    def settings(name):
        return {
            "id": name,
            "name": name,
            "model": OpenAIChat(id=name, base_url=stage.url),
            "db": db,
            "checkpoint": "tool-batch",
            "add_history_to_context": True,
            "telemetry": False,
        }

    db = SqliteDb(db_file=str(stage.folder / "agno.db"))
    if stage.scene == "nested":
        return Team([Agent(tools=[quick, slow], **settings("child"))], **settings("parent"))
    return Agent(tools=[quick, slow], **settings("parent"))


def heard(stage, event):
    return event.event == "RunContent" and stage.hear(event.content or "")


async def run(stage):
    async for event in build(stage).arun(TASK, stream=True, **RUN):
        heard(stage, event)


async def stop_with(stop, stage):
    await stage.stop_midway(partial(run, stage), stop)


async def cancel_run(stage):
    await stop_with(partial(build(stage).acancel_run, "r"), stage)


async def cancel(stage):
    await cancel_midway(stage, partial(run, stage))
    await asyncio.sleep(SETTLE)  # A task in the background stores the cancelled run.


async def stop_after_approval(stage):
    """Pause before the call for an approval that is always given, to have a state to go back to."""
    paused = await build(stage).arun(TASK, **RUN)
    for requirement in paused.active_requirements:
        requirement.confirm()
    (stage.folder / "paused.json").write_text(json.dumps(paused.to_dict()))
    work = partial(build(stage).acontinue_run, paused, requirements=paused.requirements)
    if stage.scene == "charging":
        await stage.stop_midway(work, kill)
    else:
        await cancel_midway(stage, work)


async def stored(stage):
    return await build(stage).aget_run_output(**RUN)


async def next_turn(stage):
    await build(stage).arun(NEXT_TURN, session_id="s")


async def next_turn_from_messages(stage):
    """A session's history skips a cancelled run, but the run's messages are there to be sent."""
    messages = [*(await stored(stage)).messages, Message(role="user", content=NEXT_TURN)]
    await build(stage).arun(messages, session_id="another")


async def resume(stage):
    await build(stage).acontinue_run(**RUN)


async def resume_from_approval(stage):
    kind = TeamRunOutput if stage.scene == "nested" else RunOutput
    paused = kind.from_dict(json.loads((stage.folder / "paused.json").read_text()))
    await build(stage).acontinue_run(paused, requirements=paused.requirements)


async def leave(stage, *, closing=False, cancelling=False):
    events = build(stage).arun(TASK, stream=True, **RUN)
    async for event in events:
        if heard(stage, event):
            stage.stopping()
            break
    if cancelling:
        await Agent.acancel_run("r")
        async for _ in events:  # The run only sees the cancel as it is read.
            pass
    if closing:
        await events.aclose()
    del events  # As in a plain `async for`, nothing else holds the generator.
    await stage.linger()


async def leave_by_cancel(stage):
    await cancel_midway(stage, partial(run, stage))
    await stage.linger()


SEQUELS = {
    "next_turns": [
        Way("a new message in the session", next_turn),
        Way("the run's messages and a new one", next_turn_from_messages),
    ],
    "resumes": [Way("acontinue_run()", resume)],
    "give_ups": [refund_by_caller(stored)],
}
AFTER_APPROVAL = {
    "scenes": [*TOOL_SCENES, "charged", "charging"],
    "resumes": [Way("acontinue_run() with the paused run", resume_from_approval)],
}
STOPS = [
    Stop("acancel_run()", cancel_run, scenes=[*PLAIN_SCENES, "aborted"], **SEQUELS),
    Stop("task.cancel()", cancel, scenes=[*PLAIN_SCENES, "charged", "aborted"], **SEQUELS),
    Stop(
        "SIGKILL",
        partial(stop_with, kill),
        KILLED,
        scenes=[*TOOL_SCENES, *CRASH_SCENES, "charged"],
        **SEQUELS,
    ),
    Stop(
        "the tool raises StopAgentRun",
        partial(stop_with, None),
        TOOL_RAISES,
        scenes=["parallel"],
        options={"raises": partial(StopAgentRun, "Stopped.")},
        **SEQUELS,
    ),
    Stop(
        "a stop after an approval",
        stop_after_approval,
        FROM_APPROVAL,
        options={"gated": True},
        **AFTER_APPROVAL,
    ),
]
LEAVE = [
    Way("break", leave),
    Way("break and aclose()", partial(leave, closing=True)),
    Way(
        "acancel_run() and reading on",
        partial(leave, cancelling=True),
        "if the caller also cancels",
    ),
    Way(
        "the reader's task is cancelled", leave_by_cancel, "if the caller cancels its task instead"
    ),
]
