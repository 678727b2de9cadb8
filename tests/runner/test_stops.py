"""What a stop does to a run."""

import signal
import threading

import attrs
import pytest
import trio

from tests.support.basics import (
    Gate,
    Stalling,
    finish,
    gist,
    receipts,
    results,
    scripted,
    stop_in,
    until,
)
from trioagent import (
    Abort,
    Agent,
    Detach,
    Handover,
    ModelMessage,
    ModelReply,
    Reasoning,
    RunEnded,
    Runner,
    StopScope,
    Text,
    TextDelta,
    ToolContext,
    ToolResult,
    cleanup,
    current_stop_reason,
    stop_after,
    tool,
)
from trioagent.testing import call


@attrs.frozen
class OverBudget(Abort):
    spent: int = 0


async def test_a_detached_call_stays_open_and_runs_again(store, gate, agent):
    async with Runner(agent, store=store) as runner:
        record = await stop_in(runner, gate, Detach("moving"))
        assert (record.status, record.reason) == ("detached", Detach("moving"))
        assert receipts(record) == [("gate", "cancelled")]
        assert await results(runner, record.id) == []
    gate.open()
    async with Runner(agent, store=store) as runner:
        record = await finish(runner, record.id)
    assert (record.status, record.text, record.reason) == ("completed", "done", None)
    assert [(ctx.call_id, ctx.attempt) for ctx in gate.attempts] == [
        (record.receipts[0].call_id, attempt) for attempt in (1, 2)
    ]


async def test_an_abort_seals_and_the_next_turn_sees_it(store, gate, agent):
    async with Runner(agent, store=store) as runner:
        record = await stop_in(runner, gate, OverBudget("too dear", spent=9), session="s")
        assert gate.reasons == [OverBudget("too dear", 9)]
        assert (record.status, record.reason) == ("aborted", Abort("too dear"))
        [seal] = await results(runner, record.id)
        assert seal.error_code == "INVOCATION_ABORTED"
        assert seal.value.startswith("Invocation was aborted by client.")
        assert "may have taken effect" in seal.value
        assert await finish(runner, record.id) == record
        gate.open()
        await runner.run("again", session="s")
    assert gist(agent.model.requests[1].messages) == [
        ("user", "go"),
        ("model", "", "gate"),
        ("gate", "INVOCATION_ABORTED"),
        ("user", "again"),
    ]


async def test_a_call_that_was_never_entered_says_so(store, gate):
    async def trip():
        run.stop(Abort())

    agent = scripted([call("trip"), call("trip")], tools=[trip])
    async with Runner(agent, store=store) as runner:
        async with runner.start("go") as run:
            record = await run.wait()
        assert sorted(receipts(record)) == [("trip", "completed"), ("trip", "not_started")]
        assert "had no effect" in (await results(runner, run.id))[1].value


@pytest.mark.parametrize("reason", [Detach(), Abort()])
async def test_siblings_that_finish_before_or_during_a_stop_are_kept(store, gate, reason):
    paying, ran = trio.Event(), []

    async def before(ctx: ToolContext):
        ran.append("before")
        ctx.state["before"] = 1
        return "early"

    async def during(ctx: ToolContext):
        ran.append("during")
        with cleanup(60):
            await paying.wait()
        ctx.state["during"] = 2
        return "paid"

    calls = [call("gate"), call("during"), call("before")]
    agent = scripted(calls, "done", tools=[gate.tool, during, before])
    async with Runner(agent, store=store) as runner:
        async with runner.start("go", session="s") as run:
            await until(run, ToolResult)
            run.stop(reason)
            await trio.testing.wait_all_tasks_blocked()
            paying.set()
        assert [status for _, status in receipts(run.record)] == ["cancelled", *["completed"] * 2]
        assert [r.value for r in await results(runner, run.id)][:2] == ["early", "paid"]
        assert (await runner.session("s")).state == {"before": 1, "during": 2}
        gate.open()
        await finish(runner, run.id)
    assert sorted(ran) == ["before", "during"]


async def test_an_exception_while_stopping_is_no_result(caplog):
    entered = trio.Event()

    async def grumpy():
        entered.set()
        try:
            await trio.sleep_forever()
        finally:
            raise ConnectionError("cut off")

    async with Runner(scripted(call("grumpy"), tools=[grumpy])) as runner:
        async with runner.start("go") as run:
            await entered.wait()
        assert await results(runner, run.id) == []
    assert receipts(run.record) == [("grumpy", "cancelled")]
    assert "cut off" in caplog.text


