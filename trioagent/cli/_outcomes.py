"""This module defines the exit codes, and turns any error into one line and a code."""

import contextlib
import enum
import signal
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

from .. import (
    BadAnswer,
    Handover,
    RunBusy,
    RunConflict,
    RunIncompatible,
    RunNotFound,
    RunRecord,
    SessionBusy,
    StoreError,
    TrioAgentError,
)
from .._extras import MissingExtra
from ._text import is_asleep


class Exit(enum.IntEnum):
    """The exit codes of the command. Scripts rely on them, so they never change."""

    OK = 0
    FAILED = 1
    USAGE = 2
    DETACHED = 3
    ABORTED = 4
    HANDED_OVER = 5
    NOT_FOUND = 6
    BUSY = 7
    REFUSED = 8
    STORE = 9
    WAITING = 10
    ASLEEP = 11
    UNDO_DUE = 12


_STATUSES = {
    "completed": Exit.OK,
    "failed": Exit.FAILED,
    "waiting": Exit.WAITING,
    "aborted": Exit.ABORTED,
    "rolled_back": Exit.ABORTED,
}
_ERRORS = {
    RunNotFound: Exit.NOT_FOUND,
    RunBusy: Exit.BUSY,
    SessionBusy: Exit.BUSY,
    RunConflict: Exit.REFUSED,
    RunIncompatible: Exit.REFUSED,
    BadAnswer: Exit.REFUSED,
    StoreError: Exit.STORE,
}
# These errors are reworded, because their own text suggests Python code as the remedy.
_REWORDED = {
    RunNotFound: "the store has no run {}: list its runs with `trioagent runs`, or check --store",
    RunBusy: (
        "run {} is live in another process: wait for it, or detach it with `trioagent stop`. "
        "To answer its questions, use `trioagent answer`"
    ),
}


class Failure(Exception):
    """An error that ends a command with one line. `kind` names it for scripts."""

    code: int = Exit.FAILED
    run_id: str | None = None

    def __init__(self, message: str, *, kind: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind or type(self).__name__


class UsageError(Failure):
    """The arguments make no sense."""

    code = Exit.USAGE


class AppError(Failure):
    """APP gives no agent."""

    code = Exit.USAGE


class Interrupted(Failure):
    """A signal ended the command, and there was no run for it to stop."""

    def __init__(self, number: int) -> None:
        names = {int(known): known.name for known in signal.Signals}
        super().__init__(f"interrupted by {names.get(number, number)}")
        self.code = 128 + number


def exit_code(record: RunRecord) -> Exit:
    if record.status == "detached" and not isinstance(record.reason, Handover):
        return Exit.DETACHED
    if is_asleep(record):
        return Exit.ASLEEP
    return _STATUSES.get(record.status, Exit.HANDED_OVER)


@contextlib.contextmanager
def checking_arguments() -> Iterator[None]:
    """Blame the command line for a `ValueError`. No code of the app may run in the block."""
    try:
        yield
    except BadAnswer:  # It is a `ValueError` with an exit code of its own.
        raise
    except ValueError as error:
        raise UsageError(str(error)) from None


def explain(error: BaseException) -> Failure:
    error = _first(error)
    if isinstance(error, Failure):
        return error
    if isinstance(error, MissingExtra):
        return UsageError(str(error), kind="MissingExtra")
    if not isinstance(error, TrioAgentError):
        return Failure(f"the app raised {describe(error)}: fix it, and try again", kind="AppCrash")
    wording = _REWORDED.get(type(error)) if error.run_id else None
    message = wording.format(error.run_id) if wording else str(error)
    failure = Failure(message, kind=type(error).__name__)
    failure.code, failure.run_id = _ERRORS.get(type(error), Exit.FAILED), error.run_id
    return failure


def describe(error: BaseException) -> str:
    """Return an exception's class and text, and where in the user's own code it came from."""
    error = _first(error)
    if isinstance(error, SyntaxError) and error.filename:
        return f"{type(error).__name__}: {error.msg} (at {error.filename}:{error.lineno})"
    text = type(error).__name__
    with contextlib.suppress(Exception):
        text = f"{text}: {error}".removesuffix(": ")
    frames = traceback.extract_tb(error.__traceback__)
    if frame := min(reversed(frames), key=_is_library, default=None):
        text += f" (at {frame.filename}:{frame.lineno})"
    return text


def _is_library(frame: traceback.FrameSummary) -> bool:
    libraries = str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib"))
    return frame.filename[:1] == "<" or any(map(Path(frame.filename).is_relative_to, libraries))


def _first(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
