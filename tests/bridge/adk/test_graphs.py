"""Graphs, custom agents and all else that ADK runs by itself, stored as they go."""

import asyncio
import collections
import datetime
import threading
import time

import attrs
import pytest
import trio
from google.adk.agents import BaseAgent, LlmAgent
from google.adk.events import Event, RequestInput
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import LongRunningFunctionTool
from google.adk.workflow import START, RetryConfig, node
from google.genai import types
from pydantic import BaseModel

import trioagent
from trioagent import (
    Abort,
    Agent,
    Decline,
    Detach,
    Hooks,
    ModelCallLimit,
    ModelMessage,
    OverBudget,
    Refused,
    RunIncompatible,
    Runner,
    Text,
    TextDelta,
    ToolResult,
    UserMessage,
    current_stop_reason,
)
from trioagent.testing import ScriptedModel, audit, call
from trioagent_bridge import AsyncioRunner, asyncio_tool
from trioagent_bridge.adk import from_adk

from . import graphs
from .graphs import World, app_of, graph
from .twins import ADKS_WARNINGS, ON_BOTH_LOOPS, Reply, Seen, assert_same, on_both, same, use

pytestmark = ADKS_WARNINGS


def on_both_loops(test):
    for mark in ON_BOTH_LOOPS:
        test = mark(test)
    return test


@attrs.define
class Stopping(World):
    """Stays in the piece of work of some number or name, once, until a stop cuts it off."""

    where: object = None
    begun: int = 0
    heard: list = attrs.Factory(list)
    is_there: threading.Event = attrs.Factory(threading.Event)

    async def at(self, name):
        self.begun += 1
        if self.where in (self.begun, name) and not self.is_there.is_set():
            await asyncio.sleep(0.05)  # So that the branches beside it get on.
            self.is_there.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.heard.append(current_stop_reason())

    async def reached(self):
        assert await trio.to_thread.run_sync(self.is_there.wait, 30)


def runner_of(root, store=None, **options):
    return Runner(graphs.agent_of(root), store=store, **options)


async def stopped(runner, world, reason, **options):
    async with runner.start("go", session="s", **options) as run:
        await world.reached()
        run.stop(reason)
    return run.record


async def resumed(runner, record, answers=None):
    async with runner.resume(record.id, answers=answers) as run:
        return await run.wait()


async def played(app, world, store):
    """Run an app to its end, with a new runner after each stop and each question."""

    async def stop_there(run):
        await trio.to_thread.run_sync(world.is_there.wait, 30, abandon_on_cancel=True)
        run.stop(Detach("test"))

    record = None
    while record is None or record.status != "completed":
        async with runner_of(app(world), store) as runner, trio.open_nursery() as nursery:
            answers = {each.id: graphs.answer(each) for each in record.questions} if record else {}
            block = (
                runner.resume(record.id, answers=answers)
                if record
                else runner.start("go", session="s")
            )
            async with block as run:
                if world.where and not world.is_there.is_set():
                    nursery.start_soon(stop_there, run)
                record = await run.wait()
            session = await runner.session("s")
            nursery.cancel_scope.cancel()
    session.state.pop("_code_execution_results", None)  # It has the time.
    said = [
        each.text
        for each in session.events
        if isinstance(each, ModelMessage) and each.text and not each.interrupted
    ]
    return (
        sorted(world.done),
        session.state,
        sorted(said),
        sorted(each.tool for each in record.receipts),
    )


@pytest.mark.slow
@on_both_loops
@pytest.mark.parametrize("app", graphs.APPS)
async def test_a_detach_in_any_piece_of_work_leaves_no_trace(app):
    whole = await played(app, world := Stopping(), trioagent.MemoryStore())
    assert world.begun >= 3
    for where in range(1, world.begun + 1):
        store, cut = trioagent.MemoryStore(), Stopping(where=where)
        found = await played(app, cut, store)
        assert cut.heard == [Detach("test")]
        if app is graphs.race:  # Its answer is that of the branch that ends last.
            found, whole = found[:2], whole[:2]
        assert found == whole, where
        assert len(set(cut.call_ids)) == len({name for name, _ in cut.call_ids})
        assert await audit(store) == []