async def test_a_task_that_outlasts_grace_is_pending(autojump_clock, caplog):
    async def stuck():
        with cleanup(100):
            await trio.sleep(50)
        return "too late"

    async with Runner(scripted(call("stuck"), tools=[stuck]), grace=3) as runner:
        async with runner.start("go") as run:
            await trio.sleep(1)
            run.stop(Detach())
            assert receipts(await run.wait()) == [("stuck", "pending")]
            assert trio.current_time() == 4
            assert await runner.get(run.id) == run.record
        assert trio.current_time() == 50
        assert await results(runner, run.id) == []
    assert "stuck" in caplog.text


async def test_a_thread_that_outlasts_grace_is_left_behind(caplog):
    entered, release = threading.Event(), threading.Event()

    def stuck():
        entered.set()
        release.wait()

    async with Runner(scripted(call("stuck"), tools=[stuck]), grace=0.01) as runner:
        async with runner.start("go") as run:
            await trio.to_thread.run_sync(entered.wait)
            run.stop(Abort())
    release.set()
    assert receipts(run.record) == [("stuck", "pending")]
    assert "stuck" in caplog.text


async def test_a_thread_hears_the_reason_and_keeps_its_result(store):
    def pay():
        run.stop(Abort("user"))
        return current_stop_reason().message

    async with Runner(scripted(call("pay"), tools=[pay]), store=store) as runner:
        async with runner.start("go") as run:
            record = await run.wait()
        assert (record.status, receipts(record)) == ("aborted", [("pay", "completed")])
        assert [r.value for r in await results(runner, run.id)] == ["user"]


async def test_a_thread_can_give_up_through_trio():
    def poll():
        run.stop(Detach())
        while True:
            trio.from_thread.check_cancelled()
            trio.from_thread.run(trio.lowlevel.checkpoint)

    async with Runner(scripted(call("poll"), tools=[poll])) as runner, runner.start("go") as run:
        assert receipts(await run.wait()) == [("poll", "cancelled")]


@pytest.mark.parametrize("late", [False, True])
async def test_the_model_sees_partial_text_after_an_abort(store, late):
    model = Stalling(Reasoning("hmm"), "Once ", "upon")
    async with Runner(Agent("a", model=model), store=store) as runner:
        async with runner.start("tell", session="s") as run:
            await model.stalled.wait()
            run.stop(Detach() if late else Abort())
        assert (run.record.text, run.record.reasoning) == ("Once upon", "hmm")
        assert run.record.output is None
        await runner.run("shorter", session="s")
    seen = model.requests[1].messages
    assert gist(seen) == [("user", "tell"), ("model", "Once upon"), ("user", "shorter")]
    assert seen[1].interrupted


async def test_a_resume_leaves_partial_text_out(store):
    model = Stalling("Once upon")
    async with Runner(Agent("a", model=model), store=store) as runner:
        async with runner.start("tell", session="s") as run:
            await until(run, TextDelta)
        record = await finish(runner, run.id)
        await runner.run("more", session="s")
    assert (record.text, record.usage.model_calls) == ("the whole answer", 2)
    assert gist(model.requests[1].messages) == [("user", "tell")]
    assert [m.text for m in model.requests[2].messages] == ["tell", "the whole answer", "more"]


async def test_a_model_that_swallows_the_cancel_has_not_answered():
    class Swallowing:
        async def generate(self, request, emit):
            emit(Text("half"))
            run.stop(Detach())
            return ModelReply([Text("half"), call("never")])

    async with Runner(Agent("a", model=Swallowing())) as runner, runner.start("go") as run:
        record = await run.wait()
    assert (record.status, record.text, record.receipts) == ("detached", "half", ())


async def test_a_model_that_ignores_the_cancel_does_not_delay_the_record(autojump_clock):
    class Deaf:
        async def generate(self, request, emit):
            with cleanup(100):
                await trio.sleep(50)
            emit(Text("too late"))
            return ModelReply([Text("too late")])

    async with Runner(Agent("a", model=Deaf()), grace=2) as runner:
        async with runner.start("go") as run:
            await trio.sleep(1)
            run.stop(Abort())
            assert ((await run.wait()).status, trio.current_time()) == ("aborted", 3)
        assert not any([isinstance(event, TextDelta | ModelMessage) async for event in run])


@pytest.mark.parametrize("policy", [Detach, Handover, Abort, Abort("as ADK does")])
async def test_a_plain_cancel_takes_the_runners_reason(store, gate, agent, policy):
    reason = policy() if isinstance(policy, type) else policy
    async with Runner(agent, store=store, plain_cancel=policy) as runner:
        with trio.CancelScope() as scope:
            async with runner.start("go") as run:
                await gate.entered()
                scope.cancel("no reason of ours")
                await run.wait()
        assert scope.cancelled_caught
        assert gate.reasons == [reason]
        assert run.record.reason == reason
        assert run.record == await runner.get(run.id)


