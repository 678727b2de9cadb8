"""ADK's tools and functions, as the tools of our agents."""

import asyncio
import datetime
import enum
import logging
import threading

import pydantic
import pytest
import trio
import trio.testing
from google.adk.artifacts import InMemoryArtifactService
from google.adk.auth.auth_credential import AuthCredential, OAuth2Auth
from google.adk.auth.auth_schemes import OpenIdConnectWithConfig
from google.adk.auth.auth_tool import AuthConfig
from google.adk.auth.credential_service.in_memory_credential_service import (
    InMemoryCredentialService,
)
from google.adk.auth.credential_service.session_state_credential_service import (
    SessionStateCredentialService,
)
from google.adk.events import Event, RequestInput
from google.adk.events.ui_widget import UiWidget
from google.adk.memory import InMemoryMemoryService
from google.adk.tools import (
    BaseTool,
    ExampleTool,
    FunctionTool,
    LongRunningFunctionTool,
    ToolContext,
    exit_loop,
    google_search,
    load_artifacts,
    load_memory,
    preload_memory,
    transfer_to_agent,
    url_context,
)
from google.adk.workflow import START, Workflow, node
from google.genai import types

from tests.bridge.adk.twins import ON_BOTH_LOOPS
from tests.support.basics import finish, gist, receipts, results, scripted
from trioagent import (
    Abort,
    Agent,
    Detach,
    Image,
    Loop,
    Runner,
    Text,
    ToolResult,
    ToolUpdate,
    TrioAgentError,
    current_stop_reason,
)
from trioagent.testing import ScriptedModel, call
from trioagent_bridge import call_asyncio
from trioagent_bridge.adk import from_adk

pytestmark = [
    *ON_BOTH_LOOPS,
    pytest.mark.filterwarnings(r"ignore:\[EXPERIMENTAL\]"),
]

SIGN_IN = AuthConfig(
    auth_scheme=OpenIdConnectWithConfig(
        authorization_endpoint="http://127.0.0.1/unused", token_endpoint="http://127.0.0.1/unused"
    ),
    raw_auth_credential=AuthCredential(
        auth_type="openIdConnect", oauth2=OAuth2Auth(client_id="id", client_secret="hush-client")
    ),
    credential_key="mail",
)
TOKEN = AuthCredential(auth_type="oauth2", oauth2=OAuth2Auth(access_token="hush-token"))


async def once(part, args=None, state=None, **options):
    """Have a model call the tool. Return the result, and the state as it is stored."""
    ours = from_adk(part, **options)
    async with Runner(scripted(call(ours.name, **args or {}), "done", tools=[ours])) as runner:
        record = await runner.run("go", session="s", state=state)
        [result] = await results(runner, record.id)
        return result, (await runner.session("s")).state


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]


async def cancel_has_crossed():
    await trio.testing.wait_all_tasks_blocked()
    await call_asyncio(asyncio.sleep, 0)


class Flag:
    """An event for Trio, the loop and threads alike."""

    def __init__(self):
        self._event = threading.Event()
        self.set = self._event.set

    def block(self):
        assert self._event.wait(60)

    async def wait(self):
        await trio.to_thread.run_sync(self.block, abandon_on_cancel=True)


class Order(pydantic.BaseModel):
    item: str
    note: str | None = None


class Size(enum.Enum):
    BIG = "big"


async def test_a_function_has_adks_declaration_and_argument_handling():
    def place(order: Order, tool_context: ToolContext, count: int = 1) -> dict:
        """Place an order.

        Args:
            order: What is wanted.
        """
        return {"placed": order.item * count}

    declared, ours = FunctionTool(place)._get_declaration(), from_adk(place)
    assert (ours.name, ours.description) == ("place", declared.description)
    assert ours.parameters == declared.parameters_json_schema
    assert list(ours.parameters["properties"]) == ["order", "count"]
    result, _ = await once(place, {"order": {"item": "ab"}, "count": 2}, name="buy")
    assert (result.name, result.value) == ("buy", {"placed": "abab"})
    result, _ = await once(place)
    assert "mandatory input parameters are not present:\norder" in result.value["error"]