@pytest.mark.parametrize(
    "app", [app for app in graphs.APPS if app not in (graphs.questions, graphs.race, graphs.code)]
)
async def test_two_turns_go_as_under_adk(app):
    def make(seen):
        class Watched(World):
            def model(self, *calls):
                class Model(graphs.Caller):
                    async def generate_content_async(self, llm_request, stream=False):
                        agent = llm_request.config.labels["adk_agent_name"]
                        seen.requests[agent].append(
                            [each.model_dump() for each in llm_request.contents]
                        )
                        async for response in super().generate_content_async(llm_request):
                            yield response

                return Model(world=self, calls=calls)

        return app_of(app(Watched(done=seen.log)))

    theirs, ours = await on_both(make, "go", "again")
    for seen in (theirs, ours):
        seen.log.sort()
        seen.answers = [str(answer) for answer in seen.answers]
    assert_same(theirs, ours)


async def test_messages_stream_and_are_stored_once():
    async def spell():
        for letter in "abc":
            yield Event(message=letter, partial=True)
        yield Event(message="abc")

    async def mumble():
        yield Event(message="um", partial=True)
        yield Event(message="Bye.")

    clerk = LlmAgent(name="clerk", model=World().model())
    async with runner_of(graph((START, clerk, spell, mumble))) as runner:
        async with runner.start("go") as run:
            events = [event async for event in run]
    said = [(e.text, e.interrupted) for e in events if isinstance(e, ModelMessage)]
    assert said == [("clerk has done 0.", False), ("abc", False), ("um", True), ("Bye.", False)]
    deltas = [event.text for event in events if isinstance(event, TextDelta)]
    assert "".join(deltas) == "clerk has done 0.abcumBye."
    assert (run.record.status, run.record.text) == ("completed", "Bye.")


async def test_a_stop_keeps_the_text_that_has_come():
    world = Stopping(where="clerk reply 0")
    async with runner_of(graph((START, LlmAgent(name="clerk", model=world.model())))) as runner:
        record = await stopped(runner, world, Abort("no"))
    assert (record.status, record.text) == ("aborted", "cler")


@on_both_loops
async def test_an_abort_seals_each_call_and_the_next_turn_is_told():
    world, seen = Stopping(where="pay"), Seen()
    script = seen.model(clerk=[[use("hold"), use("pay")], "Sorry."])

    class Own(BaseAgent):
        async def _run_async_impl(self, ctx):
            async for event in self.sub_agents[0].run_async(ctx):
                yield event

    clerk = LlmAgent(name="clerk", model=script, tools=[world.tool("hold"), world.tool("pay")])
    states = []
    root = Own(name="own", sub_agents=[clerk])
    async with runner_of(root, on_abort=lambda state, ctx: states.append(state)) as runner:
        record = await stopped(runner, world, Abort("no"))
        assert (await runner.run("Well?", session="s")).text == "Sorry."
    receipts = [(each.tool, each.status) for each in record.receipts]
    assert sorted(receipts) == [("hold", "completed"), ("pay", "cancelled")]
    assert sorted(world.call_ids) == sorted((each.tool, each.call_id) for each in record.receipts)
    assert (world.heard, states) == ([Abort("no")], [{"hold": 1}])
    hold, pay = (
        part["function_response"]["response"]
        for part in seen.requests["clerk"][1]["contents"][2]["parts"]
    )
    assert hold == {"did": "hold"}
    assert "may have taken effect" in pay["error"]


@on_both_loops
async def test_a_sync_node_that_returns_within_the_grace_is_not_run_again():
    world, began, stop = World(), threading.Event(), threading.Event()

    def pay():
        began.set()
        stop.wait(30)
        time.sleep(0.05)
        world.did("pay")
        return "paid"

    async with runner_of(graph((START, pay, world.step("end", str)))) as runner:
        async with runner.start("go") as run:
            await trio.to_thread.run_sync(began.wait, 30)
            run.stop(Detach("later"))
            stop.set()
        assert world.done == ["pay"]
        assert (await resumed(runner, run.record)).text == "paid"
    assert world.done == ["pay", "end"]


async def test_a_node_that_has_given_its_output_under_a_stop_is_finished():
    world, runs = World(), []

    async def pay():
        world.did("pay")
        runs[0].stop(Detach("just now"))
        yield "paid"

    async with runner_of(graph((START, pay, world.step("end", str)))) as runner:
        async with runner.start("go") as run:
            runs.append(run)
            await run.wait()
        assert world.done == ["pay"]
        assert (await resumed(runner, run.record)).text == "paid"
    assert world.done == ["pay", "end"]