async def test_an_enclosing_stop_passes_through_a_block_that_never_waits(gate, agent):
    async with Runner(agent, plain_cancel=Abort) as runner:
        with StopScope() as scope:
            async with runner.start("go") as run:
                await gate.entered()
                scope.stop(Handover("deploy"))
            pytest.fail("the cancel was swallowed")
    assert run.record.reason == Handover("deploy")


async def test_a_deadline_with_a_reason_reaches_the_tool(autojump_clock, gate, agent):
    async with Runner(agent) as runner:
        with stop_after(5, Abort("too slow")):
            await runner.run("go", run_id="r")
        assert gate.reasons == [Abort("too slow")]
        assert (await runner.get("r")).status == "aborted"


async def test_a_siblings_crash_is_a_plain_cancel(gate, agent):
    async def crash():
        await gate.entered()
        raise ZeroDivisionError

    async with Runner(agent, plain_cancel=Handover) as runner:
        with pytest.RaisesGroup(ZeroDivisionError):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(crash)
                await runner.run("go", run_id="r")
        assert (await runner.get("r")).reason == Handover()


@pytest.mark.parametrize("error", [ValueError(), ExceptionGroup("mine", [KeyError()])])
async def test_the_bodys_exception_detaches_and_leaves_as_itself(gate, agent, error):
    with pytest.raises(type(error)) as caught:
        async with Runner(agent, plain_cancel=Abort) as runner, runner.start("go") as run:
            await gate.entered()
            raise error
    assert caught.value is error
    assert run.record.status == "detached"


async def test_leaving_the_block_does_not_replace_a_handover(gate, agent):
    async with Runner(agent) as runner:
        assert (await stop_in(runner, gate, Handover())).reason == Handover()


@pytest.mark.parametrize("where", ["tool", "body", "model"])
def test_ctrl_c_is_a_plain_cancel_and_leaves_as_itself(store, where):
    runs = []

    def interrupt(here):
        if where == here:
            signal.raise_signal(signal.SIGINT)

    async def main():
        async def work():
            interrupt("tool")
            entered.set()
            await trio.sleep_forever()

        def instruction(ctx):
            interrupt("model")
            return ""

        entered = trio.Event()
        agent = scripted(call("work"), tools=[work], instruction=instruction)
        async with Runner(agent, store=store, plain_cancel=Handover) as runner:
            async with runner.start("go") as run:
                runs.append(run)
                await entered.wait()
                interrupt("body")
                await run.wait()

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
    assert runs[0].record.reason == Handover()
    assert receipts(runs[0].record) == ([] if where == "model" else [("work", "cancelled")])


def test_a_second_ctrl_c_does_not_cut_the_stop_short(store):
    runs = []

    async def main():
        async def pay():
            with cleanup(60):
                entered.set()
                while current_stop_reason() is None:
                    await trio.lowlevel.checkpoint()
                trio.lowlevel.enable_ki_protection(lambda: signal.raise_signal(signal.SIGINT))()
                await trio.testing.wait_all_tasks_blocked()
            return "paid"

        entered = trio.Event()
        async with Runner(scripted(call("pay"), tools=[pay]), store=store) as runner:
            async with runner.start("go") as run:
                runs.append(run)
                await entered.wait()

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
    assert receipts(runs[0].record) == [("pay", "completed")]


@pytest.mark.parametrize("through", ["run", "scope"])
async def test_an_abort_during_a_detach_is_stored_at_once_and_wins(store, through):
    entered, release = trio.Event(), trio.Event()

    async def lingering():
        entered.set()
        try:
            await trio.sleep_forever()
        finally:
            with cleanup(60):
                await release.wait()

    async def watch():
        while (await runner.get("r")).status != "stopping":
            pass
        release.set()

    agent = scripted(call("lingering"), tools=[lingering])
    async with Runner(agent, store=store) as runner, trio.open_nursery() as nursery:
        with StopScope() as scope:
            async with runner.start("go", run_id="r") as run:
                await entered.wait()
                scope.stop(Detach())
                (run if through == "run" else scope).stop(Abort("now"))
                nursery.start_soon(watch)
    assert (run.record.status, run.record.reason) == ("aborted", Abort("now"))


@pytest.mark.parametrize("wait", [False, True])
async def test_an_abort_after_the_detach_is_stored_still_wins(store, gate, agent, wait):
    async with Runner(agent, store=store) as runner:
        async with runner.start("go") as run:
            await gate.entered()
            run.stop(Detach())
            assert (await run.wait()).status == "detached"
            run.stop(Abort())
            if wait:
                assert (await run.wait()).status == "aborted"
        assert run.record == await runner.get(run.id)
        assert [e.status async for e in run if isinstance(e, RunEnded)] == ["detached", "aborted"]


