"""A turn that starts from a checkpoint sees what a fold of the whole session would give.

The same story is played twice: with checkpoints, and by code that has none. All that the models are
shown must agree, and so must the state.
"""

import contextlib
import hashlib
import importlib.util
import itertools
import math
import sqlite3
import sys
import tempfile
from pathlib import Path
from unittest import mock

import attrs
import pytest
import trio
from hypothesis import example, given, settings
from hypothesis import strategies as st

import trioagent
from tests.stores.test_postgres_replicas import release  # noqa: F401
from tests.support.basics import finish, scripted
from trioagent import (
    Compaction,
    Rollback,
    Runner,
    Session,
    SQLiteStore,
    StoreError,
    Text,
    UserMessage,
)
from trioagent.engine import _journal
from trioagent.records import _checkpoint
from trioagent.testing import ScriptedModel, call

MESSAGES = "plain", "set", "remove", "stream", "transfer", "parallel", "abort", "cut off", "resume"
OTHERS = "leave", "replace", "overtake", "come back", "roll back", "update", "import", "fork"


class Story:
    """One session, and what its models have been shown. `package` is either version's."""

    def __init__(self, store):
        self.store, self.session, self.seen, self.overtaken = store, "s", [], []
        self.number = 0

    async def play(self, package, act, key, *, can_fork):
        self.number += 1
        self.package, self.act, self.key = package, act, key
        self.stalled, self.go_on = trio.Event(), trio.Event()
        handler = self.on_abort
        async with package.Runner(self.agent(), store=self.store, app="a", on_abort=handler) as r:
            self.runner = r
            await (self.fork(can_fork) if act == "fork" else self.do(act))
            state = (await r.session(self.session)).state
            self.seen.append((self.number, "", repr(state)))
        return state

    async def do(self, act):
        package, runner, text = self.package, self.runner, f"message {self.number}"
        if act in ("abort", "cut off", "resume", "leave", "replace", "overtake"):
            async with runner.start(text, session=self.session) as run:
                await self.stalled.wait()
                await self.interfere(run)
            if act == "resume":
                self.go_on.set()
                assert (await finish(runner, run.id)).status == "completed"
        elif act == "come back":
            if self.overtaken:
                assert (await finish(runner, self.overtaken.pop(0))).status == "completed"
        elif act == "roll back":
            for run_id in (await self.run_ids())[-1:]:
                await runner.stop(run_id, package.Rollback())
        elif act == "update":
            with contextlib.suppress(package.SessionBusy):
                await runner.update_session(self.session, state={self.key: [self.number]})
        elif act == "import":
            old, self.overtaken = await runner.session(self.session), []
            events = [attrs.evolve(e, run_id=f"{e.run_id}+") for e in old.events]
            self.session += "+"
            await runner.import_session(attrs.evolve(old, id=self.session, events=tuple(events)))
        else:
            assert (await runner.run(text, session=self.session)).status == "completed"

    async def interfere(self, run):
        if self.act in ("abort", "cut off"):
            run.stop(self.package.Abort())
        elif self.act == "replace":
            self.act = "plain"
            await self.runner.run("instead", session=self.session, busy="rollback")
        elif self.act == "overtake":
            state = {self.key: "late"}
            late = self.runner.start("late", session=self.session, busy="queue", state=state)
            async with late as queued:
                self.overtaken.append(queued.id)
            self.go_on.set()
            await run.wait()

    async def fork(self, can_fork):
        """Go on from the last run but one, in a fork or else after a rollback."""
        if len(run_ids := await self.run_ids()) < 2:
            return
        if can_fork:
            self.session = (await self.runner.fork(self.session, at=run_ids[-2])).id
        else:
            await self.runner.stop(run_ids[-1], self.package.Rollback())
            for run_id in self.overtaken:
                await self.runner.stop(run_id, self.package.Abort())
        self.overtaken = []

    async def run_ids(self):
        events = (await self.runner.session(self.session)).events
        return list(dict.fromkeys(event.run_id for event in events))

    def on_abort(self, state, ctx):
        self.seen.append((self.number, "handler", repr(state)))
        return {"aborts": state.get("aborts", 0) + 1}

    def agent(self):
        package = self.package

        async def change(ctx: package.ToolContext):
            if self.act == "remove":
                ctx.state.pop(self.key, None)
            elif self.act == "transfer":
                ctx.transfer("helper" if ctx.agent == "main" else "main")
            else:
                ctx.state[self.key] = self.number % 3 or {"by": ctx.agent, "at": self.number}

        async def stall():
            self.stalled.set()
            await self.go_on.wait()

        options = {
            "model": self,
            "instruction": lambda ctx: repr(dict(ctx.state)),
            "tools": [change, stall, package.tool(stall, name="stream", background=True)],
            "compaction": package.Compaction(after_tokens=55_000, keep=2, instruction="sum up"),
        }
        if self.act == "parallel":
            return package.Parallel("both", [package.Agent(name, **options) for name in "xy"])
        return package.Agent("main", sub_agents=[package.Agent("helper", **options)], **options)

    async def generate(self, request, emit):
        package, shown = self.package, repr(list(map(describe, request.messages)))
        self.seen.append((self.number, request.agent, f"{request.instruction} {shown}"))
        call, parts = package.testing.call, [package.Text(f"answer {self.number}")]
        is_first = type(request.messages[-1]).__name__ == "UserMessage"
        if request.instruction == "sum up":
            parts = [package.Text(hashlib.sha256(shown.encode()).hexdigest()[:8])]
        elif self.act == "cut off":
            emit(package.Text("half"))
            self.stalled.set()
            await trio.sleep_forever()
        elif self.act in ("set", "remove", "transfer", "parallel") and is_first:
            parts = [call("change")]
        elif self.act in ("abort", "resume", "leave", "replace", "overtake") and is_first:
            parts = [call("stall")]
        elif self.act == "stream" and request.step < 2:
            parts = [[call("stream"), call("stop_streaming", function_name="stream")][request.step]]
        # The steps are coarse, as the release does not count the messages since the last reply.
        usage = package.Usage(input_tokens=10_000 * len(request.messages))
        return package.ModelReply(parts, usage=usage)