async def test_the_runners_hooks_reach_inside():
    world, seen, log = World(), Seen(), []
    script = seen.model(clerk=[[use("pay"), use("mail")], "The PIN is 1234."])
    tools = [world.tool("pay"), world.tool("mail"), world.tool("secret")]

    def before_tool(ctx, call):
        if call.name == "pay":
            raise Refused("Not today.")
        ctx.state["checked"] = call.name

    def before_model(ctx, request):
        first = attrs.evolve(request.messages[0], parts=(Text("redacted"),))
        offered = [each for each in request.tools if each.name != "secret"]
        messages = [first, *request.messages[1:]]
        return attrs.evolve(request, instruction="Be brief.", tools=offered, messages=messages)

    hooks = Hooks(
        before_agent=lambda ctx: log.append(ctx.agent),
        after_agent=lambda ctx, text: log.append(text),
        before_tool=before_tool,
        after_tool=lambda ctx, call, value: {"hidden": True},
        before_model=before_model,
        after_model=lambda ctx, request, reply: "Hush." if "1234" in repr(reply) else None,
    )
    root = graph((START, LlmAgent(name="clerk", model=script, tools=tools)))
    async with runner_of(root, hooks=hooks) as runner:
        record = await runner.run("go", session="s")
        session = await runner.session("s")
    assert (record.text, world.done, log) == (
        "Hush.",
        ["mail"],
        ["flow", "clerk", "Hush.", "Hush."],
    )
    assert session.state == {"checked": "mail", "mail": 1}
    stored = repr([(event, getattr(event, "data", None)) for event in session.events])
    assert "PIN" not in stored
    assert "'did'" not in stored
    request = seen.requests["clerk"][1]
    assert (request["instruction"], request["contents"][0]["parts"]) == (
        "Be brief.",
        [{"text": "redacted"}],
    )
    assert [each["name"] for each in request["tools"][0]["function_declarations"]] == [
        "pay",
        "mail",
    ]
    results = [part["function_response"]["response"] for part in request["contents"][2]["parts"]]
    assert results == [{"error": "Not today."}, {"hidden": True}]


async def test_a_hook_can_ask_before_a_call_while_other_branches_finish():
    world = World(seconds=0.02)

    async def approve(ctx, call):
        if call.name == "pay" and not await ctx.ask({"may": call.name}):
            raise Refused("No.")

    pay = (world.step("form", lambda _: {}), world.tool("pay"))
    root = graph((START, *pay), (START, world.step("one", lambda _: 1), world.step("two")))
    async with runner_of(root, hooks=Hooks(before_tool=approve)) as runner:
        [question] = (record := await runner.run("go")).questions
        assert (question.details, "pay" in world.done, "one" in world.done) == (
            {"may": "pay"},
            False,
            True,
        )
        assert (await resumed(runner, record, {question.id: True})).status == "completed"
    assert sorted(world.done) == ["form", "one", "pay", "two"]


async def test_the_limit_on_model_calls_holds_even_against_retries():
    world, store = World(), trioagent.MemoryStore()
    retry = RetryConfig(max_attempts=5, initial_delay=0.01)
    clerk = LlmAgent(name="clerk", model=world.model(("pay",)), tools=[world.tool("pay")])
    root = graph((START, clerk), retry_config=retry)
    async with runner_of(root, store, max_model_calls=1) as runner:
        with pytest.raises(ModelCallLimit) as caught:
            await runner.run("go")
        record = await runner.get(caught.value.run_id)
    assert world.done == ["clerk reply 0", "pay"]
    async with runner_of(root, store, max_model_calls=2) as runner:
        record = await resumed(runner, record)
    assert world.done == ["clerk reply 0", "pay", "clerk reply 1"]
    assert record.usage == trioagent.Usage(input_tokens=20, output_tokens=2, model_calls=2)


class Billed(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=len(self.model))
        content = types.ModelContent("A secret.")
        yield LlmResponse(content=content, usage_metadata=usage, model_version=f"{self.model}-01")


async def test_each_reply_is_stored_with_its_model_and_cost_whatever_callbacks_do():
    def replace(**_):
        return LlmResponse(content=types.ModelContent("Redacted."))

    def strip(llm_response, **_):
        llm_response.usage_metadata = None

    callbacks = {"large": None, "tiny": replace, "medium": strip}
    agents = [
        LlmAgent(name=name, model=Billed(model=name), after_model_callback=callback)
        for name, callback in callbacks.items()
    ]
    async with runner_of(graph((START, *agents))) as runner:
        [(record, events)] = await runner.tree((await runner.run("go")).id)
    paid = [each for each in events if getattr(each, "usage", None) and each.usage.tokens]
    bills = [(each.model, each.usage.tokens) for each in paid]
    assert bills == [("large-01", 5), ("tiny-01", 4), ("medium-01", 6)]
    assert (record.usage.tokens, record.usage.model_calls) == (15, 3)


