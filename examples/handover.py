"""A deploy: the old worker gets SIGTERM in the middle of a tool, and the new one takes the run."""

import subprocess
import sys
import tempfile
from pathlib import Path

import trio

from trioagent import Agent, Handover, Runner, ToolContext, drain_on_sigterm
from trioagent.testing import ScriptedModel, call


async def export(ctx: ToolContext) -> str:
    """Export the accounts."""
    print(f"{ctx.deps} worker: attempt {ctx.attempt}", flush=True)
    await trio.sleep(60 if ctx.attempt == 1 else 0)
    return "exported"


agent = Agent("books", model=ScriptedModel([call("export"), "Exported."]), tools=[export])


async def work(name: str, store: str) -> None:
    runner = Runner(agent, store=store, plain_cancel=Handover, make_deps=lambda record: name)
    async with runner, drain_on_sigterm(runner):
        if name == "old":
            await runner.run("Export the accounts.")
        while True:
            for record in await runner.recover():
                print(f"{name} worker: {record.status}, {record.text}", flush=True)
            await trio.sleep(0.2)


def deploy() -> None:
    with tempfile.TemporaryDirectory() as folder:

        def start(name: str) -> subprocess.Popen:
            command = [sys.executable, __file__, name, Path(folder, "runs.db")]
            return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

        with start("old") as old, start("new") as new:
            print(old.stdout.readline(), end="")
            old.terminate()
            print("old worker: exit code", old.wait())
            print(new.stdout.readline(), new.stdout.readline(), sep="", end="")
            new.terminate()


if __name__ == "__main__":
    trio.run(work, *sys.argv[1:]) if sys.argv[1:] else deploy()
