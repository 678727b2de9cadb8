"""Making, changing, deleting and importing a session."""

import contextlib
import sqlite3

import attrs
import pytest
import trio

from tests.support.basics import Gate, finish, gist, receipts, scripted, stop_in
from trioagent import (
    Abort,
    Agent,
    AgentStarted,
    AgentTool,
    Answer,
    Compaction,
    Detach,
    Handover,
    MemoryStore,
    ModelMessage,
    Parallel,
    Question,
    Rollback,
    RunConflict,
    RunEnded,
    Runner,
    RunNotFound,
    Session,
    SessionBusy,
    SQLiteStore,
    Summary,
    Text,
    TextDelta,
    ToolCall,
    ToolContext,
    ToolResult,
    UserMessage,
    tool,
)
from trioagent.testing import ScriptedModel, audit, call


def nesting(child, **where):
    async def nest():
        async with Runner(child) as runner:
            return (await runner.run("nested", **where)).text

    return scripted(call("nest"), "done", tools=[nest])


async def sessions_in(runner):
    return [record.session_id for record in await runner.runs()]


async def test_a_session_goes_with_its_nested_runs_and_leaves_shared_keys(store):
    middle = scripted(call("leaf", request="x"), "ok", name="mid", tools=[AgentTool(leaf())])
    agent = scripted(call("mid", request="x"), "done", tools=[AgentTool(middle)])
    async with Runner(agent, store=store) as runner:
        await runner.run("theirs", session="s", user="bob")
        theirs = await runner.runs()
        first = await runner.run("one", session="s", state={"k": 1, "user:k": 2, "app:k": 3})
        await runner.stop((await runner.run("two", session="s")).id, Rollback())

        assert await runner.delete_session("s") is True
        assert await runner.delete_session("s") is False
        assert await runner.runs() == theirs
        session = await runner.session("s")
        assert (session.events, session.state) == ((), {"user:k": 2, "app:k": 3})
        again = await runner.run("anew", session="s", run_id=first.id)
        assert receipts(again) == [("mid", "completed")]
        assert gist(agent.model.requests[-2].messages) == [("user", "anew")]
        assert await runner.delete_session("s", user="bob")
    assert await audit(store) == []


def leaf():
    return scripted("fine", name="leaf")


async def test_a_live_or_queued_run_refuses_the_delete(store, agent, gate):
    async with Runner(agent, store=store, busy="queue") as runner:
        async with runner.start("go", session="s") as run:
            await gate.entered()
            with pytest.raises(SessionBusy, match="is running: wait for it") as caught:
                await runner.delete_session("s")
            assert caught.value.run_id == run.id
            run.stop(Handover())
        async with runner.start("next", session="s"):
            with pytest.raises(SessionBusy, match="is queued"):
                await runner.delete_session("s")
        assert await runner.delete_session("s")
        assert await runner.recover() == []


async def test_an_abort_handler_that_is_due_refuses_the_delete(store, agent, gate):
    handled = []
    worker = Runner(agent, store=store, on_abort=lambda state, ctx: handled.append(ctx.record.id))
    async with worker, Runner(None, store=store, app="agent") as admin:
        record = await stop_in(worker, gate, Detach(), session="s")
        await admin.stop(record.id, Abort())
        with pytest.raises(SessionBusy, match="an Abort to finish"):
            await admin.delete_session("s")
        await worker.recover()
        assert await admin.delete_session("s")
    assert handled == [record.id]


async def test_a_run_at_rest_goes_even_under_its_open_block_and_a_reader_is_told(store):
    agent = scripted(call("gate"), tools=[Gate(confirm=True).tool])
    async with Runner(agent, store=store) as runner, runner.start("go", session="s") as run:
        assert (await run.wait()).status == "waiting"
        reader = runner.events(run.id)
        await anext(reader)
        assert await runner.delete_session("s")
        with pytest.raises(RunNotFound):
            [event async for event in reader]
        with pytest.raises(RunNotFound):
            await finish(runner, run.id)
        run.stop(Abort())
        assert await runner.runs() == []


