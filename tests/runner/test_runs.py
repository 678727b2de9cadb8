"""Starting, resuming, reading and listing runs."""

import functools
import math

import pytest
import trio

from tests.support.basics import Gate, Stalling, finish, gist, results, scripted, stop_in, until
from trioagent import (
    Abort,
    Agent,
    Detach,
    File,
    Handover,
    Image,
    ModelCallLimit,
    ModelError,
    ModelMessage,
    ModelReply,
    Reasoning,
    ReasoningDelta,
    RunBusy,
    RunConflict,
    RunEnded,
    RunIncompatible,
    Runner,
    RunnerClosed,
    RunNotFound,
    SessionBusy,
    StoreError,
    Text,
    TextDelta,
    ToolContext,
    ToolResult,
    Usage,
    UserMessage,
    tool,
)
from trioagent.testing import ScriptedModel, call


async def echo(text: str):
    return text


async def test_a_whole_run(store):
    agent = scripted(call("echo", text="hi"), "It said hi.", tools=[echo], instruction="Be {x}.")
    async with Runner(agent, store=store) as runner:
        async with runner.start("go", session="s", user="ann") as run:
            events = [event async for event in run if not isinstance(event, TextDelta)]
        record = await runner.get(run.id)
        assert [event async for event in runner.events(run.id)] == events
        assert [event async for event in runner.events(run.id, after=3)] == events[3:]
        assert list((await runner.session("s", user="ann")).events) == events
        assert (await runner.session("s")).events == ()
    assert record == run.record
    assert [(type(e), e.seq, e.author) for e in events] == [
        (UserMessage, 1, "user"),
        (ModelMessage, 2, "agent"),
        (ToolResult, 3, "agent"),
        (ModelMessage, 4, "agent"),
        (RunEnded, 5, "agent"),
    ]
    assert (record.status, record.text, record.output) == ("completed", *["It said hi."] * 2)
    assert (record.app, record.user, record.session_id) == ("agent", "ann", "s")
    assert record.usage == Usage(model_calls=2)
    assert record.created_at <= record.updated_at
    assert agent.model.requests[0].instruction == "Be {x}."
    assert [len(request.messages) for request in agent.model.requests] == [1, 3]


async def test_every_reader_gets_everything_however_late(store):
    async def read(run):
        text, stored = "", []
        async for event in run:
            if isinstance(event, TextDelta):
                text += event.text
            else:
                stored.append(event)
        seen.append((text, stored))

    seen = []
    agent = scripted(["Let me see. ", call("echo", text="x")], "It is x.", tools=[echo])
    async with Runner(agent, store=store) as runner:
        async with runner.start("go") as run, trio.open_nursery() as nursery:
            nursery.start_soon(read, run)
            await until(run, ToolResult)
            nursery.start_soon(read, run)
        await read(run)
    assert seen[0][0] == "Let me see. It is x."
    assert seen == [seen[0]] * 3


async def test_a_slow_reader_gets_deltas_merged():
    model = Stalling(Reasoning("hm"), Reasoning("m"), "a", "b", "c")
    async with Runner(Agent("a", model=model)) as runner, runner.start("go") as run:
        await model.stalled.wait()
        reader = aiter(run)
        events = [await anext(reader) for _ in range(3)]
    assert [(type(e), e.text, e.seq) for e in events[1:]] == [
        (ReasoningDelta, "hmm", None),
        (TextDelta, "abc", None),
    ]


async def test_following_a_run_of_another_runner(store, gate, agent):
    async with Runner(agent, store=store) as owner, Runner(None, store=store) as other:
        async with owner.start("go") as run:
            await gate.entered()
            assert (await other.get(run.id)).receipts[0].status == "running"
            seqs = []
            async for event in other.events(run.id):
                seqs.append(event.seq)
                gate.open()
    assert seqs == [1, 2, 3, 4, 5]


async def test_images_and_files_reach_the_model_also_after_a_resume(store):
    parts = [Text("a"), Image(b"\x89\0"), Image(url="https://a.example/i"), File(b"%", name="é")]
    agent = scripted("seen")
    async with Runner(agent, store=store) as runner:
        async with runner.start(["a", *parts[1:]]) as run:
            run.stop(Detach())
        await finish(runner, run.id)
    assert list(agent.model.requests[0].messages[0].parts) == parts


