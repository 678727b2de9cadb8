"""A graph that runs again after a stop takes the way that it would have taken without one."""

import asyncio
import io
import threading
import time

import pydantic
import pytest
import trio
from google.adk.agents import BaseAgent, LlmAgent
from google.adk.events import Event, RequestInput
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import START, JoinNode, NodeTimeoutError, RetryConfig, node
from google.genai import types

import trioagent
from trioagent import Abort, Agent, Detach, Hooks, ModelError, RunIncompatible, Runner
from trioagent.testing import ScriptedModel, audit, call
from trioagent_bridge.adk import from_adk
from trioagent_bridge.adk.hosting import _numbering, _units

from .graphs import Caller, World, app_of, graph, line
from .test_graphs import Stopping, on_both_loops, resumed, runner_of, stopped
from .twins import ADKS_WARNINGS

pytestmark = ADKS_WARNINGS

AT_ONCE = RetryConfig(max_attempts=3, initial_delay=0.001, jitter=0)


async def through_a_detach(root, world, **options):
    """Return the completed run and the session's state."""
    async with runner_of(root) as runner:
        record = await resumed(runner, await stopped(runner, world, Detach("later"), **options))
        assert record.status == "completed"
        return record, (await runner.session("s")).state


class InTurn(BaseAgent):
    """Runs its agents, and then works. With `hides`, it keeps their events to itself."""

    world: object = None
    hides: bool = False

    async def _run_async_impl(self, ctx):
        for agent in self.sub_agents:
            async for event in agent.run_async(ctx):
                if not self.hides:
                    yield event
        if self.world:
            await self.world.work("end")


# The state.


def adding_ten(first_try_ends):
    """Return a branch that adds ten, and a function that waits for that in the first try only."""
    has_added, may_add = threading.Event(), threading.Event()

    async def wait():
        await asyncio.to_thread(may_add.wait, 30)

    async def add_ten(ctx):
        ctx.state["total"] += 10
        has_added.set()

    async def let_it_add():
        if not may_add.is_set():
            may_add.set()
            await asyncio.to_thread(has_added.wait, 30)
            await first_try_ends()

    return (START, wait, *(World().step(f"step_{n}") for n in range(8)), add_ten), let_it_add


def sold_out(_):
    raise LookupError


CHILDREN = {
    "none": lambda: None,
    "node": lambda: World().step("child"),
    "failure": lambda: World().step("child", sold_out),
    "agent": lambda: LlmAgent(name="child", model=World().model()),
    "graph": lambda: graph((START, World().step("inner")), name="child"),
}


@on_both_loops
@pytest.mark.parametrize("child", CHILDREN)
async def test_a_cut_off_node_sees_what_other_branches_have_finished(child):
    world = Stopping(where="slow")
    branch, let_it_add = adding_ten(lambda: world.work("slow"))

    @node(rerun_on_resume=True)
    async def add_one(ctx):
        if each := CHILDREN[child]():
            await asyncio.gather(ctx.run_node(each, "go"), return_exceptions=True)
        await let_it_add()
        ctx.state["total"] += 1

    _, state = await through_a_detach(graph(branch, (START, add_one)), world, state={"total": 0})
    assert state == {"total": 11}


async def test_so_does_one_that_says_something_else_each_time():
    world = Stopping(where="slow")
    branch, let_it_add = adding_ten(lambda: world.work("slow"))

    async def add_one(ctx):
        yield Event(message=f"Begun at {time.time()}.")
        await let_it_add()
        ctx.state["total"] += 1

    _, state = await through_a_detach(graph(branch, (START, add_one)), world, state={"total": 0})
    assert state == {"total": 11}


async def test_so_does_one_that_has_failed_the_run():
    async def fail():
        await asyncio.sleep(0.05)
        raise ConnectionError

    branch, let_it_add = adding_ten(fail)

    async def add_one(ctx):
        await let_it_add()
        ctx.state["total"] += 1

    async with runner_of(graph(branch, (START, add_one))) as runner:
        with pytest.raises(ConnectionError):
            await runner.run("go", run_id="r", session="s", state={"total": 0})
        await resumed(runner, await runner.get("r"))
        assert (await runner.session("s")).state == {"total": 11}