async def test_geminis_schema_becomes_json_schema():
    class Tag(BaseTool):
        def _get_declaration(self):
            word = types.Schema(type="STRING", enum=["UP"], nullable=True)
            properties = {
                "type": types.Schema(type="ARRAY", items=word, min_items=1),
                "nullable": types.Schema(any_of=[types.Schema(ref="#/defs/n")]),
            }
            schema = types.Schema(
                type="OBJECT", properties=properties, defs={"n": types.Schema(type="INTEGER")}
            )
            return types.FunctionDeclaration(name=self.name, parameters=schema)

        async def run_async(self, *, args, tool_context):
            return args["type"].pop()

    tag = from_adk(Tag(name="tag", description=""))
    word = {"type": ["string", "null"], "enum": ["UP", None]}
    assert tag.parameters == {
        "type": "object",
        "properties": {
            "type": {"type": "array", "items": word, "minItems": 1},
            "nullable": {"anyOf": [{"$ref": "#/$defs/n"}]},
        },
        "$defs": {"n": {"type": "integer"}},
    }
    assert from_adk(look_up).parameters == {"type": "object", "properties": {}}
    agent = scripted(call("tag", type=["UP"]), "done", tools=[tag])
    async with Runner(agent) as runner:
        await runner.run("go")
    _, asked, result = agent.model.requests[-1].messages
    assert (asked.calls[0].args, result.value) == ({"type": ["UP"]}, {"result": "UP"})


def look_up():
    raise LookupError("nothing here")


@pytest.mark.parametrize(
    ("value", "sent"),
    [
        (None, {"result": None}),
        ([1, Size.BIG], {"result": [1, "big"]}),
        (Order(item="a"), {"result": {"item": "a"}}),
        (
            {"on": datetime.date(2020, 1, 2), "raw": b"hi", "none": None},
            {"on": "2020-01-02", "raw": "aGk=", "none": None},
        ),
    ],
)
async def test_results_are_what_adk_would_send(value, sent):
    async def give():
        return value

    result, _ = await once(give)
    assert (result.value, result.error_code) == (sent, None)


async def test_state_is_stored_with_the_result():
    def write(tool_context: ToolContext):
        state = tool_context.state
        state["cart"].append("pear")
        state.update({"user:name": "Ann", "app:open": True, "temp:seen": 1})
        tool_context.actions.state_delta["direct"] = 2
        tool_context.custom_metadata["trace"] = "t"

    async def read(tool_context: ToolContext):
        return {**tool_context.state.to_dict(), "metadata": tool_context.custom_metadata}

    agent = scripted(call("write"), call("read"), "done", tools=[from_adk(write), from_adk(read)])
    async with Runner(agent) as runner:
        record = await runner.run("go", session="s", state={"cart": ["fig"], "same": [1]})
        written, seen = await results(runner, record.id)
    stored = {"cart": ["fig", "pear"], "user:name": "Ann", "app:open": True, "direct": 2}
    assert written.state_delta == stored
    assert seen.value == {**stored, "same": [1], "temp:seen": 1, "metadata": {"trace": "t"}}
    assert seen.state_delta == {}


async def test_a_tool_that_raises_stores_no_state():
    def fail(tool_context: ToolContext):
        tool_context.state["cart"].append("pear")
        tool_context.state["user:name"] = "Ann"
        look_up()

    result, state = await once(fail, state={"cart": []})
    assert (result.error_code, result.value) == ("TOOL_ERROR", "LookupError: nothing here")
    assert state == {"cart": []}


