"""Converted ADK agents under stops, resumes and our own hooks, and what `from_adk` refuses."""

import asyncio
import threading

import attrs
import pydantic
import pytest
import trio
import trio.testing
from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.apps import App
from google.adk.events import Event, EventActions, RequestInput
from google.adk.models import FallbackModel
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools import AgentTool, FunctionTool, ToolContext, load_memory
from google.adk.tools.base_toolset import BaseToolset
from google.adk.workflow import START, Workflow
from google.genai import types

from tests.bridge.adk import provider_servers
from tests.bridge.adk.twins import ADKS_WARNINGS, Seen, use
from tests.support.basics import finish, receipts, results, scripted
from tests.support.servers.openai_chat import serve
from trioagent import (
    Abort,
    Detach,
    Hooks,
    ModelError,
    Runner,
    Text,
    TextDelta,
    TrioAgentError,
    current_stop_reason,
)
from trioagent.testing import call
from trioagent_bridge import call_asyncio
from trioagent_bridge.adk import from_adk

pytestmark = [*ADKS_WARNINGS, provider_servers.THEIR_WARNINGS]


class City(pydantic.BaseModel):
    name: str


def look():
    return "seen"


class Stops:
    """Parks asyncio code once for each key, until the run is stopped."""

    def __init__(self):
        self.heard = {}
        self._parked = threading.Semaphore(0)

    async def park(self, key):
        if key not in self.heard:
            self._parked.release()
            try:
                await asyncio.Event().wait()
            finally:
                self.heard[key] = current_stop_reason()

    def tell(self):
        self._parked.release()

    async def reached(self):
        assert await trio.to_thread.run_sync(lambda: self._parked.acquire(timeout=60))


def shop(seen, park):
    async def work(tool_context: ToolContext):
        await park(tool_context.agent_name)
        seen.log.append(tool_context.agent_name)
        tool_context.state[f"{tool_context.agent_name}_worked"] = True
        return "ok"

    model = seen.model(
        desk=[use("work"), use("transfer_to_agent", agent_name="steps")],
        first=[use("scout", request="?"), "First."],
        scout=[use("work"), "Scouted."],
        branch=[use("work"), "Branch."],
        again=[use("work"), "Once.", "Twice."],
    )

    def agent(name, *tools, **options):
        return LlmAgent(
            name=name,
            model=model,
            tools=[work, *tools],
            output_key=name,
            before_agent_callback=lambda callback_context: seen.log.append(f"before {name}"),
            **options,
        )

    steps = [
        agent("first", AgentTool(agent("scout"))),
        ParallelAgent(name="fan", sub_agents=[agent("branch")]),
        LoopAgent(name="loop", sub_agents=[agent("again")], max_iterations=2),
    ]
    return agent("desk", sub_agents=[SequentialAgent(name="steps", sub_agents=steps)])


async def test_an_app_that_is_detached_in_every_tool_is_resumed_by_new_runners(tmp_path, loop_kind):
    plain, stopped, stops = Seen(), Seen(), Stops()
    async with Runner(from_adk(shop(plain, lambda key: asyncio.sleep(0)))) as runner:
        plain.answers.append((await runner.run("go", session="s")).text)
        plain.state = (await runner.session("s")).state

    for _ in range(4):
        agent = from_adk(shop(stopped, stops.park))
        async with Runner(agent, store=tmp_path / "runs.db") as runner:
            block = (
                runner.resume("r") if stops.heard else runner.start("go", session="s", run_id="r")
            )
            async with block as run:
                await stops.reached()
                run.stop(Detach("later"))
        assert run.record.status == "detached"
    async with Runner(from_adk(shop(stopped, stops.park)), store=tmp_path / "runs.db") as runner:
        stopped.answers.append((await finish(runner, "r")).text)
        stopped.state = (await runner.session("s")).state
    assert stops.heard == dict.fromkeys(["desk", "scout", "branch", "again"], Detach("later"))
    assert stopped == plain
    assert (plain.answers, len(plain.state)) == (["Twice."], 8)