@pytest.mark.parametrize("child_asks", [False, True])
async def test_a_node_that_its_child_has_ended_does_not_wait_for_what_followed(
    child_asks, monkeypatch
):
    monkeypatch.setattr(_units, "_SECONDS_FOR_AN_EARLIER_END", 3600)
    world = Stopping(where="end")

    async def child():
        world.did("child")
        if len(world.done) == 1 and not child_asks:
            raise ConnectionError
        return RequestInput() if child_asks else None

    @node(rerun_on_resume=True, retry_config=AT_ONCE)
    async def plan(ctx):
        await ctx.run_node(node(child))

    root = graph((START, plan), (START, world.step("next"), world.step("end")), max_concurrency=1)
    async with runner_of(root) as runner:
        record = await stopped(runner, world, Detach("later"))
        with trio.fail_after(30):
            await resumed(runner, record)
    assert world.done == [*["child"] * (1 if child_asks else 2), "next", "end"]


@pytest.mark.parametrize("in_an_event", [False, True])
async def test_new_work_may_set_again_what_another_session_has_changed(in_an_event):
    world, store = Stopping(where="gate"), trioagent.MemoryStore()

    def setting(value, name):
        async def directly(ctx):
            ctx.state["user:status"] = value

        async def by_an_event():
            yield Event(state={"user:status": value})

        return node(by_an_event if in_an_event else directly, name=name)

    root = graph((START, setting("busy", "first"), world.step("gate"), setting("busy", "again")))
    freeing = graph((START, setting("idle", "free")))
    async with runner_of(root, store) as runner, runner_of(freeing, store) as other:
        record = await stopped(runner, world, Detach("later"), user="u")
        await other.run("go", session="t", user="u")
        await resumed(runner, record)
        assert (await other.session("t", user="u")).state == {"user:status": "busy"}


@pytest.mark.parametrize(("spends_again", "left"), [(False, 109), (True, 108)])
async def test_what_another_session_has_changed_since_the_stop_stands(spends_again, left):
    world, store = Stopping(where="end"), trioagent.MemoryStore()

    async def spend(ctx):
        ctx.state["user:credits"] -= 1

    async def top_up(ctx):
        ctx.state["user:credits"] += 100

    last = [node(spend, name="again")] if spends_again else []
    root = graph((START, spend, world.step("end"), *last))
    async with runner_of(root, store) as runner, runner_of(graph((START, top_up)), store) as other:
        record = await stopped(runner, world, Detach("later"), state={"user:credits": 10}, user="u")
        await other.run("go", session="t", user="u")
        await resumed(runner, record)
        assert (await other.session("t", user="u")).state == {"user:credits": left}


async def test_a_finished_agent_gives_back_the_changes_that_no_event_has():
    class SettingUp(InTurn):
        async def _run_async_impl(self, ctx):
            ctx.session.state["topic"] = "tea"
            async for event in super()._run_async_impl(ctx):
                yield event

    class PayingOnce(Caller):
        async def generate_content_async(self, llm_request, stream=False):
            self.calls = () if "pay" in world.done else (("pay",),)
            async for response in super().generate_content_async(llm_request):
                yield response

    world = Stopping(where="end")
    model = PayingOnce(world=world, calls=())
    clerk = LlmAgent(name="clerk", model=model, tools=[world.tool("pay")])
    inner = SettingUp(name="inner", hides=True, sub_agents=[clerk])
    _, state = await through_a_detach(InTurn(name="outer", world=world, sub_agents=[inner]), world)
    assert state == {"topic": "tea", "pay": 1}


@pytest.mark.parametrize(("key", "runs"), [("order", 1), ("temp:order", 2)])
async def test_a_cut_off_agents_first_callback_runs_again_only_for_temp_keys(key, runs):
    world = Stopping(where="clerk reply 1")

    def open_order(callback_context):
        world.did("open")
        callback_context.state[key] = 7

    clerk = LlmAgent(
        name="clerk",
        model=world.model(("pay",)),
        instruction=f"Pay for {{{key}}}.",
        tools=[world.tool("pay")],
        before_agent_callback=open_order,
    )
    await through_a_detach(graph((START, clerk)), world)
    assert (world.done.count("open"), world.done.count("pay")) == (runs, 1)


async def test_a_temp_key_that_a_resume_lacks_is_explained():
    async def draft(ctx):
        ctx.state["temp:draft"] = "x"

    world = Stopping(where="gate")
    editor = LlmAgent(name="editor", model=world.model(), instruction="Edit {temp:draft}")
    with pytest.raises(KeyError, match="does not have the temp: keys"):
        await through_a_detach(graph((START, draft, world.step("gate", str), editor)), world)


