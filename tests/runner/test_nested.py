"""Runs that are started under a tool call."""

import contextlib
import sqlite3

import pytest
import trio

from tests.support.basics import finish, receipts, results, scripted, stop_in
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Detach,
    Handover,
    MemoryStore,
    RunIncompatible,
    Runner,
    SQLiteStore,
    StoreError,
    ToolContext,
    cleanup,
    current_stop_reason,
    tool,
)
from trioagent.testing import ScriptedModel, call


@pytest.fixture
def child(gate):
    return scripted(call("gate"), "child's answer", name="child", tools=[gate.tool])


def by_hand(child, **options):
    async def ask(request: str):
        async with Runner(child, **options) as runner:
            return (await runner.run(request)).text

    return tool(ask, name=child.name)


def parent_of(delegate, name="parent"):
    return scripted(call(delegate.name, request="help"), "done", name=name, tools=[delegate])


@pytest.fixture(params=[AgentTool, by_hand])
def nest(request):
    return request.param


async def statuses(runner):
    return [record.status for record in await runner.runs()]


@pytest.mark.parametrize("reason", [Handover("deploy"), Detach("pause"), Abort("enough")])
async def test_the_whole_tree_stops_with_one_reason(store, nest, gate, child, reason):
    agent = parent_of(nest(parent_of(nest(child), "middle")))
    async with Runner(agent, store=store, app="shop") as runner:
        await stop_in(runner, gate, reason, user="ann", deps="pool")
        top, middle, leaf = records = await runner.runs()
    assert gate.reasons == [reason]
    assert {(r.reason, r.app, r.user) for r in records} == {(reason, "shop", "ann")}
    assert (middle.parent_id, leaf.parent_id) == (top.id, middle.id)
    assert middle.parent_call_id == top.receipts[0].call_id
    assert len({record.session_id for record in records}) == 3
    assert gate.attempts[0].deps == "pool"


async def test_a_resumed_parent_finds_and_continues_its_child(store, nest, gate, child):
    async with Runner(parent_of(nest(child)), store=store) as runner:
        parent = await stop_in(runner, gate, Detach())
        gate.open()
        await finish(runner, parent.id)
        assert await statuses(runner) == ["completed"] * 2
        assert (await results(runner, parent.id))[0].value == "child's answer"
    assert [ctx.attempt for ctx in gate.attempts] == [1, 2]
    assert len(child.model.requests) == 2


async def test_a_later_abort_reaches_all_descendants(store, nest, gate, child):
    agent = parent_of(nest(parent_of(nest(child), "middle")))
    async with Runner(agent, store=store) as runner:
        parent = await stop_in(runner, gate, Detach())
    async with Runner(None, store=store) as runner:
        await runner.stop(parent.id, Abort("later"))
        assert [r.reason for r in await runner.runs()] == [Abort("later")] * 3


async def test_the_parents_plain_cancel_decides_for_the_tree(gate, child):
    async with Runner(parent_of(by_hand(child, plain_cancel=Abort)), plain_cancel=Handover) as r:
        with trio.CancelScope() as scope:
            async with r.start("go"):
                await gate.entered()
                scope.cancel()
        assert [record.reason for record in await r.runs()] == [Handover()] * 2


async def test_a_childs_own_stop_does_not_travel_upward(store, gate, child):
    async with Runner(parent_of(AgentTool(child)), store=store) as runner:
        async with runner.start("go") as run:
            await gate.entered()
            await runner.stop(gate.attempts[0].run_id, Detach("just you"))
            await run.wait()
        [result] = await results(runner, run.id)
        assert await statuses(runner) == ["completed", "aborted"]
    assert result.error_code == "TOOL_ERROR"
    assert "just you" in result.value


async def test_a_calls_timeout_aborts_its_child(autojump_clock, gate, child):
    async with Runner(parent_of(AgentTool(child, timeout=3))) as runner:
        await runner.run("go")
        assert await statuses(runner) == ["completed", "aborted"]
    assert "timed out" in gate.reasons[0].message


