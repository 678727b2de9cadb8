"""Servers that refuse, are down, have no tools, or want a token."""

import logging
import socket

import pytest
import trio

from tests.mcp.rig import MODERN, OLD, Refusal, in_turn, outcome, text
from tests.support.basics import scripted
from trioagent import Runner

TOKEN = "token-hunter2-hunter2"


async def test_a_refused_call_was_not_made(desk):
    async with Runner(desk.agent()) as runner:
        for status in (400, 401, 403, 429):
            desk.on["tools/call"] = in_turn(Refusal(status, headers={"Retry-After": "7"}))
            told = await outcome(runner, await runner.run("go"))
            assert f"HTTP {status}: no; Retry-After: 7). The call was not made." in told
        # A server that refuses would refuse a new listing too, which would fail the run.
        assert (len(desk.got("tools/call")), len(desk.got("tools/list"))) == (4, 1)
        desk.on["tools/call"] = in_turn(Refusal(502))
        assert "may have taken effect" in await outcome(runner, await runner.run("go"))


@pytest.mark.parametrize("status", [400, 404])
async def test_a_lost_session_is_replaced_once(desk, status):
    desk.version, desk.on["tools/call"] = OLD, in_turn(Refusal(status), text("ok"), Refusal(status))
    async with Runner(desk.agent()) as runner:
        assert await outcome(runner, await runner.run("go")) == "ok"
        assert "The call was not made." in await outcome(runner, await runner.run("go"))
    sessions = [h["mcp-session-id"] for method, _, h in desk.seen if method == "tools/call"]
    assert sessions == ["s1", "s2", "s2", "s3"]


async def test_no_error_or_log_has_the_id_of_a_session(desk, caplog):
    caplog.set_level(logging.DEBUG)
    desk.version, desk.sessions = OLD, 70_000
    desk.on["tools/call"] = in_turn(Refusal(500, "s70001 is broken"))
    async with Runner(desk.agent()) as runner:
        assert "HTTP 500: *** is broken" in await outcome(runner, await runner.run("go"))
    assert "Received session ID: ***" in caplog.text
    assert "s70001" not in caplog.text


@pytest.mark.slow
async def test_a_key_in_the_url_is_not_logged_by_a_sign_in_or_a_redirect(desk, caplog):
    from mcp.client.oauth import ClientCredentialsAuth

    from trioagent.mcp import MCPServerError

    caplog.set_level(logging.INFO)
    desk.path = f"/{TOKEN}/mcp?key={TOKEN}"
    desk.url, login = desk.origin + desk.path, {"client_id": "me", "client_secret": "x"}
    auth = ClientCredentialsAuth(desk.url, issuer=desk.origin, scopes=[], **login)
    elsewhere = desk.url.replace("127.0.0.1", "localhost")
    for refusal, options, logged in [
        (Refusal(401, headers={"WWW-Authenticate": "Bearer"}), {"auth": auth}, "resource/***"),
        (Refusal(307, headers={"Location": elsewhere}), {}, "/***/mcp not followed"),
    ]:
        desk.guard = in_turn(refusal)
        async with Runner(desk.agent(**options)) as runner:
            with pytest.raises(MCPServerError) as caught:
                await runner.run("go")
        assert logged in caplog.text
        assert TOKEN not in f"{caplog.text} {caught.value}"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")
async def test_a_key_in_the_url_is_not_logged_by_an_older_provider_or_its_traceback(desk, caplog):
    from mcp.client.auth.extensions.client_credentials import ClientCredentialsOAuthProvider

    from trioagent.mcp import MCPServerError

    class NoTokens:
        async def get_tokens(self):
            return None

        get_client_info = get_tokens

    caplog.set_level(logging.DEBUG)
    desk.path = f"/{TOKEN}/mcp"
    desk.url = desk.origin + desk.path
    metadata = {"resource": f"{desk.origin}/other", "authorization_servers": [desk.origin]}
    desk.pages["/.well-known/oauth-protected-resource"] = metadata
    desk.guard = in_turn(Refusal(401, headers={"WWW-Authenticate": "Bearer"}))
    auth = ClientCredentialsOAuthProvider(desk.url, NoTokens(), "me", "x")
    async with Runner(desk.agent(auth=auth)) as runner:
        with pytest.raises(MCPServerError) as caught:
            await runner.run("go")
    assert TOKEN not in f"{caplog.text} {caught.value}"
    assert f"does not match expected {desk.origin}/***/mcp" in caplog.text


async def test_a_call_that_cannot_connect_was_not_made_and_an_optional_server_is_left_out(desk):
    agent = desk.agent(optional=True)
    async with Runner(agent) as runner:
        await runner.run("go")
        desk.shutdown()
        desk.server_close()
        record = await runner.run("go")
        assert "could not be reached" in (told := await outcome(runner, record))
    assert "The call was not made." in told
    assert (record.text, agent.model.requests[-1].tools) == ("the end", ())


