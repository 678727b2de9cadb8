"""A follower in another process gets what is never stored.

Two store objects share nothing but the database, so they stand for two processes.
"""

import contextlib
import errno
import itertools
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tests.support.basics import finish, scripted
from tests.support.servers.pgbouncer import pooled
from tests.support.servers.postgres import sql
from tests.support.streams import Reading, Writer, check_deltas
from trioagent import (
    Agent,
    AgentTool,
    ArgumentsDelta,
    CallStream,
    Handover,
    LeaseLost,
    Parallel,
    Reasoning,
    ReasoningDelta,
    RunEnded,
    Runner,
    TextDelta,
    ToolCall,
    ToolContext,
    ToolUpdate,
)
from trioagent.engine import _mirror, _relay
from trioagent.runner import _store_cursor
from trioagent.stores._datagrams import Transport
from trioagent.stores.postgres import _datagrams
from trioagent.stores.sql._schema import DATAGRAMS
from trioagent.testing import call

SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("postgres", "pooler", "mixed")]
everywhere = pytest.mark.parametrize("places", ["sqlite", *SLOW], indirect=True)


@pytest.fixture
def places(request, tmp_path):
    """How the owner reaches the store, and how the follower does."""
    kind = getattr(request, "param", "sqlite")
    if kind == "sqlite":
        yield (tmp_path / ("a long name " * 12) / "runs.db",) * 2
    elif kind == "postgres":
        yield (request.getfixturevalue("url"),) * 2
    else:
        url = request.getfixturevalue("url")
        with pooled(request.getfixturevalue("cluster"), url, default_pool_size=3) as through:
            yield through if kind == "pooler" else url, through


@contextlib.asynccontextmanager
async def two(agent, places):
    async with Runner(agent, store=places[0]) as owner, Runner(agent, store=places[1]) as other:
        yield owner, other


@pytest.fixture
def datagrams(monkeypatch):
    """Each datagram that is sent. Those for which `lose` says so do not arrive."""

    class Sent(list):
        def lose(self, text):
            return False

    def split(self, text, size):
        sent.append(text)
        return [] if sent.lose(text) else real(self, text, size)

    sent, real = Sent(), Transport._split
    monkeypatch.setattr(Transport, "_split", split)
    return sent


@everywhere
async def test_a_late_follower_gets_the_reply_from_its_beginning_and_then_as_it_grows(places):
    async def work(ctx: ToolContext, city: str):
        ctx.emit({"at": city})
        await updated.wait()

    model, updated = Writer(), trio.Event()
    long = "\0é\n'\\" * 40_000  # It takes several datagrams, and each of those many parts.
    async with two(Agent("agent", model=model, tools=[work]), places) as (owner, other):
        async with owner.start("go") as run:
            await model.say(Reasoning("Hm."), "It ", *[long[:20_000]] * 10)
            reading = Reading(other.events(run.id, deltas=True, arguments=True))
            await reading.has("It " + long)
            await reading.has("Hm.", ReasoningDelta)
            await model.say("is \ud83d")
            await reading.has(f"It {long}is ")
            await model.say("\ude00")
            await reading.has(f"It {long}is 😀")
            stream = CallStream(model.emit, "work")
            stream.write('{ "city":"Os')
            await reading.has('{ "city":"Os', ArgumentsDelta)
            await model.finish(calls=[ToolCall(id=stream.id, name="work", args={"city": "Oslo"})])
            update = await reading.until(lambda event: isinstance(event, ToolUpdate))
            assert (update.call_id, update.value) == (stream.id, {"at": "Oslo"})
            updated.set()
            await model.say("Done")
            await reading.has(f"It {long}is 😀Done")
            await model.finish(".")
            events = await reading.rest()
    assert check_deltas(events, arguments=True) == [f"It {long}is 😀", "Done."]
    assert [event.seq for event in events if event.seq] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("places", ["sqlite", SLOW[0]], indirect=True)