async def test_a_reply_of_adks_callback_is_no_model_call():
    given = LlmResponse(content=types.ModelContent("Cached."))
    clerk = LlmAgent(name="clerk", model=World().model(), before_model_callback=lambda **_: given)
    async with runner_of(graph((START, clerk))) as runner:
        record = await runner.run("go")
    assert (record.text, record.usage.model_calls) == ("Cached.", 0)


async def test_the_budget_of_tokens_holds():
    world = World()
    async with runner_of(graphs.line(world), max_tokens=15) as runner:
        record = await runner.run("go")
    assert (record.status, type(record.reason)) == ("detached", OverBudget)
    assert [each for each in world.done if "reply" in each] == ["clerk reply 0", "clerk reply 1"]


async def test_the_limit_on_parallel_calls_holds_in_a_call_too():
    live = collections.Counter()

    class Counting(World):
        async def at(self, name):
            live["now"] += 1
            live["most"] = max(live["most"], live["now"])
            await asyncio.sleep(0.02)
            live["now"] -= 1

    world = Counting()
    tools = [world.tool("hold"), world.tool("pay")]
    aide = LlmAgent(
        name="ask_aide", mode="single_turn", model=world.model(("hold", "pay")), tools=tools
    )
    boss = LlmAgent(name="boss", model=world.model(("ask_aide",)), sub_agents=[aide])
    async with runner_of(boss, max_parallel_calls=1) as runner:
        record = await runner.run("go")
    assert (record.status, live["most"], len(record.receipts)) == ("completed", 1, 3)


async def test_a_deploy_lets_the_node_finish_and_begins_no_other():
    world, begun, may_end = World(), threading.Event(), threading.Event()
    store = trioagent.MemoryStore()

    async def pay():
        begun.set()
        await asyncio.to_thread(may_end.wait, 30)
        world.did("pay")

    root = graph((START, pay, world.step("end", lambda _: "Done.")))
    async with runner_of(root, store) as runner, runner.start("go") as run:
        await trio.to_thread.run_sync(begun.wait, 30)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: runner.drain(finish=60))
            await trio.sleep(0.05)
            may_end.set()
    assert (world.done, type(run.record.reason)) == (["pay"], trioagent.Handover)
    async with runner_of(root, store) as runner:
        [record] = await runner.recover()
    assert (world.done, record.text) == (["pay", "end"], "Done.")


async def test_a_failure_is_tried_again_by_a_resume_and_nothing_before_it():
    world, broken = World(), [True]

    def charge():
        world.did("charge")
        if broken[0]:
            raise ConnectionError("down")
        return {"paid": True}

    clerk = LlmAgent(
        name="clerk", model=world.model(("hold",), ("charge",)), tools=[world.tool("hold"), charge]
    )
    async with runner_of(graph((START, world.step("first", lambda _: "x"), clerk))) as runner:
        with pytest.raises(ConnectionError, match="down"):
            await runner.run("go", run_id="r")
        broken[0] = False
        record = await resumed(runner, await runner.get("r"))
    assert record.text == "clerk has done 2."
    assert [name for name, times in collections.Counter(world.done).items() if times > 1] == [
        "charge"
    ]


async def test_a_models_error_shows_no_key_and_a_retry_sees_its_own_class():
    class Failing(BaseLlm):
        api_key: str = "sk-very-secret-key"
        tries: list

        async def generate_content_async(self, llm_request, stream=False):
            self.tries.append(1)
            raise ConnectionError(f"refused {self.api_key}")
            yield

    model = Failing(model="failing", tries=[])
    retry = RetryConfig(max_attempts=2, initial_delay=0.01, exceptions=[ConnectionError])
    async with runner_of(
        graph((START, LlmAgent(name="a", model=model, retry_config=retry)))
    ) as runner:
        with pytest.raises(trioagent.ModelError, match=r"refused \*\*\*"):
            await runner.run("go", session="s")
        events = (await runner.session("s")).events
    assert len(model.tries) == 2
    assert "very-secret" not in repr([(each, getattr(each, "data", None)) for each in events])