async def test_the_context_names_our_run_and_the_call_id_survives_a_resume():
    entered, seen, heard = Flag(), [], []

    async def work(tool_context: ToolContext):
        seen.append(tool_context)
        tool_context.state["tries"] = tool_context.state.get("tries", 0) + 1
        if len(seen) == 1:
            entered.set()
            try:
                await asyncio.Event().wait()
            finally:
                heard.append((current_stop_reason(), tool_context.is_aborted))

    agent = scripted(call("work"), "done", name="help desk", tools=[from_adk(work)])
    async with Runner(agent, app="shop") as runner:
        async with runner.start("go", session="s", user="ann") as run:
            await entered.wait()
            run.stop(Detach("later"))
        record = await finish(runner, run.id)
        assert (await runner.session("s", user="ann")).state == {"tries": 1}
    assert heard == [(Detach("later"), False)]
    call_id = record.receipts[0].call_id
    assert [(c.function_call_id, c.attempt_count) for c in seen] == [(call_id, 1), (call_id, 2)]
    context, session = seen[1], seen[1].session
    assert (context.invocation_id, context.agent_name) == (run.id, "help desk")
    assert (session.app_name, context.user_id, session.id) == ("shop", "ann", "s")
    assert context.user_content.parts[0].text == "go"
    assert [event.author for event in session.events] == ["user", "help desk"]
    assert len(seen[0].session.model_dump()["events"]) == 2


async def test_sync_tools_block_neither_each_other_nor_the_loop():
    # More than any executor has threads.
    meeting = threading.Barrier(41)

    def meet():
        meeting.wait(60)
        return asyncio.run(asyncio.sleep(0, "met"))

    async def join():
        await asyncio.to_thread(meeting.wait, 60)

    tools = [from_adk(meet), from_adk(join)]
    async with Runner(scripted([call("meet")] * 40 + [call("join")], "ok", tools=tools)) as runner:
        record = await runner.run("go")
        values = [result.value["result"] for result in await results(runner, record.id)]
    assert values.count("met") == 40


@pytest.mark.parametrize("in_time", [True, False])
async def test_a_stopped_sync_tool_keeps_its_result_or_is_pending(in_time):
    entered, release, ended, heard = Flag(), Flag(), Flag(), []

    def slow(tool_context: ToolContext):
        entered.set()
        release.block()
        heard.append((current_stop_reason(), tool_context.is_aborted))
        tool_context.state["paid"] = True
        ended.set()
        return "paid"

    agent = scripted(call("slow"), "done", tools=[from_adk(slow)])
    async with Runner(agent, grace=30 if in_time else 0.05) as runner:
        async with runner.start("go", session="s") as run:
            await entered.wait()
            run.stop(Abort("no"))
            if in_time:
                await cancel_has_crossed()
                release.set()
        release.set()
        await ended.wait()
        state = (await runner.session("s")).state
    assert receipts(run.record) == [("slow", "completed" if in_time else "pending")]
    assert state == ({"paid": True} if in_time else {})
    assert heard == [(Abort("no"), True)]


async def test_a_stopped_sync_generator_takes_no_further_step():
    entered, release, steps = Flag(), Flag(), []

    def climb():
        entered.set()
        release.block()
        steps.append(1)
        yield Event(message="one")
        steps.append(2)
        yield "top"

    async with Runner(scripted(call("climb"), "done", tools=[from_adk(climb)])) as runner:
        async with runner.start("go") as run:
            await entered.wait()
            run.stop(Abort())
            await cancel_has_crossed()
            release.set()
    assert (steps, receipts(run.record)) == ([1], [("climb", "cancelled")])


async def test_the_options_of_tool_apply():
    async def stall():
        await asyncio.Event().wait()

    result, _ = await once(stall, timeout=0.01, replay=False)
    assert result.error_code == "TOOL_TIMEOUT"


async def test_a_workflow_runs_as_a_tool():
    threads = []

    def double(node_input: Order, ctx: ToolContext):
        threads.append(threading.current_thread().name)
        ctx.state["doubled"] = True
        return node_input.item * 2

    async def shout(node_input: str):
        return node_input.upper()

    flow = Workflow(name="flow", input_schema=Order, edges=[(START, double, shout)])
    result, state = await once(flow, {"item": "ab"})
    assert (result.value, state) == ({"result": "ABAB"}, {"doubled": True})
    assert threads == ["trioagent ADK tool"]


