"""The abort handler."""

import threading

import attrs
import pytest
import trio

from tests.support.basics import Gate, finish, receipts, scripted, stop_in
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Detach,
    Handover,
    ModelError,
    Rollback,
    RunEnded,
    Runner,
    SessionBusy,
    StopScope,
    ToolContext,
    cleanup,
    current_stop_reason,
    tool,
)
from trioagent.testing import ScriptedModel, call


@attrs.frozen
class OverBudget(Abort):
    spent: int = 0


class Quietly(Abort):
    run_handler = False


class Refund:
    def __init__(self):
        self.calls = []

    def __call__(self, state, ctx):
        self.calls.append((state, ctx))
        self.heard = current_stop_reason()
        return {"refunded": state.get("paid"), "user:refunds": len(self.calls), "temp:x": 1}

    @property
    def agents(self):
        return [ctx.record.agent for _, ctx in self.calls]


async def pay(ctx: ToolContext):
    ctx.state["paid"] = 5


@pytest.fixture
def refund():
    return Refund()


@pytest.fixture
def agent(gate):
    return scripted(call("pay"), call("gate"), "done", tools=[pay, gate.tool])


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_it_runs_once_after_the_seals_and_its_update_is_stored(
    store, gate, agent, refund, kind
):
    async def handler(state, ctx):
        assert (await runner.get(ctx.record.id)).status == "stopping"
        with pytest.raises(SessionBusy):
            await runner.run("too soon", session="s")
        return refund(state, ctx)

    async with Runner(agent, store=store, on_abort=refund if kind == "sync" else handler) as runner:
        with StopScope() as scope:
            async with runner.start("go", session="s", deps="bank", state={"temp:t": 1}) as run:
                await gate.entered()
                scope.stop(OverBudget(spent=3))
        assert scope.cancelled_caught
        assert await runner.stop(run.id, Abort()) == await finish(runner, run.id) == run.record
        session = await runner.session("s")
    [(state, ctx)] = refund.calls
    assert state == {"paid": 5, "temp:t": 1}
    assert (ctx.reason, refund.heard, ctx.deps) == (*[OverBudget(spent=3)] * 2, "bank")
    assert receipts(ctx.record) == [("pay", "completed"), ("gate", "cancelled")]
    assert ctx.events[-1].error_code == "INVOCATION_ABORTED"
    assert (run.record.status, run.record.abort_handler) == ("aborted", "completed")
    assert session.state == {"paid": 5, "refunded": 5, "user:refunds": 1}
    assert [e.status for e in session.events if isinstance(e, RunEnded)] == ["aborted"]


async def test_it_sees_what_a_tool_finished_during_the_stop(refund):
    async def pay_anyway(ctx: ToolContext):
        run.stop(Abort())
        with cleanup(5):
            await trio.lowlevel.checkpoint()
        ctx.state["paid"] = 7

    agent = scripted(call("pay_anyway"), tools=[pay_anyway])
    async with Runner(agent, on_abort=refund) as runner, runner.start("go") as run:
        await run.wait()
    assert refund.calls[0][0] == {"paid": 7}


@pytest.mark.parametrize("reason", [Detach(), Handover(), Rollback(), Quietly()])
@pytest.mark.parametrize("through", ["the block", "the store", "the store, later"])
async def test_other_stops_do_not_run_it(store, gate, agent, refund, reason, through):
    async with Runner(agent, store=store, on_abort=refund) as runner:
        async with runner.start("go") as run:
            await gate.entered()
            if through == "the block":
                run.stop(reason)
            elif through == "the store":
                await runner.stop(run.id, reason)
        record = await runner.stop(run.id, reason)
    assert (refund.calls, record.abort_handler) == ([], None)
    assert record.status != "stopping"


async def test_nor_do_a_success_a_failure_or_a_timeout(autojump_clock, refund):
    def reply(request):
        if request.messages[0].text == "fail":
            raise ModelError
        return "done" if request.step else call("gate")

    agent = Agent("a", model=ScriptedModel(reply), tools=[Gate(timeout=5).tool])
    async with Runner(agent, on_abort=refund) as runner:
        await runner.run("succeed, after a call's timeout")
        with pytest.raises(ModelError):
            await runner.run("fail")
        with trio.move_on_after(1):
            await runner.run("be cancelled")
        assert [r.status for r in await runner.runs()] == ["completed", "failed", "detached"]
    assert refund.calls == []