@pytest.mark.parametrize(
    "value",
    [
        b"\xff\x00",
        {"at": datetime.date(2030, 1, 2), 3: {1.5}, "$class": "x"},
        float("inf"),
        collections.Counter("aab"),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        0,
        False,
        "",
    ],
    ids=repr,
)
async def test_an_output_comes_back_with_its_type(value):
    world, got = Stopping(where="end"), []
    first, end = world.step("first", lambda _: value), world.step("end", got.append)
    async with runner_of(graph((START, first, end, world.step("last", lambda _: "ok")))) as runner:
        await resumed(runner, await stopped(runner, world, Detach("later")))
    assert (got, type(got[0]), world.done) == ([value], type(value), ["first", "end", "last"])


async def test_an_output_that_cannot_be_stored_flows_but_refuses_a_resume():
    world = Stopping(where="end")
    root = graph(
        (START, world.step("first", lambda _: threading.Lock()), world.step("end", lambda _: "ok"))
    )
    async with runner_of(root) as runner:
        record = await stopped(runner, world, Detach("later"))
        with pytest.raises(RunIncompatible, match=r"first@1 has finished .* is a lock"):
            await resumed(runner, record)
        assert world.done == ["first"]
        assert (await runner.run("go")).text == "ok"


async def test_what_is_changed_in_place_or_shared_is_as_it_was_on_a_resume():
    world = Stopping(where="end")

    async def note(ctx):
        ctx.state["user:n"] = ctx.state.get("user:n", 0) + 1
        ctx.state["basket"].append("pen")

    async def end(ctx):
        ctx.state["user:n"] += 10
        yield Event(message="Nearly.")
        await world.work("end")
        yield Event(message=f"{ctx.state['user:n']} {ctx.state['basket']}")

    async with runner_of(graph((START, note, end))) as runner:
        record = await stopped(runner, world, Detach("later"), state={"basket": []})
        assert (await resumed(runner, record)).text == "11 ['pen']"
        assert (await runner.session("s")).state == {"user:n": 11, "basket": ["pen"]}


async def test_what_only_a_cut_off_try_has_said_is_left_out_of_adks_history():
    world, seen = Stopping(where="slow"), Seen()

    class Own(BaseAgent):
        async def _run_async_impl(self, ctx):
            text = f"Try {world.begun}"
            yield Event(
                author="own", invocation_id=ctx.invocation_id, content=types.ModelContent(text)
            )
            await world.work("slow")
            seen.log.append([each.content.parts[0].text for each in ctx.session.events])

    async with runner_of(Own(name="own")) as runner:
        await resumed(runner, await stopped(runner, world, Detach("later")))
        await runner.run("more", session="s")
    assert seen.log == [["go", "Try 1"], ["go", "Try 1", "more", "Try 2"]]


async def test_any_process_answers_and_a_worker_goes_on(tmp_path):
    world, store = World(), tmp_path / "runs.db"
    async with runner_of(graphs.questions(world), store) as runner:
        record = await runner.run("go")
    for tool_name, kind, answer in [
        ("adk_request_input", "result", "red"),
        ("pay", "confirm", True),
    ]:
        [question] = record.questions
        assert (record.status, question.tool, question.kind) == ("waiting", tool_name, kind)
        assert "pay" not in world.done
        async with Runner(None, store=store) as other:
            await other.answer(record.id, {question.id: answer})
        async with runner_of(graphs.questions(world), store) as runner:
            [record] = await runner.recover()
    assert world.done == ["quiet", "take", "clerk reply 0", "pay", "clerk reply 1"]
    assert [(each.call_id, each.status, each.attempts) for each in record.receipts] == [
        (question.id, "completed", 1)
    ]


@pytest.mark.parametrize("no", [False, Decline("Too dear.")])
async def test_a_call_that_is_declined_was_never_started(no):
    world, store = World(), trioagent.MemoryStore()
    async with runner_of(graphs.questions(world), store) as runner:
        record = await resumed(runner, await runner.run("go"), {"which": "red"})
        record = await resumed(runner, record, {record.questions[0].id: no})
    assert (record.status, [each.status for each in record.receipts]) == (
        "completed",
        ["not_started"],
    )
    assert ("pay" in world.done, await audit(store)) == (False, [])


async def test_questions_of_two_branches_are_answered_one_at_a_time():
    world = World()

    def asks(name):
        return node(lambda: RequestInput(interrupt_id=name), name=f"ask_{name}")

    root = graph(*((START, asks(name), world.step(name)) for name in "ab"))
    async with runner_of(root) as runner:
        record = await runner.run("go")
        assert sorted(each.id for each in record.questions) == ["a", "b"]
        record = await resumed(runner, record, {"b": 1})
        assert ([each.id for each in record.questions], world.done) == (["a"], ["b"])
        record = await resumed(runner, record, {"a": 1})
    assert (record.status, world.done) == ("completed", ["b", "a"])