async def test_progress_and_widgets_reach_readers():
    seen = Flag()

    async def count(tool_context: ToolContext):
        yield Event(message="halfway")
        await asyncio.to_thread(seen.block)
        yield {"total": 2}

    def show(tool_context: ToolContext):
        tool_context.render_ui_widget(UiWidget(id="w", provider="p", payload={}))

    agent = scripted(call("count"), call("show"), "done", tools=[from_adk(count), from_adk(show)])
    updates = []
    async with Runner(agent) as runner, runner.start("go") as run:
        async for event in run:
            if isinstance(event, ToolUpdate):
                updates.append(event.value)
                seen.set()
    assert updates == ["halfway", {"ui_widget": {"id": "w", "provider": "p", "payload": {}}}]
    assert gist(agent.model.requests[1].messages)[-1] == ("count", {"total": 2})


async def test_artifacts_are_saved_and_load_artifacts_shows_them_for_one_request():
    async def draw(tool_context: ToolContext):
        picture = types.Part.from_bytes(data=b"png", mime_type="image/png")
        return await tool_context.save_artifact("cat.png", picture)

    service = InMemoryArtifactService()
    tools = [from_adk(part, artifact_service=service) for part in (draw, load_artifacts)]
    load = call("load_artifacts", artifact_names=["cat.png"])
    agent = scripted(call("draw"), load, call("draw"), "done", instruction="Hi.", tools=tools)
    async with Runner(agent) as runner:
        await runner.run("go")
    first, second, third, fourth = agent.model.requests
    assert first.instruction == "Hi."
    assert second.instruction.startswith('Hi.\n\nYou have a list of artifacts:\n  ["cat.png"]')
    assert third.messages[-1].parts == (Text("Artifact cat.png is:"), Image(b"png"))
    assert list(third.messages[:-1]) == list(fourth.messages[:-2])
    assert fourth.messages[-1].value == {"result": 1}


async def test_a_session_goes_into_memory_and_comes_back():
    async def remember(tool_context: ToolContext):
        await tool_context.add_session_to_memory()

    memory = {"memory_service": InMemoryMemoryService()}
    writer = scripted(call("remember"), "done", tools=[from_adk(remember, **memory)])
    tools = [from_adk(preload_memory, **memory), from_adk(load_memory, **memory)]
    reader = scripted(call("load_memory", query="cat"), "done", tools=tools)
    async with Runner(writer) as runner:
        await runner.run("my cat is Tom")
    async with Runner(reader) as runner:
        await runner.run("which cat")
    first, second = reader.model.requests
    assert [spec.name for spec in first.tools] == ["load_memory"]
    assert "You have memory" in first.instruction
    assert "user: my cat is Tom" in first.messages[0].text
    assert first.messages[1].text == "which cat"
    [found] = second.messages[2].value["result"]["memories"]
    assert found["content"]["parts"] == [{"text": "my cat is Tom"}]


async def test_examples_join_the_instruction():
    example = {"input": {"parts": [{"text": "ping"}]}, "output": [{"parts": [{"text": "pong"}]}]}
    agent = scripted("done", instruction="Hi.", tools=[from_adk(ExampleTool([example]))])
    async with Runner(agent) as runner:
        await runner.run("go")
    [request] = agent.model.requests
    assert request.instruction.startswith("Hi.\n\n<EXAMPLES>")
    assert ("pong" in request.instruction, request.tools) == (True, ())


class Editor(BaseTool):
    def __init__(self, edit):
        super().__init__(name="editor", description="")
        self.edit = edit

    async def process_llm_request(self, *, tool_context, llm_request):
        self.edit(tool_context, llm_request)


async def test_a_tool_may_rewrite_a_result_for_the_model_alone():
    def shorten(context, request):
        if response := request.contents[-1].parts[0].function_response:
            response.response = {"result": "cut"}

    tools = [from_adk(Editor(shorten)), from_adk(look_up, name="fail")]
    agent = scripted([call("fail"), call("fail")], "done", tools=tools)
    async with Runner(agent) as runner:
        stored = await results(runner, (await runner.run("go")).id)
    shown = gist(agent.model.requests[-1].messages)[2:]
    assert shown == [("fail", {"result": "cut"}), ("fail", "TOOL_ERROR")]
    assert [result.error_code for result in stored] == ["TOOL_ERROR"] * 2