# Nodes that code runs.


def paying(world):
    async def pay(node_input):
        await world.work(f"pay {node_input[:3]}")
        return f"receipt of {node_input[:3]}"

    return node(pay)


@on_both_loops
async def test_runs_that_are_gathered_in_another_order_keep_their_outputs():
    world = Stopping(where="pay bob")

    @node(rerun_on_resume=True)
    async def plan(ctx):
        names = ["bob", "ann"] if world.is_there.is_set() else ["ann", "bob"]
        receipts = await asyncio.gather(*(ctx.run_node(paying(world), name) for name in names))
        return dict(zip(names, receipts, strict=True))

    record, _ = await through_a_detach(graph((START, plan)), world)
    assert record.output == {"ann": "receipt of ann", "bob": "receipt of bob"}
    assert world.done == ["pay ann", "pay bob"]


@pytest.mark.slow
async def test_a_loop_in_another_order_pays_each_once():
    world = Stopping(where="pay bob")

    @node(rerun_on_resume=True)
    async def plan(ctx):
        for name in ["bob", "ann", "cat"] if world.is_there.is_set() else ["ann", "bob", "cat"]:
            await ctx.run_node(paying(world), name)

    await through_a_detach(graph((START, plan)), world)
    assert world.done == ["pay ann", "pay bob", "pay cat"]


async def test_an_input_that_differs_in_each_try_goes_by_its_place(monkeypatch, caplog):
    monkeypatch.setattr(_numbering, "SECONDS_FOR_THE_SAME_INPUT", 0.01)
    world = Stopping(where="pay bob")

    @node(rerun_on_resume=True)
    async def plan(ctx):
        return [await ctx.run_node(paying(world), f"{n} {time.time()}") for n in ("ann", "bob")]

    record, _ = await through_a_detach(graph((START, plan)), world)
    assert record.output == ["receipt of ann", "receipt of bob"]
    assert world.done == ["pay ann", "pay bob"]
    assert "pay@1 has another input than before the stop" in caplog.text


async def test_an_output_that_has_gone_to_the_wrong_run_fails_the_run(monkeypatch):
    monkeypatch.setattr(_numbering, "SECONDS_FOR_THE_SAME_INPUT", 0.01)
    world = Stopping(where="between")

    @node(rerun_on_resume=True)
    async def plan(ctx):
        for name in ["bob", "ann"] if world.is_there.is_set() else ["ann", "bob"]:
            await ctx.run_node(paying(world), name)
            await world.work("between")

    with pytest.raises(RunIncompatible, match=r"another order .* a run_id"):
        await through_a_detach(graph((START, plan)), world)
    assert world.done.count("pay ann") == 1


async def test_a_tool_that_asks_for_its_nodes_in_another_order_pays_each_once():
    world, got = Stopping(where="pay bob"), {}

    async def pay_all(tool_context):
        async def one(name, is_late):
            await asyncio.sleep(0.02 if is_late else 0)
            got[name] = await tool_context.run_node(paying(world), name)

        is_a_resume = world.is_there.is_set()
        await asyncio.gather(one("ann", is_a_resume), one("bob", not is_a_resume))

    clerk = LlmAgent(name="clerk", model=world.model(("pay_all",)), tools=[pay_all])
    await through_a_detach(graph((START, clerk)), world)
    assert got == {"ann": "receipt of ann", "bob": "receipt of bob"}
    assert [each for each in world.done if "pay" in each] == ["pay ann", "pay bob"]


@pytest.mark.parametrize("is_the_same", [False, True])
async def test_after_a_question_a_node_with_no_output_runs_only_for_another_input(is_the_same):
    world = World()

    async def notify(node_input):
        world.did(node_input[0])

    @node(rerun_on_resume=True)
    async def plan(ctx, node_input):
        is_approved = "q" in ctx.resume_inputs
        said = "approved" if is_approved and not is_the_same else "asking"
        await ctx.run_node(node(notify), [said, node_input])
        return "done" if is_approved else RequestInput(interrupt_id="q")

    async with runner_of(graph((START, world.step("first", lambda _: (1, 2)), plan))) as runner:
        await answered_at_once(runner, lambda _: 1)
    assert world.done[1:] == (["asking"] if is_the_same else ["asking", "approved"])


