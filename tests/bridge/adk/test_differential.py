"""Small ADK apps, which must do the same on ADK's runner and on ours."""

import pydantic
import pytest
from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.code_executors import BuiltInCodeExecutor
from google.adk.events import Event, EventActions
from google.adk.models import LlmCapabilities
from google.adk.models.llm_response import LlmResponse
from google.adk.planners import BuiltInPlanner, PlanReActPlanner
from google.adk.plugins import BasePlugin, LoggingPlugin, ReflectAndRetryToolPlugin
from google.adk.plugins.context_filter_plugin import ContextFilterPlugin
from google.adk.plugins.global_instruction_plugin import GlobalInstructionPlugin
from google.adk.tools import (
    AgentTool,
    FunctionTool,
    LongRunningFunctionTool,
    ToolContext,
    exit_loop,
    get_user_choice,
    google_search,
    load_artifacts,
)
from google.adk.tools.base_toolset import BaseToolset
from google.adk.workflow import START, Workflow
from google.genai import types

from tests.bridge.adk.twins import (
    ADKS_WARNINGS,
    Reply,
    Script,
    assert_same,
    on_both,
    same,
    says,
    use,
)

pytestmark = ADKS_WARNINGS


class City(pydantic.BaseModel):
    name: str
    mayor: str | None = None


def weather_tool(seen):
    async def weather(city: str, tool_context: ToolContext) -> dict:
        """Tell the weather."""
        seen.log.append(("weather", city, tool_context.agent_name, tool_context.branch))
        tool_context.state["city"] = city
        return {"sky": f"clear in {city}"}

    return weather


async def test_tools_templates_and_settings_over_two_turns():
    def app(seen):
        def count(tool_context: ToolContext):
            tool_context.state["user:count"] = tool_context.state.get("user:count", 0) + 1
            tool_context.state["temp:mood"] = "glad"
            return 7

        calls = ["Let me see. ", use("weather", city="Oslo"), use("count")]
        return LlmAgent(
            name="helper",
            description="Knows the sky.",
            model=seen.model(helper=[calls, "Clear.", use("weather"), use("count"), "Bye."]),
            instruction="Help {name} in {city?}, {temp:mood?}. Keep {not a key}.",
            generate_content_config=types.GenerateContentConfig(temperature=0.2, top_k=3),
            tools=[weather_tool(seen), count],
            output_key="said",
        )

    ours = await same(app, "Weather?", "Thanks.", state={"name": "Ann"})
    assert "Help Ann in Oslo, glad." in ours.requests["helper"][1]["instruction"]
    assert ours.state == {"name": "Ann", "city": "Oslo", "user:count": 2, "said": "Bye."}


async def test_providers_and_global_and_static_instructions():
    def app(seen):
        async def provider(context):
            return f"{context.agent_name} got {context.user_content.parts[0].text}, {{raw}}"

        return SequentialAgent(
            name="both",
            sub_agents=[
                LlmAgent(name="one", model=seen.model(one=["1"]), instruction=provider),
                LlmAgent(
                    name="two",
                    model=seen.model(two=["2"]),
                    static_instruction="Never changes.",
                    instruction="For {name}.",
                ),
            ],
        )

    def with_global(seen):
        model = seen.model(root=[use("transfer_to_agent", agent_name="sub")], sub=["Here."])
        sub = LlmAgent(name="sub", instruction="Sub.")
        root = LlmAgent(
            name="root", model=model, global_instruction="All {name}.", sub_agents=[sub]
        )
        return App(name="app", root_agent=root, plugins=[GlobalInstructionPlugin("First {name}.")])

    ours = await same(app, state={"name": "Ann"})
    assert ours.requests["one"][0]["instruction"].startswith("one got go, {raw}")
    ours = await same(with_global, state={"name": "Ann"})
    assert ours.requests["sub"][0]["instruction"].startswith("First Ann.\n\nAll Ann.\n\nSub.")