SERVER_SIDE = [types.Tool(code_execution=types.ToolCodeExecution())]


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda c, r: setattr(r.config, "temperature", 0), "temperature"),
        (lambda c, r: setattr(r, "model", "other"), "set model"),
        (lambda c, r: setattr(r.config, "tools", SERVER_SIDE), r"code_execution.*from_adk\(llm"),
        (lambda c, r: r.append_tools([FunctionTool(look_up)]), "look_up"),
        (lambda c, r: c.state.update({"count": 1}), "count in the state"),
    ],
)
async def test_an_edit_that_cannot_be_carried_fails_the_run(edit, named):
    agent = scripted("done", tools=[from_adk(Editor(edit))])
    async with Runner(agent) as runner:
        with pytest.raises(TrioAgentError, match=f"editor .*{named}"):
            await runner.run("go", state={"odd": float("nan")})
    assert not agent.model.requests


async def test_credentials_go_through_the_service():
    async def save(tool_context: ToolContext):
        signed_in = SIGN_IN.model_copy(update={"exchanged_auth_credential": TOKEN})
        await tool_context.save_credential(signed_in)

    async def load(tool_context: ToolContext):
        return await tool_context.load_credential(SIGN_IN) == TOKEN

    service = InMemoryCredentialService()
    await once(save, credential_service=service)
    result, state = await once(load, credential_service=service)
    assert (result.value, state) == ({"result": True}, {})


async def test_credentials_in_the_state_last_for_the_run_and_are_never_stored(tmp_path, caplog):
    secrets = {
        "user:mail": TOKEN,
        "dumped": [{"api": {"authType": "apiKey", "apiKey": "hush-key"}}],
        "google": '{"token": "t", "refresh_token": "hush-refresh"}',
        "bigquery_token_cache": "hush-cache",
    }

    def keep(tool_context: ToolContext):
        tool_context.state.update({**secrets, "plain": {"auth_type": "oauth2"}})

    def use(tool_context: ToolContext):
        return ["hush" in str(tool_context.state.get(key)) for key in secrets]

    caplog.set_level(logging.DEBUG)
    agent = scripted(call("keep"), call("use"), "done", tools=[from_adk(keep), from_adk(use)])
    async with Runner(agent, store=tmp_path / "runs.db") as runner:
        kept, used = await results(runner, (await runner.run("go")).id)
    assert kept.state_delta == {"plain": {"auth_type": "oauth2"}}
    assert used.value == {"result": [True] * 4}
    assert "state['user:mail'] holds a credential" in caplog.text
    assert "hush" not in caplog.text
    assert not any(b"hush" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def action(name, value):
    return lambda context: setattr(context.actions, name, value)


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (action("rewind_before_invocation_id", "i"), "actions.rewind_before_invocation_id"),
        (lambda c: setattr(c, "route", "left"), "tool_context.route"),
        (lambda c: setattr(c._invocation_context, "end_invocation", True), "end_invocation"),
        (lambda c: c._invocation_context.session_service.list_sessions(), "session service"),
        (lambda c: c.list_artifacts(), "from_adk(part, artifact_service=...)"),
        (lambda c: c.search_memory("q"), "from_adk(part, memory_service=...)"),
        (lambda c: c.load_credential(SIGN_IN), "from_adk(part, credential_service=...)"),
        (lambda c: object(), "have to be JSON"),
        (lambda c: c.state.update({"client": object()}), "state['client']"),
    ],
)
async def test_what_a_call_cannot_have_is_a_loud_error(use, named, caplog):
    def ask(tool_context: ToolContext):
        tool_context.state["changed"] = True
        return use(tool_context)

    result, state = await once(ask)
    assert (result.error_code, state) == ("TOOL_ERROR", {})
    assert named in result.value
    assert [named in message for message in errors(caplog)] == [True]
    assert "hush" not in result.value + caplog.text


