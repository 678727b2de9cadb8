"""ADK's toolsets: some of our own writing, MCP on a real process, and OpenAPI on loopback."""

import asyncio
import http.server
import json
import logging
import os
import sys
import threading
from pathlib import Path

import pytest
import trio
from google.adk.agents import LlmAgent
from google.adk.auth.auth_credential import AuthCredential, OAuth2Auth
from google.adk.auth.auth_tool import AuthConfig
from google.adk.auth.credential_service.in_memory_credential_service import (
    InMemoryCredentialService,
)
from google.adk.tools import FunctionTool, ToolContext
from google.adk.tools.base_toolset import BaseToolset

from tests.bridge.adk.twins import ON_BOTH_LOOPS, Seen, use
from tests.support.basics import finish, receipts, results, scripted
from trioagent import Abort, Detach, Runner, TrioAgentError
from trioagent.testing import call
from trioagent_bridge.adk import from_adk

pytestmark = [
    *ON_BOTH_LOOPS,
    pytest.mark.filterwarnings(r"ignore:\[EXPERIMENTAL\]"),
    pytest.mark.filterwarnings("ignore:Setting per-request cookies"),  # ADK's use of httpx.
]


def read() -> str:
    return "read"


def erase() -> str:
    return "erased"


class Files(BaseToolset):
    def __init__(self, *extra, **options):
        super().__init__(**options)
        self.tools = [FunctionTool(read), FunctionTool(erase), *extra]
        self.closing = []

    async def get_tools(self, readonly_context=None):
        return [tool for tool in self.tools if self._is_tool_selected(tool, readonly_context)]

    async def close(self):
        self.closing.append("began")
        await asyncio.sleep(0.02)
        self.closing.append("ended")


def offered(agent):
    return [[spec.name for spec in request.tools] for request in agent.model.requests]


async def test_prefixes_filters_and_options_apply():
    def allowed(tool, context):
        return tool.name == "read" or context.state.get("role") == "admin"

    files = from_adk(Files(tool_filter=allowed, tool_name_prefix="fs"), timeout=30)
    agent = scripted(call("fs_erase"), "done", tools=[files])
    async with Runner(agent) as runner:
        [refused] = await results(runner, (await runner.run("go")).id)
        [made] = await results(runner, (await runner.run("go", state={"role": "admin"})).id)
    assert offered(agent) == [["fs_read"]] * 2 + [["fs_read", "fs_erase"]] * 2
    assert (refused.error_code, made.value) == ("UNKNOWN_TOOL", {"result": "erased"})


async def test_a_toolset_and_its_tools_edit_the_request():
    class Shy(FunctionTool):
        async def process_llm_request(self, *, tool_context, llm_request):
            if len(llm_request.contents) > 1:
                await super().process_llm_request(
                    tool_context=tool_context, llm_request=llm_request
                )

    class Guide(Files):
        async def process_llm_request(self, *, tool_context, llm_request):
            llm_request.append_instructions([f"Help {tool_context.user_id}."])

    def shy(): ...

    def native(): ...

    tools = [native, from_adk(Guide(Shy(shy), tool_filter=["read", "shy"]))]
    agent = scripted(call("read"), "done", instruction="Hi.", tools=tools)
    async with Runner(agent) as runner:
        await runner.run("go", user="ann")
    assert offered(agent) == [["native", "read"], ["native", "read", "shy"]]
    assert {request.instruction for request in agent.model.requests} == {"Hi.\n\nHelp ann."}


async def test_close_runs_to_its_end_under_a_cancel():
    files = Files()
    with trio.CancelScope() as scope:
        async with Runner(scripted("done", tools=[from_adk(files)])) as runner:
            await runner.run("go")
            scope.cancel()
    assert files.closing == ["began", "ended"]
    with trio.CancelScope() as scope:
        async with from_adk(files):
            scope.cancel()
    assert files.closing == ["began", "ended"] * 2


