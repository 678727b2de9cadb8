"""A second message in a busy session, and steering a live run."""

import contextlib

import pytest
import trio

from tests.support.basics import Gate, finish, gist, results, scripted, stop_in, until
from trioagent import (
    Abort,
    Agent,
    Detach,
    Handover,
    MemoryStore,
    Rollback,
    Runner,
    RunOver,
    SessionBusy,
    ToolContext,
    ToolResult,
    UserMessage,
    cleanup,
)
from trioagent.testing import ScriptedModel, call


@pytest.fixture
def agent(gate):
    """Waits in its gate if told to, and then answers with all that users have said."""

    def reply(request):
        said = [event.text for event in request.messages if isinstance(event, UserMessage)]
        return call("gate") if (said[-1], request.step) == ("wait", 0) else " ".join(said)

    return Agent("agent", model=ScriptedModel(reply), tools=[gate.tool])


async def statuses(runner):
    return [record.status for record in await runner.runs()]


async def test_queued_runs_take_their_turns_in_order(store, gate, agent):
    async with (
        Runner(agent, store=store, busy="queue") as runner,
        contextlib.AsyncExitStack() as stack,
    ):
        runs = [
            await stack.enter_async_context(runner.start(text, session="s", state={"user:k": text}))
            for text in ("wait", "b", "c", "d")
        ]
        await gate.entered()
        assert await statuses(runner) == ["running", "queued", "queued", "queued"]
        session = await runner.session("s")
        assert (len(session.events), session.state) == (2, {"user:k": "wait"})
        with pytest.raises(SessionBusy):
            await runner.run("no", session="s", busy="reject")
        gate.open()
        assert [(await run.wait()).text for run in runs][1:] == ["wait b", "wait b c", "wait b c d"]
        assert (await runner.session("s")).state == {"user:k": "d"}


@pytest.mark.parametrize("through", ["the block", "the store"])
@pytest.mark.parametrize("reason", [Abort(), Rollback(), Detach()])
async def test_a_queued_run_can_be_stopped(store, gate, agent, reason, through):
    handled = []
    async with Runner(agent, store=store, on_abort=lambda *args: handled.append(args)) as runner:
        async with runner.start("wait", session="s") as first:
            async with runner.start("b", session="s", busy="queue") as second:
                second.stop(reason) if through == "the block" else await runner.stop(
                    second.id, reason
                )
                assert (await second.wait()).reason == reason
            gate.open()
            await first.wait()
        assert (await runner.run("c", session="s")).text == "wait c"
        assert (await finish(runner, second.id)).text == ("wait c b" if reason == Detach() else "")
        assert handled == []


async def test_a_queue_moves_to_another_worker_in_order(store, gate, agent):
    async with contextlib.AsyncExitStack() as stack:
        runner = await stack.enter_async_context(Runner(agent, store=store, busy="queue"))
        for text in ("wait", "b", "c"):
            await stack.enter_async_context(runner.start(text, session="s"))
        await gate.entered()
        await runner.drain()
    gate.open()
    async with Runner(agent, store=store) as runner:
        assert [record.text for record in await runner.recover()] == ["wait", "wait b", "wait b c"]


async def test_a_queued_run_waits_one_lease_for_a_handover(autojump_clock, gate, agent):
    async with Runner(agent, lease=30) as runner:
        await stop_in(runner, gate, Handover(), "wait", session="s")
        await runner.run("b", session="s", busy="queue")
        assert 30 <= trio.current_time() <= 31
        assert await statuses(runner) == ["aborted", "completed"]


@pytest.mark.parametrize("first", ["live", "handed over"])
@pytest.mark.parametrize(
    ("busy", "status", "text"),
    [("interrupt", "aborted", "wait b"), ("rollback", "rolled_back", "b")],
)
async def test_a_new_message_displaces_the_first(store, gate, agent, busy, status, text, first):
    def handler(state, ctx):
        return {"handled": True}

    async with Runner(agent, store=store, on_abort=handler) as runner:
        async with runner.start("wait", session="s") as run:
            await gate.entered()
            if first == "handed over":
                await runner.stop(run.id, Handover())
            assert (await runner.run("b", session="s", busy=busy)).text == text
        assert run.record.status == status
        assert (await runner.session("s")).state == (
            {"handled": True} if busy == "interrupt" else {}
        )
        assert (await runner.run("c", session="s", busy=busy)).text == f"{text} c"


async def test_interrupts_in_a_row_lose_no_message(store, agent):
    async with (
        Runner(agent, store=store, busy="interrupt") as runner,
        contextlib.AsyncExitStack() as stack,
    ):
        for text in ("wait", "wait", "wait", "enough"):
            run = await stack.enter_async_context(runner.start(text, session="s"))
        assert (await run.wait()).text == "wait wait wait enough"
        assert await statuses(runner) == ["aborted"] * 3 + ["completed"]