@pytest.mark.parametrize("nests", [False, True])
async def test_a_stale_owner_brings_nothing_back(nests, gate):
    async def work():
        await gate._run(None)
        if nests:
            async with Runner(leaf()) as inner:
                await inner.run("a secret")

    store = MemoryStore()
    async with Runner(scripted(call("work"), "done", tools=[work]), store=store) as runner:
        async with runner.start("go", session="s") as run:
            await gate.entered()
            store._offset += 60  # The lease has lapsed, and the owner has not noticed.
            assert await runner.delete_session("s")
            gate.open()
            await run.wait()
        assert await runner.runs() == []


async def test_a_nested_run_stays_in_a_session_that_others_share(store):
    async with Runner(nesting(leaf(), session="notes"), store=store) as runner:
        await runner.run("go", session="a")
        await runner.run("go", session="b")
        notes = await runner.session("notes")
        await runner.delete_session("b")
        assert await runner.session("notes") == notes
        assert await runner.delete_session("notes")
        assert await sessions_in(runner) == ["a"]
        await runner.run("go", session="a")
        await runner.delete_session("a")
        assert await sessions_in(runner) == []


async def test_a_nested_run_that_stays_is_aborted_and_keeps_its_own_children(store, gate):
    inner = scripted(call("gate"), name="inner", tools=[gate.tool])
    child = scripted(call("inner", request="x"), name="child", tools=[AgentTool(inner)])
    async with Runner(leaf(), store=store, app="agent") as runner:
        await runner.run("first", session="notes")
    async with Runner(nesting(child, session="notes"), store=store) as runner:
        await stop_in(runner, gate, Detach(), session="s")
        await runner.delete_session("s")
        left = [(record.agent, record.status) for record in await runner.runs()]
    assert left == [("leaf", "completed"), ("child", "aborted"), ("inner", "aborted")]
    assert await audit(store) == []


async def test_the_session_of_a_child_stays_while_its_parent_is_unfinished(store, agent, gate):
    async with Runner(nesting(agent, session="inner"), store=store) as runner:
        parent = await stop_in(runner, gate, Detach())
        with pytest.raises(SessionBusy, match="finish or abort it") as caught:
            await runner.delete_session("inner")
        assert caught.value.run_id == parent.id
        await runner.stop(parent.id, Abort())
        assert await runner.delete_session("inner")


async def test_a_cancelled_delete_deletes_nothing(store):
    async with Runner(leaf(), store=store) as runner:
        await runner.run("go", session="s")
        with trio.move_on_after(0):
            await runner.delete_session("s")
        assert await sessions_in(runner) == ["s"]


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir() if path.is_file())


async def test_deleted_text_leaves_the_file_and_its_log_at_once(tmp_path):
    agent = scripted("answer-xyzzy " * 2000)
    async with Runner(agent, store=tmp_path / "runs.db") as runner:
        await runner.run("xyzzy", session="xyzzy", state={"k": "xyzzy"})
    async with Runner(agent, store=tmp_path / "runs.db") as runner:
        await runner.run("xyzzy again", session="xyzzy")
        await runner.delete_session("xyzzy")
        assert b"xyzzy" not in on_disk(tmp_path)


async def test_text_that_a_reader_holds_is_erased_by_a_later_write(tmp_path, caplog):
    async with Runner(leaf(), store=SQLiteStore(tmp_path / "runs.db", timeout=0.05)) as runner:
        await runner.run("xyzzy", session="s")
        with contextlib.closing(sqlite3.connect(tmp_path / "runs.db")) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM runs").fetchall()
            assert await runner.delete_session("s")
        assert "deleted text is still in the files" in caplog.text
        await runner.run("go")
        assert b"xyzzy" not in on_disk(tmp_path)


# Importing.


def asked(text, run_id="r", **fields):
    return UserMessage(run_id=run_id, author="user", parts=(Text(text),), **fields)


def said(*parts, run_id="r", **fields):
    parts = tuple(Text(part) if isinstance(part, str) else part for part in parts)
    return ModelMessage(run_id=run_id, author="agent", parts=parts, **fields)


def calling(*ids, **fields):
    return said(*(ToolCall(id=each, name="look") for each in ids), **fields)


def result(call_id="c", **fields):
    return ToolResult(run_id="r", author="agent", call_id=call_id, name="look", **fields)