async def test_a_listed_tool_that_cannot_work_fails_the_run():
    def listen(input_stream): ...

    agent = scripted("done", tools=[from_adk(Files(FunctionTool(listen)))])
    async with Runner(agent) as runner:
        with pytest.raises(TrioAgentError, match=r"Files offers listen.*tool_filter.*input_str"):
            await runner.run("go")


async def test_a_toolsets_credential_is_fetched_for_each_user():
    from fastapi.openapi.models import HTTPBearer

    config = AuthConfig(auth_scheme=HTTPBearer(), credential_key="files")

    def whose(tool_context: ToolContext):
        return tool_context.get_credential("files").http.credentials.token.upper()

    class Locked(Files):
        def get_auth_config(self):
            return config

    agent = scripted(call("whose"), "done", tools=[from_adk(Locked(FunctionTool(whose)))])
    async with Runner(agent) as runner:
        record = await runner.run("go", user="ann", state={"temp:files": "of-ann"})
        assert (await results(runner, record.id))[0].value == {"result": "OF-ANN"}
        [result] = await results(runner, (await runner.run("go", user="bob")).id)
        assert result.error_code == "UNKNOWN_TOOL"
        assert "The tools are: adk_sign_in_" in result.value


@pytest.fixture
def api():
    """A pet shop, and its token endpoint. `seen` has each request's path and credential."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append((self.path, self.headers["Authorization"]))
            self.answer({"name": "Tom"})

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.seen.append((self.path, None))
            self.answer({"access_token": "hush-new", "token_type": "Bearer", "expires_in": 3600})

        def answer(self, value):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def log_message(self, *args): ...

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def pet_shop(api, flow):
    from fastapi.openapi.models import OAuth2
    from google.adk.tools.openapi_tool import OpenAPIToolset

    pet_id = {"name": "petId", "in": "path", "required": True, "schema": {"type": "integer"}}
    get = {"operationId": "getPet", "parameters": [pet_id], "responses": {}}
    spec = {"openapi": "3.0.0", "servers": [{"url": api.url}], "paths": {"/{petId}": {"get": get}}}
    urls = {"tokenUrl": f"{api.url}/token", "authorizationUrl": f"{api.url}/sign-in"}
    client = OAuth2Auth(client_id="shop", client_secret="hush-client")
    return OpenAPIToolset(
        spec_dict=spec,
        auth_scheme=OAuth2(flows={flow: urls}),
        auth_credential=AuthCredential(auth_type="oauth2", oauth2=client),
        credential_key="pets",
        allow_private_network_access=True,
    )


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


async def test_openapi_uses_a_token_that_is_never_stored(api, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    get = call("get_pet", pet_id=7)
    agent = scripted(get, get, "done", tools=[from_adk(pet_shop(api, "authorizationCode"))])
    async with Runner(agent, store=tmp_path / "runs.db") as runner:
        record = await runner.run("go", session="s", state={"temp:pets": "hush-token"})
        assert [r.value for r in await results(runner, record.id)] == [{"name": "Tom"}] * 2
        [question] = (await runner.run("again", session="s")).questions
    assert question.tool == "adk_request_credential"
    assert api.seen == [("/7", "Bearer hush-token")] * 2
    [spec] = agent.model.requests[0].tools
    assert spec.parameters["properties"]["pet_id"]["type"] == "integer"
    assert b"hush" not in stored_bytes(tmp_path)
    assert "hush" not in caplog.text


async def test_openapi_keeps_its_token_in_the_credential_service(api, tmp_path):
    shop = pet_shop(api, "clientCredentials")
    tools = [from_adk(shop, credential_service=InMemoryCredentialService())]
    agent = scripted(call("get_pet", pet_id=7), "done", tools=tools)
    async with Runner(agent, store=tmp_path / "runs.db") as runner:
        await runner.run("go")
        await runner.run("go")
    assert api.seen == [("/token", None)] + [("/7", "Bearer hush-new")] * 2
    assert b"hush" not in stored_bytes(tmp_path)


class Sums:
    """The MCP server's processes."""

    def __init__(self, folder):
        self.file = folder / "pids"
        self.file.touch()

    def toolset(self, *args, **options):
        from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams
        from mcp import StdioServerParameters

        script = Path(__file__).with_name("mcp_server.py")
        cache = {k: v for k, v in os.environ.items() if k == "PYTHONPYCACHEPREFIX"}
        server = StdioServerParameters(
            command=sys.executable, args=[str(script), str(self.file), *args], env=cache
        )
        connection = StdioConnectionParams(server_params=server, timeout=120)
        return McpToolset(connection_params=connection, errlog=sys.__stderr__, **options)

    def alive(self):
        return [exists(int(pid)) for pid in self.file.read_text().split()]


