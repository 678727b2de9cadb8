"""A sign-in is a question, its code is exchanged once, and no secret of it is kept in the clear.

Each step has a new runner, and every test ends with a search of the store, the log and the spans.
"""

import asyncio
import json
import logging
import os
import re
import sys
from pathlib import Path

import pytest
import trio
from google.adk import __version__ as adk_version
from google.adk.agents import BaseAgent, LlmAgent
from google.adk.apps import App
from google.adk.auth.credential_service.in_memory_credential_service import (
    InMemoryCredentialService,
)
from google.adk.events import Event, EventActions, RequestInput
from google.adk.tools import AgentTool, FunctionTool, ToolContext
from google.adk.tools.authenticated_function_tool import AuthenticatedFunctionTool
from google.adk.workflow import FunctionNode, Workflow
from google.genai import types
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.bridge.adk import oauth_server
from tests.bridge.adk.oauth_server import API_KEY
from tests.bridge.adk.sign_in_app import InTurn, Mail
from tests.bridge.adk.twins import ADKS_WARNINGS, Seen, use
from tests.support.basics import results
from trioagent import Decline, Detach, Runner
from trioagent.otel import Tracing
from trioagent_bridge.adk import AdkRunner, from_adk

pytestmark = [
    pytest.mark.slow,
    *ADKS_WARNINGS,
    pytest.mark.filterwarnings("ignore:Setting per-request cookies"),
    pytest.mark.filterwarnings("ignore:This method is deprecated"),
]
KEY = "TRIOAGENT_SECRET_KEY"
BOTH = pytest.mark.parametrize("way", ["converted", "graph"])


class Desk:
    def __init__(self, provider, store):
        self.provider, self.store, self.mail = provider, store, Mail(provider.url)
        self.spans, tracer = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        tracer.add_span_processor(SimpleSpanProcessor(self.spans))
        self._tracing, self.output = Tracing(tracer, content=True), b""

    def runner(self):
        return Runner(self.agent, store=self.store, tracing=self._tracing)

    async def start(self, agent=None, session="s", **options):
        self.agent = agent or self.agent
        async with self.runner() as runner:
            self.record = await runner.run("go", session=session, **options)
        return self.record

    def signed_in(self):
        [question] = self.record.questions
        return self.provider.sign_in(question.args["authConfig"])

    async def resume(self, *answers, detach=False):
        given = {q.id: a for q, a in zip(self.record.questions, answers, strict=False)}
        async with self.runner() as runner, runner.resume(self.record.id, answers=given) as run:
            if detach:
                await trio.to_thread.run_sync(self.mail.stalled.wait, abandon_on_cancel=True)
                run.stop(Detach())
            self.record = await run.wait()
        return self.record

    async def results(self):
        async with self.runner() as runner:
            return await results(runner, self.record.id)

    async def in_a_process(self, *args, **variables):
        done = await trio.run_process(
            [sys.executable, "-m", *map(str, args)],
            cwd=Path(__file__).parents[3],
            env=os.environ | variables,
            capture_stdout=True,
            capture_stderr=True,
            check=False,
        )
        self.output += done.stdout + done.stderr
        return done

    async def answer_by_command(self, answer, **variables):
        given = f"{self.record.questions[0].id}={json.dumps(answer)}"
        command = "trioagent", "answer", self.record.id, given, "--store", self.store
        return await self.in_a_process(*command, **variables)

    async def resume_in_a_process(self, *args, **variables):
        app = "tests.bridge.adk.sign_in_app", self.store, self.record.id, self.provider.url
        return await self.in_a_process(*app, *args, **variables)


