"""This module is the `import-adk` command, which copies ADK's sessions into a store."""

from argparse import Namespace

from .._console import Console
from .._outcomes import Exit
from .._signals import StopRequests
from .._stores import store_named


def import_adk(args: Namespace, console: Console, stops: StopRequests) -> int:
    store = store_named(args.store)
    with stops.interruptible():
        # This is imported late because it needs an extra, and brings asyncio with it.
        import trioagent_bridge.adk as adk
    report = stops.run(lambda: adk.import_adk(args.source, store, app=args.app))
    if console.json:
        console.send(report)
        return Exit.OK
    console.say(f"sessions: {report.sessions}, runs: {report.runs}, skipped: {report.skipped}")
    for line in report.notes:
        console.note(line)
    return Exit.OK