async def test_parallel_branches_of_a_nested_run_stream_side_by_side(places):
    left, right = Writer(), Writer()
    team = Parallel("team", [Agent("left", model=left), Agent("right", model=right)])
    boss = scripted(call("team", request="go"), "done", tools=[AgentTool(team)])
    async with two(boss, places) as (owner, other), owner.start("go") as run:
        reading = Reading(other.events(run.id, deltas=True, nested=True))
        await left.say("L1")
        await right.say("R1")
        await reading.has("L1", author="left")
        await reading.has("R1", author="right")
        await left.finish("L2")
        await right.say("R2")
        await reading.has("R1R2", author="right")
        await right.finish()
        events = await reading.rest()
    assert sorted(check_deltas(events)) == ["", "L1L2", "R1R2", "done"]


async def test_a_run_that_is_picked_up_streams_from_its_new_owner(places):
    model = Writer()
    async with two(Agent("agent", model=model), places) as (owner, other):
        async with owner.start("go") as run:
            await model.say("One")
            reading = Reading(owner.events(run.id, deltas=True))
            await reading.has("One")
            run.stop(Handover())
            await reading.rest()
        async with other.resume(run.id):
            await model.say("Two")
            await reading.has("OneTwo")
            await model.finish()
            assert check_deltas(await reading.rest()) == ["One", "Two"]


async def test_lost_datagrams_leave_no_gap_and_double_nothing(places, datagrams, monkeypatch):
    monkeypatch.setattr(_relay, "_ASK_EVERY", 0.05)
    model, numbers = Writer(), itertools.count()
    datagrams.lose = lambda text: text.startswith('["changes') and next(numbers) % 3 == 1
    async with two(Agent("agent", model=model), places) as (owner, other):
        async with owner.start("go") as run:
            reading = Reading(other.events(run.id, deltas=True))
            for text in ("a", "ab", "abc"):
                await model.say(text[-1])
                await reading.has(text)
            datagrams.lose = lambda text: True
            await model.finish("d")
            assert check_deltas(await reading.rest()) == ["abcd"]
    assert next(numbers) > 3


async def test_nothing_is_sent_unless_another_process_asks_for_deltas(places, datagrams):
    model = Writer()
    async with two(Agent("agent", model=model), places) as (owner, other):
        async with owner.start("go") as run:
            here, there = Reading(owner.events(run.id, deltas=True)), Reading(other.events(run.id))
            await model.say("a")
            await there.until(lambda event: event.seq == 1)
            await here.has("a")
            await model.finish()
            assert [event.seq for event in await there.rest()] == [1, 2, 3]
        assert list(places[0].parent.glob("*-pipes")) == []
    assert datagrams == []


async def test_many_followers_in_a_process_are_sent_each_piece_once(places, datagrams):
    model = Writer()
    async with two(Agent("agent", model=model), places) as (owner, other):
        async with owner.start("go") as run:
            crowd = [Reading(other.events(run.id, deltas=True)) for _ in range(30)]
            for text in ("<one>", "<one><two>"):
                await model.say(text[-5:])
                for reading in crowd:
                    await reading.has(text)
    assert [sum(text.count(piece) for text in datagrams) for piece in ("<one>", "<two>")] == [1, 1]


async def test_a_follower_that_vanishes_is_forgotten_and_one_that_returns_goes_on(
    places, monkeypatch
):
    monkeypatch.setattr(_relay, "_SEND_FOR", 0.2)
    monkeypatch.setattr(_relay, "_ASK_EVERY", 0.05)
    model = Writer()
    async with two(Agent("agent", model=model), places) as (owner, other):
        async with owner.start("go") as run:
            reading = Reading(other.events(run.id, deltas=True))
            await model.say("a")
            await reading.has("a")
            with trio.fail_after(60):
                while owner._keeper().relay._subscriptions:  # noqa: ASYNC110
                    await trio.sleep(0.02)
            await model.say("b")
            await reading.has("ab")
    assert [path.name for path in places[0].parent.glob("*-pipes")] == []


async def test_a_store_with_no_room_for_pipes_still_gives_whole_messages(places, caplog):
    places[0].parent.mkdir()
    places[0].with_name("runs.db-pipes").write_text("in the way")
    model = Writer()
    async with two(Agent("agent", model=model), places) as (owner, other):
        async with owner.start("go") as run:
            reading = Reading(other.events(run.id, deltas=True))
            await reading.until(lambda event: event.seq == 1)
            await model.finish("a", "b")
            assert check_deltas(await reading.rest()) == ["ab"]
    assert "only in whole messages" in caplog.text