async def test_an_unknown_busy_word(agent):
    with pytest.raises(ValueError, match="choose from reject, queue, interrupt, rollback"):
        Runner(agent, busy="wait")
    async with Runner(agent) as runner:
        with pytest.raises(ValueError, match="'wait' is no busy policy"):
            await runner.run("go", busy="wait")
        assert await runner.runs() == []


@pytest.mark.parametrize("detach", [False, True])
async def test_a_sent_message_is_stored_and_follows_the_results(store, gate, detach):
    def reply(request):
        seen.append(gist(request.messages))
        return "ok" if len(request.messages) > 1 else call("gate")

    seen = []
    async with Runner(
        Agent("a", model=ScriptedModel(reply), tools=[gate.tool]), store=store
    ) as runner:
        async with runner.start("go", session="s") as run:
            await gate.entered()
            run.send("one")
            await run.send("two")
            assert gist((await runner.session("s")).events)[-1] == ("user", "two")
            run.stop(Detach()) if detach else gate.open()
            await run.wait()
        gate.open()
        await finish(runner, run.id)
    assert seen[1][2:] == [("gate", "through"), ("user", "one"), ("user", "two")]


async def test_a_message_sent_during_the_answer_gets_its_own(store):
    async def reply(request):
        if len(request.messages) == 1:
            run.send("and another thing")
        return f"heard {len(request.messages)}"

    async with Runner(Agent("a", model=ScriptedModel(reply)), store=store) as runner:
        async with runner.start("go") as run:
            assert (await run.wait()).text == "heard 3"


async def test_a_message_wakes_a_run_that_waits_on_a_background_tool():
    def reply(request):
        if request.step:
            return "ok"
        return (
            call("job")
            if len(request.messages) == 1
            else call("stop_streaming", function_name="job")
        )

    agent = Agent("a", model=ScriptedModel(reply), tools=[Gate("job", background=True).tool])
    async with Runner(agent) as runner, runner.start("watch") as run:
        await until(run, ToolResult)
        await trio.testing.wait_all_tasks_blocked()
        run.send("stop watching")
        assert (await run.wait()).status == "completed"


async def test_a_message_that_an_abort_overtook_is_seen_in_the_next_turn(gate, agent):
    async with Runner(agent) as runner:
        async with runner.start("wait", session="s") as run:
            await gate.entered()
            run.send("unheard")
            run.stop(Abort())
        assert (await runner.run("next", session="s")).text == "wait unheard next"


@pytest.mark.parametrize("ended", ["completed", "stopping", "exited"])
async def test_sending_to_an_ended_run_changes_nothing(ended):
    async with Runner(scripted("hi")) as runner:
        async with runner.start("go") as run:
            await run.wait() if ended == "completed" else run.stop(Detach())
            if ended != "exited":
                with pytest.raises(RunOver, match="start a new run"):
                    run.send("late")
        with pytest.raises(RunOver):
            run.send("late")
        assert len([e async for e in runner.events(run.id) if isinstance(e, UserMessage)]) == 1


@pytest.mark.parametrize("outage", [0, 1000])
async def test_recover_takes_up_the_run_that_a_queued_one_waits_for(autojump_clock, outage):
    """The first run unwinds slowly, so it is handed over after the second was recovered."""

    async def slow(ctx: ToolContext):
        with cleanup(60):
            await trio.sleep(5 if ctx.attempt == 1 else 0)
        await trio.lowlevel.checkpoint()

    async def recover():
        await trio.sleep(2 + outage)
        async with Runner(agent, store=store, make_deps=slower_for_the_first) as runner:
            records.extend(await runner.recover())

    async def slower_for_the_first(record):
        await trio.sleep(record.id == "a")

    store, records = MemoryStore(), []
    agent = scripted(call("slow"), "done", tools=[slow])
    async with trio.open_nursery() as nursery, Runner(agent, store=store, busy="queue") as runner:
        nursery.start_soon(recover)
        async with runner.start("a", session="s", run_id="a"), runner.start("b", session="s"):
            await trio.sleep(1)
            await runner.drain()
    assert [record.status for record in records] == ["completed"] * 2


@pytest.mark.parametrize("ahead", ["live", "handed over"])
@pytest.mark.parametrize(("busy", "text"), [("interrupt", "wait b c"), ("rollback", "c")])
async def test_a_displaced_run_in_the_queue_does_nothing(tmp_path, gate, agent, busy, text, ahead):
    path = tmp_path / "runs.db"
    async with Runner(agent, store=path) as runner, Runner(agent, store=path) as other:
        async with runner.start("wait", session="s"):
            async with runner.start("b", session="s", busy="queue") as queued:
                if ahead == "handed over":
                    await runner.stop(queued.id, Handover())
                assert (await other.run("c", session="s", busy=busy)).text == text
        assert (await runner.get(queued.id)).usage.model_calls == 0


async def test_a_tool_cannot_queue_behind_its_own_run():
    async def again(ctx: ToolContext):
        await runner.run("again", session=ctx.session_id)

    async with Runner(scripted(call("again"), "done", tools=[again]), busy="queue") as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert result.value.startswith("SessionBusy")