async def test_a_stop_in_an_after_tool_callback_costs_neither_the_result_nor_the_callback():
    seen, stops, release = Seen(), Stops(), threading.Event()

    async def after(tool, args, tool_context, tool_response):
        stops.tell()
        await asyncio.to_thread(release.wait, 60)
        return {"checked": tool_response}

    def pay():
        return "paid"

    agent = LlmAgent(name="a", model=seen.model(a=[use("pay")]), tools=[pay])
    agent.after_tool_callback = after
    async with Runner(from_adk(agent)) as runner:
        async with runner.start("go") as run:
            await stops.reached()
            run.stop(Abort())
            await trio.testing.wait_all_tasks_blocked()
            await call_asyncio(asyncio.sleep, 0)
            release.set()
        [result] = await results(runner, run.id)
    assert (receipts(run.record), result.value) == ([("pay", "completed")], {"checked": "paid"})


async def test_a_question_under_an_agent_tool_is_answered_at_the_root():
    seen = Seen()

    def pay():
        seen.log.append("paid")

    model = seen.model(till=[use("pay"), "Paid."])
    till = LlmAgent(name="till", model=model, tools=[FunctionTool(pay, require_confirmation=True)])
    boss = scripted(call("till", request="Pay."), "done", tools=[from_adk(AgentTool(till))])
    async with Runner(boss) as runner:
        record = await runner.run("go")
        [question] = record.questions
        assert (question.tool, seen.log) == ("pay", [])
        async with runner.resume(record.id, answers={question.call_id: True}) as run:
            await run.wait()
        [result] = await results(runner, run.id)
    assert (result.value, seen.log) == ({"result": "Paid."}, ["paid"])


async def test_a_custom_agent_runs_again_from_its_top_on_the_state_that_it_first_saw(loop_kind):
    seen, stops = Seen(), Stops()

    class Kit(BaseToolset):
        async def get_tools(self, readonly_context=None):
            return []

        async def close(self):
            seen.log.append("closed")

    class Counter(BaseAgent):
        async def _run_async_impl(self, ctx):
            seen.log.append(count := ctx.session.state.get("count", 0) + 1)
            yield Event(author=self.name, actions=EventActions(state_delta={"count": count}))
            await stops.park("counter")
            yield Event(author=self.name, content=types.ModelContent("Counted."))

    idle = LlmAgent(name="idle", model=seen.model(), tools=[Kit()])
    async with Runner(from_adk(Counter(name="counter", sub_agents=[idle]))) as runner:
        async with runner.start("go", session="s") as run:
            await stops.reached()
            run.stop(Detach("later"))
        assert (await runner.session("s")).state == {"count": 1}
        assert (await finish(runner, run.id)).text == "Counted."
        assert (await runner.session("s")).state == {"count": 1}
    assert (seen.log, stops.heard) == ([1, 1, "closed"], {"counter": Detach("later")})


async def test_a_step_that_adk_runs_can_wait_and_its_failure_fails_the_run():
    seen = Seen()

    class Own(LlmAgent):
        async def _run_async_impl(self, ctx):
            async for event in super()._run_async_impl(ctx):
                yield event

    def ask():
        yield RequestInput(message="Sure?")

    def pay():
        seen.log.append("paid")

    model = seen.model(asks=[use("pay")], blocked=[LlmResponse(error_code="SAFETY")])
    tools = [FunctionTool(pay, require_confirmation=True)]
    for part, tool in [
        (Own(name="asks", model=model, tools=tools), "pay"),
        (
            App(name="app", root_agent=Workflow(name="flow", edges=[(START, ask)])),
            "adk_request_input",
        ),
    ]:
        async with Runner(from_adk(part)) as runner:
            record = await runner.run("go")
        assert (record.status, [each.tool for each in record.questions]) == ("waiting", [tool])
    async with Runner(from_adk(Own(name="blocked", model=model))) as runner:
        with pytest.raises(TrioAgentError, match="blocked ended with SAFETY"):
            await runner.run("go")
    assert seen.log == []


async def test_a_named_model_streams_and_is_given_its_signatures_back(monkeypatch):
    gemini = provider_servers.Gemini()
    replies = gemini.thinks_and_calls("look", {}), gemini.says("Ro", "me")
    async with serve(*replies) as server:
        monkeypatch.setenv("GOOGLE_API_KEY", provider_servers.KEY)
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", provider_servers.root(server))
        agent = from_adk(LlmAgent(name="a", model="gemini-3-pro-preview", tools=[look]))
        async with Runner(agent) as runner, runner.start("go") as run:
            deltas = [event.text async for event in run if isinstance(event, TextDelta)]
    assert "".join(deltas) == run.record.text == "Rome"
    assert gemini.signature(server.requests[1].json) == provider_servers.SIGNATURE
    assert gemini.ids(server.requests[1].json) == (None, None)


