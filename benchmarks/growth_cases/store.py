"""A store with many finished runs. What each call asks for is the same at every size."""

from trioagent import (
    Agent,
    AgentTool,
    Handover,
    ModelMessage,
    RunEnded,
    Runner,
    Session,
    Text,
    UserMessage,
)
from trioagent.testing import ScriptedModel, call

from .meter import Parking, side_by_side

TURNS = 10
SESSIONS_A_USER = 2
PAGE = TURNS * SESSIONS_A_USER


def past_session(number, app="bench", *, turns=TURNS, user=None):
    events = []
    for turn in range(turns):
        run_id = f"{app} {number * turns + turn}"
        events += [
            UserMessage(run_id=run_id, author="user", parts=(Text("go"),)),
            ModelMessage(run_id=run_id, author="bench", parts=(Text("done"),)),
            RunEnded(run_id=run_id, author="bench", status="completed"),
        ]
    user = user or f"user {number // SESSIONS_A_USER}"
    return Session(id=f"session {number}", app=app, user=user, events=tuple(events), state={})


async def measure(meter, store, size):
    parking = Parking()
    inner = AgentTool(Agent("inner", model=ScriptedModel(["done"])))
    model = ScriptedModel([[call("park"), call("inner", request="go")], "done"])
    agent = Agent("bench", model=model, tools=[parking.park, inner])
    sessions = size // PAGE * SESSIONS_A_USER
    # The newest are asked for, as a scan comes to those last.
    last = past_session(sessions - 1)

    async def add(number, app="bench"):
        assert await runner.import_session(past_session(number, app))

    async def hand_over():
        parking.open = False
        async with runner.start("go") as run:
            await parking.holds(1)
            run.stop(Handover())
        parking.open = True
        return run.id

    async def listing(what, expected, **filters):
        async def ask(_):
            assert len(await runner.runs(limit=PAGE, **filters)) == expected, what

        await meter.median(f"`runs({what})`", ask)

    async def start(_):
        assert (await runner.run("go")).text == "done"

    async def get(_):
        assert (await runner.get(last.events[-1].run_id)).text == "done"

    async def read(_):
        assert len((await runner.session(last.id, user=last.user)).events) == len(last.events)

    async def recover_none(_):
        assert await runner.recover() == []

    async def delete(number):
        old = past_session(number)
        assert await runner.delete_session(old.id, user=old.user)

    async with Runner(agent, store=store) as runner:
        await side_by_side(add, sessions - SESSIONS_A_USER, 20)
        for number in range(sessions - SESSIONS_A_USER, sessions):
            await add(number)
        await add(0, "another app")
        handed_over = await hand_over()
        [taken] = await runner.recover()
        assert (taken.id, taken.status) == (handed_over, "completed")
        await meter.median("`recover`, with none to take", recover_none)
        detached = await hand_over()

        await listing("", PAGE)
        await listing("newest_first", PAGE, newest_first=True)
        await listing("after", PAGE, after=f"bench {sessions * TURNS - PAGE}")
        await listing("session", TURNS, session=last.id)
        await listing("user", PAGE, user=last.user)
        await listing("app", TURNS, app="another app")
        await listing("parent", 1, parent=handed_over)
        await listing('status="completed"', PAGE, status="completed")
        await listing('status="failed"', 0, status="failed")
        await listing("app, user, status", PAGE, app="bench", user=last.user, status="completed")
        assert detached in [record.id for record in await runner.runs(status="detached")]
        await meter.median("`get`", get)
        await meter.median("`session`", read)
        await meter.median("a run, with one nested", start)
        await meter.median("`delete_session`", delete)
