"""`trioagent worker`, as real processes on one store."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio
from temporalio.client import Client, WorkflowFailureError

from tests.bridge.temporal.rig import PATIENCE, dev_server, eventually, on_asyncio
from tests.support.servers import postgres
from trioagent import LeaseLost, RunEnded
from trioagent.testing import audit
from trioagent_bridge import AsyncioRunner
from trioagent_bridge.temporal import AgentRequest, AgentWorkflow

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "trioagent", "worker", Path(__file__).with_name("app.py")]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with dev_server(tmp_path_factory.mktemp("temporal")) as address:
        yield address


@pytest.fixture(autouse=True)
def _clean(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def cluster():
    yield from postgres.cluster_for_tests()


@pytest.fixture
def store(request):
    on_postgres = getattr(request, "param", None) == "postgres"
    return request.getfixturevalue("cluster").emptied_database() if on_postgres else "runs.db"


@pytest.fixture
def workers(address, store, tmp_path):
    """Two workers that are ready, by process id."""
    flags = ["--temporal", address, "--store", store, "--task-queue", tmp_path.name]
    with contextlib.ExitStack() as stack:
        started = []
        for _ in range(2):
            process = subprocess.Popen([*COMMAND, *flags], stderr=subprocess.PIPE, text=True)
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in started:
            assert any("working on the task queue" in line for line in process.stderr)
        yield {process.pid: process for process in started}


def ledger():
    lines = Path("ledger").read_text().splitlines() if Path("ledger").exists() else []
    return [(int(pid), what) for pid, what in (line.split(" ", 1) for line in lines)]


async def who(did):
    [pid] = await eventually(lambda: [pid for pid, what in ledger() if what == did])
    return pid


async def begin(address, queue, **options):
    client = await Client.connect(address)
    request = AgentRequest("go", **options)
    return await client.start_workflow(AgentWorkflow.run, request, id=queue, task_queue=queue)


# A frozen worker is to SQLite what a dead one is to PostgreSQL: its lease has yet to lapse.
@pytest.mark.parametrize(
    ("store", "how"),
    [("sqlite", signal.SIGKILL), ("sqlite", signal.SIGSTOP), ("postgres", signal.SIGKILL)],
    indirect=["store"],
)
@on_asyncio
async def test_a_worker_dies_mid_tool_and_no_finished_call_runs_again(
    address, store, workers, tmp_path, how
):
    handle = await begin(address, tmp_path.name, heartbeat_timeout=2)
    first = await who("ship 1")
    workers.pop(first).send_signal(how)
    [second] = workers
    await who("ship 2")
    Path("go").touch()
    result = await handle.result()
    assert (result.status, result.text) == ("completed", "done")
    assert ledger() == [(first, "charge 1 on-trio"), (first, "ship 1"), (second, "ship 2")]
    async with AsyncioRunner(None, store=store) as runner:
        ends = [event async for event in runner.events(result.run_id) if type(event) is RunEnded]
    assert [type(end.reason) for end in ends] == [LeaseLost, type(None)]
    assert await asyncio.to_thread(trio.run, audit, store) == []


@pytest.mark.parametrize(
    ("store", "how"), [("postgres", signal.SIGTERM), ("sqlite", signal.SIGINT)], indirect=["store"]
)
@on_asyncio
async def test_a_signal_hands_over_without_waiting_for_a_timeout(address, workers, tmp_path, how):
    handle = await begin(address, tmp_path.name, heartbeat_timeout=10 * PATIENCE)
    leaving = workers.pop(await who("ship 1"))
    leaving.send_signal(how)
    assert await asyncio.to_thread(leaving.wait, PATIENCE) == 0
    assert "Traceback" not in leaving.stderr.read()
    assert [await who("ship 2")] == list(workers)
    Path("go").touch()
    assert (await handle.result()).text == "done"
    assert [what for _, what in ledger()[1:]] == ["ship 1", "stopped Handover", "ship 2"]


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
@on_asyncio
async def test_a_cancel_aborts_after_the_database_has_crashed(
    address, cluster, store, workers, tmp_path
):
    handle = await begin(address, tmp_path.name, run_id="r")
    await who("ship 1")
    await asyncio.to_thread(cluster.restart, "immediate")
    await handle.cancel()
    with pytest.raises(WorkflowFailureError):
        await handle.result()
    await eventually(lambda: any(what.startswith("stopped") for _, what in ledger()))
    assert sum(what.startswith(("charge", "ship")) for _, what in ledger()) == 2
    async with AsyncioRunner(None, store=store) as runner:
        assert (await runner.get("r")).status == "aborted"


def fails(*flags, command=COMMAND, **env):
    done = subprocess.run(
        [*command, *flags], capture_output=True, text=True, env=os.environ | env, timeout=PATIENCE
    )
    assert "hunter2" not in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.returncode, done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "code", "says"),
    [
        ("--store runs.db", 2, "--temporal HOST:PORT"),
        ("--store runs.db --temporal me:hunter2@{}", 2, "--temporal HOST:PORT"),
        ("--temporal {}", 2, "give --store"),
        ("--store :memory: --temporal {}", 2, "give --store"),
        ("--store runs.db --temporal {} --concurrency 0", 2, "1 or more"),
        ("--store runs.db --temporal {} --tls-ca missing.pem", 2, "missing.pem"),
        ("--store runs.db --temporal {} --tls", 1, "cannot work for Temporal"),
        ("--store runs.db --temporal {} --namespace unheard", 1, "unheard"),
        ("--store . --temporal {}", 9, "store"),
    ],
)
def test_a_worker_that_cannot_start_says_why(address, flags, code, says):
    returned, line = fails(*flags.format(address).split())
    assert returned == code
    assert says in line


def test_the_key_comes_from_the_environment_and_is_not_printed(address):
    # A key turns TLS on, which the dev server does not speak.
    code, line = fails("--store", "runs.db", TEMPORAL_ADDRESS=address, TEMPORAL_API_KEY="hunter2")
    assert code == 1
    assert f"cannot work for Temporal at {address}" in line


def test_a_missing_extra_is_named():
    program = "import sys, trioagent.cli as c; sys.modules['temporalio'] = None; sys.exit(c.main())"
    command = [sys.executable, "-c", program, *COMMAND[3:]]
    assert fails("--temporal", "127.0.0.1:1", command=command) == (
        2,
        "trioagent: trioagent_bridge.temporal needs the temporal extra: "
        "pip install 'trioagent[temporal]'",
    )
