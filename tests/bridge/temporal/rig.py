"""Temporal's dev server, which `.ci/temporal` installs, and a way to wait for what it does."""

import asyncio
import contextlib
import functools
import inspect
import os
import shutil
import socket
import subprocess
import time

import pytest

PATIENCE = 90
# With this setting, the server suggests continuing as new after a round or two.
SHORT_HISTORIES = "limit.historyCount.suggestContinueAsNew=30"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@contextlib.contextmanager
def dev_server(folder, *settings):
    program = os.environ.get("TRIOAGENT_TEMPORAL") or shutil.which("temporal")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            'TRIOAGENT_TEMPORAL is unset, and temporal is not on PATH: eval "$(.ci/temporal)"'
        )
    port, log = free_port(), folder / "log"
    options = (
        f"server start-dev --headless --ip 127.0.0.1 --port {port} "
        "--dynamic-config-value frontend.enableServerVersionCheck=false "
        "--dynamic-config-value frontend.activityAPIsEnabled=true"
    ) + "".join(f" --dynamic-config-value {setting}" for setting in settings)
    env = {"HOME": str(folder), "TEMPORAL_VERSION_CHECK_DISABLED": "true"}
    with (
        log.open("w") as out,
        subprocess.Popen([program, *options.split()], stdout=out, stderr=out, env=env) as server,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            while f":{port}" not in log.read_text():
                if server.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"temporal did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


def on_asyncio(test, patience=PATIENCE):
    """Temporal needs a real asyncio loop, and pytest-trio would take an async test."""

    async def bounded(**fixtures):
        async with asyncio.timeout(patience):
            await test(**fixtures)

    def run(**fixtures):
        asyncio.run(bounded(**fixtures))

    functools.update_wrapper(run, test)
    run.__signature__ = inspect.signature(test)
    del run.__wrapped__
    return run


async def eventually(look):
    """Return the first true value of `look`, which is about another process or thread."""
    while True:
        value = look()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        await asyncio.sleep(0.05)