@pytest.fixture
def desk(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(KEY, "k" * 32)
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    # At DEBUG, ADK and authlib log what they are sent.
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "trioagent")
    with oauth_server.serve() as provider:
        yield (desk := Desk(provider, tmp_path / "runs.db"))
    spans = desk.spans.get_finished_spans()
    assert spans
    places = {
        "the store": b"".join(p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()).decode(
            "latin-1"
        ),
        "the log": "".join(map(logging.Formatter().format, caplog.get_records("call"))),
        "the spans": "".join(span.to_json() for span in spans),
        "the output": desk.output.decode(),
    }
    for place, text in places.items():
        for secret in (oauth_server.ANY_SECRET, *map(re.escape, provider.verifiers)):
            at = found.start() if (found := re.search(secret, text)) else -1
            assert at < 0, f"{place}: {text[max(0, at - 300) : at + 100]}"


@pytest.mark.parametrize("way", ["wrapped", "converted", "graph"])
@pytest.mark.parametrize("tool", ["by_hand", "in_a_thread", "managed", "get_pet"])
async def test_one_sign_in_serves_the_calls_of_a_run(desk, way, tool):
    [question] = (await desk.start(desk.mail.agent(way, tool, tool))).questions
    assert (question.kind, question.tool) == ("result", "adk_request_credential")
    assert question.id == question.call_id
    assert question.args.keys() == {"functionCallId", "authConfig"}
    assert question.details == question.args["authConfig"]
    assert "erifier" not in str(question.args)
    assert (await desk.resume(desk.signed_in())).status == "completed"
    assert [r.value for r in await desk.results()] == [{"name": "Tom"}] * 2
    assert desk.provider.posts == ["/token"]
    assert len(desk.provider.verifiers) == 1


@BOTH
async def test_the_tool_is_called_again_under_its_id_and_keeps_its_state(desk, way):
    [question] = (await desk.start(desk.mail.agent(way, "by_hand"))).questions
    assert (await desk.resume(desk.signed_in())).text == "1 of 1"
    assert desk.mail.call_ids == [question.args["functionCallId"]] * 2
    async with desk.runner() as runner:
        assert (await runner.session("s")).state["asked"]


@BOTH
async def test_an_api_key_is_asked_for(desk, way):
    [question] = (await desk.start(desk.mail.agent(way, "with_a_key"))).questions
    key = {"exchangedAuthCredential": {"authType": "apiKey", "apiKey": API_KEY}}
    assert (await desk.resume(question.details | key)).text == "1 of 1"


async def test_an_api_key_may_be_given_bare(desk):
    await desk.start(desk.mail.agent("converted", "with_a_key"))
    assert (await desk.resume(API_KEY)).text == "1 of 1"


@BOTH
@pytest.mark.parametrize("tool", ["by_hand", "managed"])
async def test_a_code_is_not_exchanged_again_after_a_detach(desk, way, tool):
    await desk.start(desk.mail.agent(way, tool, tool))
    desk.mail.trouble = "stall"
    assert (await desk.resume(desk.signed_in(), detach=True)).status == "detached"
    assert (await desk.resume()).text == "2 of 2"
    assert desk.provider.posts == ["/token"]


@BOTH
async def test_a_later_call_has_the_token_after_a_detach(desk, way):
    await desk.start(desk.mail.agent(way, "in_a_thread", "managed"))
    desk.mail.trouble = "stall"
    await desk.resume(desk.signed_in(), detach=True)
    assert (await desk.resume()).text == "2 of 2"
    assert desk.provider.posts == ["/token"]


async def test_a_later_call_has_the_token_after_another_question(desk):
    await desk.start(desk.mail.agent("converted", "managed", "confirmed", "managed"))
    await desk.resume(desk.signed_in())
    assert (await desk.resume(True)).text == "3 of 3"
    assert desk.provider.posts == ["/token"]


async def test_a_node_that_asks_a_second_question_exchanges_its_code_once(desk):
    await desk.start(desk.mail.node_that_asks_twice())
    await desk.resume(desk.signed_in())
    await desk.answer_by_command("yes")
    assert (await desk.resume_in_a_process("node")).stdout.strip() == b"Tom"
    assert desk.provider.posts == ["/token"]