@pytest.mark.parametrize("how", ["stop", "new message", "late in its block"])
async def test_the_runner_that_seals_a_detached_run_runs_it(store, gate, refund, how):
    def instruction(ctx):
        return f"refunded: {ctx.state.get('refunded')}"

    tools = [pay, gate.tool]
    agent = scripted(call("pay"), call("gate"), "done", tools=tools, instruction=instruction)
    options = {"store": store, "on_abort": refund, "make_deps": lambda record: record.id}
    async with Runner(agent, **options) as runner:
        async with runner.start("go", session="s") as run:
            await gate.entered()
            run.stop(Detach())
            await run.wait()
            if how == "late in its block":
                run.stop(Abort())
    gate.open()
    async with Runner(agent, **options) as runner:
        if how == "stop":
            assert (await runner.stop(run.id, Abort())).abort_handler == "completed"
        await runner.run("again", session="s")
        assert (await runner.get(run.id)).status == "aborted"
    assert [ctx.deps for _, ctx in refund.calls] == [run.id]
    assert agent.model.requests[2].instruction == "refunded: 5"


async def test_runners_that_abort_together_run_it_once(store, gate, agent, refund):
    async def abort():
        async with Runner(agent, store=store, on_abort=refund) as runner:
            assert (await runner.stop(record.id, Abort())).status == "aborted"

    async with Runner(agent, store=store) as runner:
        record = await stop_in(runner, gate, Detach())
    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(abort)
    assert len(refund.calls) == 1


@pytest.mark.parametrize("toucher", ["stop", "resume", "recover", "message", "no handler"])
async def test_a_runner_without_the_code_leaves_it_due(store, gate, agent, refund, caplog, toucher):
    async with Runner(agent, store=store, on_abort=refund) as runner:
        run_id = (await stop_in(runner, gate, Detach(), session="s")).id
    async with Runner(None, store=store) as runner:
        record = await runner.stop(run_id, Abort("ops"))
    assert (record.status, record.abort_handler) == ("stopping", "due")
    assert "stays stopping" in caplog.text

    gate.open()
    handler = None if toucher == "no handler" else refund
    async with Runner(agent, store=store, on_abort=handler) as runner:
        if toucher == "resume":
            await finish(runner, run_id)
        elif toucher == "recover":
            await runner.recover()
        elif toucher == "message":
            await runner.run("again", session="s")
        else:
            await runner.stop(run_id, Detach())
        record = await runner.get(run_id)
    assert (record.status, record.reason) == ("aborted", Abort("ops"))
    if handler is None:
        assert record.abort_handler == "skipped"
        assert "this runner has none" in caplog.text
    else:
        assert [ctx.reason for _, ctx in refund.calls] == [Abort("ops")]


def nest(child, how, **options):
    async def ask(request: str):
        async with Runner(child, **options) as runner:
            await runner.run(request)

    delegate = AgentTool(child) if how == "AgentTool" else tool(ask, name=child.name)
    return scripted(call(child.name, request="go"), "done", name="parent", tools=[delegate])


@pytest.mark.parametrize("how", ["AgentTool", "by hand"])
@pytest.mark.parametrize("first", [Abort(), Detach()])
async def test_a_child_defers_to_its_parent(store, gate, agent, refund, how, first):
    async with Runner(nest(agent, how, on_abort=refund), store=store, on_abort=refund) as runner:
        await runner.stop((await stop_in(runner, gate, first)).id, Abort())
        assert [record.status for record in await runner.runs()] == ["aborted"] * 2
    assert refund.agents == ["parent"]
    assert receipts(refund.calls[0][1].descendants[0])[0] == ("pay", "completed")


@pytest.mark.parametrize("how", ["AgentTool", "by hand"])
@pytest.mark.parametrize("reason", [Abort(), Detach()])
async def test_a_child_that_is_aborted_alone_runs_its_own(store, gate, agent, refund, how, reason):
    """A detached child is aborted once its parent's call has a result."""
    on_abort = refund if how == "AgentTool" else None
    async with Runner(nest(agent, how, on_abort=refund), store=store, on_abort=on_abort) as runner:
        async with runner.start("go") as run:
            await gate.entered()
            await runner.stop(gate.attempts[0].run_id, reason)
            await run.wait()
        assert [record.status for record in await runner.runs()] == ["completed", "aborted"]
    assert refund.agents == ["agent"]