async def test_a_fallback_model_is_not_sent_the_signatures_of_another():
    first, second = Seen(), Seen()

    class Busy(Exception):
        status_code = 503

    signed = use("look").model_copy(update={"thought_signature": b"sig"})
    thought = types.Part(text="Hm.", thought=True, thought_signature=b"sig too")
    models = [first.model(a=[[thought, signed], Busy()]), second.model(a=["Done."])]
    models[1].model = "other"
    agent = LlmAgent(name="a", model=FallbackModel(models=models), tools=[FunctionTool(look)])
    async with Runner(from_adk(agent)) as runner:
        assert (await runner.run("go")).text == "Done."
    own, other = first.requests["a"][1], second.requests["a"][0]
    assert ["thought_signature" in part for part in own["contents"][1]["parts"]] == [True, True]
    assert other["contents"][1]["parts"] == [{"function_call": {"name": "look", "args": {}}}]
    assert (own["model"], other["model"]) == ("script", "other")


async def test_the_output_is_typed():
    model = Seen().model(a=['{"name": "Rome"}'])
    async with Runner(from_adk(LlmAgent(name="a", model=model, output_schema=City))) as runner:
        assert (await runner.run("go")).output == City(name="Rome")


async def test_the_runners_hooks_come_before_the_apps_callbacks():
    seen = Seen()

    def edit(ctx, request):
        messages = [attrs.evolve(request.messages[0], parts=(Text("***"),))]
        return attrs.evolve(request, instruction="Be brief.", messages=messages, tools=())

    agent = LlmAgent(name="a", model=seen.model(a=["Hi."]), instruction="Hi.", tools=[look])
    async with Runner(from_adk(agent), hooks=Hooks(before_model=edit)) as runner:
        await runner.run("secret")
    [request] = seen.requests["a"]
    assert (request["contents"][0]["parts"], request["tools"]) == ([{"text": "***"}], [])
    assert request["instruction"].startswith("Hi.")
    assert request["instruction"].endswith("Be brief.")


async def test_a_tool_that_a_callback_withdraws_is_not_run():
    def withdraw(callback_context, llm_request):
        llm_request.config.tools, llm_request.tools_dict = None, {}

    model = Seen().model(a=[use("look"), "Done."])
    agent = LlmAgent(name="a", model=model, tools=[look], before_model_callback=withdraw)
    async with Runner(from_adk(agent)) as runner:
        assert receipts(await runner.run("go")) == [("look", "not_started")]


async def test_a_request_that_cannot_be_made_fails_the_run():
    def add(callback_context, llm_request):
        llm_request.append_tools([FunctionTool(look)])

    def draw(callback_context):
        return types.ModelContent(types.Part.from_bytes(data=b"png", mime_type="image/png"))

    for options, kind, named in [
        ({"instruction": "{missing}"}, KeyError, "missing"),
        ({"before_model_callback": add}, TrioAgentError, "look was added to a request of a only"),
        ({"before_agent_callback": draw}, TrioAgentError, "more than text"),
        ({}, ModelError, "OSError: down"),
    ]:
        model = Seen().model(a=[OSError("down")])
        async with Runner(from_adk(LlmAgent(name="a", model=model, **options))) as runner:
            with pytest.raises(kind, match=named):
                await runner.run("go")


async def test_plugins_can_be_given_beside_an_agent():
    class Closed(BasePlugin):
        async def before_agent_callback(self, *, agent, callback_context):
            return types.ModelContent(f"{agent.name} is closed.")

    agent = from_adk(LlmAgent(name="a", model=Seen().model()), plugins=[Closed("closed")])
    async with Runner(agent) as runner:
        assert (await runner.run("go")).text == "a is closed."


def test_what_cannot_run_is_refused_by_name():
    def agent(name="a", **options):
        return LlmAgent(name=name, model=Seen().model(), **options)

    circular = agent()
    circular.tools.append(AgentTool(circular))
    for part, options, named in [
        (circular, {}, "a has itself as a tool"),
        (agent(tools=[load_memory]), {}, "memory_service="),
        (agent(), {"plugins": [BasePlugin]}, "list of ADK plugins"),
        (agent(), {"timeout": 1}, "an agent has no option 'timeout'"),
    ]:
        with pytest.raises(TypeError, match=named):
            from_adk(part, **options)
    with pytest.raises(ValueError, match="the name a is used twice"):
        from_adk(agent(sub_agents=[agent()]))