@BOTH
async def test_other_processes_answer_are_killed_and_finish(desk, way):
    await desk.start(desk.mail.agent(way, "managed"))
    assert (await desk.answer_by_command(desk.signed_in())).returncode == 0
    assert (await desk.resume_in_a_process(way, "managed", TROUBLE="die")).returncode == 9
    assert (await desk.resume()).text == "1 of 1"
    assert desk.provider.posts == ["/token"]


async def test_the_command_does_not_store_an_answer_that_nobody_could_read(desk):
    await desk.start(desk.mail.agent("converted", "managed"))
    done = await desk.answer_by_command(answer := desk.signed_in(), **{KEY: ""})
    assert (done.returncode, KEY.encode() in done.stderr) == (2, True)
    assert (await desk.resume(answer)).text == "1 of 1"


@BOTH
async def test_a_client_cannot_choose_where_the_code_goes(desk, way):
    await desk.start(desk.mail.agent(way, "managed"))
    answer = desk.signed_in()
    answer["authScheme"]["flows"]["authorizationCode"]["tokenUrl"] = f"{desk.provider.url}/other"
    assert (await desk.resume(answer)).text == "1 of 1"
    assert desk.provider.posts == ["/token"]


@pytest.mark.skipif(adk_version.startswith("2.14."), reason="ADK checks the state only of a node")
async def test_an_answer_with_another_state_is_asked_for_again(desk):
    [first] = (await desk.start(desk.mail.agent("converted", "managed"))).questions
    answer = desk.signed_in()
    answer["exchangedAuthCredential"]["oauth2"]["authResponseUri"] += "x"
    [second] = (await desk.resume(answer)).questions
    assert (second.id, second.args, desk.provider.posts) == (first.id, first.args, [])
    assert (await desk.resume(desk.signed_in())).text == "1 of 1"


@pytest.mark.parametrize("answer", ["hush", {"authType": ["hush"]}, [{"token": "hush"}]])
@pytest.mark.parametrize("way", ["converted", "node"])
async def test_a_malformed_answer_is_asked_for_again(desk, way, answer):
    mail = desk.mail
    await desk.start(mail.node_that_asks_twice() if way == "node" else mail.agent(way, "managed"))
    [again] = (await desk.resume(answer)).questions
    assert (again.tool, desk.provider.posts) == ("adk_request_credential", [])
    await desk.resume(desk.signed_in())
    assert len(desk.provider.tokens) == 1


async def test_a_malformed_answer_for_an_agent_in_a_graph_is_ignored_as_under_adk(desk):
    await desk.start(desk.mail.agent("graph", "managed"))
    assert (await desk.resume({"oauth2": "hush"})).text == "0 of 1"


@pytest.mark.parametrize("tool", ["managed", "get_pet"])
async def test_a_code_that_is_refused_leads_to_a_new_sign_in(desk, tool):
    [first] = (await desk.start(desk.mail.agent("converted", tool))).questions
    answer = desk.signed_in()
    desk.provider.challenges.clear()
    [second] = (await desk.resume(answer)).questions
    assert second.id != first.id
    assert (await desk.resume(desk.signed_in())).text == "1 of 1"


@BOTH
async def test_a_failure_after_the_sign_in_shows_no_secret(desk, way):
    await desk.start(desk.mail.agent(way, "managed"))
    desk.mail.trouble = "raise"
    if way == "graph":
        with pytest.raises(OSError, match="the mail is down"):
            await desk.resume(desk.signed_in())
    else:
        assert (await desk.resume(desk.signed_in())).text == "0 of 1"


async def test_the_model_is_told_of_a_decline(desk):
    await desk.start(desk.mail.agent("converted", "managed"))
    await desk.resume(Decline("not now"))
    [result] = await desk.results()
    assert result.value == "The user declined to sign in. The reason given: not now"