def session_of(*events, id="s", **state):
    return Session(id=id, app="agent", user="default", events=events, state=state)


async def test_an_imported_conversation_goes_on_with_its_open_calls_sealed(store):
    given = session_of(
        asked("one", timestamp=100.0),
        calling("a", "b"),
        result("b", value=(1, 2), state_delta={"k": 1, "gone": 1, "temp:x": 1}),
        said("found", timestamp=103.0),
        asked("two", "r2"),
        calling("c", run_id="r2"),
        k=2,
        first=3,
    )
    agent = scripted("on we go")
    async with Runner(agent, store=store) as runner:
        assert await runner.import_session(given) is True
        one, two = await runner.runs()
        assert (one.status, one.text, two.status) == ("completed", "found", "aborted")
        assert (one.created_at.timestamp(), one.updated_at.timestamp()) == (100, 103)
        assert receipts(one) == [("look", "unknown"), ("look", "completed")]
        assert (await runner.session("s")).state == {"k": 2, "first": 3}

        three = await runner.run("three", session="s")
        sealed = "look", "INVOCATION_ABORTED"
        assert gist(agent.model.requests[0].messages) == [
            *[("user", "one"), ("model", "", "look", "look"), sealed, ("look", [1, 2])],
            *[("model", "found"), ("user", "two"), ("model", "", "look"), sealed],
            ("user", "three"),
        ]
        for record in (three, two):
            await runner.stop(record.id, Rollback())
        assert (await runner.session("s")).state == {"k": 1, "gone": 1, "first": 3}
    assert await audit(store) == []


async def test_an_import_overwrites_nothing(store):
    async with Runner(leaf(), store=store, app="agent") as runner:
        await runner.run("mine", session="used", state={"user:k": "new"})
        before = await runner.session("used")
        old = {"user:k": "old", "app:k": "old"}
        assert not await runner.import_session(session_of(asked("x"), id="used", **old))
        assert await runner.session("used") == before

        assert await runner.import_session(session_of(asked("x", state_delta=old), **old))
        assert not await runner.import_session(session_of(asked("x"), **old))
        assert (await runner.session("s")).state == {"user:k": "new", "app:k": "old"}

        with pytest.raises(RunConflict, match="another run_id"):
            await runner.import_session(session_of(asked("x", "free"), asked("y"), id="t"))
        assert await sessions_in(runner) == ["used", "s"]


async def test_state_needs_no_messages(store):
    agent = scripted("hi")
    async with Runner(agent, store=store) as runner:
        assert not await runner.import_session(session_of())
        assert await runner.import_session(session_of(**{"app:k": 1}))
        assert await runner.runs() == []
        assert await runner.import_session(session_of(k=2))
        await runner.run("go", session="s")
        assert gist(agent.model.requests[0].messages) == [("user", "go")]
        assert (await runner.session("s")).state == {"app:k": 1, "k": 2}
    assert await audit(store) == []


async def test_a_session_moves_between_stores_as_it_is(store):
    async def note(ctx: ToolContext):
        ctx.state[ctx.agent] = ctx.state.get(ctx.agent, 0) + 1

    def branch(name, **options):
        return scripted(call("note"), name, name=name, tools=[tool(note, **options)])

    brief = scripted("hello", name="c", compaction=Compaction(after_messages=3, keep=1))
    agent = Parallel("all", [branch("a", confirm=True), branch("b", background=True), brief])
    async with Runner(agent) as old, Runner(agent, store=store) as new:
        for yes in (True, False):
            record = await old.run("go", session="s")
            await finish(old, record.id, answers={record.questions[0].call_id: yes})
        waiting = await old.run("go", session="s")
        session = await old.session("s")
        assert any(isinstance(event, Summary) for event in session.events)

        await new.import_session(session)
        await old.stop(waiting.id, Abort("it was unfinished when it was imported"))
        assert await new.session("s") == await old.session("s")
        for copy, record in zip(await new.runs(), await old.runs(), strict=True):
            assert (copy.status, copy.output) == (record.status, record.output)
            assert copy.receipts == record.receipts
    assert await audit(store) == []