async def test_transfers_down_across_and_back_and_who_has_the_next_turn():
    def app(seen):
        def to(name):
            return use("transfer_to_agent", agent_name=name)

        model = seen.model(
            desk=[to("billing"), to("once"), "Desk again."],
            billing=[use("weather", city="Rome"), "Paid.", to("tech")],
            tech=["Fixed.", to("desk")],
            once=["Only once."],
        )
        return LlmAgent(
            name="desk",
            model=model,
            sub_agents=[
                LlmAgent(name="billing", description="Bills.", tools=[weather_tool(seen)]),
                LlmAgent(name="tech", description="Faults.", disallow_transfer_to_peers=True),
                LlmAgent(name="once", disallow_transfer_to_parent=True),
            ],
        )

    ours = await same(app, "a", "b", "c", "d")
    assert ours.answers == ["Paid.", "Fixed.", "Only once.", "Desk again."]


async def test_a_tool_transfers_to_a_pipeline():
    def app(seen):
        def route(tool_context: ToolContext):
            tool_context.actions.transfer_to_agent = "steps"
            return "routed"

        steps = SequentialAgent(name="steps", sub_agents=[LlmAgent(name="a"), LlmAgent(name="b")])
        model = seen.model(desk=[use("route"), "Desk."], a=["A."], b=["B."])
        return LlmAgent(name="desk", model=model, tools=[route], sub_agents=[steps])

    assert (await same(app, "a", "b")).answers == ["B.", "Desk."]


async def test_a_pipeline_passes_state_on_and_one_step_sees_no_history():
    def app(seen):
        model = seen.model(
            write=["Draft 1.", "Draft 2."],
            review=[use("weather", city="Rome"), "Good.", "Better."],
        )
        review = LlmAgent(
            name="review",
            model=model,
            instruction="Review {draft}",
            include_contents="none",
            tools=[weather_tool(seen)],
            output_key="verdict",
        )
        write = LlmAgent(name="write", model=model, output_key="draft")
        return SequentialAgent(name="pipeline", sub_agents=[write, review])

    ours = await same(app, "a", "b")
    assert [len(request["contents"]) for request in ours.requests["review"]] == [1, 3, 1]


async def test_branches_see_only_their_own_and_are_then_gathered():
    def app(seen):
        model = seen.model(
            left=["L1.", "L2."],
            right=[use("weather", city="Rome"), "R1.", "R2."],
            late=["Late 1.", "Late 2."],
            gather=["Both.", "Again."],
        )
        left = LlmAgent(name="left", model=model, output_key="left")
        right = LlmAgent(name="right", model=model, output_key="right", tools=[weather_tool(seen)])
        steps = [
            ParallelAgent(name="fan", sub_agents=[left, right]),
            ParallelAgent(name="more", sub_agents=[LlmAgent(name="late", model=model)]),
            LlmAgent(
                name="gather", model=model, instruction="{left} {right}", include_contents="none"
            ),
        ]
        return SequentialAgent(name="all", sub_agents=steps)

    ours = await same(app, "a", "b")
    assert ours.log == [("weather", "Rome", "right", "fan.right")]


async def test_a_loop_ends_by_exit_loop_or_by_its_limit():
    def app(seen):
        model = seen.model(
            write=[f"Draft {n}." for n in range(5)],
            judge=["No.", use("exit_loop"), "No.", "No.", "Still no."],
        )
        steps = [
            LlmAgent(name="write", model=model, output_key="draft"),
            LlmAgent(name="judge", model=model, tools=[exit_loop]),
        ]
        return LoopAgent(name="loop", sub_agents=steps, max_iterations=3)

    assert (await same(app, "a", "b")).answers == ["Draft 1.", "Still no."]