@pytest.mark.parametrize("pkce", [True, False])
async def test_with_another_key_only_a_verifier_is_lost(desk, monkeypatch, caplog, pkce):
    await desk.start(Mail(desk.provider.url, pkce=pkce).agent("converted", "managed"))
    monkeypatch.setenv(KEY, "j" * 32)
    record = await desk.resume(desk.signed_in())
    assert (KEY in caplog.text, record.status == "waiting") == (pkce, pkce)
    assert (await desk.resume(desk.signed_in()) if pkce else record).text == "1 of 1"
    assert desk.provider.posts == ["/token"]


async def test_an_answer_under_another_key_is_asked_for_again(desk, caplog):
    await desk.start(desk.mail.agent("converted", "managed"))
    await desk.answer_by_command(desk.signed_in(), **{KEY: "j" * 32})
    assert (await desk.resume()).status == "waiting"
    assert KEY in caplog.text
    assert (await desk.resume(desk.signed_in())).text == "1 of 1"


@BOTH
async def test_a_token_lasts_as_long_as_under_adk(desk, way):
    await desk.start(desk.mail.agent(way, "get_pet"))
    await desk.resume(desk.signed_in())
    assert (await desk.start()).text == "1 of 1"
    await desk.start(desk.mail.agent(way, "managed"), session="other")
    await desk.resume(desk.signed_in())
    assert (await desk.start(session="other")).status == "waiting"


def caching(desk, way, form):
    """Return an agent whose tool keeps its token in the state, as `form` makes it."""

    async def cached(tool_context: ToolContext):
        if not tool_context.state.get("tokens"):
            if (credential := tool_context.get_auth_response(desk.mail.config)) is None:
                return tool_context.request_credential(desk.mail.config)
            tool_context.state["tokens"] = form(credential.oauth2)
        return "Tom" if "hush-access" in str(tool_context.state["tokens"]) else "nobody"

    return desk.mail.agent(way, "cached", more=[FunctionTool(cached)])


@BOTH
@pytest.mark.parametrize(
    "form",
    [
        lambda oauth2: oauth2.access_token,
        lambda oauth2: {"Authorization": f"Bearer {oauth2.access_token}"},
        lambda oauth2: oauth2.model_dump(by_alias=True),
    ],
)
async def test_a_token_that_a_tool_keeps_in_a_form_of_its_own_is_encrypted(desk, way, form):
    await desk.start(caching(desk, way, form))
    await desk.resume(desk.signed_in())
    assert (await desk.start()).text == "1 of 1"


async def test_a_token_that_a_later_call_copies_is_encrypted(desk):
    async def copies(tool_context: ToolContext):
        token = tool_context.get_auth_response(desk.mail.config).oauth2.access_token
        tool_context.state.update({"copy": [token], "name": "Tom"})

    await desk.start(desk.mail.agent("converted", "managed", "copies", more=[FunctionTool(copies)]))
    await desk.resume(desk.signed_in())
    async with desk.runner() as runner:
        state = (await runner.session("s")).state
    assert (state["name"], "copy" in state) == ("Tom", False)


@pytest.mark.parametrize("in_place", [False, True])
async def test_a_nodes_bare_token_outlasts_a_detach_a_question_and_the_turn(desk, in_place):
    seen, mail = [], desk.mail

    async def sign_in(ctx):
        token = ctx.get_auth_response(mail.config).oauth2.access_token
        (ctx.session.state if in_place else ctx.state)["token"] = token
        return {"Authorization": f"Bearer {token}"}

    async def stall(ctx, node_input):
        if not mail.stalled.is_set():
            mail.stalled.set()
            await asyncio.Event().wait()
        seen.extend([ctx.state["token"], node_input["Authorization"]])
        yield RequestInput(message="Sure?")

    async def copy(ctx):
        seen.append(ctx.state["token"])
        ctx.state.update({"header": f"Bearer {ctx.state['token']} {len(seen)}", "name": "Tom"})
        return ctx.state["header"]

    async def sign_out(ctx):
        seen.append(ctx.state["header"])
        ctx.state["token"] = None

    async def look(ctx):
        seen.append(ctx.state["token"])

    def graph(*nodes):
        flow = Workflow(name="flow", edges=[("START", *nodes)])
        return from_adk(App(name="app", root_agent=flow))

    def done():
        return "Done."

    first = FunctionNode(func=sign_in, auth_config=mail.config, rerun_on_resume=True)
    await desk.start(graph(first, stall, copy, done))
    assert (await desk.resume(desk.signed_in(), detach=True)).status == "detached"
    assert (await desk.resume()).status == "waiting"
    assert (await desk.resume("yes")).text == "Done."
    await desk.start(graph(copy, sign_out, done))
    await desk.start(graph(look))
    [token] = desk.provider.tokens
    assert seen == [token, f"Bearer {token}", token, token, f"Bearer {token} 4", None]
    async with desk.runner() as runner:
        assert (await runner.session("s")).state["name"] == "Tom"