def describe(message):
    said = [getattr(message, name, None) for name in ("text", "value", "error_code", "replaces")]
    return type(message).__name__, message.author, message.branch, *said


def stories(longest):
    act = st.sampled_from(MESSAGES + OTHERS + ("roll back", "set"))
    step = st.tuples(act, st.sampled_from(["a", "b", "c"]), st.booleans())
    return st.lists(step, min_size=longest // 2, max_size=longest)


def story(*acts):
    return [(act.rstrip("*"), "abc"[at % 3], act.endswith("*")) for at, act in enumerate(acts)]


def compare(steps, least_saving, store, other):
    """Play a story on `store`, with `other` taking the marked steps, and by `other` alone."""

    async def main():
        ours, theirs = Story(store), Story(other.MemoryStore())
        for act, key, is_by_other in [*steps, ("plain", "a", False)]:
            with mock.patch.object(_checkpoint, "_LEAST_SAVING", math.inf):
                expected = await theirs.play(other, act, key, can_fork=False)
            is_by_other &= act != "fork"
            saving = math.inf if is_by_other else least_saving
            with mock.patch.object(_checkpoint, "_LEAST_SAVING", saving):
                await ours.play(other if is_by_other else trioagent, act, key, can_fork=True)
            # The branches of a `Parallel` ask in any order.
            assert sorted(ours.seen) == sorted(theirs.seen)
            async with Runner(None, store=store, app="a") as reader:
                assert repr(await reader.states([ours.session])) == repr({ours.session: expected})

    trio.run(main)


SAVINGS = st.sampled_from([-math.inf, 0])
LATE_TURN = story("set", "overtake", *["plain"] * 5, "come back", "set", "roll back", "roll back")


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 50)
@given(stories(14), SAVINGS)
@example(LATE_TURN, -math.inf)
@example(story("stream", "transfer", "set", "set", "remove", "fork", "parallel"), -math.inf)
def test_checkpoints_change_nothing(steps, least_saving):
    compare(steps, least_saving, trioagent.MemoryStore(), trioagent)


