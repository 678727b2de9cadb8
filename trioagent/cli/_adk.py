"""What needs ADK. The bridge is loaded by name, late, as it brings asyncio with it."""

import importlib
import os
from argparse import Namespace
from types import ModuleType

from ._console import Console
from ._outcomes import Exit, MissingExtra
from ._stops import Stops
from ._stores import reader_of


def bridge(module: str, what: str) -> ModuleType:
    try:
        return importlib.import_module(f"trioagent_bridge.adk.{module}")
    except ModuleNotFoundError as error:
        if error.name != "google.adk":
            raise
        raise MissingExtra(f"{what} needs the adk extra: pip install 'trioagent[adk]'") from None


def import_adk(args: Namespace, console: Console, stops: Stops) -> int:
    store = reader_of(args.store).store
    with stops.at_once():
        copy = bridge("_import", "import-adk").import_adk
    report = stops.run(lambda: copy(os.path.expanduser(args.source), store, app=args.app))
    if console.json:
        console.send(report)
        return Exit.OK
    console.say(f"sessions: {report.sessions}, runs: {report.runs}, skipped: {report.skipped}")
    for line in report.notes:
        console.note(line)
    return Exit.OK