async def test_an_adk_runners_custom_agent_has_a_bare_token_in_the_next_turn(desk):
    await desk.start(caching(desk, "graph", lambda oauth2: oauth2.access_token))
    await desk.resume(desk.signed_in())

    class Copies(BaseAgent):
        async def _run_async_impl(self, ctx):
            state = ctx.session.state
            said = types.ModelContent(str("hush-access" in state.get("header", "")))
            actions = EventActions(state_delta={"header": f"Bearer {state['tokens']}"})
            yield Event(author=self.name, content=said, actions=actions)

    async def turn():
        runner = AdkRunner(agent=Copies(name="a"), app_name=desk.record.app, store=desk.store)
        async with runner:
            where = {"user_id": desk.record.user, "session_id": "s"}
            events = runner.run_async(**where, new_message=types.UserContent("go"))
            return [event.content.parts[0].text async for event in events]

    for expected in "False", "True":
        assert await trio.to_thread.run_sync(asyncio.run, turn()) == [expected]


@BOTH
async def test_an_api_key_that_a_tool_keeps_bare_is_encrypted(desk, way):
    async def keeps(tool_context: ToolContext):
        if "key" not in tool_context.state:
            if (credential := tool_context.get_auth_response(desk.mail.key_config)) is None:
                return tool_context.request_credential(desk.mail.key_config)
            tool_context.state["key"] = credential.api_key
        else:
            tool_context.state["copy"] = [tool_context.state["key"]]
        return tool_context.state["key"] == API_KEY and "Tom"

    agent = desk.mail.agent(way, "keeps", more=[FunctionTool(keeps)])
    [question] = (await desk.start(agent)).questions
    key = {"exchangedAuthCredential": {"authType": "apiKey", "apiKey": API_KEY}}
    await desk.resume(question.details | key)
    assert (await desk.start()).text == "1 of 1"


@BOTH
async def test_a_value_that_gains_a_token_keeps_its_changes_and_is_not_lost(desk, monkeypatch, way):
    async def profile(tool_context: ToolContext):
        if "auth" not in (known := tool_context.state["profile"]):
            if (credential := tool_context.get_auth_response(desk.mail.config)) is None:
                return tool_context.request_credential(desk.mail.config)
            tool_context.state["profile"] = known | {"auth": credential.oauth2.access_token}
        return known["name"]

    agent = desk.mail.agent(way, "profile", more=[FunctionTool(profile)])
    await desk.start(agent, state={"profile": {"name": "Tom"}})
    await desk.resume(desk.signed_in())
    assert (await desk.start()).text == "1 of 1"
    monkeypatch.setenv(KEY, "j" * 32)
    await desk.start()
    assert (await desk.resume(desk.signed_in())).text == "1 of 1"


async def test_a_graph_leaves_a_credential_that_the_app_has_stored(desk):
    given = {"tokens": {"access_token": "the app's own"}}
    await desk.start(desk.mail.agent("graph"), state=given)
    async with desk.runner() as runner:
        assert (await runner.session("s")).state == given