async def test_a_retried_start_runs_nothing_twice(store, gate, agent):
    async with Runner(agent, store=store) as runner:
        await stop_in(runner, gate, Detach(), run_id="r", session="s", state={"n": 1})
        gate.open()
        first = await runner.run("go", run_id="r", state={"n": 2})
        assert await runner.run("go", run_id="r", session="s") == first
        assert (await runner.session("s")).state == {"n": 1}
        for message, options in [("no", {}), ("go", {"user": "x"}), ("go", {"session": "x"})]:
            with pytest.raises(RunConflict, match="exists with another"):
                await runner.run(message, run_id="r", **options)
    assert (first.status, len(agent.model.requests)) == ("completed", 2)


async def test_of_two_starts_with_one_id_only_one_runs(store, gate, agent):
    async def start():
        try:
            await runner.run("go", run_id="r")
        except RunBusy:
            gate.open()

    async with Runner(agent, store=store) as runner, trio.open_nursery() as nursery:
        nursery.start_soon(start)
        nursery.start_soon(start)
    assert len(gate.attempts) == 1


async def test_a_live_run_is_busy_and_so_is_its_session(store, gate, agent):
    async with Runner(agent, store=store) as runner, runner.start("go", session="s") as run:
        with pytest.raises(RunBusy):
            await finish(runner, run.id)
        with pytest.raises(SessionBusy) as caught:
            await runner.run("me too", session="s")
        assert caught.value.run_id == run.id
        gate.open()
        assert (await runner.run("mine", session="s", user="other")).status == "completed"
        assert len(await runner.runs(session="s")) == 2


async def test_a_new_message_aborts_a_detached_run(store, gate, agent):
    async with Runner(agent, store=store) as runner:
        first = await stop_in(runner, gate, Detach(), session="s")
        gate.open()
        await runner.run("never mind", session="s")
        assert (await runner.get(first.id)).status == "aborted"


async def test_a_handover_keeps_its_session_busy_for_one_lease(autojump_clock, gate, agent):
    async with Runner(agent, lease=30) as runner:
        await stop_in(runner, gate, Handover(), session="s")
        gate.open()
        await trio.sleep(29)
        with pytest.raises(SessionBusy, match="another worker"):
            await runner.run("hello?", session="s")
        await trio.sleep(2)
        await runner.run("hello?", session="s")
        assert [record.status for record in await runner.runs()] == ["aborted", "completed"]


async def test_an_unknown_run(store):
    async with Runner(scripted(), store=store) as runner:
        for ask in (
            lambda: runner.get("nope"),
            lambda: runner.stop("nope", Abort()),
            lambda: finish(runner, "nope"),
            lambda: anext(runner.events("nope")),
        ):
            with pytest.raises(RunNotFound, match="no run 'nope'"):
                await ask()


class Flaky:
    def __init__(self, error):
        self.error = error

    async def generate(self, request, emit):
        if self.error:
            emit(Text("half"))
            raise self.error
        return ModelReply([Text("whole")], usage=Usage(input_tokens=3, output_tokens=0))


@pytest.mark.parametrize("error", [ModelError, OSError])
async def test_a_failure_is_stored_raised_and_resumable(store, error):
    model = Flaky(error("down"))
    async with Runner(Agent("a", model=model), store=store) as runner:
        async with runner.start("go") as run:
            with pytest.raises(ModelError, match="down") as caught:
                await run.wait()
        record = await runner.get(caught.value.run_id)
        assert (record.status, record.text, record.reason) == ("failed", "half", None)
        assert "down" in record.error
        model.error = None
        record = await finish(runner, run.id)
    assert (record.status, record.text, record.error) == ("completed", "whole", None)
    assert record.usage == Usage(input_tokens=3, output_tokens=0, model_calls=2)


async def test_a_failure_spares_the_body_and_is_raised_by_the_exit():
    body = []
    async with Runner(Agent("a", model=Flaky(ModelError("down")))) as runner:
        with pytest.raises(ModelError):
            async with runner.start("go") as run:
                body.append((await until(run, RunEnded)).status)
                await trio.testing.wait_all_tasks_blocked()
                body.append("went on")
    assert body == ["failed", "went on"]