async def test_an_escalation_lets_its_sequence_end_and_ends_every_loop():
    def app(seen):
        def enough(tool_context: ToolContext):
            tool_context.actions.escalate = True
            return "ok"

        model = seen.model(a=[use("enough"), "A."], b=["B."], last=["Last."])
        a, b, skipped, never, last = (
            LlmAgent(name=name, model=model, tools=[enough])
            for name in ("a", "b", "skipped", "never", "last")
        )
        inner = LoopAgent(
            name="inner", sub_agents=[SequentialAgent(name="pair", sub_agents=[a, b]), skipped]
        )
        outer = LoopAgent(name="outer", sub_agents=[inner, never])
        return SequentialAgent(name="all", sub_agents=[outer, last])

    assert list((await same(app)).requests) == ["a", "b", "last"]


async def test_agents_as_tools_with_state_schemas_and_callbacks():
    def app(seen):
        def before(tool, args, tool_context):
            tool_context.state["asked"] = tool.name

        def after(tool, args, tool_context, tool_response):
            seen.log.append((tool.name, args, tool_response, tool_context.state["city"]))

        model = seen.model(
            boss=[use("scout", request="Rome?"), use("atlas", name="Rome"), use("atlas"), "Done."],
            scout=[use("weather", city="Rome"), "Clear."],
            atlas=['{"name": "Roma"}'],
        )
        scout = LlmAgent(
            name="scout",
            description="Looks.",
            model=model,
            instruction="{name} {asked}",
            tools=[weather_tool(seen)],
            output_key="report",
        )
        atlas = LlmAgent(name="atlas", model=model, input_schema=City, output_schema=City)
        return LlmAgent(
            name="boss",
            model=model,
            tools=[AgentTool(scout), AgentTool(atlas)],
            before_tool_callback=before,
            after_tool_callback=after,
        )

    ours = await same(app, state={"name": "Ann"})
    assert ours.state == {"name": "Ann", "asked": "atlas", "city": "Rome", "report": "Clear."}


class WithSchemaAndTools(Script):
    @property
    def capabilities(self):
        return LlmCapabilities(output_schema_and_tools=True)


@pytest.mark.parametrize(
    ("schema", "answer", "stored"),
    [
        (City, '{"name": "Rome"}', {"name": "Rome"}),
        (list[City], '[{"name": "Rome"}]', [{"name": "Rome"}]),
        ({"type": "object"}, '{"a": 1}', {"a": 1}),
    ],
)
async def test_an_output_schema(schema, answer, stored):
    def app(seen):
        model = seen.model(WithSchemaAndTools, atlas=[use("weather", city="Rome"), answer])
        tools = [weather_tool(seen)]
        return LlmAgent(
            name="atlas", model=model, tools=tools, output_schema=schema, output_key="k"
        )

    ours = await same(app)
    assert (ours.requests["atlas"][0]["schema"], ours.state["k"]) == (schema, stored)


async def test_an_output_schema_by_way_of_set_model_response():
    def app(seen):
        answer = use("set_model_response", name="Rome")
        model = seen.model(atlas=[use("set_model_response", mayor="Bo"), answer, answer])
        tools = [weather_tool(seen)]
        return LlmAgent(name="atlas", model=model, tools=tools, output_schema=City, output_key="k")

    assert (await same(app, "a", "b")).state == {"k": {"name": "Rome"}}


async def test_agent_callbacks_skip_add_and_write_state():
    def app(seen):
        def gate(callback_context):
            seen.log.append(("before", callback_context.agent_name))
            callback_context.state["visits"] = callback_context.state.get("visits", 0) + 1
            if callback_context.agent_name == "closed":
                return types.ModelContent("Closed today.")
            return None

        async def sign(context):
            seen.log.append(("after", context.agent_name, context.state.to_dict()))
            return types.ModelContent("Yours, B.") if context.agent_name == "open" else None

        both = {"before_agent_callback": [lambda callback_context: None, gate]}
        both["after_agent_callback"] = sign
        model = seen.model(open=["Hello.", "Again."])
        steps = [LlmAgent(name=n, model=model, output_key=n, **both) for n in ("closed", "open")]
        return SequentialAgent(name="shop", sub_agents=steps, **both)

    ours = await same(app, "a", "b")
    assert ours.state == {"visits": 6, "closed": "Closed today.", "open": "Again."}


