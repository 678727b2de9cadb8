"""This module is the `check` command, which asks before a deploy what the new code would strand."""

from argparse import Namespace

from ... import MemoryStore, RunIncompatible
from .._app import App
from .._console import Console
from .._outcomes import Exit, UsageError
from .._signals import StopRequests
from .._stores import existing


def check(args: Namespace, console: Console, stops: StopRequests) -> int:
    app = App.parse(args.app)
    with stops.interruptible():
        runner = existing(app.load(args.store))
    if isinstance(runner.store, MemoryStore):
        raise UsageError("a store in memory has no runs to check: give --store a path or a URL")

    async def find() -> list[RunIncompatible]:
        async with runner:
            return await runner.check()

    errors = stops.run(find)
    if console.json:
        console.send([{"run_id": error.run_id, "message": str(error)} for error in errors])
    elif errors:
        for error in errors:
            console.say(str(error))
    else:
        console.note("This code can continue every unfinished run, and try every due undo.")
    return Exit.REFUSED if errors else Exit.OK
