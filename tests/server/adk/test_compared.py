"""The same agent folder and the same requests, on `adk api_server` and on our server."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tests.server.adk.script import converse, plain
from tests.server.serving import client_of, serving
from trioagent import Runner
from trioagent.testing import audit

pytestmark = pytest.mark.slow


@contextlib.asynccontextmanager
async def adk_server(apps):
    adk = Path(sys.executable).with_name("adk")
    start = functools.partial(
        trio.run_process,
        [adk, "api_server", "--host", "127.0.0.1", "--port", "0", "--no-reload", apps],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "HOME": str(apps.parent), "PYTHONWARNINGS": ""},
        check=False,
    )

    async def discard(stream):
        async for _ in stream:
            pass

    async with trio.open_nursery() as nursery:
        process, log = await nursery.start(start), ""
        async with process.stdout:
            while not (found := re.search(r"running on (http://127.0.0.1:\d+) ", log)):
                data = await process.stdout.receive_some()
                assert data, log
                log += data.decode(errors="replace")
            nursery.start_soon(discard, process.stdout)
            async with client_of(found[1]) as client:
                yield client
            nursery.cancel_scope.cancel()


def parts_of(event):
    return event["content"]["parts"]


def with_our_hint(value):
    if isinstance(value, list):
        return list(map(with_our_hint, value))
    if isinstance(value, dict):
        return {key: with_our_hint(item) for key, item in value.items()}
    adks = isinstance(value, str) and value.startswith("Please approve or reject the tool call")
    return "Approve or reject the call of refund." if adks else value


def as_documented(real, ours):
    """Make in ADK's answers each difference that docs/reference/adk-http.md lists."""
    real = with_our_hint(real)
    for path in ("/run", "/run_sse"):
        del real[f"{path} without a user"][1]["detail"][0]["input"]
        real[f"{path} without an app"][1]["detail"] = "app_name is required: /list-apps gives it"
    for name in ("save nameless", "save no part", "save odd part", "load no number"):
        del real[name][1]["detail"][0]["input"]
    real["save outside"][1] = ours["save outside"][1]
    real["unknown app"][1]["detail"] = "Agent not found: 'other'. This server has only 'desk'."

    # A failure has our name and text, and is no event of the session.
    event, error = real["failing sse"][1]
    message = ours["failing sse"][1][0]["errorMessage"]
    assert event["errorMessage"] in message
    event.update(errorCode="ModelError", errorMessage=message)
    error["error"] = f"ModelError: {message}"
    error["error_details"].update(error_type="ModelError", error_message=message)
    assert real["failing"] == [500, "Internal Server Error"]
    real["failing"][1] = {"detail": f"ModelError: {message}"}
    assert "errorCode" in real["failed session"][1]["events"].pop()

    # The model is not asked while a call waits.
    for name, place in (("long", 3), ("mixed", 3), ("payload", 4)):
        assert "text" in parts_of(real[name][1].pop())[0]
        assert "text" in parts_of(real[f"{name} session"][1]["events"].pop(place))[0]

    # A tool that asks for confirmation itself gets the same response as one that is held back.
    for event in (real["payload"][1][2], real["payload session"][1]["events"][2]):
        event["actions"]["skipSummarization"] = True
        parts_of(event)[0]["functionResponse"]["response"] = {
            "error": "This tool call requires confirmation, please approve or reject."
        }

    # A session has a confirmation's events in the order of the stream, and its answer unwrapped.
    for name in ("confirmed", "declined", "payload"):
        events = real[f"{name} session"][1]["events"]
        events[2], events[3] = events[3], events[2]
    answer = real["declined session"][1]["events"][4]
    parts_of(answer)[0]["functionResponse"]["response"] = {"confirmed": False}

    # In a stream, a long-running call comes first without its mark.
    [call] = real["long sse"][1]
    real["long sse"][1].insert(0, {**call, "longRunningToolIds": []})

    assert real["stray"][1][0]["error"].startswith("ValueError: Function call not found")
    assert ours["stray"][1]["detail"].startswith("no call waits for the functionResponse x")
    real["stray"] = [400, ours["stray"][1]]
    return real


async def test_our_answers_are_adks_but_for_the_documented_differences(tmp_path, monkeypatch):
    from trioagent_bridge.adk import load_adk

    monkeypatch.setenv("TRIOAGENT_ASYNCIO_LOOP", "thread")
    apps = shutil.copytree(Path(__file__).with_name("apps"), tmp_path / "apps")
    async with adk_server(apps) as client:
        real = await converse(client)
    shutil.rmtree(apps / "desk" / ".adk" / "artifacts")
    store = tmp_path / "runs.db"
    async with serving(Runner(load_adk(apps / "desk"), app="desk", store=store)) as client:
        ours = await converse(client)

    assert "nodeInfo" in real["plain"][1][0]
    assert "nodeInfo" not in ours["plain"][1][0]
    for name, answer in as_documented(real, ours).items():
        assert plain(ours[name]) == plain(answer), name
    assert await audit(store) == []