async def test_a_later_call_runs_a_node_that_gave_an_earlier_call_nothing():
    world = World()

    async def send(tool_context):
        await tool_context.run_node(world.step("mail"))

    tools = [send, world.tool("pay", require_confirmation=True)]
    clerk = LlmAgent(name="clerk", model=world.model(("send",), ("pay",), ("send",)), tools=tools)
    async with runner_of(graph((START, clerk))) as runner:
        await answered_at_once(runner, lambda _: True)
    assert [each for each in world.done if "reply" not in each] == ["mail", "pay", "mail"]


async def test_a_call_that_has_had_to_wait_does_not_run_its_finished_nodes_again():
    world = World()

    async def send(tool_context):
        await tool_context.run_node(world.step("mail"))
        if tool_context.tool_confirmation is None:
            tool_context.request_confirmation(hint="Was it right?")

    clerk = LlmAgent(name="clerk", model=world.model(("send",)), tools=[send])
    async with runner_of(graph((START, clerk))) as runner:
        _, record = await answered_at_once(runner, lambda _: True)
    assert (record.status, world.done.count("mail")) == ("completed", 1)


async def test_a_sub_agent_that_is_called_twice_is_not_given_its_first_answer_again():
    class Counting(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            await world.work(name := f"aide {sum('aide' in each for each in world.done) + 1}")
            yield LlmResponse(content=types.ModelContent(name))

    world = Stopping(where="aide 2")
    aide = LlmAgent(name="ask_aide", model=Counting(model="m"), mode="single_turn")
    boss = LlmAgent(name="boss", model=world.model(("ask_aide",), ("ask_aide",)), sub_agents=[aide])
    await through_a_detach(graph((START, boss)), world)
    assert [each for each in world.done if "aide" in each] == ["aide 1", "aide 2"]


@pytest.mark.parametrize("gives", [None, Event(message="Paid."), 1], ids=["none", "message", "1"])
@pytest.mark.parametrize("is_dynamic", [False, True])
async def test_a_node_that_has_taken_two_tries_is_not_run_after_a_question(gives, is_dynamic):
    world = World()

    @node(retry_config=AT_ONCE)
    async def charge():
        world.did("charge")
        if len(world.done) == 1:
            raise ConnectionError
        return gives

    ask = node(lambda: RequestInput(interrupt_id="q"), name="ask")

    @node(rerun_on_resume=True)
    async def plan(ctx):
        await ctx.run_node(charge)
        return await ctx.run_node(ask)

    async with runner_of(graph((START, plan) if is_dynamic else (START, charge, ask))) as runner:
        record = await resumed(runner, await runner.run("go"), {"q": 1})
    assert (record.status, world.done) == ("completed", ["charge", "charge"])


async def test_a_retried_node_goes_on_with_the_children_and_the_count_of_its_last_try():
    world, config = Stopping(where="end"), RetryConfig(initial_delay=0.001, jitter=0)

    @node(rerun_on_resume=True, retry_config=config)
    async def plan(ctx):
        charged = await ctx.run_node(world.step("charge", lambda _: world.done.count("charge")))
        await ctx.run_node(world.step("mail"))
        if ctx.attempt_count == 1:
            raise ConnectionError
        await world.work("end")
        return charged

    root = graph((START, plan))
    async with runner_of(root) as runner:
        record = await stopped(runner, world, Detach("later"))
        for each in root.graph.nodes:  # The delay of a stored failure must not be waited for.
            if each.retry_config:
                each.retry_config.initial_delay = each.retry_config.max_delay = 3600
        assert (await resumed(runner, record)).output == 2
    assert world.done == ["charge", "mail", "charge", "mail", "end"]


# Timeouts.


@pytest.mark.parametrize("is_an_agent", [False, True])
async def test_a_timeout_that_code_has_caught_is_not_tried_again(is_an_agent):
    world = Stopping(where="end")

    async def card():
        world.did("card")
        await asyncio.Event().wait()

    slow = LlmAgent(name="clerk", model=world.model(("card",)), tools=[card])

    @node(rerun_on_resume=True)
    async def plan(ctx):
        with pytest.raises(Exception, match="failed") as caught:
            await ctx.run_node(node(slow if is_an_agent else card, timeout=0.2))
        assert isinstance(caught.value.error, NodeTimeoutError)
        await ctx.run_node(world.step("invoice"))
        world.done.append("tried")
        await world.work("end")

    await through_a_detach(graph((START, plan)), world)
    assert world.done[world.done.index("invoice") :] == ["invoice", "tried", "tried", "end"]


@pytest.mark.parametrize("is_a_graph", [False, True])
async def test_a_node_that_code_has_given_up_on_waits_for_that_again(is_a_graph, monkeypatch):
    # Nothing else may hold the node back, as that would not do for a longer timeout.
    monkeypatch.setattr(_units.Turns, "catch_up", lambda *_: asyncio.sleep(0))
    world = Stopping(where="end")

    async def card():
        world.did("card")
        await asyncio.Event().wait()

    @node(rerun_on_resume=True)
    async def plan(ctx):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ctx.run_node(slow), 0.3)
        await ctx.run_node(world.step("invoice"))
        await world.work("end")

    slow = graph((START, card), name="inner") if is_a_graph else node(card)
    await through_a_detach(graph((START, plan)), world)
    assert world.done[world.done.index("invoice") :] == ["invoice", "end"]