async def test_the_model_call_limit_counts_across_resumes(store, gate):
    agent = scripted(*[call("gate")] * 3, "done", tools=[gate.tool])
    async with Runner(agent, store=store, max_model_calls=3) as runner:
        run_id = (await stop_in(runner, gate, Detach())).id
        gate.open()
        with pytest.raises(ModelCallLimit, match="raise max_model_calls"):
            await finish(runner, run_id)
    assert len(agent.model.requests) == 3
    async with Runner(agent, store=store, max_model_calls=4) as runner:
        assert (await finish(runner, run_id)).text == "done"


async def needs_more(new_argument: int): ...


@pytest.mark.parametrize(
    "changed",
    [
        scripted(),
        scripted(tools=[tool(needs_more, name="gate")]),
        scripted(name="renamed", tools=[Gate().tool]),
    ],
)
async def test_changed_code_cannot_resume_but_can_abort(store, gate, agent, changed):
    async with Runner(agent, store=store) as runner:
        record = await stop_in(runner, gate, Detach())
    async with Runner(changed, store=store) as runner:
        with pytest.raises(RunIncompatible, match="or abort it"):
            await finish(runner, record.id)
        assert await runner.get(record.id) == record
        assert (await runner.stop(record.id, Abort())).status == "aborted"


async def test_deps_are_given_or_made_and_never_stored(tmp_path):
    async def use(ctx: ToolContext):
        seen.append(ctx.deps)
        run.stop(Detach())
        await trio.sleep_forever()

    async def make_deps(record):
        return f"s3cret of {record.user}"

    seen = []
    agent = scripted(call("use"), tools=[use])
    async with Runner(agent, store=tmp_path / "runs.db", make_deps=make_deps) as runner:
        async with runner.start("go", user="ann", deps="s3cret") as run:
            await run.wait()
        async with runner.resume(run.id) as run:
            await run.wait()
    assert seen == ["s3cret", "s3cret of ann"]
    assert b"s3cret" not in (tmp_path / "runs.db").read_bytes()


async def test_listing_runs(store, gate, agent):
    async def ids(**filters):
        return "".join(record.id for record in await runner.runs(**filters))

    async with Runner(agent, store=store) as runner, Runner(agent, store=store, app="b") as other:
        await stop_in(runner, gate, Abort(), run_id="z", session="s")
        await stop_in(runner, gate, Detach(), run_id="y", session="s")
        await stop_in(runner, gate, Detach(), run_id="x", user="ann")
        await stop_in(other, gate, Detach(), run_id="w", session="s")
        assert await ids() == "zyxw"
        assert await ids(limit=2) == "zy"
        assert await ids(limit=2, newest_first=True) == "wx"
        assert await ids(session="s") == "zy"
        assert await ids(session="s", app="b") == "w"
        assert await ids(user="ann") == "x"
        assert await ids(status="detached", limit=2) == "yx"
        assert await ids(status="running") == ""
        with pytest.raises(ValueError, match="choose from"):
            await ids(status="done")


AWKWARD = "nul \0, lone \ud800, pair \ud83d\ude00, quote ' \" --, \u2028"
AS_STORED = AWKWARD.replace("\ud83d\ude00", "\U0001f600")


async def test_awkward_text_is_stored_everywhere(store):
    agent = scripted([call("echo", text=AWKWARD), call(AWKWARD)], AWKWARD, tools=[echo])
    names = {"session": AWKWARD, "user": AWKWARD, "run_id": AWKWARD}
    async with Runner(agent, store=store, app=AWKWARD) as runner:
        record = await runner.run(AWKWARD, state={f"user:{AWKWARD}": math.inf}, **names)
        assert await runner.runs(session=AWKWARD, user=AWKWARD) == [record]
        session = await runner.session(AWKWARD, user=AWKWARD)
        assert (await results(runner, AWKWARD))[1].value == record.text == AS_STORED
    assert session.state == {f"user:{AS_STORED}": math.inf}
    assert sorted(gist(session.events[:4])) == sorted(gist(agent.model.requests[1].messages))


