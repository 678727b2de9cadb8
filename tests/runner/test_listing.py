"""Finding sessions with `Runner.sessions`."""

import os
import tracemalloc

import pytest

from tests.support.shop import Shop
from trioagent import (
    Agent,
    AgentTool,
    Detach,
    Image,
    Linger,
    Rollback,
    Runner,
    RunNotFound,
    ToolContext,
    UserMessage,
    tool,
)
from trioagent.testing import ScriptedModel, call


@tool(confirm=True)
async def pay():
    return "paid"


async def nap(ctx: ToolContext):
    await ctx.sleep(86400)


def desk(**options):
    """A runner whose agent does what a message's first word says."""
    shop = Shop()
    shop.fail_in("undo hold", times=1000)
    clerk = Agent("clerk", model=ScriptedModel([call("hold"), "held"]), tools=[shop.effect("hold")])
    calls = {"pay": call("pay"), "nap": call("nap"), "book": call("clerk", request="a seat")}

    def reply(request):
        last = request.messages[-1]
        word = last.text.split()[0] if isinstance(last, UserMessage) else ""
        if word == "fail":
            raise RuntimeError("no model")
        return calls.get(word, "done")

    agent = Agent("desk", model=ScriptedModel(reply), tools=[pay, nap, AgentTool(clerk)])
    return Runner(agent, **options)


async def fill(runner):
    """Give `runner` a session of each kind, named after its kind."""
    booked = await runner.run("book it", session="undo", user="ann")
    await runner.stop(booked.id, Rollback(), effects="undo")
    await runner.run("never mind", session="undo", user="ann")
    await runner.run("pay the bill", session="asks", user="bob")
    with pytest.raises(Exception, match="no model"):
        await runner.run("fail now", session="failed", user="ann")
    await runner.run("nap well", session="asleep", user="ann")
    await runner.create_session("chat", user="bob", state={"plan": "free"})
    await runner.run("Hello.", session="chat", user="bob")
    await runner.run("Where is the STRAßE 100%?", session="chat", user="bob")


async def ids(runner, **filters):
    return [each.id for each in await runner.sessions(**filters)]


async def test_a_summary_has_the_first_message_and_the_newest_root(store):
    async with desk(store=store) as runner:
        await fill(runner)
        found = await runner.sessions()
    assert [(s.id, s.user, s.first_message, s.latest.status, s.needs_person) for s in found] == [
        ("chat", "bob", "Hello.", "completed", False),
        ("asleep", "ann", "nap well", "waiting", False),
        ("failed", "ann", "fail now", "failed", True),
        ("asks", "bob", "pay the bill", "waiting", True),
        ("undo", "ann", "never mind", "completed", True),
    ]


async def test_the_filters(store):
    async with desk(store=store) as runner:
        await fill(runner)
        assert await ids(runner, needs_person=True) == ["failed", "asks", "undo"]
        assert await ids(runner, needs_person=True, user="bob") == ["asks"]
        assert await ids(runner, needs_person=True, status="completed") == ["undo"]
        assert await ids(runner, needs_person=False) == ["chat", "asleep"]
        assert await ids(runner, status="waiting") == ["asleep", "asks"]
        assert await ids(runner, search="strasse 100%") == ["chat"]
        assert await ids(runner, search="BOB") == ["chat", "asks"]
        assert await ids(runner, search="sleep") == ["asleep"]
        assert await ids(runner, search="a seat") == []  # A model said that, to a nested run.

        [asks] = await runner.sessions(search="bill")
        await runner.answer(asks.latest.id, {asks.latest.questions[0].id: True})
        assert await ids(runner, needs_person=True) == ["failed", "undo"]


async def test_a_queued_message_does_not_hide_a_question(store):
    async with desk(store=store) as runner:
        await runner.run("pay the bill", session="s")
        async with runner.start("are you there?", session="s", busy="queue"):
            [found] = await runner.sessions(needs_person=True)
            assert (found.latest.status, found.needs_person) == ("queued", True)
            assert await ids(runner, needs_person=False) == []
        assert await ids(runner, needs_person=True, status="detached") == ["s"]


@pytest.mark.slow
async def test_a_search_does_not_hold_every_picture_at_once(tmp_path):
    count, size = 160, 50_000
    async with desk(store=tmp_path / "runs.db") as runner:
        for number in range(count):
            await runner.run(["look", Image(os.urandom(size))], session=str(number))
        tracemalloc.start()
        try:
            assert await ids(runner, search="nothing") == []
            assert tracemalloc.get_traced_memory()[1] < count * size * 0.6
        finally:
            tracemalloc.stop()
        assert await ids(runner, search="look", limit=2) == ["159", "158"]


async def test_another_apps_sessions_are_left_out(store):
    async with desk(store=store, app="other") as other:
        await fill(other)
        async with desk(store=store) as runner:
            assert await ids(runner) == await ids(runner, needs_person=True) == []


async def test_pages_reach_across_many_sessions():
    async with desk() as runner:
        for number in range(450):
            await runner.run("hi" if number % 110 else "pay up", session=str(number))
        for filters in ({"search": "pay"}, {"needs_person": True}, {"status": "waiting"}):
            first = await runner.sessions(limit=3, **filters)
            assert [each.id for each in first] == ["440", "330", "220"]
            assert await ids(runner, after=first[-1].latest.id, **filters) == ["110", "0"]
        assert await ids(runner, limit=1000) == [str(n) for n in reversed(range(450))]


async def test_an_undo_that_is_due_deep_in_a_tree_is_found_in_a_later_batch(monkeypatch):
    monkeypatch.setattr("trioagent.transactions._listing._BATCH", 2)
    inner = AgentTool(desk().agent)
    top = Agent("top", model=ScriptedModel([call("desk", request="book it"), "ok"]), tools=[inner])
    async with Runner(top) as runner:
        records = [await runner.run("go", session=name) for name in "abcde"]
        await runner.stop(records[0].id, Rollback(), effects="undo")
        assert [each.needs_person for each in await runner.sessions()] == [False] * 4 + [True]
        assert await ids(runner, needs_person=True) == ["a"]


async def test_bad_filters_are_refused():
    async with desk() as runner:
        with pytest.raises(ValueError, match="not a status"):
            await runner.sessions(status="done")
        with pytest.raises(TypeError, match="search takes a string"):
            await runner.sessions(search=42)
        with pytest.raises(TypeError, match="needs_person takes True"):
            await runner.sessions(needs_person="no")
        with pytest.raises(RunNotFound):
            await runner.sessions(after="nothing")


async def test_a_record_has_its_linger(store):
    linger = Linger(30, Detach("gone"))
    async with desk(store=store) as runner:
        async with runner.start("pay up", linger=linger) as run:
            await run.wait()
        assert (await runner.get(run.id)).linger == linger
        assert (await runner.run("hi")).linger is None


async def test_a_queued_message_that_was_aborted_does_not_hide_a_question(store):
    async with desk(store=store) as runner:
        await runner.run("pay the bill", session="s")
        async with runner.start("never mind", session="s", busy="queue") as queued:
            await runner.stop(queued.id, Rollback())
        assert await ids(runner, needs_person=True) == ["s"]
        assert await ids(runner, needs_person=False) == []