@pytest.fixture(scope="module")
def released(release):  # noqa: F811
    """Version 0.1.0, imported under another name."""
    spec = importlib.util.spec_from_file_location("released", release / "trioagent/__init__.py")
    sys.modules["released"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    importlib.import_module("released.testing")
    yield package
    for name in [name for name in sys.modules if name.partition(".")[0] == "released"]:
        del sys.modules[name]


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 25)
@given(steps=stories(24), least_saving=SAVINGS)
@example(steps=story("overtake", *["set"] * 5, "come back*", "set", "roll back*"), least_saving=-99)
@example(steps=story("set", "set", "set", "roll back*", "roll back*", "set*"), least_saving=-99)
def test_checkpoints_change_nothing_beside_the_released_version(released, steps, least_saving):
    with tempfile.TemporaryDirectory() as folder:
        compare(steps, least_saving, Path(folder, "runs.db"), released)


async def test_a_checkpoint_knows_which_agent_has_the_conversation(monkeypatch):
    monkeypatch.setattr(_checkpoint, "_LEAST_SAVING", -math.inf)
    helper = scripted("from the helper", name="helper")
    agent = scripted(call("transfer_to_agent", agent_name="helper"), sub_agents=[helper])
    async with Runner(agent) as runner:
        await runner.run("go", session="s")
        # The run that holds the checkpoint takes no step, so nothing after it names the agent.
        events = (await runner.session("s")).events
        last = UserMessage(run_id="last", author="user", parts=(Text("unanswered"),))
        copies = (*(attrs.evolve(event, run_id="first") for event in events), last)
        await runner.import_session(Session(id="t", app="agent", user="u", events=copies, state={}))
        assert (await runner.run("go on", session="t", user="u")).text == "from the helper"
    assert len(agent.model.requests) == 1


async def test_no_text_lives_on_in_a_checkpoint(tmp_path):
    compaction = Compaction(after_messages=4, keep=2, model=ScriptedModel(["secret summary"]))
    path, numbers = tmp_path / "runs.db", itertools.count()

    def checkpoints():
        with contextlib.closing(sqlite3.connect(path)) as db:
            return db.execute("SELECT id, data FROM runs WHERE data LIKE '%messages%'").fetchall()

    async with Runner(scripted("ok", compaction=compaction), store=path) as runner:
        while not checkpoints() and next(numbers) < 40:
            last = await runner.run("secret", session="s", state={"secret key": "secret value"})
        [(holder, row)] = checkpoints()
        assert holder == last.id
        assert "secret" not in row
        await runner.stop(last.id, Rollback())
        assert checkpoints() == []


async def test_a_run_whose_history_cannot_be_read_is_handed_over(tmp_path, monkeypatch):
    def away(tx, row):
        raise StoreError("the store is away")

    agent = scripted("ok")
    async with Runner(agent, store=SQLiteStore(tmp_path / "runs.db")) as runner:
        await runner.run("one", session="s")
        with monkeypatch.context() as outage:
            outage.setattr(_journal, "read_past_before", away)
            with pytest.raises(StoreError, match="away"):
                await runner.run("two", session="s", run_id="r")
        assert [record.status for record in await runner.recover()] == ["completed"]
    assert [[m.text for m in each.messages] for each in agent.model.requests] == [
        ["one"],
        ["one", "ok", "two"],
    ]


@pytest.mark.parametrize(("data", "words"), [("{", "damaged"), ('{"type": "New"}', "upgrade")])
async def test_a_run_whose_history_nobody_can_read_fails(tmp_path, data, words):
    async with Runner(scripted("ok"), store=tmp_path / "runs.db") as runner:
        await runner.run("one", session="s")
        with contextlib.closing(sqlite3.connect(tmp_path / "runs.db")) as db, db:
            db.execute("UPDATE events SET data = ? WHERE seq = 2", [data])
        for _ in range(2):
            with pytest.raises(StoreError, match=words):
                await runner.run("two", session="s")
        assert await runner.recover() == []
        assert [each.status for each in await runner.runs()] == ["completed", "aborted", "failed"]


async def test_a_message_that_is_sent_before_the_history_is_read_keeps_its_place(store):
    agent = scripted("ok")
    async with Runner(agent, store=store) as runner:
        await runner.run("one", session="s")
        async with runner.start("two", session="s") as run:
            await run.send("three")
            await run.wait()
    texts = [message.text for message in agent.model.requests[-1].messages]
    assert (texts[:3], texts[-1]) == (["one", "ok", "two"], "three")