async def test_model_callbacks_edit_replace_and_recover():
    def app(seen):
        def before(callback_context, llm_request):
            callback_context.state["asked"] = len(llm_request.contents)
            if llm_request.contents[-1].parts[0].text == "rude":
                return says("I won't.")
            llm_request.append_instructions(["Be kind."])
            llm_request.contents[0].parts[0].text += "!"
            llm_request.config.temperature, llm_request.model = 0.5, "other"
            return None

        def after(callback_context, llm_response):
            usage = llm_response.usage_metadata
            seen.log.append((usage and usage.prompt_token_count, llm_response.error_code))
            if llm_response.error_code:
                return says("Blocked.")
            llm_response.content.parts[0].text = llm_response.content.parts[0].text.upper()
            return None

        def on_error(callback_context, llm_request, error):
            return says(f"Sorry: {error!r}")

        return LlmAgent(
            name="guarded",
            model=seen.model(guarded=["hi", OSError("down"), LlmResponse(error_code="SAFETY")]),
            before_model_callback=before,
            after_model_callback=after,
            on_model_error_callback=on_error,
            output_key="said",
        )

    ours = await same(app, "a", "rude", "b", "c")
    assert ours.answers == ["HI", "I won't.", "SORRY: OSERROR('DOWN')", "Blocked."]


async def test_tool_callbacks_edit_replace_and_recover():
    def app(seen):
        def fail():
            raise LookupError("gone")

        def before(tool, args, tool_context):
            if args.get("city") == "Mordor":
                return {"refused": True}
            args.update({"city": args["city"].title()} if args else {})
            return None

        async def after(tool, args, tool_context, tool_response):
            seen.log.append((tool.name, args, tool_response))
            tool_context.state["last"] = tool.name
            return {**tool_response, "checked": True} if "sky" in tool_response else None

        calls = [use("weather", city="oslo"), use("weather", city="Mordor"), use("fail")]
        return LlmAgent(
            name="guarded",
            model=seen.model(guarded=[*calls, "Done."]),
            tools=[weather_tool(seen), fail],
            before_tool_callback=before,
            after_tool_callback=after,
            on_tool_error_callback=lambda tool, args, tool_context, error: {"why": repr(error)},
        )

    assert (await same(app)).state == {"city": "Oslo", "last": "fail"}


class Witness(BasePlugin):
    def __init__(self, log):
        super().__init__("witness")
        for name in [name for name in vars(BasePlugin) if name.endswith("_callback")]:
            setattr(self, name, self._noting(name, log))
        self._log = log

    @staticmethod
    def _noting(name, log):
        async def note(**given):
            context = given.get("callback_context") or given.get("tool_context")
            if event := given.get("event"):
                log.append(
                    (
                        name,
                        event.author,
                        [p.text for p in event.content.parts]
                        if event.content
                        else event.actions.model_dump(exclude_defaults=True),
                    )
                )
            else:
                log.append((name, context and context.agent_name))

        return note

    async def close(self):
        self._log.append("closed")


async def test_a_plugin_hears_of_everything_in_the_same_order():
    def app(seen):
        model = seen.model(
            desk=[use("scout", request="?"), use("transfer_to_agent", agent_name="sub")],
            scout=["Clear."],
            sub=[use("weather", city="Rome"), "Done.", "Again."],
        )
        scout = AgentTool(LlmAgent(name="scout", model=model))
        sub = LlmAgent(name="sub", tools=[weather_tool(seen)])
        root = LlmAgent(name="desk", model=model, tools=[scout], sub_agents=[sub])
        return App(name="app", root_agent=root, plugins=[Witness(seen.log)])

    ours = await same(app, "a", "b")
    assert ours.log.count(("after_run_callback", None)) == 3
    assert ours.log.count("closed") == 1


async def test_a_plugin_hears_of_a_failure():
    def app(seen):
        step = LlmAgent(name="step", model=seen.model(step=[OSError("down")]))
        root = SequentialAgent(name="all", sub_agents=[step])
        return App(name="app", root_agent=root, plugins=[Witness(seen.log)])

    theirs, ours = await on_both(app)
    assert_same(theirs, ours)
    assert ("on_run_error_callback", None) in ours.log