async def test_children_are_matched_by_message_and_occurrence(store, gate):
    answers = iter("123")
    child = Agent("child", model=ScriptedModel(lambda request: next(answers)))

    async def ask(ctx: ToolContext):
        async with Runner(child) as runner:
            messages = ["a", "b", "a"] if ctx.attempt == 1 else ["b", "a", "a"]
            texts = [(await runner.run(message)).text for message in messages]
            assert len(await runner.runs(parent=ctx.run_id)) == 3
        await gate.tool(ctx)
        return texts

    async with Runner(scripted(call("ask"), "done", tools=[ask]), store=store) as runner:
        parent = await stop_in(runner, gate, Detach())
        gate.open()
        await finish(runner, parent.id)
        assert (await results(runner, parent.id))[0].value == ["2", "1", "3"]


async def test_an_unmatched_child_is_logged_and_aborted(store, gate, child, caplog):
    async def ask(ctx: ToolContext):
        async with Runner(child) as runner:
            await runner.run(f"attempt {ctx.attempt}")

    async with Runner(scripted(call("ask"), "done", tools=[ask]), store=store) as runner:
        parent = await stop_in(runner, gate, Detach())
        gate.open()
        await finish(runner, parent.id)
        assert await statuses(runner) == ["completed", "aborted", "completed"]
    assert gate.attempts[0].run_id in caplog.text
    assert gate.attempts[1].run_id not in caplog.text


async def test_an_explicit_id_overrides_the_match(store, gate, child):
    async def ask(ctx: ToolContext):
        async with Runner(child) as runner:
            await runner.run("go", run_id=f"child of {ctx.call_id}")

    async with Runner(scripted(call("ask"), "done", tools=[ask]), store=store) as runner:
        parent = await stop_in(runner, gate, Detach())
        gate.open()
        await finish(runner, parent.id)
    assert [ctx.run_id for ctx in gate.attempts] == [f"child of {parent.receipts[0].call_id}"] * 2


async def test_an_interrupted_call_takes_its_child_with_it(store, gate, child):
    async with Runner(parent_of(tool(by_hand(child), replay=False)), store=store) as runner:
        await finish(runner, (await stop_in(runner, gate, Detach())).id)
        assert await statuses(runner) == ["completed", "aborted"]


async def test_a_runner_that_was_entered_outside_nests_too(store, gate, child):
    async def ask():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(helper.run, "help")

    agent = scripted(call("ask"), tools=[ask])
    async with Runner(child) as helper, Runner(agent, store=store) as runner:
        await stop_in(runner, gate, Abort())
        assert await statuses(runner) == ["aborted"] * 2
        assert await helper.runs() == []


async def test_a_parent_takes_over_a_child_that_runs_elsewhere(store, gate, child):
    async with Runner(parent_of(AgentTool(child)), store=store) as runner:
        parent = await stop_in(runner, gate, Detach())
        async with runner.resume(gate.attempts[0].run_id) as alone:
            await gate.entered()
            async with runner.resume(parent.id) as run:
                assert isinstance((await alone.wait()).reason, Handover)
                gate.open()
                await run.wait()
        assert await statuses(runner) == ["completed"] * 2


async def test_a_child_in_another_store_inherits_live_stops(gate, child):
    own = MemoryStore()
    async with Runner(parent_of(by_hand(child, store=own))) as runner:
        await stop_in(runner, gate, Abort("all"))
        assert await statuses(runner) == ["aborted"]
    async with Runner(None, store=own) as runner:
        assert [record.reason for record in await runner.runs()] == [Abort("all")]


async def test_one_grace_serves_the_whole_tree(autojump_clock):
    async def stuck():
        with cleanup(100):
            await trio.sleep(50)

    child = scripted(call("stuck"), name="child", tools=[stuck])
    for own_grace in (1, 40):
        async with Runner(parent_of(by_hand(child, grace=own_grace)), grace=5) as runner:
            async with runner.start("go") as run:
                await trio.sleep(1)
                began = trio.current_time()
                run.stop(Detach())
                await run.wait()
                assert trio.current_time() - began == 5
                assert [receipts(record) for record in await runner.runs()] == [
                    [("child", "pending")],
                    [("stuck", "pending")],
                ]


