"""This module is the `work` command, a worker that needs nothing but the store."""

import functools
import signal
from argparse import Namespace

import trio

from ... import MemoryStore, Runner
from .._app import App
from .._console import Console
from .._outcomes import Exit, UsageError
from .._signals import StopRequests


def work(args: Namespace, console: Console, stops: StopRequests) -> int:
    app = App.parse(args.app)
    if args.concurrency < 1:
        raise UsageError("--concurrency must be 1 or more")
    with stops.interruptible():
        runner = app.load(args.store)
    if isinstance(runner.store, MemoryStore):
        raise UsageError("a store in memory has no runs to pick up: give --store a path or a URL")
    stops.run(functools.partial(_work_until_signal, runner, args, console))
    return Exit.OK


async def _work_until_signal(runner: Runner, args: Namespace, console: Console) -> None:
    # Ctrl-C hands over here too, because nobody would resume a run that it had detached.
    async with runner:
        app = (await runner.session("-")).app
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as tasks:
                tasks.start_soon(functools.partial(runner.work, limit=args.concurrency))
                if console.json:
                    console.send({"type": "Working", "app": app})
                else:
                    console.note(f"Working on the runs of {app}. Ctrl-C hands them over.")
                await anext(signals)
                # A further SIGTERM is ignored until the runs are stored, and Ctrl-C is the way out.
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                await runner.drain(finish=args.finish)
