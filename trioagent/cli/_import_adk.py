"""The `import-adk` command."""

from argparse import Namespace

from ._console import Console
from ._outcomes import Exit
from ._stops import Stops
from ._stores import store_named


def import_adk(args: Namespace, console: Console, stops: Stops) -> int:
    store = store_named(args.store)
    with stops.at_once():
        # Late, as it is an extra and brings asyncio with it.
        import trioagent_bridge.adk as adk
    report = stops.run(lambda: adk.import_adk(args.source, store, app=args.app))
    if console.json:
        console.send(report)
        return Exit.OK
    console.say(f"sessions: {report.sessions}, runs: {report.runs}, skipped: {report.skipped}")
    for line in report.notes:
        console.note(line)
    return Exit.OK
