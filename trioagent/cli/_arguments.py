"""This module declares the commands and their flags, and parses the command line."""

import argparse
import contextlib
import io
import re
from collections.abc import Callable
from typing import Any, NoReturn

from ._outcomes import UsageError
from ._stores import DEFAULT_STORE

_APP = (
    "file.py, file.py:name or package.module:name, for an agent or a Runner not yet entered; "
    "or the folder of an ADK agent"
)
_VALUE = "yes or no to confirm a call, else JSON or text"
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises `UsageError` where argparse would print and exit."""

    def __init__(self, **options: Any) -> None:
        # Abbreviations would break as soon as a flag is added.
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}: see `{self.prog} --help`")


def parse(words: list[str]) -> argparse.Namespace | str:
    """Return the arguments, or the text that `--help` or `--version` asks for."""
    with contextlib.redirect_stdout(io.StringIO()) as text:
        try:
            args = _parser().parse_args(words, argparse.Namespace(store=None, json=False))
        except SystemExit:
            return text.getvalue()
    if args.version:
        # This is imported late because it is slow to import, and seldom needed.
        from importlib.metadata import version

        return f"trioagent {version('trioagent')}\n"
    if args.command is None:
        raise UsageError("name a command: try `trioagent demo`, or see `trioagent --help`")
    return args


def _parser() -> _Parser:
    parser = _Parser(
        prog="trioagent", description="Run LLM agents that can be detached, resumed and aborted."
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    _add_common(parser)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")

    def command(name: str, summary: str, *, store: str = DEFAULT_STORE) -> _Parser:
        added = commands.add_parser(name, help=summary, description=summary)
        _add_common(added, store)
        return added

    own_store = f"the Runner's own, else {DEFAULT_STORE}"
    run = command("run", "answer a message, or with none, chat", store=own_store)
    run.usage = "%(prog)s [options] APP [MESSAGE]"
    run.epilog = "Ctrl-C detaches the run, and a second Ctrl-C aborts it. SIGTERM hands it over."
    run.add_argument("app", metavar="APP", help=_APP)
    # With nargs="?", argparse would refuse a flag between APP and MESSAGE.
    run.add_argument("message", metavar="MESSAGE", help="what to ask").required = False
    run.add_argument("--session", metavar="ID", help="the session to go on with, or to begin")
    run.add_argument("--user", metavar="ID", help="whose session it is (default: default)")
    run.add_argument("--run-id", metavar="ID", help="the run's id; a repeat runs nothing twice")
    _add_wait(run)

    resume = command("resume", "continue a waiting, detached or failed run", store=own_store)
    resume.epilog = run.epilog
    resume.add_argument("app", metavar="APP", help=_APP)
    resume.add_argument("run_id", metavar="RUN_ID")
    resume.add_argument(
        "--answer",
        metavar="ID=VALUE",
        action="append",
        default=[],
        help=f"answer a question: {_VALUE}; repeatable",
    )
    _add_answer_flags(resume)
    _add_wait(resume)

    answer = command("answer", "answer a run's questions, live or not, and run nothing here")
    answer.usage = "%(prog)s [options] RUN_ID [ID=VALUE ...]"
    answer.epilog = "If one answer is late or does not fit, none is stored, and the exit code is 8."
    answer.add_argument("run_id", metavar="RUN_ID")
    # With nargs="*", argparse would refuse a flag between RUN_ID and the answers.
    values = answer.add_argument("answers", metavar="ID=VALUE", nargs="+", default=[], help=_VALUE)
    values.required = False
    _add_answer_flags(answer)

    stop = command("stop", "detach a run, wherever it runs")
    stop.add_argument("run_id", metavar="RUN_ID")
    how = stop.add_mutually_exclusive_group()
    how.add_argument("--abort", action="store_true", help="stop it for good, and seal its calls")
    how.add_argument(
        "--rollback", action="store_true", help="stop it for good, and take it out of its session"
    )
    stop.add_argument(
        "--effects",
        choices=("undo", "keep"),
        help="with --rollback of a finished run: what becomes of its effects that stand",
    )
    stop.add_argument(
        "--with",
        dest="app",
        metavar="APP",
        help="load this app, so that its undos and its abort handler can run here",
    )

    runs = command("runs", "list the latest runs, oldest first")
    runs.add_argument("--session", metavar="ID", help="only this session's")
    runs.add_argument("--user", metavar="ID", help="only this user's")
    runs.add_argument("--status", help="only those with this status, such as detached")
    runs.add_argument(
        "--limit", metavar="N", type=_count, default=50, help="how many; 0 for all (default: 50)"
    )

    show = command("show", "show a run and its nested runs, with receipts, effects and waits")
    show.add_argument("run_id", metavar="RUN_ID")

    undos = command("undos", "list the undos that are due")
    undos.add_argument("run_id", metavar="RUN_ID", nargs="?", help="only those of this run's tree")

    retry = command("try-undos", "try the undos that are due, now", store=own_store)
    retry.usage = "%(prog)s [options] APP [RUN_ID]"
    retry.epilog = "The exit code is 12 if any is still due."
    retry.add_argument("app", metavar="APP", help=_APP)
    only = retry.add_argument("run_id", metavar="RUN_ID", help="only those of this run's tree")
    only.required = False

    dismiss = command("dismiss-undo", "give up an undo that is due, and leave its effect as it is")
    dismiss.add_argument("run_id", metavar="RUN_ID")
    dismiss.add_argument("key", metavar="KEY", help="the effect's key, as `undos` lists it")

    check = command(
        "check", "list the unfinished runs and due undos that APP would strand", store=own_store
    )
    check.epilog = "It writes nothing. The exit code is 8 if there are any."
    check.add_argument("app", metavar="APP", help=_APP)

    prune = command("prune", "delete the finished sessions that have not changed for a while")
    prune.add_argument(
        "--older-than",
        metavar="AGE",
        type=_seconds,
        required=True,
        help="seconds, or a number and one of s, m, h, d and w, as in 30d",
    )
    prune.add_argument("--app", metavar="NAME", help="only this app's (default: every app's)")

    copy = command(
        "import-adk", "copy sessions from ADK's file or database, which is never changed"
    )
    copy.add_argument(
        "source",
        metavar="SOURCE",
        help="a file, such as agent/.adk/session.db, or a URI as for adk --session_service_uri",
    )
    copy.add_argument(
        "--app", metavar="NAME", help="only this ADK app's (needed for all but a file)"
    )

    serve = command("serve", "serve an app over HTTP, with a web page", store=own_store)
    serve.epilog = (
        "If TRIOAGENT_TOKEN is set, requests must send it as a bearer token. "
        "SIGTERM and Ctrl-C hand every run over."
    )
    serve.add_argument("app", metavar="APP", help=_APP)
    _add_listening(serve)

    work = command("work", "wake runs, pick up handed-over ones, and retry undos", store=own_store)
    work.epilog = "It needs nothing but the store. SIGTERM and Ctrl-C hand every run over."
    work.add_argument("app", metavar="APP", help=_APP)
    work.add_argument(
        "--concurrency", metavar="N", type=_count, default=100, help="runs at once (default: 100)"
    )
    _add_finish(work.add_argument)

    _add_temporal(command("worker", "run an app's runs for Temporal", store="the Runner's own"))

    kept = "a temporary one, or with --serve one in your home folder"
    demo = command("demo", "see runs detached, killed, resumed and undone", store=kept)
    demo.add_argument("--serve", action="store_true", help="serve a demo agent and its web page")
    _add_listening(demo)
    return parser


def _add_answer_flags(parser: _Parser) -> None:
    parser.add_argument(
        "--decline",
        metavar="ID=WHY",
        action="append",
        default=[],
        help="say no to a question of any kind, with a reason for the model; repeatable",
    )
    parser.add_argument(
        "--attempt",
        metavar="ID=N",
        action="append",
        default=[],
        help="do nothing unless this question is still open at attempt N; repeatable",
    )


def _add_wait(parser: _Parser) -> None:
    parser.add_argument(
        "--wait",
        metavar="TIME",
        type=_seconds,
        default=60.0,
        help="stay through each sleep that ends within this long, as in 2h (default: 60s)",
    )


def _add_finish(add: Callable[..., object]) -> None:
    add(
        "--finish",
        metavar="SECONDS",
        type=_seconds,
        default=0.0,
        help="after SIGTERM, let the calls and replies under way end for this long (default: 0)",
    )


def _add_listening(parser: _Parser) -> None:
    add = parser.add_argument_group("serving").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=_count, default=8000, help="0 for any free one (default: 8000)")
    add("--no-auth", action="store_true", help="listen beyond loopback without a token")
    for flag, name, what in (
        ("--allow-host", "NAME", "a name by which clients reach this server, or *"),
        ("--allow-origin", "URL", "another site whose pages may call this server"),
    ):
        add(flag, metavar=name, action="append", default=[], help=f"{what}; repeatable")
    _add_finish(add)
    add("--max-runs", metavar="N", type=_count, help="live runs at once (default: 2000)")
    add("--max-body-size", metavar="BYTES", type=_count, help="of a request (default: 4 MiB)")


def _add_temporal(parser: _Parser) -> None:
    parser.epilog = (
        "An API key is read from TEMPORAL_API_KEY, and turns TLS on. "
        "SIGTERM and Ctrl-C hand every run over."
    )
    add = parser.add_argument
    add("app", metavar="APP", help=_APP)
    add("--temporal", metavar="ADDRESS", help="HOST:PORT (default: TEMPORAL_ADDRESS)")
    add("--namespace", metavar="NAME", help="(default: TEMPORAL_NAMESPACE, else default)")
    add("--task-queue", metavar="NAME", help="(default: the agent's name)")
    add("--concurrency", metavar="N", type=_count, default=100, help="runs at once (default: 100)")
    add("--tls", action="store_const", const="true", help="use TLS, as the flags below also do")
    add("--tls-ca", metavar="PATH", help="the certificate to check the server's against")
    add("--tls-cert", metavar="PATH", help="this worker's certificate, for mutual TLS")
    add("--tls-key", metavar="PATH", help="the file with its private key")
    add("--tls-server-name", metavar="NAME", help="the name in the server's certificate")


def _add_common(parser: _Parser, store: str = DEFAULT_STORE) -> None:
    # These flags have no defaults here, because a command's default would hide a flag that came
    # before the command.
    parser.add_argument(
        "--store",
        metavar="STORE",
        default=argparse.SUPPRESS,
        help=f"a SQLite file's path, or a postgresql:// URL (default: {store})",
    )
    parser.add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON, for scripts"
    )


def _seconds(text: str) -> float:
    if not (found := re.fullmatch(r"(\d{1,12}(?:\.\d*)?|\.\d+)([smhdw]?)", text)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no length of time: give seconds, or a number and a unit, as in 90m or 30d"
        )
    return float(found[1]) * _SECONDS_IN[found[2] or "s"]


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)