async def test_a_run_in_cleanup_is_a_new_root(store, gate):
    async def listen():
        heard.append(current_stop_reason())

    async def work(ctx: ToolContext):
        try:
            await gate.tool(ctx)
        finally:
            with cleanup(60):
                async with Runner(refunder, store=store) as runner:
                    await runner.run("undo")

    heard = []
    refunder = scripted(call("listen"), "refunded", name="refunder", tools=[listen])
    async with Runner(scripted(call("work"), tools=[work]), store=store) as runner:
        await stop_in(runner, gate, Abort())
        records = await runner.runs()
    assert [(r.status, r.parent_id) for r in records] == [("aborted", None), ("completed", None)]
    assert heard == [None]


@pytest.mark.parametrize("how", ["from_thread", "trio.run"])
async def test_a_run_from_a_tools_thread_is_refused(child, how):
    async def nested():
        async with Runner(child) as runner:
            await runner.run("help")

    def ask():
        trio.from_thread.run(nested) if how == "from_thread" else trio.run(nested)

    async with Runner(scripted(call("ask"), "done", tools=[ask])) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert "make the tool async" in result.value


async def test_agent_tool_passes_state_in_and_brings_changes_back(store):
    async def edit(ctx: ToolContext):
        ctx.state["sum"] = ctx.state.pop("a") + ctx.state["temp:b"] + ctx.state["user:c"]
        ctx.state["user:c"] = 0

    child = scripted(call("edit"), "edited", name="child", tools=[edit], description="Edits.")
    agent = parent_of(AgentTool(child))
    async with Runner(agent, store=store) as runner:
        state = {"a": 1, "temp:b": 2, "user:c": 4, "kept": 1}
        [result] = await results(runner, (await runner.run("go", session="s", state=state)).id)
        assert (result.state_delta, result.removed_keys) == ({"sum": 7}, ("a",))
        assert (await runner.session("s")).state == {"sum": 7, "kept": 1, "user:c": 0}
    assert agent.model.requests[0].tools[0].description == "Edits."


async def test_a_child_whose_tool_is_gone_keeps_the_tree_resumable(store, nest, gate, child):
    async with Runner(parent_of(nest(child)), store=store) as runner:
        parent = await stop_in(runner, gate, Detach())
    async with Runner(parent_of(nest(scripted(name="child"))), store=store) as runner:
        with pytest.raises(RunIncompatible, match="gate"):
            await finish(runner, parent.id)
        assert await statuses(runner) == ["detached" if nest is AgentTool else "failed", "detached"]
    gate.open()
    async with Runner(parent_of(nest(child)), store=store) as runner:
        await finish(runner, parent.id)
        assert await statuses(runner) == ["completed"] * 2


async def test_nesting_has_a_limit():
    async def again():
        async with Runner(agent) as runner:
            return (await runner.run("go")).text

    def reply(request):
        return request.messages[-1].value if request.step else call("again")

    agent = Agent("a", model=ScriptedModel(reply), tools=[again])
    async with Runner(agent) as runner:
        assert "nested 32 deep" in (await runner.run("go")).text
        assert len(await runner.runs()) == 33


@pytest.mark.parametrize("differ", ["user", "session", "state"])
async def test_children_with_one_message_are_not_swapped(gate, differ):
    child = Agent(
        "child",
        model=ScriptedModel(lambda request: request.instruction),
        instruction=lambda ctx: f"{ctx.user} {ctx.session_id} {ctx.state.get('name')}",
    )

    async def ask(ctx: ToolContext):
        async with Runner(child) as runner:
            for name in ["ann", "bob"][:: 1 if ctx.attempt == 1 else -1]:
                option = {differ: {"name": name} if differ == "state" else name}
                assert name in (await runner.run("my account", **option)).text
        return await gate.tool(ctx)

    async with Runner(scripted(call("ask"), "done", tools=[ask])) as runner:
        parent = await stop_in(runner, gate, Detach())
        gate.open()
        await finish(runner, parent.id)
        assert (await results(runner, parent.id))[0].value == "through"
        assert len(await runner.runs()) == 3


