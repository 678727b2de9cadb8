"""`trioagent serve` and `trioagent demo --serve`, as real processes."""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import trio

from tests.server.serving import client_of, events_in
from tests.support.servers.openai_chat import HANG, Reply, delta, serve

COMMAND = [sys.executable, "-W", "error", "-m", "trioagent"]
APP = """
from trioagent import Agent, OpenAIChat
agent = Agent("agent", model=OpenAIChat("m"))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("TRIOAGENT_TOKEN", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "app.py").write_text(APP)
    return tmp_path


@contextlib.asynccontextmanager
async def replica(folder, *words, **variables):
    start = functools.partial(
        trio.run_process,
        [*COMMAND, *words, "--port=0", "--json"],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        check=False,
    )
    async with trio.open_nursery() as nursery:
        process = await nursery.start(start)
        async with process.stdout:
            url = json.loads(await process.stdout.receive_some())["url"]
            async with client_of(url) as client:
                yield process, client
            process.terminate()
            await process.wait()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "reason", "code"),
    [
        (signal.SIGTERM, "Handover", 0),
        (signal.SIGINT, "Handover", 0),
        (signal.SIGKILL, "LeaseLost", -9),
    ],
)
async def test_the_other_replica_finishes_the_run(folder, number, reason, code):
    async with serve(Reply(delta("So far"), HANG), "Finished.") as model:
        start = functools.partial(replica, folder, "serve", "app.py", OPENAI_BASE_URL=model.url)
        async with start() as (process, one), start() as (_, two):
            async with one.stream("POST", "/runs", json={"message": "go", "run_id": "r"}) as stream:
                await model.request()
                process.send_signal(number)
                if code == 0:
                    last = events_in((await stream.aread()).decode())[-1]
                    assert (last["status"], last["reason"]["type"]) == ("detached", reason)
                assert await process.wait() == code
            await model.request(1)
            events = events_in((await two.get("/runs/r/events")).text)
    endings = [e["reason"] and e["reason"]["type"] for e in events if e["type"] == "RunEnded"]
    assert endings == [reason, None]
    assert events[-2]["text"] == "Finished."


@pytest.mark.slow
async def test_the_demo_answers_again_and_again_and_keeps_its_runs(folder):
    async def say(path="/runs", **body):
        return events_in((await client.post(path, json=body)).text)

    async with replica(folder, "demo", "--serve", TRIOAGENT_TOKEN="secret") as (_, client):
        assert (await client.get("/runs")).status_code == 401
        client.headers["authorization"] = "Bearer secret"
        assert (await say(message="hello", session="s"))[-1]["status"] == "completed"
        *_, question, ending = await say(message="Refund order 7", session="s", run_id="r")
        assert (question["args"]["order"], ending["status"]) == (7, "waiting")
        events = await say("/runs/r/resume", answers={question["call_id"]: True})
        assert events[-2]["text"].startswith("Done")
    async with replica(folder, "demo", "--serve") as (_, client):
        assert (await client.get("/runs/r")).json()["status"] == "completed"
    assert (folder / "state/trioagent/demo.db").exists()


@pytest.mark.slow
def test_what_keeps_it_from_serving_is_one_line(folder):
    def complaint(*words, command=COMMAND):
        done = subprocess.run(
            [*command, "serve", "app.py", *words], cwd=folder, capture_output=True, text=True
        )
        [line] = done.stderr.splitlines()
        return done.returncode, line

    # This spelling is not taken for loopback, though it reaches nothing else.
    code, line = complaint("--host=127.1", "--port=0")
    assert (code, "TRIOAGENT_TOKEN" in line, "--no-auth" in line) == (2, True, True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, line = complaint(f"--port={taken.getsockname()[1]}")
    assert (code, "--port" in line) == (1, True)
    assert complaint("--port=0", "--store=app.py")[0] == 9
    without = "import sys, trioagent.cli as c; sys.modules['hypercorn'] = None; sys.exit(c.main())"
    code, line = complaint("--port=0", command=[sys.executable, "-c", without])
    assert (code, "trioagent[server]" in line) == (2, True)


SLOW_APP = """
import os, trio
from trioagent import Agent
from trioagent.testing import ScriptedModel, call

async def pay():
    with open("charges", "a") as file:
        file.write("charge\\n")
    await trio.sleep(float(os.environ["SECONDS"]))

agent = Agent("agent", model=ScriptedModel([call("pay"), "paid"]), tools=[pay])
"""


async def charged(folder, times):
    path = trio.Path(folder / "charges")
    while not (await path.exists() and (await path.read_text()).count("charge") >= times):  # noqa: ASYNC110
        await trio.sleep(0.02)


@pytest.mark.slow
async def test_a_deploy_with_finish_repeats_no_call(folder):
    (folder / "app.py").write_text(SLOW_APP)
    start = functools.partial(replica, folder, "serve", "app.py", "--finish=1m", SECONDS="2")
    async with start() as (process, one), start() as (_, two):
        await one.post("/runs", json={"message": "go", "run_id": "r", "stream": False})
        await charged(folder, 1)
        process.terminate()
        assert await process.wait() == 0
        events = events_in((await two.get("/runs/r/events")).text)
    endings = [e["reason"] and e["reason"]["type"] for e in events if e["type"] == "RunEnded"]
    assert (endings, (folder / "charges").read_text()) == (["Handover", None], "charge\n")


@pytest.mark.slow
async def test_linger_outlives_a_deploy_and_a_follower_on_any_replica_counts(folder):
    (folder / "app.py").write_text(SLOW_APP)
    start = functools.partial(replica, folder, "serve", "app.py", SECONDS="600")
    go = {"message": "go", "run_id": "r", "stream": False, "linger": 1.5, "on_disconnect": "abort"}
    async with start() as (process, one), start() as (_, two), start() as (_, three):
        await one.post("/runs", json=go)
        # Either of the two may pick the run up, so each is in turn the only one that is followed.
        async with two.stream("GET", "/runs/r/events"):
            await charged(folder, 1)
            process.terminate()
            await charged(folder, 2)
            await trio.sleep(3)
        async with three.stream("GET", "/runs/r/events"):
            await trio.sleep(3)
            assert (await two.get("/runs")).json()["runs"][0]["status"] == "running"
        while (status := (await two.get("/runs")).json()["runs"][0]["status"]) != "aborted":
            assert status in ("running", "stopping")
            await trio.sleep(0.1)


@pytest.mark.slow
async def test_the_runs_of_a_replica_that_leaves_are_spread_over_the_others(folder):
    (folder / "app.py").write_text(SLOW_APP.replace('"charge\\n"', 'f"charge {os.getpid()}\\n"'))
    start = functools.partial(replica, folder, "serve", "app.py", SECONDS="600")
    async with start() as (process, one), start() as (second, _), start() as (third, _):
        for _ in range(100):
            await one.post("/runs", json={"message": "go", "stream": False})
        await charged(folder, 100)
        process.terminate()
        await charged(folder, 200)
    lines = (folder / "charges").read_text().splitlines()
    assert min(lines.count(f"charge {each.pid}") for each in (second, third)) >= 10