async def test_a_node_that_waits_for_a_person_has_its_call_wait():
    @node(rerun_on_resume=True)
    def ask(ctx):
        yield ctx.resume_inputs.get("sure") or RequestInput(interrupt_id="sure", message="sure?")

    model = ScriptedModel([call("ask"), "Done."])
    async with Runner(Agent("a", model=model, tools=[from_adk(ask)])) as runner:
        [question] = (record := await runner.run("go")).questions
        assert question.details["message"] == "sure?"
        async with runner.resume(record.id, answers={question.id: "quite"}) as run:
            [result] = [event async for event in run if isinstance(event, ToolResult)]
    assert (result.value, run.record.text) == ({"result": "quite"}, "Done.")


async def test_the_actions_transfer_and_end_a_turn_and_a_loop():
    def table(tool_context: ToolContext):
        tool_context.actions.skip_summarization = True
        return "rows"

    sub = scripted(call("table"), name="sub", tools=[from_adk(table)])
    move = call("transfer_to_agent", agent_name="sub")
    steps = [
        scripted(move, name="first", tools=[from_adk(transfer_to_agent)], sub_agents=[sub]),
        scripted(call("exit_loop"), name="last", tools=[from_adk(exit_loop)]),
    ]
    async with Runner(Loop("loop", steps)) as runner:
        record = await runner.run("go")
    assert (record.text, record.usage.model_calls) == ("rows", 3)


class Careful(FunctionTool):
    async def check_require_confirmation(self, args, tool_context):
        return True


def pay():
    return "paid"


@pytest.mark.parametrize(
    ("part", "options", "kind", "answer", "result"),
    [
        (FunctionTool(pay, require_confirmation=True), {}, "confirm", True, {"result": "paid"}),
        (FunctionTool(pay, require_confirmation=True), {}, "confirm", False, "DECLINED"),
        (pay, {"confirm": True}, "confirm", True, {"result": "paid"}),
        (Careful(pay), {}, "input", True, {"result": "paid"}),
        (Careful(pay), {}, "input", False, {"error": "This tool call is rejected."}),
        (LongRunningFunctionTool(pay), {}, "result", {"late": 1}, {"late": 1}),
    ],
)
async def test_a_call_waits_for_its_answer(part, options, kind, answer, result):
    async with Runner(scripted(call("pay"), "done", tools=[from_adk(part, **options)])) as runner:
        record = await runner.run("go")
        [question] = record.questions
        assert (record.status, question.kind) == ("waiting", kind)
        async with runner.resume(record.id, answers={question.call_id: answer}) as run:
            await run.wait()
        assert gist(await results(runner, record.id)) == [("pay", result)]


async def test_an_answer_that_is_no_yes_or_no_confirms_nothing(caplog):
    async with Runner(scripted(call("pay"), "done", tools=[from_adk(Careful(pay))])) as runner:
        record = await runner.run("go")
        async with runner.resume(record.id, answers={record.questions[0].call_id: "no"}) as run:
            [again] = (await run.wait()).questions
    assert "approve or reject" in again.details["hint"]
    assert "answer with True, False" in caplog.text


def test_what_can_never_work_is_refused_when_it_is_wrapped():
    def listen(input_stream): ...

    plain = look_up
    for part, options, named in [
        (google_search, {}, r"google_search .* from_adk\(llm, tools="),
        (url_context, {}, r"url_context .* from_adk\(llm, tools="),
        (listen, {}, "input_stream"),
        (preload_memory, {}, "memory_service="),
        (load_artifacts, {}, "artifact_service="),
        (BaseTool(name="mute", description=""), {}, "mute has no declaration"),
        (plain, {"credential_service": SessionStateCredentialService()}, "secrets in the store"),
        (plain, {"memory_service": InMemoryMemoryService}, "must be a BaseMemoryService"),
        (plain, {"tools": []}, "no option 'tools'"),
        (ExampleTool([]), {"name": "other"}, "tool_name_prefix"),
        (from_adk(plain), {}, "trioagent's already"),
        (ExampleTool, {}, "is a class"),
        ([plain], {}, "not a list"),
    ]:
        with pytest.raises(TypeError, match=named):
            from_adk(part, **options)
    with pytest.raises(ValueError, match="timeout"):
        from_adk(ExampleTool([]), timeout=0)
