"""From the arguments to an exit code."""

import sys
from collections.abc import Sequence

from ._arguments import parse
from ._console import Console, open_console
from ._demo import demo
from ._import_adk import import_adk
from ._inspect import runs, show, stop
from ._outcomes import Exit, Interrupted, explain
from ._secrets import hide_passwords
from ._serve import serve
from ._stops import Stops, catch_signals
from ._talk import resume, run
from ._worker import worker

_COMMANDS = {
    "run": run,
    "resume": resume,
    "stop": stop,
    "runs": runs,
    "show": show,
    "import-adk": import_adk,
    "serve": serve,
    "worker": worker,
    "demo": demo,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, by default this process's own, and return its exit code."""
    words = sys.argv[1:] if argv is None else list(argv)
    # A process keeps the handlers, or a late Ctrl-C would be a traceback as Python shuts down.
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


def _execute(words: list[str], console: Console, stops: Stops) -> int:
    console.json = "--json" in words  # For an error in the arguments themselves.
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