@BOTH
async def test_a_first_none_does_not_hide_a_token_and_a_later_one_signs_out(desk, way):
    agent = caching(desk, way, lambda oauth2: {"access_token": oauth2.access_token})
    await desk.start(agent, state={"tokens": None})
    await desk.resume(desk.signed_in())
    assert (await desk.start()).text == "1 of 1"
    async with desk.runner() as runner:
        await runner.update_session("s", state={"tokens": None})
    assert (await desk.start()).status == "waiting"
    await desk.resume(desk.signed_in())
    assert (await desk.start()).text == "1 of 1"


@BOTH
async def test_a_temp_object_that_contains_itself_does_not_fail_a_sign_in(desk, way):
    async def looped(credential, tool_context: ToolContext):
        tool_context.state["temp:ring"] = ring = {}
        ring["next"] = ring
        return "Tom"

    more = [AuthenticatedFunctionTool(func=looped, auth_config=desk.mail.config)]
    await desk.start(desk.mail.agent(way, "looped", more=more))
    assert (await desk.resume(desk.signed_in())).text == "1 of 1"


async def test_a_key_that_is_too_short_fails_the_run_until_it_is_mended(desk, monkeypatch):
    monkeypatch.setenv(KEY, "short")
    with pytest.raises(ValueError, match=f"{KEY} must have at least 32"):
        await desk.start(desk.mail.agent("converted", "managed"))
    monkeypatch.setenv(KEY, "k" * 32)
    async with desk.runner() as runner:
        [desk.record] = await runner.runs()
    await desk.resume()
    assert (await desk.resume(desk.signed_in())).text == "1 of 1"


async def test_a_copy_of_the_state_gives_another_user_no_token(desk):
    await desk.start(desk.mail.agent("converted", "get_pet"))
    await desk.resume(desk.signed_in())
    async with desk.runner() as runner:
        state = (await runner.session("s")).state
    assert (await desk.start(session="copy", state=state)).status == "completed"
    assert (await desk.start(user="bob", state=state)).status == "waiting"


@pytest.mark.parametrize("service", [None, InMemoryCredentialService])
async def test_a_token_that_the_api_refuses_is_replaced_by_a_new_sign_in(desk, service):
    options = {"credential_service": service()} if service else {}
    await desk.start(desk.mail.agent("converted", "get_pet", **options))
    await desk.resume(desk.signed_in())
    desk.provider.tokens.clear()
    await desk.start()
    assert (await desk.resume(desk.signed_in())).text == "1 of 1"
    assert (await desk.start(session="new")).status == ("completed" if service else "waiting")


@BOTH
async def test_a_toolset_has_its_sign_in_before_the_model_is_asked(desk, way):
    more = [desk.mail.locked_toolset()]
    await desk.start(desk.mail.agent(way, "listed", "listed", more=more))
    assert desk.mail.llm.requests == []
    desk.mail.trouble = "stall"
    await desk.resume(desk.signed_in(), detach=True)
    assert (await desk.resume()).text == "2 of 2"
    assert desk.provider.posts == ["/token"]
    assert "sign_in" not in str([each.contents for each in desk.mail.llm.requests])


async def test_a_model_is_told_of_the_toolset_that_was_declined(desk):
    await desk.start(desk.mail.agent("converted", more=[desk.mail.locked_toolset()]))
    assert (await desk.resume(Decline())).status == "completed"
    assert "has not signed in" in desk.mail.llm.requests[0].config.system_instruction


async def test_a_toolsets_call_ends_though_its_user_has_signed_in_elsewhere(desk):
    options = {
        "more": [desk.mail.locked_toolset()],
        "credential_service": InMemoryCredentialService(),
    }
    first = await desk.start(desk.mail.agent("converted", "listed", **options))
    await desk.start(session="other")
    await desk.resume(desk.signed_in())
    desk.record = first
    assert (await desk.resume(desk.signed_in())).text == "1 of 1"