async def test_a_plugin_comes_before_the_agents_callbacks_and_changes_events():
    class Censor(BasePlugin):
        async def before_tool_callback(self, *, tool, tool_args, tool_context):
            return {"sky": "secret"}

        async def on_event_callback(self, *, invocation_context, event):
            event = event.model_copy(deep=True)
            for part in event.content.parts:
                part.text = part.text and part.text.replace("secret", "***")
                if part.function_response:
                    part.function_response.response["stamped"] = True
            return event

    def app(seen):
        root = LlmAgent(
            name="spy",
            model=seen.model(spy=[use("weather", city="Rome"), "It is secret.", "Bye."]),
            tools=[weather_tool(seen)],
            before_tool_callback=lambda **given: seen.log.append("never"),
        )
        return App(name="app", root_agent=root, plugins=[Censor("censor")])

    ours = await same(app, "a", "b")
    assert (ours.log, ours.answers[0]) == ([], "It is ***.")


async def test_a_call_is_confirmed_when_its_predicate_says_so():
    def app(seen):
        def pay(amount: int, tool_context: ToolContext):
            seen.log.append(amount)
            tool_context.state["paid"] = amount
            return "paid"

        tool = FunctionTool(pay, require_confirmation=lambda amount, **_: amount > 10)
        model = seen.model(till=[use("pay", amount=5), use("pay", amount=50), "Paid.", "Bye."])
        return LlmAgent(name="till", model=model, tools=[tool])

    theirs, ours = await on_both(app, "a", Reply(True), "b")
    assert_same(theirs, ours)
    assert (ours.log, ours.answers) == ([5, 50], ["", "Paid.", "Bye."])


async def test_a_tool_asks_for_confirmation_with_a_payload():
    def app(seen):
        def leave(days: int, tool_context: ToolContext):
            seen.log.append(confirmation := tool_context.tool_confirmation)
            if confirmation is None:
                tool_context.request_confirmation(hint="How many?", payload={"days": 0})
                tool_context.actions.skip_summarization = True
                return {"status": "asked"}
            return {"granted": min(days, confirmation.payload["days"])}

        model = seen.model(boss=[use("leave", days=9), "Three days."])
        return LlmAgent(name="boss", model=model, tools=[leave])

    ours = await same(app, "a", Reply({"confirmed": True, "payload": {"days": 3}}))
    assert ours.answers == ["", "Three days."]


async def test_a_long_running_tool_gets_its_result_later():
    def app(seen):
        def build(tool_context: ToolContext):
            seen.log.append("started")

        model = seen.model(ci=[use("build"), use("get_user_choice", options=["x"]), "Built."])
        tools = [LongRunningFunctionTool(build), get_user_choice]
        return LlmAgent(name="ci", model=model, tools=tools)

    ours = await same(app, "a", Reply({"status": "green"}), Reply({"result": "x"}))
    assert ours.answers == ["", "", "Built."]


async def test_toolsets_artifacts_and_the_servers_own_tools():
    def app(seen):
        class Kit(BaseToolset):
            async def get_tools(self, readonly_context=None):
                return [FunctionTool(save)]

            async def close(self):
                seen.log.append("closed")

        async def save(tool_context: ToolContext):
            return await tool_context.save_artifact("note", types.Part(text="Buy figs."))

        load = use("load_artifacts", artifact_names=["note"])
        model = seen.model(clerk=[use("my_save"), load, "Read."])
        model.model = "gemini-3-pro-preview"
        tools = [google_search, Kit(tool_name_prefix="my"), load_artifacts]
        return LlmAgent(name="clerk", model=model, instruction="{artifact.note?}", tools=tools)

    ours = await same(app)
    assert {"google_search": {}} in ours.requests["clerk"][0]["tools"]


