"""What every store must do. The runner's tests run in memory and on SQLite too."""

import contextlib

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runner.test_listing import desk, fill, ids
from tests.support.basics import scripted
from tests.support.servers import postgres
from trioagent import (
    Abort,
    AgentEnded,
    Answer,
    Detach,
    File,
    Image,
    MemoryStore,
    ModelMessage,
    PostgresStore,
    Question,
    Reasoning,
    Receipt,
    RunEnded,
    Runner,
    RunNotFound,
    Sleep,
    SQLiteStore,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from trioagent.records._calls import CallRow
from trioagent.records._codec import decode_event, encode_event
from trioagent.records._effects import EffectRow
from trioagent.records._marks import ANSWERED, TO_UNDO, TO_WAKE, marks_between
from trioagent.records._rows import RunRow
from trioagent.records._state import Change
from trioagent.records._values import to_json_value
from trioagent.stores._store import Query
from trioagent.transactions._lookups import ancestors, children, roots_of, tree
from trioagent.transactions._undos import DueUndo, UndoLease, end_try, take_lease


def row(run_id, **fields):
    return RunRow(run_id, "app", "ann", "s", "agent", 1.0, 2.0)._replace(**fields)


def result(seq, value=None):
    return ToolResult(run_id="r", author="a", seq=seq, call_id="c", name="t", value=value)


def receipt(call_id, status):
    return CallRow(
        Receipt(call_id=call_id, tool="t\0", status=status),
        "open" if status == "running" else "closed",
    )


def made(run_id, key, **fields):
    return EffectRow(run_id, key, "charge", "c", {}, attempts=1)._replace(**fields)


def asleep(run_id, until, **fields):
    sleep = Sleep(run_id=run_id, author="a", call_id="c", id="w", timeout=9, deadline=until)
    return row(run_id, status="waiting", questions=(sleep,))._replace(**fields)


class Opened:
    def __init__(self, store):
        self.store = store
        self.heard = []

    async def write(self, job):
        return await self.store._transact(job, write=True)

    async def read(self, job):
        return await self.store._transact(job, write=False)


@contextlib.asynccontextmanager
async def opened(store):
    db = Opened(store)
    await store._open(db.heard.extend)
    try:
        yield db
    finally:
        await store._close()


@pytest.fixture(scope="module")
def cluster():
    yield from postgres.cluster_for_tests()


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def store(request, tmp_path):
    if request.param == "postgres":
        return PostgresStore(request.getfixturevalue("cluster").emptied_database())
    return MemoryStore() if request.param == "memory" else SQLiteStore(tmp_path / "my runs.db")


@pytest.fixture
async def db(store):
    async with opened(store) as db:
        yield db


async def test_sessions_are_found_alike(store):
    async with desk(store=store) as runner:
        await fill(runner)
        assert await ids(runner, needs_person=True) == ["failed", "asks", "undo"]
        assert await ids(runner, status="waiting", search="NAP") == ["asleep"]


async def test_all_that_is_stored_comes_back_after_a_reopening(store):
    common = {"run_id": "r", "author": "a"}
    user_parts = (Text("é"), Image(b"\0"), Image(url="u"), File(b"", "text/csv", name="n"))
    model_parts = (Reasoning("r", extra={"s": 1}), ToolCall(id="c", name="t", args={"data": 1}))
    events = [
        UserMessage(**common, seq=1, parts=user_parts, state_delta={"type": None}),
        ModelMessage(**common, seq=2, parts=model_parts, usage=Usage(input_tokens=0)),
        ToolResult(**common, seq=3, call_id="c", name="t", value=0, removed_keys=("k",)),
        RunEnded(**common, seq=4, status="aborted", reason=Abort("why")),
    ]
    stored = row("r", reason=Detach("x"), usage=Usage(model_calls=1), shared={"app:parts": [1]})
    async with opened(store) as db:
        await db.write(lambda tx: (tx.put_run(stored), tx.add_events("r", events)))
    async with opened(store) as db:
        assert await db.read(lambda tx: (tx.run("r"), tx.events("r"))) == (stored, events)
        assert await db.read(lambda tx: tx.events("r", 1, 2)) == events[1:3]
        assert await db.read(lambda tx: (tx.run("x"), tx.events("x"))) == (None, [])


async def test_effects_and_waits_come_back_after_a_reopening(store):
    common = {"run_id": "r", "author": "a", "call_id": "c"}
    question = Question(
        **common, tool="t", args={}, kind="confirm", full_args={"n": 0}, deadline=1.5, id="w"
    )
    stored = row(
        "r",
        questions=(question, Sleep(**common, id="s", timeout=0, deadline=0.0)),
        answers=(Answer(**common, id="w", value=False, declined=""),),
        held_back=(result(None), AgentEnded(run_id="r", author="a", path="0.1", error="no")),
        undoer=("claim.1", 30.0, 1.5),
    )
    # The results are those that could pass for a default, and so be left out.
    effects = [
        made("r", f"k{n}", number=n, args={"type": "\0\ud83d"}, has_result=True, result=value)
        for n, value in enumerate([None, 0, False, "", [], {}])
    ]
    effects.append(made("r", "due", number=9, status="undo_due", undo_at=0.0, undo_error=""))
    async with opened(store) as db:
        await db.write(lambda tx: (tx.put_run(stored), tx.put_effects(effects)))
    async with opened(store) as db:
        found = await db.read(lambda tx: tx.run("r"))
        assert found == stored
        assert [each.deadline for each in found.questions] == [1.5, 0.0]
        assert found.questions[0].full_args == {"n": 0}
        assert repr(await db.read(lambda tx: tx.effects_of(["r"]))) == repr({"r": effects})


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
values = st.recursive(scalars, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=8)


@pytest.mark.slow
@settings(max_examples=100)
@given(values)
def test_a_value_reads_back_as_it_was_first_seen(value):
    event = result(1, to_json_value(value, "it"))
    assert repr(decode_event(encode_event(event))) == repr(event)


async def test_queries(db):
    rows = [
        row("d"),
        row("c", session_id="t", parent_id="d", status="detached", reason=Detach()),
        row("b", user="bob", status="stopping", reason=Abort()),
        row("a", app="other"),
    ]
    await db.write(lambda tx: [tx.put_run(r) for r in [*rows, rows[0]]])
    for query, expected in [
        (Query(), "dcba"),
        (Query(newest_first=True), "abcd"),
        (Query(app="app", user="ann"), "dc"),
        (Query(session_id="s", newest_first=True), "abd"),
        (Query(parent_id="d"), "c"),
        (Query(parent_id="d", session_id="s"), ""),
        (Query(statuses=("running", "stopping")), "dba"),
        (Query(marks=("Abort", "Detach")), "cb"),
        (Query(statuses=()), ""),
        (Query(after="c"), "ba"),
        (Query(after="a"), ""),
        (Query(after="b", newest_first=True), "cd"),
        (Query(after="c", session_id="s"), "ba"),
        (Query(after="d", session_id="t"), "c"),
        (Query(after="a", parent_id="d", newest_first=True), "c"),
        (Query(after="unknown"), ""),
        (Query(after="c", inclusive=True), "cba"),
        (Query(after="b", inclusive=True, newest_first=True), "bcd"),
        (Query(newest_first=True, limit=2), "ab"),
        (Query(limit=0), ""),
        (Query(ids=["a", "unknown", "d", "a"]), "da"),
        (Query(ids=[]), ""),
        (Query(parent_ids=["a", "d"]), "c"),
        (Query(roots=True), "dba"),
        (Query(after="unknown", newest_first=True), ""),
    ]:
        assert await db.read(lambda tx, q=query: "".join(r.id for r in tx.runs(q))) == expected


async def marked(db, kind, *span, **more):
    """The runs with a time in a span. Which they are is promised, and their order is not."""
    query = Query(marks_between=marks_between(kind, *span), **more)
    return "".join(await db.read(lambda tx: sorted(r.id for r in tx.runs(query))))


async def test_runs_are_found_by_their_times(db):
    rows = [
        asleep("c", 1000.0),
        asleep("a", 9.0),
        asleep("d", 5e9, app="other"),
        asleep("b", 10.0),
        asleep("n", 10.0, parent_id="a"),
        asleep("l", 10.0, status="running"),
        row("v", status="aborted", reason=Abort(), undos_due=1, undo_at=20.0),
        row("u", status="completed", undos_due=1, undo_at=10.0),
        row("x", status="aborted", reason=Abort()),
    ]
    await db.write(lambda tx: [tx.put_run(r) for r in rows])
    for kind, span, more, expected in [
        (TO_WAKE, (), {}, "abcd"),
        (TO_WAKE, (0, 8.9), {}, ""),
        (TO_WAKE, (9, 10), {}, "ab"),
        (TO_WAKE, (9.5,), {}, "bcd"),
        (TO_WAKE, (11, 10), {}, ""),
        (TO_WAKE, (), {"app": "other"}, "d"),
        (TO_WAKE, (), {"limit": 2}, "ab"),
        (TO_WAKE, (), {"limit": 1, "app": "other"}, "d"),
        (TO_UNDO, (), {}, "uv"),
        (TO_UNDO, (0, 15), {}, "u"),
        (TO_UNDO, (), {"statuses": ("aborted",)}, "v"),
    ]:
        assert await marked(db, kind, *span, **more) == expected


async def test_a_mark_follows_its_row(db):
    async def put(*rows):
        await db.write(lambda tx: [tx.put_run(r) for r in rows])
        return await marked(db, TO_WAKE, 0, 50)

    answers = (Answer(run_id="a", author="user", call_id="c", id="w"),)
    assert await put(asleep("a", 10.0), asleep("b", 20.0), asleep("c", 20.0)) == "abc"
    await db.write(lambda tx: tx.delete_runs(["c"]))
    # The status stays the same, and only the time changes, twice in one transaction.
    assert await put(asleep("a", 30.0), asleep("a", 99.0)) == "b"
    assert await put(asleep("a", 99.0, answers=answers)) == "ab"
    assert await put(asleep("a", 99.0, answers=answers, status="running")) == "b"
    assert await db.read(lambda tx: [r.id for r in tx.runs(Query(marks=(ANSWERED,)))]) == ["a"]
    assert await put(row("a"), row("b", status="completed")) == ""


async def test_effects_are_overwritten_and_listed_in_the_order_of_their_starts(db):
    first, second = made("r\0", "z", number=2), made("r\0", "a", number=10)
    other, never_entered = made("s", "z", number=1), made("r\0", "n", number=1, attempts=0)
    await db.write(lambda tx: tx.put_effects([second, other, never_entered, first]))
    first = first.with_status("done", has_result=True, result=1)

    def overwrite(tx):
        tx.put_effects(iter([first._replace(result=0), first]))
        tx.put_effects([])
        return tx.effect("r\0", "z"), tx.effects_of(["r\0", "s", "unknown"])

    expected = {"r\0": [first, second], "s": [other], "unknown": []}
    assert await db.write(overwrite) == (first, expected)
    assert await db.read(lambda tx: tx.effects_of(list(expected))) == expected
    assert await db.read(lambda tx: tx.effect("r\0", "n")) == never_entered
    assert await db.read(lambda tx: (tx.effect("s", "a"), tx.effects_of([]))) == (None, {})


async def test_effects_and_shared_state_stay_apart(db):
    def fill(tx):
        tx.put_run(row("ann"))
        tx.put_effects([made("ann", "user:y")])
        tx.change_shared("a", "ann", Change({"app:x": 1, "user:y": 2}))

    await db.write(fill)
    assert await db.read(lambda tx: tx.effects_of(["ann"])) == {"ann": [made("ann", "user:y")]}
    assert await db.read(lambda tx: tx.shared("a", "ann")) == {"app:x": 1, "user:y": 2}
    await db.write(lambda tx: tx.delete_runs(["ann"]))
    assert await db.read(lambda tx: tx.effect("ann", "user:y")) is None
    assert await db.read(lambda tx: tx.shared("a", "ann")) == {"app:x": 1, "user:y": 2}


async def test_the_newest_run_of_each_session_and_a_position_that_outlasts_its_run(db):
    rows = [row("a"), row("b"), row("c", parent_id="x"), row("d", app="z"), row("e", user="bob")]
    await db.write(lambda tx: [tx.put_run(r) for r in rows])
    position = await db.read(lambda tx: tx.position("c"))
    queries = [Query(newest_of_session=True, roots=roots) for roots in (False, True)]
    found = await db.read(lambda tx: tx.runs_of_each(queries))
    assert ["".join(r.id for r in each) for each in found] == ["cde", "bde"]
    await db.write(lambda tx: tx.delete_runs(["c"]))
    assert await db.read(lambda tx: list(tx.runs(Query(after=position)))) == rows[3:]


@pytest.mark.slow
async def test_large_sets_are_read_and_deleted_whole(db):
    ids = [f"it's ? \\ \0 {n}" for n in range(1100)]
    calls = {run_id: f"call {n}" for n, run_id in enumerate(ids)}

    def fill(tx):
        for run_id in ids:
            tx.put_run(row(run_id, parent_id=run_id, parent_call_id=calls[run_id]))
            tx.add_events(run_id, [result(seq, run_id) for seq in (1, 2, 3)])
            tx.put_calls(run_id, [receipt("z", "running"), receipt("a", "completed")])
            tx.put_effects([made(run_id, "k")])

    def read(tx):
        of_calls = Query(parent_call_ids=set(calls.values()))
        for query in Query(ids=ids[::-1]), Query(parent_ids=ids[::-1]), of_calls:
            assert [r.id for r in tx.runs(query)] == ids
        whole, picked = tx.events_of(dict.fromkeys(ids)), tx.events_of(dict.fromkeys(ids, (3, 1)))
        assert whole == {each: [result(seq, each) for seq in (1, 2, 3)] for each in ids}
        assert picked == {each: events[::2] for each, events in whole.items()}
        assert tx.calls_of(ids) == dict.fromkeys(ids, tx.calls(ids[0]))
        assert tx.effects_of(ids) == {each: [made(each, "k")] for each in ids}

    await db.write(fill)
    await db.read(read)
    await db.write(lambda tx: tx.delete_runs(ids[1:]))
    assert await db.read(lambda tx: [r.id for r in tx.runs(Query())]) == ids[:1]
    effects = await db.read(lambda tx: tx.effects_of(ids))
    assert [run_id for run_id in ids if effects[run_id]] == ids[:1]


@pytest.mark.parametrize("has_owner", [True, False])
async def test_no_data_in_a_row_can_pass_for_its_owner(db, has_owner):
    fake = {"owner": "forged.1", "lease": 99.0, "seen_at": 99.0}
    real = row("r", owner="real.1" if has_owner else None, lease=30, seen_at=1.5, output=fake)
    rows = [real, real._replace(id="long", shared=fake, text="\0" * 999)]
    await db.write(lambda tx: [tx.put_run(r) for r in rows])
    for found in await db.read(lambda tx: tx.ownerships(Query())):
        assert found[1:] == ("real.1", 30, 1.5) if has_owner else found.owner is None


async def test_a_long_listing_is_whole(db):
    ids = [f"it's ? \\ %s {n}" for n in range(600)]
    await db.write(lambda tx: [tx.put_run(row(run_id)) for run_id in ids])
    for query, expected in [(Query(), ids), (Query(newest_first=True, after=ids[-1]), ids[-2::-1])]:
        assert await db.read(lambda tx, q=query: [r.id for r in tx.runs(q)]) == expected


async def test_a_runner_lists_page_by_page(store):
    async with Runner(scripted("hi"), store=store) as runner:
        a, b, c = [await runner.run("go") for _ in range(3)]
        assert await runner.runs(after=a.id, limit=1) == [b]
        assert await runner.runs(after=c.id, newest_first=True) == [b, a]
        with pytest.raises(RunNotFound):
            await runner.runs(after="unknown")


async def test_calls_keep_their_order(db):
    await db.write(lambda tx: tx.put_calls("r", [receipt("z", "running"), receipt("a", "running")]))
    await db.write(lambda tx: tx.put_calls("r", [receipt("z", "completed")]))
    assert await db.read(lambda tx: tx.calls("r")) == [
        receipt("z", "completed"),
        receipt("a", "running"),
    ]


async def test_a_deleted_run_leaves_nothing_and_takes_no_other(db):
    def fill(tx):
        for each in (row("a"), row("r\0", parent_id="a"), row("c", parent_id="r\0")):
            tx.put_run(each)
            tx.add_events(each.id, [result(1)])
            tx.put_calls(each.id, [receipt("c", "running")])
            tx.put_effects([made(each.id, "k")])

    def look(tx):
        queries = Query(), Query(session_id="s"), Query(parent_id="a"), Query(parent_id="r\0")
        effects = tx.effects_of(["a", "r\0", "c"])
        kept = [len(tx.events(name) + tx.calls(name) + effects[name]) for name in effects]
        return ["".join(r.id[0] for r in tx.runs(query)) for query in queries], kept

    def think_again(tx):
        tx.put_run(row("new"))
        tx.delete_runs(["r\0"])
        tx.put_run(row("newer"))
        tx.delete_runs(["a"])
        raise KeyError

    await db.write(fill)
    with pytest.raises(KeyError):
        await db.write(think_again)
    assert await db.read(look) == (["arc", "arc", "r", "c"], [3, 3, 3])
    await db.write(lambda tx: tx.delete_runs(["r\0"]))
    assert await db.read(look) == (["ac", "ac", "", "c"], [3, 0, 3])
    await db.write(lambda tx: tx.put_run(row("r\0")))
    assert await db.read(look) == (["acr", "acr", "", "c"], [3, 0, 3])


async def test_an_undo_may_end_after_its_run_was_deleted(db):
    lease, due = UndoLease("root", "undoer", 30), DueUndo(made("r", "key"), row("r"))
    await db.write(lambda tx: (tx.put_run(row("root")), take_lease(tx, lease)))
    await db.write(lambda tx: end_try(tx, lease, due, None))
    assert await db.read(lambda tx: tx.effect("r", "key")) is None


async def test_a_climb_ends_at_a_parent_in_another_store_whatever_its_id(db):
    parents = {"a": "b", "b": "c", "c": "elsewhere", "own": "own", "under": "own", "root": None}
    rows = {run_id: row(run_id, parent_id=parent_id) for run_id, parent_id in parents.items()}

    def look(tx):
        roots = roots_of(tx, [rows[each] for each in ("under", "a", "root", "b")])
        found = (
            roots,
            ancestors(tx, rows["under"]),
            tree(tx, rows["own"]),
            children(tx, rows["own"]),
        )
        return [[each.id for each in some] for some in found]

    await db.write(lambda tx: [tx.put_run(each) for each in rows.values()])
    assert await db.read(look) == [["own", "c", "root"], ["own"], ["own", "under"], ["under"]]


async def test_shared_state(db):
    await db.write(lambda tx: tx.change_shared("a", "ann", Change({"app:x": 1, "user:y": 2})))
    await db.write(lambda tx: tx.change_shared("a", "bob", Change({"user:z": 3}, ("user:y",))))
    assert await db.read(lambda tx: tx.shared("a", "ann")) == {"app:x": 1, "user:y": 2}
    await db.write(lambda tx: tx.change_shared("a", "bob", Change({}, ("app:x",))))
    assert await db.read(lambda tx: tx.shared("a", "ann")) == {"user:y": 2}
    assert await db.read(lambda tx: tx.shared("b", "ann")) == {}


@pytest.mark.parametrize("company", [0, 20])
async def test_a_job_that_raises_writes_nothing_and_spoils_no_other(db, company):
    def everything(tx):
        runs = tx.run("r"), tx.run("new"), list(tx.runs(Query(marks_between=("1", "3"))))
        return runs, tx.events("r"), tx.calls("r"), tx.effects_of(["r"]), tx.shared("a", "u")

    def spoil(tx):
        tx.put_run(asleep("r", 1.0, text="spoilt"))
        tx.put_effects([made("r", "old", status="done"), made("r", "new")])
        tx.put_run(row("new", parent_id="r"))
        tx.add_events("r", [result(1)])
        tx.put_calls("r", [receipt("c", "running")])
        tx.change_shared("a", "u", Change({"app:new": 1}, ("app:old",)))
        raise KeyError

    async def fail():
        with pytest.raises(KeyError):
            await db.write(spoil)

    await db.write(lambda tx: (tx.put_run(row("r")), tx.put_effects([made("r", "old")])))
    await db.write(lambda tx: tx.change_shared("a", "u", Change({"app:old": 1})))
    before = await db.read(everything)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(fail)
        for n in range(company):
            nursery.start_soon(db.write, lambda tx, n=n: tx.put_run(row(f"other {n}")))
            nursery.start_soon(fail)
    assert await db.read(everything) == before
    assert await db.read(lambda tx: list(tx.runs(Query(session_id="s")))) == db.heard
    assert len(db.heard) == 1 + company


async def test_jobs_are_serial_and_the_watcher_hears_them_in_order(db):
    def count(tx):
        tx.put_run(row("r", last_seq=(tx.run("r") or row("r")).last_seq + 1))

    async with trio.open_nursery() as nursery:
        for _ in range(200):
            nursery.start_soon(db.write, count)
    assert [r.last_seq for r in db.heard] == list(range(1, 201))


async def test_a_cancel_does_not_hide_a_commit(db):
    with trio.CancelScope() as scope:
        scope.cancel()
        answer = await db.write(lambda tx: tx.put_run(row("r")) or "stored")
    assert (answer, await db.read(lambda tx: tx.run("r"))) == ("stored", row("r"))


async def test_a_claim_lives_until_it_is_dropped(db):
    claim = db.store._new_claim()
    assert await db.write(lambda tx: tx.is_alive(claim))
    db.store._drop_claim(claim)
    assert not await db.read(lambda tx: tx.is_alive(claim))
    assert not await db.read(lambda tx: tx.is_alive("somebody.else"))