async def test_a_wrapped_toolset_offers_its_sign_in_as_a_tool(desk):
    more = [desk.mail.locked_toolset()]
    await desk.start(desk.mail.agent("wrapped", more=more), session="look")
    name = desk.agent.model.requests[0].tools[-1].name
    await desk.start(desk.mail.agent("wrapped", name, "listed", more=more))
    await desk.resume(desk.signed_in())
    assert [r.value for r in await desk.results()] == [{"signed_in": True}, {"name": "Tom"}]
    assert name not in [spec.name for spec in desk.agent.model.requests[-1].tools]


async def test_a_call_may_ask_for_a_confirmation_after_its_sign_in(desk):
    async def send(tool_context: ToolContext):
        if (credential := tool_context.get_auth_response(desk.mail.config)) is None:
            return tool_context.request_credential(desk.mail.config)
        if tool_context.tool_confirmation is None:
            return tool_context.request_confirmation(hint="Sure?")
        return await desk.mail.use(credential)

    await desk.start(desk.mail.agent("converted", "send", more=[FunctionTool(send)]))
    await desk.resume(desk.signed_in())
    assert (await desk.resume(True)).text == "1 of 1"
    assert desk.provider.posts == ["/token"]


async def test_a_nested_agents_sign_in_is_answered_on_the_root(desk):
    inner = LlmAgent(name="inner", model=InTurn(names=["managed"]), tools=desk.mail.tools())
    await desk.start(desk.mail.agent("converted", "inner", more=[AgentTool(inner)]))
    await desk.resume(desk.signed_in())
    assert [r.value for r in await desk.results()] == [{"result": "1 of 1"}]


async def test_a_callback_may_ask_for_the_sign_in(desk):
    def guard(tool, args, tool_context):
        if tool_context.get_auth_response(desk.mail.config) is None:
            tool_context.request_credential(desk.mail.config)
            return {"pending": True}
        return None

    inner = LlmAgent(name="inner", model=InTurn(names=[]))
    model, tools = InTurn(names=["inner"]), [AgentTool(inner)]
    await desk.start(
        from_adk(LlmAgent(name="a", model=model, tools=tools, before_tool_callback=guard))
    )
    await desk.resume(desk.signed_in())
    assert [r.value for r in await desk.results()] == [{"result": "0 of 0"}]


@BOTH
async def test_a_google_tool_takes_the_token_that_a_client_has_got(desk, way):
    from google.adk.tools._google_credentials import BaseGoogleCredentialsConfig
    from google.adk.tools.google_tool import GoogleTool

    def query(credentials):
        return "Tom" if credentials.token == "hush-access" else "nobody"

    config = BaseGoogleCredentialsConfig(client_id="shop", client_secret="hush", scopes=["a"])
    config._token_cache_key = "query_token_cache"
    more = [GoogleTool(query, credentials_config=config)]
    [question] = (await desk.start(desk.mail.agent(way, "query", more=more))).questions
    # With a token in the answer there is no code to exchange, so nothing is sent to Google.
    tokens = {"accessToken": "hush-access", "refreshToken": "hush-refresh"}
    question.details["exchangedAuthCredential"]["oauth2"] |= tokens
    assert (await desk.resume(question.details)).text == "1 of 1"


async def test_an_mcp_toolset_and_its_tools_share_one_sign_in(desk, tmp_path):
    from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams
    from mcp import StdioServerParameters

    script = Path(__file__).with_name("mcp_server.py")
    server = StdioServerParameters(
        command=sys.executable, args=[str(script), str(tmp_path / "pids")]
    )
    sums = McpToolset(
        connection_params=StdioConnectionParams(server_params=server, timeout=60),
        auth_scheme=desk.mail.config.auth_scheme,
        auth_credential=desk.mail.config.raw_auth_credential,
        errlog=sys.__stderr__,
    )
    model = Seen().model(a=[use("add", a=1, b=2), "Done."])
    await desk.start(from_adk(LlmAgent(name="a", model=model, tools=[sums])))
    assert (await desk.resume(desk.signed_in())).text == "Done."
    assert (await desk.results())[-1].value["content"][0]["text"] == "3"
    assert desk.provider.posts == ["/token"]