async def test_a_pipe_that_could_not_be_made_is_tried_again(places, monkeypatch, caplog):
    def mkfifo(*arguments):
        if next(tries) < 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(*arguments)

    tries, real = itertools.count(), os.mkfifo
    monkeypatch.setattr(os, "mkfifo", mkfifo)
    monkeypatch.setattr(_relay, "_ASK_EVERY", 0.05)
    model = Writer()
    async with two(Agent("agent", model=model), places) as (owner, other):
        async with owner.start("go") as run:
            await model.say("a")
            await Reading(other.events(run.id, deltas=True)).has("a")
    assert caplog.text.count("only in whole messages") == 1


async def test_a_system_without_pipes_gives_whole_messages(places, monkeypatch):
    monkeypatch.delattr(os, "mkfifo")
    model = Writer()
    async with two(Agent("agent", model=model), places) as (owner, other):
        async with owner.start("go") as run:
            reading = Reading(other.events(run.id, deltas=True))
            await reading.until(lambda event: event.seq == 1)
            await model.finish("a", "b")
            assert check_deltas(await reading.rest()) == ["ab"]


async def test_only_its_maker_reads_a_pipe_and_what_the_dead_have_left_is_removed(places):
    folder = places[0].with_name("runs.db-pipes")
    folder.mkdir(parents=True)
    for name in ("dead", "dead.new"):
        os.mkfifo(folder / name)
    (folder / "dead.wanted").touch()
    model = Writer()
    async with two(Agent("agent", model=model), places) as (owner, other):
        places[0].chmod(0o644)
        async with owner.start("go") as run:
            await model.say("a")
            await Reading(other.events(run.id, deltas=True)).has("a")
            pipes = [path for path in folder.iterdir() if path.is_fifo()]
            assert [stat.S_IMODE(path.stat().st_mode) for path in pipes] == [0o600] * 2
    assert not folder.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
async def test_what_root_makes_belongs_to_the_user_of_the_database(places):
    model, folder = Writer(), places[0].with_name("runs.db-pipes")
    async with two(Agent("agent", model=model), places) as (owner, other):
        os.chown(places[0], 4321, 4321)
        async with owner.start("go") as run:
            await model.say("a")
            await Reading(other.events(run.id, deltas=True)).has("a")
            made = [folder, *(path for path in folder.iterdir() if path.is_fifo())]
            assert [path.stat().st_uid for path in made] == [4321] * 3


async def test_an_error_in_sending_deltas_does_not_reach_the_run(places, monkeypatch, caplog):
    def fail(*arguments, **options):
        has_failed.set()
        raise MemoryError

    model, has_failed = Writer(), trio.Event()
    monkeypatch.setattr(_mirror.Feed, "next_datagram", fail)
    async with two(Agent("agent", model=model), places) as (owner, other):
        async with owner.start("go") as run, trio.open_nursery() as nursery:
            reading = Reading(other.events(run.id, deltas=True))
            nursery.start_soon(reading.rest)
            with trio.fail_after(60):
                await has_failed.wait()
            await model.finish("a")
    assert (run.record.status, check_deltas(reading.seen)) == ("completed", ["a"])
    assert "could not be sent" in caplog.text


async def test_an_owner_that_was_only_thought_dead_goes_on_from_the_same_word(places, monkeypatch):
    model = Writer()
    async with two(Agent("agent", model=model), places) as (owner, other):
        async with owner.start("go") as run:
            reading = Reading(other.events(run.id, deltas=True))
            for text in ("a", "ab"):
                await model.say(text[-1])
                await reading.has(text)
            with monkeypatch.context() as patch:
                patch.setattr(_store_cursor, "is_owned", lambda tx, row: False)
                await reading.rest()
            await model.say("c")
            await reading.has("abc")
            await model.finish("d")
            assert check_deltas(await reading.rest()) == ["abcd"]


