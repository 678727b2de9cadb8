"""Apps whose tools need a sign-in. As a program, it resumes a run and prints the record's text."""

import asyncio
import os
import sys
import threading

import trio
from fastapi.openapi.models import APIKey, OAuth2
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.auth import AuthConfig, AuthCredential, OAuth2Auth
from google.adk.events import RequestInput
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import FunctionTool, ToolContext
from google.adk.tools.authenticated_function_tool import AuthenticatedFunctionTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.openapi_tool import OpenAPIToolset
from google.adk.workflow import FunctionNode, Workflow
from google.genai import types

from tests.bridge.adk.oauth_server import API_KEY, CLIENT_SECRET
from tests.support.basics import scripted
from trioagent import Runner
from trioagent.testing import call
from trioagent_bridge.adk import from_adk


class InTurn(BaseLlm):
    """Calls each of `names` once in a turn, and then says how many of the calls have gone well."""

    model: str = "in-turn"
    names: list[str]
    requests: list = []  # noqa: RUF012

    async def generate_content_async(self, llm_request, stream=False):
        self.requests.append(llm_request)
        results = []
        for part in (part for content in llm_request.contents for part in content.parts):
            if part.function_response:
                results.append(part.function_response.response)
            elif part.text:
                results = []
        if len(results) < len(self.names):
            said = types.Part.from_function_call(name=self.names[len(results)], args={})
        else:
            said = f"{sum('Tom' in str(each) for each in results)} of {len(results)}"
        yield LlmResponse(content=types.ModelContent(said))


class Mail:
    """The tools of one app. `trouble` is what the next tool does once it has its credential."""

    def __init__(self, url, *, pkce=True):
        urls = {"tokenUrl": f"{url}/token", "authorizationUrl": f"{url}/sign-in"}
        client = OAuth2Auth(
            client_id="shop",
            client_secret=CLIENT_SECRET,
            code_challenge_method="S256" if pkce else None,
        )
        self.url, self.trouble, self.stalled, self.call_ids = url, None, threading.Event(), []
        self.config = AuthConfig(
            auth_scheme=OAuth2(flows={"authorizationCode": urls}),
            raw_auth_credential=AuthCredential(auth_type="oauth2", oauth2=client),
            credential_key="mail",
        )
        self.key_config = AuthConfig(auth_scheme=APIKey(name="key", **{"in": "header"}))

    async def use(self, credential):
        trouble, self.trouble = self.trouble or os.environ.get("TROUBLE"), None
        if trouble == "stall":
            self.stalled.set()
            await asyncio.Event().wait()
        elif trouble == "die":
            os._exit(9)
        elif trouble == "raise":
            raise OSError("the mail is down")
        token = credential.api_key or credential.oauth2.access_token
        return {"name": "Tom" if token == API_KEY or token.startswith("hush-access") else "nobody"}

    def tools(self):
        async def by_hand(tool_context: ToolContext):
            self.call_ids.append(tool_context.function_call_id)
            if (credential := tool_context.get_auth_response(self.config)) is None:
                tool_context.state["asked"] = True
                return tool_context.request_credential(self.config)
            return await self.use(credential)

        def in_a_thread(tool_context: ToolContext):
            if (credential := tool_context.get_auth_response(self.config)) is None:
                return tool_context.request_credential(self.config)
            return {"name": credential.oauth2.access_token and "Tom"}

        async def managed(credential):
            return await self.use(credential)

        async def with_a_key(credential):
            return await self.use(credential)

        def confirmed():
            return "Tom"

        get = {"operationId": "getPet", "responses": {}}
        spec = {"openapi": "3.0.0", "servers": [{"url": self.url}], "paths": {"/pet": {"get": get}}}
        return [
            FunctionTool(by_hand),
            FunctionTool(in_a_thread),
            AuthenticatedFunctionTool(func=managed, auth_config=self.config),
            AuthenticatedFunctionTool(func=with_a_key, auth_config=self.key_config),
            FunctionTool(confirmed, require_confirmation=True),
            OpenAPIToolset(
                spec_dict=spec,
                auth_scheme=self.config.auth_scheme,
                auth_credential=self.config.raw_auth_credential,
                allow_private_network_access=True,
            ),
        ]

    def locked_toolset(self):
        mail = self

        async def listed(tool_context: ToolContext):
            return await mail.use(tool_context.get_credential("mail"))

        class Locked(BaseToolset):
            def get_auth_config(self):
                return mail.config

            async def get_tools(self, readonly_context=None):
                assert readonly_context.get_credential("mail").oauth2.access_token
                return [FunctionTool(listed)]

        return Locked()

    def agent(self, way, *names, more=(), **options):
        """Return an agent that calls these tools: "wrapped", "converted", or in a "graph"."""
        tools = [*self.tools(), *more]
        if way == "wrapped":
            return scripted(*map(call, names), "Done.", tools=[from_adk(t) for t in tools])
        self.llm = InTurn(names=names)
        clerk = LlmAgent(name="clerk", model=self.llm, tools=tools)
        graph = Workflow(name="flow", edges=[("START", clerk)]) if way == "graph" else None
        return from_adk(App(name="app", root_agent=graph or clerk), **options)

    def node_that_asks_twice(self):
        async def read(ctx):
            if "sure" in ctx.resume_inputs:
                yield (await self.use(ctx.get_auth_response(self.config)))["name"]
            else:
                yield RequestInput(interrupt_id="sure", message="Sure?")

        node = FunctionNode(func=read, auth_config=self.config, rerun_on_resume=True)
        return from_adk(App(name="app", root_agent=Workflow(name="flow", edges=[("START", node)])))


async def main(store, run_id, url, way, *names):
    agent = Mail(url).node_that_asks_twice() if way == "node" else Mail(url).agent(way, *names)
    async with Runner(agent, store=store) as runner, runner.resume(run_id) as run:
        print((await run.wait()).text)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