HERE = {"run_id": "r", "author": "agent"}
CONFIRM = Question(**HERE, call_id="c", tool="look", args={}, kind="confirm")


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (["hello"], "no event"),
        ([TextDelta(**HERE, text="x")], "no store holds"),
        ([asked("x", run_id="")], "run_id must be"),
        ([asked("x", timestamp=1.7e12)], "Unix time in seconds"),
        ([attrs.evolve(asked("x"), parts=())], "no parts"),
        ([said(b"bytes")], "Text, Reasoning and ToolCall"),
        ([said("x", branch="/p/a")], "branch"),
        ([calling("")], "id of a call"),
        ([calling("c\0")], "printable"),
        ([calling("c"), result(), calling("c")], "is taken"),
        ([calling("c", interrupted=True)], "makes no calls"),
        ([result()], "no open call"),
        ([calling("c"), result(), result()], "no open call"),
        ([calling("c"), result(value=object())], "not JSON"),
        ([calling("c"), result(parts=(ToolCall(name="x"),))], "its parts must be"),
        ([said("x", citations=(Text("x"),))], "citations must be"),
        ([said("x", actions=Text("x"))], "actions cannot be"),
        ([said("x", asked_at="noon")], "Unix time in seconds"),
        ([calling("c"), result(error_code=5)], "error_code cannot be"),
        ([calling("c"), result(error_code="DECLINED")], "no Answer said no"),
        ([calling("c"), CONFIRM, result()], "no Answer said yes"),
        ([CONFIRM], "no open call"),
        ([Answer(**HERE, call_id="c")], "no open question"),
        ([AgentStarted(**HERE, path="0")] * 2, "a second time"),
        ([Summary(**HERE, text="x", replaces=2)], "there are 1"),
        ([calling("c"), result(), Summary(**HERE, text="x", replaces=2)], "parts a call"),
        ([RunEnded(**HERE, status="rolled_back")], "ends as 'rolled_back'"),
        ([RunEnded(**HERE, status="aborted"), said("x")], "follows the end"),
    ],
)
async def test_a_bad_event_is_named_and_nothing_is_stored(events, message):
    async with Runner(None) as runner:
        with pytest.raises((TypeError, ValueError), match=rf"events\[{len(events)}\].*{message}"):
            await runner.import_session(session_of(asked("go"), *events))
        assert await runner.runs() == []


async def test_other_bad_input():
    async with Runner(None) as runner:
        with pytest.raises(TypeError, match="takes a Session"):
            await runner.import_session([asked("x")])
        with pytest.raises(ValueError, match="are apart"):
            await runner.import_session(session_of(asked("x"), asked("y", "r2"), said("z")))
        with pytest.raises(TypeError, match="not JSON"):
            await runner.import_session(session_of(k=object()))
        with pytest.raises(TypeError, match="app="):
            await runner.delete_session("s")


async def test_a_session_is_made_and_changed_without_a_word_to_the_model(store):
    agent = Agent("a", model=ScriptedModel(lambda request: str(len(request.messages))))
    async with Runner(agent, store=store) as runner:
        assert await runner.update_session("s", state={"user:k": 0}) is False
        assert await runner.create_session("s", state={"k": 1, "user:k": 2, "temp:k": 3}) is True
        assert await runner.create_session("s", state={"k": 0, "user:k": 0}) is False
        assert (await runner.session("s")).state == {"k": 1, "user:k": 2}
        assert (await runner.run("one", session="s")).text == "1"
        assert await runner.update_session("s", state={"k": 4, "user:k": 5}) is True
        assert (await runner.run("two", session="s")).text == "3"
        assert (await runner.session("s")).state == {"k": 4, "user:k": 5}

        *_, update, last = await runner.runs()
        assert (update.agent, update.status) == ("user", "completed")
        await finish(runner, update.id)
        for record in (last, update):
            await runner.stop(record.id, Rollback())
        assert (await runner.session("s")).state == {"k": 1, "user:k": 5}
    assert await audit(store) == []


async def test_a_session_is_not_changed_under_an_unfinished_run():
    async with Runner(scripted("done")) as runner:
        async with runner.start("one", session="s") as run:
            run.stop(Detach())
        with pytest.raises(SessionBusy, match="finish or abort it"):
            await runner.update_session("s", state={"app:k": 1})
        assert (await runner.session("s")).state == {}