HANGS_UP = """
import os, signal, sys, trio
from pathlib import Path
from trioagent.stores.sqlite._pipes import PipeTransport

async def main(database):
    transport, pipe = PipeTransport(database, print), Path(f"{database}-pipes/follower")
    database.touch()
    pipe.parent.mkdir()
    os.mkfifo(pipe)
    fd = os.open(pipe, os.O_RDWR)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(transport.send, "follower", "x" * 2_000_000)
        await trio.lowlevel.wait_readable(fd)
        os.close(fd)
    transport.close()

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
trio.run(main, Path(sys.argv[1]))
"""


@pytest.mark.slow
def test_a_follower_that_dies_does_not_kill_an_owner_that_takes_sigpipe(tmp_path):
    assert subprocess.run([sys.executable, "-c", HANGS_UP, tmp_path / "db"]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("places", ["postgres"], indirect=True)
async def test_deltas_leave_the_queue_of_notices_to_the_commits(places, monkeypatch):
    """A listener that has stopped reading keeps every later notice in the server's queue."""
    import psycopg

    async def pages_in_the_queue():
        [(usage,)] = await trio.to_thread.run_sync(sql, url, "SELECT pg_notification_queue_usage()")
        return usage * 2**20

    def split(self, text, size):
        if "The end." in text:
            has_sent_all.set()
        return real(self, text, size)

    model, url, has_sent_all, real = Writer(), places[0], trio.Event(), Transport._split
    monkeypatch.setattr(Transport, "_split", split)
    monkeypatch.setattr(_datagrams, "_MOST_OF_THE_QUEUE", 4 / 2**20)
    pieces = [f"{number:>7999}" for number in range(100)] + ["The end."]
    with psycopg.connect(url, autocommit=True) as stuck:
        stuck.execute("LISTEN anything")
        stuck.execute("BEGIN")
        async with two(Agent("agent", model=model), places) as (owner, other):
            async with owner.start("go") as run, trio.open_nursery() as nursery:
                reading = Reading(other.events(run.id, deltas=True))
                nursery.start_soon(reading.rest)
                await model.say(*pieces)
                with trio.fail_after(60):
                    await has_sent_all.wait()
                await model.finish()
        assert await pages_in_the_queue() < 50
    assert check_deltas(reading.seen) == ["".join(pieces)]


@pytest.mark.slow
async def test_the_deltas_of_a_killed_owner_are_voided(tmp_path):
    command = [sys.executable, "-m", "tests.support.workers.talker", tmp_path / "db"]
    root = Path(__file__).parents[2]
    async with Runner(scripted("It is sunny."), store=tmp_path / "db") as runner:
        with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE) as process:
            try:
                assert await trio.to_thread.run_sync(process.stdout.readline) == b"started\n"
                reading = Reading(runner.events("r", deltas=True))
                await reading.has("It is rain")
            finally:
                process.kill()
        assert check_deltas(await reading.rest()) == []
        await finish(runner, "r")
        void = await reading.until(lambda event: not isinstance(event, TextDelta))
        assert (type(void), void.reason) == (RunEnded, LeaseLost())
        assert check_deltas(await reading.rest()) == ["It is sunny."]
    assert not (tmp_path / "db-pipes").exists()


@pytest.mark.slow
@pytest.mark.parametrize("places", ["pooler"], indirect=True)
async def test_datagrams_behind_a_pooler_leave_nothing_in_the_table(places, monkeypatch):
    async def until_empty():
        with trio.fail_after(60):
            while await trio.to_thread.run_sync(sql, url, select):  # noqa: ASYNC110
                await trio.sleep(0.05)

    select = "SELECT * FROM trioagent.shared_state"
    monkeypatch.setattr(_datagrams, "_STALE_AFTER", 1)
    model, url = Writer(), places[0]
    async with Runner(Agent("agent", model=model), store=url) as owner:
        async with owner.start("go") as run:
            async with Runner(None, store=url) as other:
                await model.say("a")
                await Reading(other.events(run.id, deltas=True)).has("a")
            await model.finish("for a follower that has gone")
            await run.wait()
        await until_empty()
        left = f"INSERT INTO trioagent.shared_state VALUES ('', '{DATAGRAMS}', 'gone 5 0', 'text')"
        await trio.to_thread.run_sync(sql, url, left)
        await owner.delete_session(run.record.session_id)
        await until_empty()
