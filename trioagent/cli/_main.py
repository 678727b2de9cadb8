"""This module runs the command that the arguments name, and turns its outcome into an exit code."""

import sys
from collections.abc import Sequence

from ._arguments import parse
from ._console import Console, open_console
from ._outcomes import Exit, Interrupted, explain
from ._secrets import hide_passwords
from ._signals import StopRequests, catch_signals
from .commands._answer import answer
from .commands._check import check
from .commands._import_adk import import_adk
from .commands._inspect import runs, show
from .commands._prune import prune
from .commands._run import resume, run
from .commands._serve import serve
from .commands._stop import stop
from .commands._undos import dismiss_undo, try_undos, undos
from .commands._work import work
from .commands._worker import worker
from .demo._command import demo

_COMMANDS = {
    "run": run,
    "resume": resume,
    "answer": answer,
    "stop": stop,
    "runs": runs,
    "show": show,
    "undos": undos,
    "try-undos": try_undos,
    "dismiss-undo": dismiss_undo,
    "check": check,
    "prune": prune,
    "import-adk": import_adk,
    "serve": serve,
    "work": work,
    "worker": worker,
    "demo": demo,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, by default this process's own, and return its exit code."""
    words = sys.argv[1:] if argv is None else list(argv)
    # When this is the process's own command, the handlers are never restored. Otherwise a late
    # Ctrl-C would print a traceback as Python shuts down.
    with catch_signals(restore=argv is not None) as stops, open_console(stops) as console:
        try:
            code = _execute(words, console, stops)
        except BaseException as error:  # An app's code may raise anything, or exit.
            code = _report(error, console, words)
        if not console.out.wait():
            code = code or stops.interruption().code
        if (fault := console.out.fault) and not isinstance(fault, BrokenPipeError):
            console.complain(f"cannot write the output ({fault}): send it somewhere else")
            code = code or Exit.FAILED
        return int(code)


def _execute(words: list[str], console: Console, stops: StopRequests) -> int:
    # This first guess applies to an error in the arguments themselves.
    console.json = "--json" in words
    args = parse(words)
    if isinstance(args, str):
        console.out.write(args)
        return Exit.OK
    console.json = args.json
    return _COMMANDS[args.command](args, console, stops)


def _report(error: BaseException, console: Console, words: list[str]) -> int:
    failure = explain(error)
    message = hide_passwords(str(failure), words)
    if not (isinstance(failure, Interrupted) and console.out.fault):
        console.complain(message)
    if console.json:
        console.send(
            {
                "type": "Error",
                "code": failure.kind,
                "message": message,
                "run_id": failure.run_id and hide_passwords(failure.run_id, words),
            }
        )
    return failure.code
