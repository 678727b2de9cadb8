"""This module is `trioagent demo`, which tells two stories with real processes.

The first shows the same stop as a Detach and as an Abort. In the second, a process is killed in the
middle of a payment. With `--serve` it serves a demo agent and the web page instead.
"""

import os
import secrets
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import trio

from ... import Abort, Detach, Runner, SQLiteStore, StopReason
from .._console import Console
from .._outcomes import Exit, UsageError
from .._signals import StopRequests
from .._stores import store_named
from .._tree import read_tree, tree_fields, tree_lines
from ..commands._serve import listen
from ._processes import run_elsewhere


def demo(args: Namespace, console: Console, stops: StopRequests) -> int:
    if args.serve:
        return listen(lambda: _shop(args.store, console), args, console, stops)
    with tempfile.TemporaryDirectory(prefix="trioagent-") as folder:
        store = store_named(f"{folder}/runs.db" if args.store is None else args.store)
        if not isinstance(store, SQLiteStore):
            raise UsageError("two processes cannot share this store: give --store a file's path")
        stops.run(lambda: _play(store, Path(folder, "ledger"), console))
    return Exit.OK


def _shop(flag: str | None, console: Console) -> Runner:
    # This is imported late because its tools load pydantic, which other commands may not need.
    from ._slow_agents import agent

    if flag is None:
        flag = str(_state_folder() / "trioagent" / "demo.db")
        console.note(f"The runs are kept in {flag}")
    return Runner(agent, store=store_named(flag))


def _state_folder() -> Path:
    """Return the folder in which this user's programs keep what outlasts a restart."""
    for variable in ("XDG_STATE_HOME", "LOCALAPPDATA"):
        if (folder := Path(os.environ.get(variable, ""))).is_absolute():
            return folder
    if (home := os.path.expanduser("~")) == "~":
        raise UsageError("this user has no home folder to keep the runs in: give --store a path")
    return Path(home, "Library/Application Support" if sys.platform == "darwin" else ".local/state")


async def _play(store: SQLiteStore, ledger: Path, console: Console) -> None:
    # This too is imported late, because its tools load pydantic.
    from ._instant_agents import agent

    async with Runner(agent, store=store) as runner:
        narrator = _Narrator(runner, console)
        await _detach_and_abort(runner, f"--store={store.path}", narrator)
        await _kill_and_undo(ledger, f"--store={store.path}", narrator)


class _Narrator:
    """Tells the stories. With `--json` it prints only their trees."""

    def __init__(self, runner: Runner, console: Console) -> None:
        self._runner, self._console = runner, console

    def say(self, *lines: str) -> None:
        for line in () if self._console.json else lines:
            self._console.say(line)

    async def show(self, run_id: str, heading: str, *morals: str) -> None:
        tree = await read_tree(self._runner, run_id)
        if self._console.json:
            self._console.send(tree_fields(tree))
        self.say("", heading, "", *(f"     {line}" for line in tree_lines(tree, terse=True)), "")
        self.say(*(f"   {moral}" for moral in morals))


async def _detach_and_abort(runner: Runner, store_flag: str, narrator: _Narrator) -> None:
    narrator.say(
        "A shop agent asks a warehouse agent to charge a card and ship a parcel.",
        "Each tree below is read back from the store.",
    )
    run_id = await _stop_mid_tool(runner, Detach("deploying"))
    await narrator.show(
        run_id,
        f"1. Process {os.getpid()} starts a run, and detaches it during ship_parcel.",
        "The reason reached both agents. Their unfinished calls stay open.",
    )
    pid = await run_elsewhere("resume", f"{__package__}._instant_agents", run_id, store_flag)
    await narrator.show(
        run_id,
        f"2. Process {pid} picks it up, with `trioagent resume`.",
        "Only the open calls ran again. The card was charged once.",
    )
    await narrator.show(
        await _stop_mid_tool(runner, Abort("order withdrawn")),
        "3. A new run gets the same stop, but as an Abort.",
        "Sealed calls never run again. The store still knows that the card was charged.",
    )


async def _kill_and_undo(ledger: Path, store_flag: str, narrator: _Narrator) -> None:
    from ._travel_agent import LEDGER_VARIABLE, read_ledger

    def outside() -> str:
        return f"The outside world has seen: {', '.join(e.action for e in read_ledger(ledger))}."

    async def charged() -> None:
        while all(entry.action != "charge" for entry in read_ledger(ledger)):  # noqa: ASYNC110
            await trio.sleep(0.02)

    await trio.Path(ledger).touch()
    app, env = f"{__package__}._travel_agent", {LEDGER_VARIABLE: str(ledger)}
    run_id = f"run_{secrets.token_hex(10)}"
    narrator.say("", "A travel agent holds a flight and a hotel, and charges a card, in one tool.")
    pid = await run_elsewhere(
        "run", app, "Book it.", f"--run-id={run_id}", store_flag, env=env, kill_after=charged
    )
    await narrator.show(
        run_id,
        f"4. Process {pid} is killed after the bank has taken the money, and before its reply.",
        outside(),
        "The store knows that the charge was begun, and not whether it happened.",
    )
    pid = await run_elsewhere("resume", app, run_id, store_flag, env=env, expect=Exit.WAITING)
    await narrator.show(
        run_id,
        f"5. Process {pid} resumes the run, and asks the charge's check.",
        outside(),
        "The tool ran again, but nothing was held or charged twice.",
    )
    pid = await run_elsewhere("stop", run_id, "--abort", f"--with={app}", store_flag, env=env)
    await narrator.show(
        run_id,
        f"6. The tickets are not wanted after all, so process {pid} aborts the run.",
        outside(),
        "Each effect was undone, newest first, by a process that had made none of them.",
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