@pytest.mark.slow
async def test_an_optional_server_is_used_once_it_is_back(desk, caplog, monkeypatch):
    monkeypatch.setattr("trioagent.mcp._toolset._PAUSE_WHILE_DOWN", 0)
    desk.guard = in_turn(Refusal(503))
    agent = scripted("fine", tools=[desk.toolset(optional=True)])
    async with Runner(agent) as runner:
        assert [(await runner.run("go")).text for _ in range(2)] == ["fine"] * 2
        assert caplog.text.count("going on without some tools") == 1
        desk.guard = in_turn(None)
        with trio.fail_after(60):
            while not agent.model.requests[-1].tools:
                await runner.run("go")


@pytest.mark.slow
async def test_an_optional_server_that_hangs_is_waited_for_once():
    from trioagent.mcp import MCPToolset

    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        toolset = MCPToolset.http(url, optional=True, connect_timeout=0.1)
        async with Runner(scripted("fine", tools=[toolset]), grace=0.1) as runner:
            assert [(await runner.run("go")).text for _ in range(3)] == ["fine"] * 3


@pytest.mark.parametrize(("offers", "listings"), [({"prompts": {}}, 0), ({}, 1)])
async def test_a_server_with_no_tools(desk, offers, listings):
    desk.offers = offers
    del desk.on["tools/list"]
    async with Runner(scripted("fine", tools=[desk.toolset()])) as runner:
        assert [(await runner.run("go")).text for _ in range(2)] == ["fine"] * 2
    assert len(desk.got("tools/list")) == listings


def page(name, **rest):
    return {"tools": [{"name": name, "inputSchema": {"type": "object"}}], **rest}


@pytest.mark.parametrize(
    ("version", "pages", "names"),
    [
        (MODERN, [page("a", nextCursor=""), page("b")], ["a", "b"]),
        (OLD, [page("a", nextCursor="")], ["a"]),
        (OLD, [page("a", nextCursor=""), Refusal(200, code=-32602)], ["a"]),
    ],
    ids=["it goes on", "it begins again", "it is refused"],
)
async def test_an_empty_cursor_is_followed(desk, version, pages, names):
    desk.version, desk.on["tools/list"] = version, in_turn(*pages)
    agent = scripted("fine", tools=[desk.toolset()])
    async with Runner(agent) as runner:
        await runner.run("go")
    assert [spec.name for spec in agent.model.requests[0].tools] == names
    assert [each.get("cursor") for each in desk.got("tools/list")] == [None, ""]


@pytest.mark.slow
async def test_oauth_tokens_are_renewed_and_never_stored_or_logged(desk, caplog, tmp_path):
    from mcp.client.oauth import ClientCredentialsAuth

    def issue(token):
        desk.pages["/token"] = {"access_token": token, "token_type": "Bearer"}

    def guard(headers):
        if headers["authorization"] != f"Bearer {desk.pages['/token']['access_token']}":
            raise Refusal(401, headers={"WWW-Authenticate": "Bearer"})

    caplog.set_level(logging.DEBUG)
    desk.version, desk.guard = OLD, guard
    desk.pages["/.well-known/oauth-authorization-server"] = {
        "issuer": desk.origin,
        "token_endpoint": f"{desk.origin}/token",
    }
    issue(f"{TOKEN}-1")
    login = {"client_id": "me", "client_secret": TOKEN, "scopes": []}
    auth = ClientCredentialsAuth(desk.url, issuer=desk.origin, **login)
    async with Runner(desk.agent(auth=auth), store=tmp_path / "runs.db") as runner:
        assert await outcome(runner, await runner.run("go")) == "done"
        issue(f"{TOKEN}-2")
        desk.on["tools/call"] = in_turn({**text(f"bad {TOKEN}-2"), "isError": True}, Refusal(401))
        assert await outcome(runner, await runner.run("go")) == "ToolError: bad ***"
        assert "The call was not made." in await outcome(runner, await runner.run("go"))
    assert desk.got("DELETE")
    stored = b"".join(each.read_bytes() for each in tmp_path.iterdir() if each.is_file())
    assert b"bad ***" in stored
    assert TOKEN.encode() not in stored
    assert TOKEN not in caplog.text


@pytest.mark.slow
def test_bad_auth_is_refused_at_once(desk):
    from mcp.client.oauth import BearerAuth

    with pytest.raises(TypeError, match="BearerAuth") as caught:
        desk.toolset(auth=TOKEN)
    assert TOKEN not in str(caught.value)
    with pytest.raises(ValueError, match="give one"):
        desk.toolset(auth=BearerAuth(TOKEN), headers={"Authorization": "Bearer x"})