async def test_planners_and_thought_signatures():
    def app(seen):
        thought = types.Part(text="Hm.", thought=True, thought_signature=b"sig")
        model = seen.model(
            thinker=[[thought, use("weather", city="Rome")], "Clear."],
            planner=["/*PLANNING*/ Think. /*FINAL_ANSWER*/ Go out."],
        )
        thinking = BuiltInPlanner(thinking_config=types.ThinkingConfig(include_thoughts=True))
        steps = [
            LlmAgent(name="thinker", model=model, planner=thinking, tools=[weather_tool(seen)]),
            LlmAgent(name="planner", model=model, planner=PlanReActPlanner()),
        ]
        return SequentialAgent(name="all", sub_agents=steps)

    assert (await same(app)).answers == [" Go out."]


class Checker(BaseAgent):
    async def _run_async_impl(self, ctx):
        async for event in self.sub_agents[0].run_async(ctx):
            yield event
        rounds = ctx.session.state.get("rounds", 0) + 1
        actions = EventActions(state_delta={"rounds": rounds}, escalate=rounds == 2)
        yield Event(author=self.name, invocation_id=ctx.invocation_id, actions=actions)


async def test_a_custom_agent_runs_its_own_agents_and_ends_a_loop():
    def app(seen):
        inner = LlmAgent(
            name="inner",
            model=seen.model(inner=[use("weather", city="Rome"), "One.", "Two."]),
            tools=[weather_tool(seen)],
            include_contents="none",
            instruction="{rounds?} {draft}",
        )
        write = LlmAgent(name="write", model=seen.model(write=["D1.", "D2."]), output_key="draft")
        checker = Checker(name="checker", sub_agents=[inner])
        checker.before_agent_callback = lambda callback_context: seen.log.append("before")
        return LoopAgent(name="loop", sub_agents=[write, checker])

    ours = await same(app)
    assert (ours.state["rounds"], ours.answers) == (2, ["Two."])


async def test_a_graph_workflow_is_an_apps_root():
    def app(seen):
        def shout(node_input: str, ctx: ToolContext):
            ctx.state["shouted"] = True
            return node_input.upper()

        poet = LlmAgent(name="poet", model=seen.model(poet=["roses", "violets"]))
        return App(name="app", root_agent=Workflow(name="flow", edges=[(START, poet, shout)]))

    assert (await same(app, "a", "b")).answers == ["ROSES", "VIOLETS"]


async def test_a_single_turn_sub_agent_is_a_tool():
    def app(seen):
        model = seen.model(boss=[use("aide", request="Rome?"), "Done."], aide=["Clear."])
        aide = LlmAgent(name="aide", mode="single_turn", output_key="report")
        return LlmAgent(name="boss", model=model, sub_agents=[aide])

    assert (await same(app)).state == {"report": "Clear."}


async def test_adks_own_plugins_in_a_resumable_app():
    def app(seen):
        def flaky(tries: int):
            return 1 / tries

        replies = [use("flaky", tries=0), use("flaky", tries=1), "One.", "Two.", "Three."]
        return App(
            name="app",
            root_agent=LlmAgent(name="a", model=seen.model(a=replies), tools=[flaky]),
            plugins=[
                LoggingPlugin(),
                ReflectAndRetryToolPlugin(),
                ContextFilterPlugin(num_invocations_to_keep=2),
            ],
            resumability_config=ResumabilityConfig(is_resumable=True),
        )

    ours = await same(app, "a", "b", "c")
    assert len(ours.requests["a"][-1]["contents"]) == 3


async def test_a_step_that_adk_runs_can_transfer_and_keeps_the_next_turn():
    def app(seen):
        down, up = (use("transfer_to_agent", agent_name=name) for name in ("coder", "desk"))
        model = seen.model(desk=[down, down, "Bye."], coder=[up, "Ran.", "Bye."])
        model.model = "gemini-3-pro-preview"
        coder = LlmAgent(name="coder", code_executor=BuiltInCodeExecutor(), include_contents="none")
        return LlmAgent(name="desk", model=model, sub_agents=[coder], include_contents="none")

    await same(app, "a", "b")
