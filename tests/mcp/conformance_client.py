"""A client for MCP's conformance suite, which `.ci/mcp-conformance` runs.

The suite gives it a server's URL, and a scenario's name and settings in the environment. It is an
agent that calls each of the server's tools, and a person who accepts each form as it stands.
"""

import json
import os
import sys
import time
import uuid

import httpx2
import jwt
import trio
from mcp.client import oauth

from trioagent import Agent, Runner
from trioagent.mcp import MCPToolset
from trioagent.testing import ScriptedModel, call

# The suite expects this as the client's id, and nobody fetches it.
METADATA_URL = "https://conformance-test.local/client-metadata.json"


def reply(request):
    if request.step >= len(request.tools):
        return "done"
    spec = request.tools[request.step]
    return call(spec.name, **dict.fromkeys(spec.parameters.get("required", ()), 1))


async def sign_in(auth, challenge):
    """Stand in for a browser. The suite's server agrees at once, with a redirect."""
    request = await auth.start_authorization(challenge, session_id="suite")
    async with httpx2.AsyncClient() as browser:
        location = (await browser.get(request.url)).headers["location"]
    await auth.finish_authorization(location, session_id="suite")


def app(url, settings):
    return oauth.OAuthApp(
        "trioagent",
        store=oauth.InMemoryOAuthStore(),
        redirect_uri="http://127.0.0.1:3000/{issuer_hash}/callback",
        authorization_handler=sign_in,
        client_metadata_url=METADATA_URL,
        server_settings={url: settings},
    ).auth(url, user_id="suite")


async def auth_for(url, scenario, given):
    if not scenario.startswith("auth/"):
        return None
    if "client_id" not in given:
        return app(url, oauth.ServerSettings())
    # Whoever has registered a client knows its issuer. The suite leaves that to be discovered.
    issuer = (await app(url, oauth.ServerSettings()).discover()).authorization_server.issuer

    async def sign(audience):
        now = int(time.time())
        who = {"iss": given["client_id"], "sub": given["client_id"], "aud": audience}
        claims = {**who, "iat": now, "exp": now + 60, "jti": uuid.uuid4().hex}
        return jwt.encode(claims, given["private_key_pem"], given.get("signing_algorithm", "ES256"))

    async def exchange(context):
        kind = "urn:ietf:params:oauth:token-type:"
        form = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "requested_token_type": f"{kind}id-jag",
            "subject_token_type": f"{kind}id_token",
            "subject_token": given["idp_id_token"],
            "client_id": given["idp_client_id"],
            "audience": context.issuer,
            "resource": context.resource,
        }
        async with httpx2.AsyncClient() as client:
            return (await client.post(given["idp_token_endpoint"], data=form)).json()[
                "access_token"
            ]

    login = {"issuer": issuer, "client_id": given["client_id"]}
    if "private_key_pem" in given:
        return oauth.ClientCredentialsAuth(url, **login, assertion_provider=sign, scopes=[])
    login["client_secret"] = given["client_secret"]
    if "client-credentials" in scenario:
        return oauth.ClientCredentialsAuth(url, **login, scopes=[])
    grant = {"grant": oauth.jwt_bearer(exchange), "scopes": []} if "idp_id_token" in given else {}
    return app(url, oauth.ServerSettings(client=oauth.RegisteredClient(**login), **grant))


async def main(url):
    given = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    auth = await auth_for(url, os.environ["MCP_CONFORMANCE_SCENARIO"], given)
    toolset = MCPToolset.http(url, auth=auth, elicitation=True)
    agent = Agent("client", model=ScriptedModel(reply), tools=[toolset])
    async with Runner(agent) as runner:
        record = await runner.run("Call each tool.")
        while record.questions:
            answers = {question.id: True for question in record.questions}
            async with runner.resume(record.id, answers=answers) as run:
                record = await run.wait()


if __name__ == "__main__":
    trio.run(main, sys.argv[-1])
