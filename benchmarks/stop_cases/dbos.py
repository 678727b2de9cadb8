"""DBOS on SQLite. It has no agent, so a hand-written loop is a workflow, with calls as steps."""

import asyncio
from functools import partial

from dbos import DBOS, SetWorkflowID
from openai import AsyncOpenAI
from runtimes._by_hand import reply_of

from ._script import CRASH_SCENES, NEXT_TURN, TASK
from ._stage import KILLED, PLAIN_SCENES, TOOL_SCENES, Stop, Way, kill

NAME = "DBOS"
PACKAGES = ["dbos"]
BACKEND = "asyncio"
LAZY_IMPORTS = ["openai.resources.chat", "sqlalchemy.dialects.sqlite"]

# A step learns of a cancel by polling, so the process lives on for this many seconds after one.
NOTICE = 2
SCHEMAS = [{"type": "function", "function": {"name": name}} for name in ("quick", "slow", "child")]


def launch(stage):
    """Start DBOS, which recovers any run that a crash has left, and return the workflow."""
    client = AsyncOpenAI(base_url=stage.url)

    @DBOS.step(preemptible=True)
    async def model(name, messages):
        pieces, calls = [], []
        async with await client.chat.completions.create(
            model=name, messages=messages, tools=SCHEMAS, stream=True
        ) as chunks:
            async for chunk in chunks:
                delta = chunk.choices[0].delta
                # This server never splits a call.
                calls += [call.to_dict() for call in delta.tool_calls or ()]
                if delta.content:
                    pieces.append(delta.content)
                    await DBOS.write_stream_async("text", delta.content)
        return reply_of(pieces, calls)

    @DBOS.step()
    async def charge(key):
        return await stage.charge(key)

    @DBOS.step()
    async def refund(messages):
        stage.refund_receipts(messages, "by a compensating step, on a recovery that fails")

    @DBOS.step(preemptible=True)
    async def finish(name, id, receipt):
        if (stage.folder / "given up").exists():
            raise InterruptedError
        with stage.refunding_if_aborted(id):
            return answer(id, f"{await stage.finish(name, id)} {receipt}")

    async def call_tool(call):
        name, id = call["function"]["name"], call["id"]
        if name == "child":
            return answer(id, await loop("child", [say("Do your part.")]))
        return await finish(name, id, await charge(id) if stage.charges(name) else "")

    @DBOS.workflow()
    async def loop(name, messages):
        try:
            while "tool_calls" in (reply := await model(name, messages)):
                results = await asyncio.gather(*map(call_tool, reply["tool_calls"]))
                messages = [*messages, reply, *results]
        except InterruptedError:
            await refund(messages)
            return "Given up."
        return reply["content"]

    url = f"sqlite:///{stage.folder / 'dbos.db'}"
    DBOS(config={"name": "stops", "system_database_url": url, "application_version": "1"})
    DBOS.launch()
    return loop


def say(text):
    return {"role": "user", "content": text}


def answer(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


async def start(stage):
    loop = launch(stage)
    with SetWorkflowID("r"):
        return await DBOS.start_workflow_async(loop, "parent", [say(TASK)])


async def stop_with(stop, stage):
    async def read():
        async for text in DBOS.read_stream_async("r", "text"):
            stage.hear(text)
        await handle.get_result()

    handle = await start(stage)
    await stage.stop_midway(read, stop)
    await asyncio.sleep(NOTICE)


async def cancel():
    await DBOS.cancel_workflow_async("r", cancel_children=True)


async def next_turn(stage):
    """Make a history of the stored steps and the stored stream, and start a workflow with it."""
    loop = launch(stage)
    outputs = [step["output"] for step in await DBOS.list_workflow_steps_async("r")]
    messages = [say(TASK), *[each for each in outputs if isinstance(each, dict)]]
    ids = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    answered = [message.get("tool_call_id") for message in messages]
    messages += [answer(id, "Stopped.") for id in ids if id not in answered]
    if text := "".join([piece async for piece in DBOS.read_stream_async("r", "text")]):
        messages.append({"role": "assistant", "content": text})
    await loop("parent", [*messages, say(NEXT_TURN)])


async def recover(stage):
    launch(stage)
    await (await DBOS.retrieve_workflow_async("r")).get_result()


async def resume(stage):
    launch(stage)
    cancelled = await DBOS.list_workflows_async(status="CANCELLED")
    for handle in await DBOS.resume_workflows_async([each.workflow_id for each in cancelled]):
        await handle.get_result()


async def give_up(stage):
    """A cancelled workflow can run no step, so the run is recovered, and its tool told to fail."""
    (stage.folder / "given up").touch()
    await recover(stage)


async def leave(stage, *, cancelling=False):
    await start(stage)
    async for text in DBOS.read_stream_async("r", "text"):
        if stage.hear(text):
            stage.stopping()
            break
    if cancelling:
        await cancel()
    await stage.linger()


STOPS = [
    Stop(
        "cancel_workflow()",
        partial(stop_with, cancel),
        scenes=[*PLAIN_SCENES, "charged", "aborted"],
        next_turns=[
            Way("a new workflow", next_turn, "if the caller builds a history from the steps")
        ],
        resumes=[Way("resume_workflows()", resume)],
    ),
    Stop(
        "SIGKILL",
        partial(stop_with, kill),
        KILLED,
        scenes=[*TOOL_SCENES, *CRASH_SCENES],
        resumes=[Way("recovery at launch", recover)],
        give_ups=[Way("recovery, with the tool told to fail", give_up)],
    ),
]
LEAVE = [
    Way("break", leave),
    Way(
        "break and cancel_workflow()", partial(leave, cancelling=True), "if the caller also cancels"
    ),
]