async def test_an_abort_reaches_a_block_that_outlives_its_runner(store, gate, agent):
    async def hold(runner, task_status):
        async with runner.start("go") as run:
            task_status.started(run)
            await leave.wait()

    leave = trio.Event()
    async with trio.open_nursery() as nursery:
        async with Runner(agent, store=store) as runner:
            run = await nursery.start(hold, runner)
            await gate.entered()
        assert isinstance(run.record.reason, Handover)
        run.stop(Abort())
        leave.set()
    assert run.record.status == "aborted"


async def test_an_abort_after_the_block_is_not_silently_lost(gate, agent, caplog):
    async with Runner(agent) as runner:
        async with runner.start("go") as run:
            await gate.entered()
        run.stop(Abort())
    assert run.record.status == "detached"
    assert "use runner.stop" in caplog.text


async def test_a_stop_after_the_answer_changes_nothing(store):
    async with Runner(scripted("done"), store=store) as runner:
        async with runner.start("go") as run:
            await until(run, ModelMessage)
            run.stop(Abort())
        assert run.record.status == "completed"
        assert await runner.stop(run.id, Abort()) == run.record


async def test_runner_stop_stores_an_abort_before_it_cancels(store):
    entered, seen = trio.Event(), []

    async def work():
        entered.set()
        try:
            await trio.sleep_forever()
        finally:
            with cleanup(60):
                seen.extend([current_stop_reason(), (await runner.get(run.id)).status])

    async with Runner(scripted(call("work"), tools=[work]), store=store) as runner:
        async with runner.start("go") as run:
            await entered.wait()
            record = await runner.stop(run.id, OverBudget(spent=3))
            assert record == run.record
    assert (record.status, seen) == ("aborted", [OverBudget(spent=3), "stopping"])


async def test_stops_of_a_run_at_rest_only_grow_stronger(store, gate, agent):
    async with Runner(agent, store=store) as runner:
        run_id = (await stop_in(runner, gate, Handover())).id
        for reason, expected in [
            (Detach("one"), Detach("one")),
            (Detach("two"), Detach("one")),
            (Handover(), Detach("one")),
            (Abort("three"), Abort("three")),
            (Abort("four"), Abort("three")),
        ]:
            assert (await runner.stop(run_id, reason)).reason == expected
        assert len(await results(runner, run_id)) == 1


async def test_a_receipt_covers_all_attempts(store, gate, agent):
    async with Runner(agent, store=store) as runner:
        run_id = (await stop_in(runner, gate, Detach())).id
        async with runner.resume(run_id) as run:
            run.stop(Abort())
    assert len(gate.attempts) == 1
    assert receipts(run.record) == [("gate", "cancelled")]


async def test_replay_false_runs_a_call_at_most_once(store):
    gate = Gate(replay=False)
    agent = scripted(call("gate"), "done", tools=[gate.tool])
    async with Runner(agent, store=store) as runner:
        record = await finish(runner, (await stop_in(runner, gate, Detach())).id)
        [result] = await results(runner, record.id)
    assert (len(gate.attempts), result.error_code) == (1, "CALL_INTERRUPTED")
    assert (record.status, receipts(record)) == ("completed", [("gate", "cancelled")])


async def test_replay_false_still_runs_a_call_that_never_started(store):
    @tool(replay=False)
    async def once(ctx: ToolContext):
        run.stop(Detach())
        return ctx.attempt

    agent = scripted([call("once"), call("once")], "done", tools=[once])
    async with Runner(agent, store=store) as runner:
        async with runner.start("go") as run:
            assert ("once", "not_started") in receipts(await run.wait())
        await finish(runner, run.id)
        assert [result.value for result in await results(runner, run.id)] == [1, 1]


async def test_an_abort_is_stored_while_the_exit_waits_for_a_pending_task(autojump_clock):
    async def stuck():
        with cleanup(1000):
            await trio.sleep(500)

    async def abort_later():
        await trio.sleep(10)
        run.stop(Abort())
        await trio.sleep(1)
        seen.append((await runner.get(run.id)).status)

    seen = []
    async with Runner(scripted(call("stuck"), tools=[stuck]), grace=1) as runner:
        async with trio.open_nursery() as nursery, runner.start("go") as run:
            nursery.start_soon(abort_later)
            await trio.sleep(1)
    assert seen == ["aborted"]


@pytest.mark.parametrize("wait", [False, True])
async def test_the_record_follows_an_abort_from_elsewhere(store, gate, agent, wait):
    async with Runner(agent, store=store) as runner:
        async with runner.start("go") as run:
            await runner.stop(run.id, Detach())
            record = await runner.stop(run.id, Abort())
            assert not wait or await run.wait() == record
        assert run.record == record