async def test_a_node_that_is_not_given_up_on_again_runs(monkeypatch):
    monkeypatch.setattr(_units, "_SECONDS_FOR_AN_EARLIER_END", 0.05)
    world, has_begun = Stopping(where="end"), asyncio.Event()

    async def card():
        has_begun.set()
        if not world.is_there.is_set():
            await asyncio.Event().wait()
        world.did("card")

    @node(rerun_on_resume=True)
    async def plan(ctx):
        paying = asyncio.create_task(ctx.run_node(node(card)))
        if not world.is_there.is_set():
            await has_begun.wait()
            paying.cancel()
        await asyncio.wait([paying])
        await ctx.run_node(world.step("invoice"))
        await world.work("end")

    await through_a_detach(graph((START, plan)), world)
    assert world.done == ["invoice", "card", "end"]


async def test_a_node_that_a_failure_has_cancelled_waits_for_nothing(monkeypatch):
    monkeypatch.setattr(_units, "_SECONDS_FOR_AN_EARLIER_END", 3600)
    world, has_begun, is_down = Stopping(where="second"), asyncio.Event(), True

    async def first():
        has_begun.set()
        if is_down:
            await asyncio.Event().wait()

    async def other():
        if is_down:
            await has_begun.wait()
            raise ConnectionError

    @node(rerun_on_resume=True)
    async def plan(ctx):
        await ctx.run_node(graph((START, first, world.step("second")), name="inner"))

    async with runner_of(graph((START, plan), (START, other))) as runner:
        with pytest.raises(ConnectionError):
            await runner.run("go", run_id="r")
        is_down = False
        async with runner.resume("r") as run:
            await world.reached()
            run.stop(Detach("later"))
        with trio.fail_after(30):
            assert (await resumed(runner, run.record)).status == "completed"


async def test_a_node_that_waits_for_its_turn_does_not_time_out():
    world = World()

    def report():
        time.sleep(0.4)

    pay = world.step("pay", timeout=0.2, retry_config=AT_ONCE)
    async with runner_of(graph((START, (report, pay), JoinNode(name="join")))) as runner:
        assert (await runner.run("go")).status == "completed"
    assert world.done == ["pay"]


async def test_a_node_that_waits_for_a_deploy_does_not_time_out():
    world, begun, draining = World(), threading.Event(), threading.Event()

    async def slow():
        begun.set()
        await asyncio.to_thread(draining.wait, 30)
        await asyncio.sleep(0.4)
        world.did("slow")

    async def first():
        await asyncio.to_thread(draining.wait, 30)

    root = graph((START, slow), (START, first, world.step("parked", timeout=0.1)))
    async with runner_of(root) as runner, runner.start("go") as run, trio.open_nursery() as nursery:
        await trio.to_thread.run_sync(begun.wait, 30)
        nursery.start_soon(lambda: runner.drain(finish=60))
        await trio.sleep(0.05)
        draining.set()
    assert (run.record.status, world.done) == ("detached", ["slow"])


async def test_a_node_that_waits_for_a_hooks_question_does_not_time_out():
    async def approve(ctx, call):
        await ctx.ask("Pay?")

    async def slow():
        await asyncio.sleep(0.8)

    world = World()
    pay = node(world.tool("pay"), timeout=0.5)
    root = graph((START, world.step("form", lambda _: {}), pay), (START, slow))
    async with runner_of(root, hooks=Hooks(before_tool=approve)) as runner:
        assert (await runner.run("go")).status == "waiting"