@pytest.mark.parametrize(
    ("message", "options", "error", "says"),
    [
        (None, {}, TypeError, "a message is a string"),
        ([b"raw"], {}, TypeError, "got bytes"),
        ([], {}, ValueError, "no parts"),
        ([File(bytes(33 << 20))], {}, ValueError, "limit of 32 MiB"),
        ("go", {"session": 7}, TypeError, "session must be a string"),
        ("go", {"run_id": ""}, ValueError, "run_id must be 1 to"),
        ("go", {"state": {"k": object()}}, TypeError, r"state\['k'\] is not JSON"),
        ("go", {"state": {1: 1}}, TypeError, "key must be a string"),
        ("go", {"state": [1]}, TypeError, "must be a dict"),
    ],
)
async def test_a_bad_start_stores_nothing(message, options, error, says):
    async with Runner(scripted()) as runner:
        with pytest.raises(error, match=says):
            await runner.run(message, **options)
        assert await runner.runs() == []


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"grace": math.inf}, ValueError, "grace"),
        ({"lease": 0}, ValueError, "lease"),
        ({"max_model_calls": 0}, ValueError, "max_model_calls"),
        ({"plain_cancel": "abort"}, TypeError, "not a stop reason"),
        ({"store": 3}, TypeError, "store must be"),
        ({"store": "mysql://me:hunter2@db/x"}, StoreError, "mysql:// URL"),
    ],
)
def test_bad_options(options, error, says):
    with pytest.raises(error, match=says) as caught:
        Runner(scripted(), **options)
    assert "hunter2" not in str(caught.value)


async def test_a_runner_works_only_while_entered_and_can_be_entered_again():
    runner = Runner(scripted("done"))
    with pytest.raises(RunnerClosed, match="async with"):
        await runner.run("go")
    async with runner:
        record = await runner.run("go")
    async with runner:
        assert await runner.get(record.id) == record


@pytest.mark.parametrize(
    ("reply", "says"),
    [([call("echo")] * 4097, "4,096 calls"), ("x" * (33 << 20), "32 MiB"), (3, "holds strings")],
    ids=["calls", "size", "type"],
)
async def test_a_reply_over_the_limits_fails_the_run(reply, says):
    async with Runner(scripted(reply, tools=[echo])) as runner:
        with pytest.raises(ModelError, match=says):
            await runner.run("go")


async def test_a_script_that_runs_out_says_so():
    async with Runner(Agent("a", model=ScriptedModel([call("echo", text="")]))) as runner:
        with pytest.raises(ModelError, match="the script has 1 replies"):
            await runner.run("go")


async def test_deltas_add_up_when_a_character_is_split_between_them():
    class Splitting:
        async def generate(self, request, emit):
            emit(Text("a\ud83d"))
            emit(Text("\ude00"))
            await caught_up.wait()
            emit(Text("bc"))
            return ModelReply([Text("a\ud83d\ude00bc")])

    caught_up = trio.Event()
    async with Runner(Agent("a", model=Splitting())) as runner, runner.start("go") as run:
        reader = aiter(run)
        await until(reader, TextDelta)
        caught_up.set()
        await run.wait()
        assert (await until(reader, TextDelta)).text == "bc"


async def test_a_follower_sees_the_end_though_its_runner_leaves(store, gate, agent):
    async def follow():
        seen.extend([type(event) async for event in runner.events("r")])

    seen = []
    async with trio.open_nursery() as nursery, Runner(agent, store=store) as runner:
        nursery.start_soon(functools.partial(runner.run, "go", run_id="r"))
        await gate.entered()
        assert len([event async for event in runner.events("r", follow=False)]) == 2
        nursery.start_soon(follow)
    assert seen == [UserMessage, ModelMessage, RunEnded]


async def test_times_tell_when_each_part_began_and_where_the_stop_landed(store, agent, gate):
    async with Runner(agent, store=store) as runner:
        record = await stop_in(runner, gate, Detach())
        gate.open()
        record = await finish(runner, record.id)
        _, asked, detached, result, _, completed = [e async for e in runner.events(record.id)]
    times = [detached.started_at, asked.asked_at, asked.timestamp, detached.stopped_at]
    times += [detached.timestamp, completed.started_at, result.timestamp]
    assert times == sorted(times)
    assert completed.stopped_at is None
    assert record.started_at.timestamp() == pytest.approx(completed.started_at, abs=1e-5)