@pytest.mark.parametrize("leaves", ["during the child", "before the child"])
async def test_a_childs_runner_that_leaves_first_hands_the_tree_over(store, gate, child, leaves):
    async def ask():
        if leaves == "before the child":
            await gate.tool(None)
        return (await helper.run("help")).text

    agent = scripted(call("ask"), "done", tools=[ask])
    async with Runner(agent, store=store) as runner, trio.open_nursery() as nursery:
        async with Runner(child) as helper:
            nursery.start_soon(runner.run, "go")
            await gate.entered()
        gate.open()
    async with Runner(None, store=store) as runner:
        assert {type(record.reason) for record in await runner.runs()} == {Handover}


@pytest.mark.slow
async def test_a_childs_store_failure_is_no_result(tmp_path, gate, child):
    store = SQLiteStore(tmp_path / "child.db", timeout=0)
    agent = parent_of(AgentTool(parent_of(by_hand(child, store=store), "middle")))
    async with Runner(agent) as runner:
        async with runner.start("go") as run:
            await gate.entered()
            with contextlib.closing(sqlite3.connect(store.path, isolation_level=None)) as other:
                other.execute("BEGIN IMMEDIATE")
                gate.open()
                with pytest.raises(StoreError, match="is locked"):
                    await run.wait()
        assert await statuses(runner) == ["failed", "detached"]
        await finish(runner, run.id)
        assert await statuses(runner) == ["completed"] * 2
    assert len(child.model.requests) == 2


async def test_a_late_abort_does_not_wait_for_a_childs_pending_task(autojump_clock):
    async def stuck():
        with cleanup(1000):
            await trio.sleep(500)

    async def ask():
        async with Runner(scripted(call("stuck"), tools=[stuck]), grace=1) as runner:
            async with runner.start("help"):
                await trio.sleep(1)

    async with Runner(scripted(call("ask"), tools=[ask]), grace=1) as runner:
        async with runner.start("go") as run:
            await trio.sleep(5)
            run.stop(Abort())
            await run.wait()
            assert (trio.current_time(), await statuses(runner)) == (6, ["aborted"] * 2)


async def test_a_run_that_a_tool_starts_in_an_outer_nursery_is_a_root(gate, child):
    async def job(task_status):
        async with Runner(child) as runner, runner.start("go") as run:
            task_status.started()
            records.append(await run.wait())

    async def schedule():
        await nursery.start(job)

    records = []
    async with trio.open_nursery() as nursery:
        async with Runner(scripted(call("schedule"), "done", tools=[schedule])) as runner:
            await runner.run("go")
        gate.open()
    assert [(record.status, record.parent_id) for record in records] == [("completed", None)]


async def test_one_attempt_cannot_start_the_same_child_twice(gate, child):
    async def ask():
        async with Runner(child) as runner, runner.start("go", run_id="k"):
            await runner.run("go", run_id="k")

    async with Runner(scripted(call("ask"), "done", tools=[ask])) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert result.value.startswith("RunBusy")


async def test_a_child_in_another_store_may_have_the_id_of_its_parent(gate, child):
    store = MemoryStore()

    async def audit_trail():
        async with Runner(child, store=store) as inner:
            await stop_in(inner, gate, Detach(), run_id="r")
            return (await inner.stop("r", Abort())).status

    async with Runner(scripted(call("audit_trail"), "done", tools=[audit_trail])) as runner:
        await runner.run("go", run_id="r")
        assert [each.value for each in await results(runner, "r")] == ["aborted"]


async def test_a_child_with_the_id_of_its_parent_can_be_resumed(gate, child):
    store = MemoryStore()

    async def audit_trail():
        async with Runner(child, store=store) as inner:
            await stop_in(inner, gate, Detach(), run_id="r")
            gate.open()
            return (await finish(inner, "r")).status

    async with Runner(scripted(call("audit_trail"), "done", tools=[audit_trail])) as runner:
        await runner.run("go", run_id="r")
        assert [each.value for each in await results(runner, "r")] == ["completed"]
