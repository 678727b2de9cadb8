"""MCP's own `server-everything` and `server-filesystem`, which `.ci/mcp-servers` installs."""

import contextlib
import os
import random
import re
import socket
import sqlite3
import subprocess
from pathlib import Path
from urllib.parse import quote

import httpx2
import pytest

from tests.mcp.rig import outcome
from tests.support.basics import finish, results, scripted, until
from trioagent import Abort, Detach, Image, Runner, ToolUpdate
from trioagent.testing import call

pytestmark = pytest.mark.slow

# The server would listen on every address. This gives it the test's own socket in place of that.
ON_OUR_SOCKET = """
import { Server } from "node:net";
const listen = Server.prototype.listen;
Server.prototype.listen = function () { return listen.call(this, { fd: +process.env.LISTENER }); };
"""


@pytest.fixture
def programs():
    if not (folder := os.environ.get("TRIOAGENT_MCP_SERVERS")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            'TRIOAGENT_MCP_SERVERS is unset: eval "$(.ci/mcp-servers)"'
        )
    return Path(folder)


class Everything:
    """`server-everything` on HTTP."""

    def __init__(self, programs, listener):
        self.programs, self.listener = programs, listener
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"

    def start(self):
        first = f"--import=data:text/javascript,{quote(ON_OUR_SOCKET)}"
        server, fd = self.programs / "mcp-server-everything", self.listener.fileno()
        self.process = subprocess.Popen(
            [self.programs / "node", first, server, "streamableHttp"],
            env={"LISTENER": str(fd)},
            pass_fds=[fd],
        )

    def stop(self):
        self.process.kill()
        self.process.wait()

    def agent(self, *calls):
        from trioagent.mcp import MCPToolset

        return scripted(*calls, "the end", tools=[MCPToolset.http(self.url, elicitation=True)])


@pytest.fixture
def everything(programs):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Everything(programs, listener)
        server.start()
        yield server
        server.stop()


def child(programs, name, *args, **options):
    from trioagent.mcp import MCPToolset

    return MCPToolset.stdio([programs / "node", programs / f"mcp-server-{name}", *args], **options)


async def test_a_text_and_a_picture_arrive_once(programs, tmp_path):
    picture = random.Random(0).randbytes(600_000)
    (tmp_path / "a.txt").write_text("hello")
    (tmp_path / "a.png").write_bytes(picture)
    agent = scripted(
        call("read_text_file", path=str(tmp_path / "a.txt")),
        call("read_media_file", path=str(tmp_path / "a.png")),
        "the end",
        tools=[child(programs, "filesystem", tmp_path)],
    )
    async with Runner(agent) as runner:
        text, image = await results(runner, (await runner.run("go")).id)
    assert text.value == "hello"
    assert (image.value, image.parts) == (["[Image: image/png, 600,000 bytes]"], (Image(picture),))


async def test_a_form_over_stdio(programs):
    agent = scripted(
        call("trigger-elicitation-request"),
        "the end",
        tools=[child(programs, "everything", elicitation=True)],
    )
    async with Runner(agent) as runner:
        record = await runner.run("go")
        [question] = record.questions
        assert "name" in question.details["schema"]["required"]
        await finish(runner, record.id, answers={question.id: {"name": "Ada Lovelace"}})
        assert "Name: Ada Lovelace" in await outcome(runner, record)


async def test_a_restarted_server_costs_no_call(everything):
    async with Runner(everything.agent(call("echo", message="hi"))) as runner:
        assert await outcome(runner, await runner.run("go")) == "Echo: hi"
        everything.stop()
        everything.start()
        assert await outcome(runner, await runner.run("go")) == "Echo: hi"


async def test_tasks_outlive_their_worker(everything, tmp_path):
    def worker():
        research = call("simulate-research-query", topic="python", ambiguous=True)
        return Runner(everything.agent(research), store=tmp_path / "runs.db")

    async def detached(runner):
        async with runner.start("go") as run:
            await until(run, ToolUpdate)
            run.stop(Detach())
        return run.record

    async with worker() as runner:
        kept, given_up = await detached(runner), await detached(runner)
    async with worker() as runner:
        await runner.stop(given_up.id, Abort())
        [question] = (await finish(runner, kept.id)).questions
        await finish(runner, kept.id, answers={question.id: "snake"})
        assert "Research Report: python (snake)" in await outcome(runner, kept)

    # No record shows the session's id, so it is read from the store's file.
    with contextlib.closing(sqlite3.connect(tmp_path / "runs.db")) as store:
        [session] = set(re.findall(r'unshown":\s*\["([^"]+)', "".join(store.iterdump())))
    assert session not in repr(kept.effects)
    headers = {"mcp-session-id": session, "accept": "application/json, text/event-stream"}
    async with httpx2.AsyncClient(headers=headers) as client:
        request = {"jsonrpc": "2.0", "id": "test", "method": "tasks/list"}
        listed = (await client.post(everything.url, json=request)).text
    assert [listed.count(f'"status":"{each}"') for each in ("completed", "cancelled")] == [1, 1]
    assert listed.count('"taskId"') == 2