def exists(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def eventually(condition):
    with trio.fail_after(120):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


@pytest.fixture
def sums(tmp_path):
    return Sums(tmp_path)


@pytest.mark.slow
async def test_mcp_tools_and_resources_share_one_process_that_ends_with_the_runner(sums):
    toolset = sums.toolset(tool_filter=["add"], use_mcp_resources=True)
    load = call("load_mcp_resource", resource_names=["motto"])
    agent = scripted(call("add", a=1, b=2), load, "done", tools=[from_adk(toolset)])
    with trio.CancelScope() as scope:
        async with Runner(agent) as runner:
            added, _ = await results(runner, (await runner.run("go")).id)
            assert sums.alive() == [True]
            scope.cancel()
    assert sums.alive() == [False]
    assert added.value["content"] == [{"type": "text", "text": "3"}]
    first, _, last = agent.model.requests
    assert offered(agent)[0] == ["add", "load_mcp_resource"]
    assert first.tools[0].parameters["required"] == ["a", "b"]
    # ADK marks a server's descriptions as untrusted only while it prepares a request.
    assert "Add two numbers." in first.tools[0].description != "Add two numbers."
    assert last.messages[-1].text == "Resource motto is:Carry the one."


@pytest.mark.slow
async def test_an_adk_agents_mcp_call_is_confirmed_and_its_process_ends_with_the_runner(sums):
    model = Seen().model(a=[use("add", a=1, b=2), "done"])
    agent = LlmAgent(name="a", model=model, tools=[sums.toolset(require_confirmation=True)])
    async with Runner(from_adk(agent)) as runner:
        record = await runner.run("go")
        async with runner.resume(record.id, answers={record.questions[0].call_id: True}) as run:
            await run.wait()
        [added] = await results(runner, run.id)
    assert (added.value["content"][0]["text"], sums.alive()) == ("3", [False])


@pytest.mark.slow
async def test_a_stop_in_an_mcp_call_leaves_the_connection_for_the_next(sums):
    agent = scripted(call("sums_stall"), tools=[from_adk(sums.toolset(tool_name_prefix="sums"))])
    entered = Path(f"{sums.file}.entered")
    async with Runner(agent) as runner:
        async with runner.start("go") as run:
            await eventually(entered.exists)
        assert receipts(run.record) == [("sums_stall", "cancelled")]
        entered.unlink()
        async with runner.resume(run.id) as run:
            await eventually(entered.exists)
            run.stop(Abort())
        assert sums.alive() == [True]
    assert sums.alive() == [False]


@pytest.mark.slow
@pytest.mark.parametrize("args", [(), ("hang",)])
async def test_a_stop_during_an_mcp_connect_leaves_no_process(sums, args):
    agent = scripted("done", tools=[from_adk(sums.toolset(*args))])
    async with Runner(agent) as runner:
        async with runner.start("go") as run:
            await eventually(sums.alive)
            run.stop(Detach())
        assert (run.record.status, sums.alive()) == ("detached", [False])
        if not args:
            assert (await finish(runner, run.id)).text == "done"
    assert not any(sums.alive())


@pytest.mark.slow
async def test_a_stop_while_a_call_connects_again_leaves_no_process(sums):
    agent = scripted(call("die"), call("add", a=1, b=2), tools=[from_adk(sums.toolset())])
    async with Runner(agent) as runner:
        async with runner.start("go") as run:
            await eventually(lambda: len(sums.alive()) == 2)
            run.stop(Abort())
        assert receipts(run.record) == [("die", "completed"), ("add", "cancelled")]
        assert sums.alive() == [False, False]