async def test_a_step_that_has_timed_out_leaves_the_next_no_call_without_a_result():
    class Looking(BaseAgent):
        async def _run_async_impl(self, ctx):
            events = ctx.session.events
            seen.update((r.name, r.response) for e in events for r in e.get_function_responses())
            yield Event(author=self.name, message="Seen.")

    async def plan(ctx):
        await ctx.run(flow, timeout=1, on_error="return")
        await ctx.run(looking)

    world, seen, store = Stopping(where="pay"), {}, trioagent.MemoryStore()
    flow, looking = from_adk(app_of(line(world))), from_adk(Looking(name="looking"))
    async with Runner(trioagent.Workflow("plan", plan, [flow, looking]), store=store) as runner:
        await runner.run("go")
    assert seen["hold"] == {"did": "hold"}
    assert "error" in seen["pay"]
    assert await audit(store) == []


class Wanted(pydantic.BaseModel):
    item: str


async def test_a_tool_in_a_graph_hears_why_the_graphs_own_call_was_stopped():
    world = Stopping(where="pay")
    flow = graph((START, world.step("form", lambda _: {}), world.tool("pay")), input_schema=Wanted)
    model = ScriptedModel([call("flow", item="pen"), "Done."])
    async with Runner(Agent("a", model=model, tools=[from_adk(flow, timeout=1)])) as runner:
        await runner.run("go")
    assert world.heard == [Abort("flow timed out after 1 s")]


# Failures.


@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_one_resume_tries_again_all_that_an_outage_has_failed(is_wrapped):
    world, is_down = World(), True

    async def send(node_input):
        if is_down and node_input != 2:
            raise ConnectionError
        world.did(node_input)

    @node(rerun_on_resume=True)
    async def send_all(ctx, node_input):
        runs = (ctx.run_node(node(send), each) for each in node_input)
        if any(await asyncio.gather(*runs, return_exceptions=True)):
            raise ConnectionError

    last = send_all if is_wrapped else node(send, parallel_worker=True)
    async with runner_of(graph((START, node(lambda: [1, 2, 3, 4], name="all"), last))) as runner:
        with pytest.raises(ConnectionError):
            await runner.run("go", run_id="r")
        is_down = False
        assert (await resumed(runner, await runner.get("r"))).status == "completed"
    assert sorted(world.done) == [1, 2, 3, 4]


async def test_a_node_that_was_asked_for_before_an_error_has_not_followed_it():
    world, is_down = World(), True

    async def card():
        if is_down:
            raise ConnectionError
        world.did("card")

    @node(rerun_on_resume=True)
    async def both(ctx):
        # Only a node with no run_id waits for the store, so the other fails before it begins.
        runs = ctx.run_node(node(card), run_id="first"), ctx.run_node(world.step("mail"))
        if isinstance((await asyncio.gather(*runs, return_exceptions=True))[0], Exception):
            raise TimeoutError

    async with runner_of(graph((START, both))) as runner:
        with pytest.raises(TimeoutError):
            await runner.run("go", run_id="r")
        is_down = False
        assert (await resumed(runner, await runner.get("r"))).status == "completed"
    assert world.done == ["mail", "card"]


async def test_an_error_that_other_work_has_followed_is_not_tried_again():
    world = World()

    async def card():
        world.did("card")
        raise ConnectionError

    @node(rerun_on_resume=True)
    async def plan(ctx):
        await asyncio.gather(ctx.run_node(node(card)), return_exceptions=True)
        await ctx.run_node(world.step("invoice"))
        if "failed" not in world.done:
            world.did("failed")
            raise TimeoutError

    async with runner_of(graph((START, plan))) as runner:
        with pytest.raises(TimeoutError):
            await runner.run("go", run_id="r")
        assert (await resumed(runner, await runner.get("r"))).status == "completed"
    assert world.done == ["card", "invoice", "failed"]


