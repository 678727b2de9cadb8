"""This module is the `prune` command, which deletes old sessions."""

from argparse import Namespace

from ... import Runner
from .._console import Console
from .._outcomes import Exit, checking_arguments
from .._signals import StopRequests
from .._stores import existing, store_named


def prune(args: Namespace, console: Console, stops: StopRequests) -> int:
    with checking_arguments():
        runner = existing(Runner(None, store=store_named(args.store), app=args.app))

    async def delete() -> int:
        async with runner:
            with checking_arguments():
                return await runner.prune(older_than=args.older_than)

    sessions = stops.run(delete)
    if console.json:
        console.send({"type": "Pruned", "sessions": sessions})
    else:
        console.say(f"Deleted {sessions:,} {'session' if sessions == 1 else 'sessions'}.")
    return Exit.OK
