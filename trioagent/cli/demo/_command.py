"""This module is `trioagent demo`, which shows the same stop as a Detach and as an Abort.

With `--serve` it serves a demo agent and the web page instead.
"""

import functools
import os
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import trio

from ... import Abort, Detach, Runner, SQLiteStore, StopReason, Store
from .._console import Console
from .._outcomes import Exit, Failure, UsageError
from .._signals import StopRequests
from .._stores import store_named
from .._tree import read_tree, tree_fields, tree_lines
from ..commands._serve import listen


def demo(args: Namespace, console: Console, stops: StopRequests) -> int:
    with tempfile.TemporaryDirectory(prefix="trioagent-") as folder:
        store = store_named(f"{folder}/runs.db" if args.store is None else args.store)
        if args.serve:
            return listen(lambda: _shop(store), args, console, stops)
        if not isinstance(store, SQLiteStore):
            raise UsageError("two processes cannot share this store: give --store a file's path")
        stops.run(lambda: _play(store, console))
    return Exit.OK


def _shop(store: Store) -> Runner:
    # This is imported late because its tools load pydantic, which other commands may not need.
    from ._slow_agents import agent

    return Runner(agent, store=store)


async def _play(store: SQLiteStore, console: Console) -> None:
    # This too is imported late, because its tools load pydantic.
    from ._instant_agents import agent

    async def tell(run_id: str, heading: str, moral: str) -> None:
        tree = await read_tree(runner, run_id)
        if console.json:
            console.send(tree_fields(tree))
            return
        for line in ("", heading, "", *(f"     {line}" for line in tree_lines(tree, terse=True))):
            console.say(line)
        console.say("")
        console.say(f"   {moral}")

    async with Runner(agent, store=store) as runner:
        if not console.json:
            console.say("A shop agent asks a warehouse agent to charge a card and ship a parcel.")
            console.say("Each tree below is read back from the store.")

        run_id = await _stop_mid_tool(runner, Detach("deploying"))
        await tell(
            run_id,
            f"1. Process {os.getpid()} starts a run, and detaches it during ship_parcel.",
            "The reason reached both agents. Their unfinished calls stay open.",
        )
        pid = await _resume_elsewhere(store, run_id)
        await tell(
            run_id,
            f"2. Process {pid} picks it up, with `trioagent resume`.",
            "Only the open calls ran again. The card was charged once.",
        )
        await tell(
            await _stop_mid_tool(runner, Abort("order withdrawn")),
            "3. A new run gets the same stop, but as an Abort.",
            "Sealed calls never run again. The store still knows that the card was charged.",
        )


async def _stop_mid_tool(runner: Runner, reason: StopReason) -> str:
    shipping = trio.Event()

    async def stop_when_shipping() -> None:
        await shipping.wait()
        run.stop(reason)

    async with (
        runner.start("Order 42, please.", deps=shipping) as run,
        trio.open_nursery() as tasks,
    ):
        tasks.start_soon(stop_when_shipping)
        await run.wait()
        tasks.cancel_scope.cancel()
    return run.id


async def _resume_elsewhere(store: SQLiteStore, run_id: str) -> int:
    app = f"{__package__}._instant_agents:agent"
    command = [sys.executable, "-m", "trioagent", "resume", app, run_id, f"--store={store.path}"]
    with tempfile.TemporaryFile() as output:
        # The process starts in the package's parent, so that no file in the user's folder can stand
        # in for a module.
        folder = Path(__file__).parents[3]
        start = functools.partial(
            trio.run_process, command, stdout=output, stderr=output, cwd=folder, check=False
        )
        async with trio.open_nursery() as tasks:
            process = await tasks.start(start)
        assert isinstance(process, trio.Process)
        if process.returncode != Exit.OK:
            output.seek(0)
            said = output.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise Failure(f"the second process exited with {process.returncode}: {said}")
    return process.pid