async def test_a_reply_that_does_not_fit_is_asked_for_again_by_a_resume():
    class Slipping(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            yield LlmResponse(content=types.ModelContent(replies.pop(0)))

    replies = ["oops", '{"item": "pen"}']
    agent = LlmAgent(name="a", model=Slipping(model="m"), output_schema=Wanted)
    async with runner_of(graph((START, agent, World().step("end", str)))) as runner:
        with pytest.raises(ValueError, match="oops"):
            await runner.run("go", run_id="r")
        assert "pen" in (await resumed(runner, await runner.get("r"))).text


async def test_the_key_of_an_agent_tools_model_is_not_stored():
    class Failing(BaseLlm):
        api_key: str = "sk-very-secret-key"

        async def generate_content_async(self, llm_request, stream=False):
            raise ConnectionError(f"refused {self.api_key}")
            yield

    aide = AgentTool(LlmAgent(name="ask_aide", model=Failing(model="m")))
    boss = LlmAgent(name="boss", model=World().model(("ask_aide",)), tools=[aide])
    async with runner_of(graph((START, boss))) as runner:
        with pytest.raises(ModelError, match=r"refused \*\*\*"):
            await runner.run("go", session="s")
        events = (await runner.session("s")).events
    stored = repr([(each, getattr(each, "data", None)) for each in events])
    assert "refused ***" in stored
    assert "very-secret" not in stored


# Outputs.


def with_a_cycle():
    tree = {"rows": []}
    tree["rows"] += [{"parent": tree}] * 2
    return tree


@pytest.mark.parametrize(
    "make",
    [lambda: {"rows": io.StringIO("x\ny")}, lambda: {"rows": map(str, [1, 2])}, with_a_cycle],
    ids=["file", "map", "cycle"],
)
async def test_storing_an_output_does_not_use_it_up(make):
    def count(node_input):
        return len(list(node_input["rows"]))

    async with runner_of(graph((START, node(make, name="rows"), count))) as runner:
        assert (await runner.run("go")).output == 2


class Card(pydantic.BaseModel):
    pin: str = pydantic.Field("", exclude=True)


@pytest.mark.parametrize("value", [pydantic.SecretStr("1234"), Card(pin="1234")], ids=repr)
async def test_an_output_whose_secret_is_not_stored_never_comes_back_without_it(value):
    world = Stopping(where="end")
    root = graph((START, world.step("first", lambda _: [value]), world.step("end")))
    with pytest.raises(RunIncompatible, match=type(value).__name__):
        await through_a_detach(root, world)


# Questions.


async def answered_at_once(runner, value):
    record = await runner.run("go")
    questions = record.questions
    return questions, await resumed(runner, record, {each.id: value(each) for each in questions})


async def test_two_branches_are_approved_at_once_even_if_their_calls_had_one_id():
    class SameId(Caller):
        async def generate_content_async(self, llm_request, stream=False):
            async for response in super().generate_content_async(llm_request):
                for each in response.get_function_calls():
                    each.id = "call_0"
                yield response

    world = World()
    branches = tuple(
        LlmAgent(
            name=f"{tool}_agent",
            model=SameId(world=world, calls=((tool,),)),
            tools=[world.tool(tool, require_confirmation=True)],
        )
        for tool in ("mail", "wipe")
    )
    async with runner_of(graph((START, branches, JoinNode(name="join")))) as runner:
        questions, record = await answered_at_once(runner, lambda _: True)
    assert (record.status, world.done.count("mail"), world.done.count("wipe")) == (
        "completed",
        1,
        1,
    )
    assert {(each.id, each.tool, "completed") for each in questions} == {
        (each.call_id, each.tool, each.status) for each in record.receipts
    }


@pytest.mark.parametrize("is_nested", [False, True])
async def test_two_graphs_that_ask_under_one_id_each_get_their_own_answer(is_nested):
    @node(rerun_on_resume=True)
    async def buy(ctx):
        if "ok" not in ctx.resume_inputs:
            return RequestInput(interrupt_id="ok", message=ctx.node_path[:3])
        got[ctx.node_path[:3]] = ctx.resume_inputs["ok"]
        return "done"

    got = {}
    agents = [from_adk(app_of(graph((START, buy), name=name))) for name in ("pen", "car")]
    root = trioagent.Parallel("both", agents)
    if is_nested:
        model = ScriptedModel([[call("pen", request="go"), call("car", request="go")], "Done."])
        root = Agent("boss", model=model, tools=[trioagent.AgentTool(each) for each in agents])
    async with Runner(root) as runner:
        _, record = await answered_at_once(runner, lambda each: f"a {each.details['message']}")
    assert (record.status, got) == ("completed", {"pen": "a pen", "car": "a car"})