async def test_an_answer_that_does_not_fit_is_asked_for_again(caplog):
    def ask():
        return RequestInput(interrupt_id="n", response_schema=int)

    async with runner_of(graph((START, ask, World().step("end", lambda n: n + 1)))) as runner:
        record = await resumed(runner, await runner.run("go"), {"n": "many"})
        assert (record.status, "n is asked again" in caplog.text) == ("waiting", True)
        assert (await resumed(runner, record, {"n": 2})).output == 3


async def test_a_long_running_tool_under_a_custom_agent_goes_as_under_adk():
    def app(seen):
        def start_job():
            seen.log.append("started")
            return {"job": 7}

        model = seen.model(odd=[use("start_job"), "Waiting.", "It is done."])
        odd = LlmAgent(name="odd", model=model, tools=[LongRunningFunctionTool(start_job)])
        return graphs.Twice(
            name="twice", sub_agents=[LlmAgent(name="even", model=seen.model(even=["Hm."])), odd]
        )

    assert (await same(app, "go", Reply({"done": True}))).answers == ["Hm.", "It is done."]


async def test_a_run_that_a_graphs_tool_starts_is_nested_and_resumed():
    world, entered = Stopping(where="inner"), []

    @asyncio_tool
    async def inner():
        await world.work("inner")

    async def first():
        entered.append("first")

    child = Agent(
        "child", model=ScriptedModel([call("first"), call("inner"), "Child."]), tools=[first, inner]
    )

    async def delegate():
        async with AsyncioRunner(child) as nested:
            return (await nested.run("help")).text

    clerk = LlmAgent(name="clerk", model=world.model(("delegate",)), tools=[delegate])
    async with runner_of(graph((START, clerk))) as runner:
        record = await resumed(runner, await stopped(runner, world, Detach("later")))
        [nested] = await runner.runs(parent=record.id)
    assert (nested.text, nested.parent_call_id) == ("Child.", record.receipts[0].call_id)
    assert (entered, world.heard) == (["first"], [Detach("later")])


async def test_a_graph_is_a_step_of_our_agents_as_often_as_they_like():
    world, requests = World(), []
    flow = from_adk(app_of(graph((START, world.step("echo", lambda got: got.parts[0].text)))))
    hooks = Hooks(before_model=lambda ctx, request: requests.append(request))
    ours = Agent("ours", model=ScriptedModel(["Noted."]), hooks=hooks)

    async def plan(ctx):
        said = [(await ctx.run(flow, message)).text for message in ("one", "two", None)]
        await ctx.run(ours)
        return said

    async with Runner(trioagent.Workflow("plan", plan, [flow, ours])) as runner:
        assert (await runner.run("go")).output == ["one", "two", "two"]
    told = [each.text for each in requests[0].transcript() if isinstance(each, UserMessage)]
    assert told[:3] == ["go", "one", "[The agent flow said:] one"]


async def test_a_graph_that_is_a_tool_repeats_nothing_and_may_end_with_no_output():
    world = Stopping(where="tell")

    async def tell(node_input):
        await world.work("tell")
        yield Event(message="Told.")

    class Wanted(BaseModel):
        item: str

    flow = graph((START, world.step("pay", lambda _: "paid"), tell), input_schema=Wanted)
    agent = Agent(
        "a", model=ScriptedModel([call("flow", item="pen"), "Done."]), tools=[from_adk(flow)]
    )
    async with Runner(agent) as runner:
        record = await resumed(runner, await stopped(runner, world, Detach("later")))
        events = (await runner.session("s")).events
    [result] = [each for each in events if isinstance(each, ToolResult)]
    assert (record.text, result.error_code, world.done) == ("Done.", None, ["pay", "tell"])


@pytest.mark.slow
async def test_a_long_loop_is_resumed_near_its_end():
    world = Stopping(where="lap 300")

    async def lap(node_input):
        number = node_input + 1 if isinstance(node_input, int) else 1
        await world.work(f"lap {number}")
        return Event(output=number, route="again" if number < 301 else "done")

    async with runner_of(graph((START, lap), (lap, {"again": lap}))) as runner:
        assert (await resumed(runner, await stopped(runner, world, Detach("later")))).output == 301
    assert world.done == [f"lap {number}" for number in range(1, 302)]