async def raises(state, ctx):
    raise OSError("bank is down")


async def overruns(state, ctx):
    await trio.sleep_forever()


@pytest.mark.parametrize(
    ("handler", "says"),
    [
        (raises, "bank is down"),
        (overruns, "did not finish in 0.01 s"),
        ("blocks", "did not finish in 0.01 s"),
        (lambda state, ctx: {"fine": 1, "bad": object()}, "state['bad'] is not JSON"),
        (lambda state, ctx: ["fine"], "its update must be a dict"),
    ],
)
async def test_one_that_fails_is_logged_and_skipped(gate, agent, caplog, handler, says):
    release = threading.Event()
    if handler == "blocks":

        def handler(state, ctx):
            release.wait()
            return {"late": 1}

    timeout = 0.01 if "finish" in says else 60
    async with Runner(agent, on_abort=handler, on_abort_timeout=timeout) as runner:
        with StopScope() as scope:
            async with runner.start("go", session="s") as run:
                await gate.entered()
                scope.stop(Abort())
        release.set()
        assert (await runner.session("s")).state == {"paid": 5}
    assert scope.cancelled_caught
    assert (run.record.status, run.record.abort_handler) == ("aborted", "failed")
    assert says in caplog.text


async def test_one_that_shields_itself_does_not_delay_the_record(autojump_clock, gate, agent):
    async def stubborn(state, ctx):
        with cleanup(100):
            await trio.sleep(50)
        return {"late": 1}

    async with Runner(agent, on_abort=stubborn) as runner:
        async with runner.start("go", session="s") as run:
            await gate.entered()
            run.stop(Abort())
            assert ((await run.wait()).status, trio.current_time()) == ("aborted", 5)
        assert (await runner.session("s")).state == {"paid": 5}


async def test_a_cancel_does_not_cut_it_short(autojump_clock, gate, agent, refund):
    async def slow(state, ctx):
        await trio.sleep(3)
        return refund(state, ctx)

    async with Runner(agent, on_abort=slow) as runner:
        run_id = (await stop_in(runner, gate, Detach())).id
        with trio.move_on_after(1) as scope:
            await runner.stop(run_id, Abort())
        assert scope.cancelled_caught
        assert (await runner.get(run_id)).abort_handler == "completed"


async def test_a_run_in_it_is_a_new_root(gate, agent):
    async def handler(state, ctx):
        async with Runner(scripted("sorry", name="apology")) as runner:
            record = await runner.run("apologise")
        return {"said": record.text, "parent": record.parent_id}

    async with Runner(agent, on_abort=handler) as runner:
        await stop_in(runner, gate, Abort(), session="s")
        assert (await runner.session("s")).state == {"paid": 5, "said": "sorry", "parent": None}


async def test_a_child_that_was_detached_before_the_abort_defers_too(autojump_clock, agent, refund):
    async def handler(state, ctx):  # The mock clock would not wait for a thread.
        refund(state, ctx)

    async def ask():
        async with Runner(agent, on_abort=handler) as runner:
            with trio.move_on_after(1):
                await runner.run("go")
        run.stop(Abort("all"))

    top = scripted(call("ask"), name="parent", tools=[ask])
    async with Runner(top, on_abort=handler) as runner:
        async with runner.start("go") as run:
            await run.wait()
        assert [record.reason for record in await runner.runs()] == [Abort("all")] * 2
    assert refund.agents == ["parent"]


async def test_it_is_not_run_for_another_apps_agent_of_the_same_name(store, gate, agent, refund):
    async with Runner(agent, store=store, app="shop", on_abort=refund) as shop:
        run_id = (await stop_in(shop, gate, Detach())).id
        async with Runner(agent, store=store, app="bank", on_abort=refund) as bank:
            assert (await bank.stop(run_id, Abort(), deps="bank")).abort_handler == "due"
        await shop.stop(run_id, Abort(), deps="shop")
    assert [ctx.deps for _, ctx in refund.calls] == ["shop"]


async def test_a_change_in_place_is_not_silently_lost(gate, agent, caplog):
    async with Runner(agent, on_abort=lambda state, ctx: state.clear()) as runner:
        await stop_in(runner, gate, Abort(), session="s")
        assert (await runner.session("s")).state == {"paid": 5}
    assert "return the changes" in caplog.text
