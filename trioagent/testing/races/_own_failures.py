"""Finds the user's code that has failed by itself, where the runtime only logs it and goes on.

A run survives a handler, a cleanup, a check or an undo that crashes, so its promises hold and its
record may look right. To pass such a scenario would vouch for code that has never worked. The log
is the one place where all of these failures show, even those that come before the user's function
is called or after it has returned.
"""

import contextlib
import logging
import sys
from collections.abc import Iterator

from ... import TrioAgentError
from .._service import is_planned
from ._facts import Facts, current_worker, without_ids
from ._scenario import ErrorKinds

# Parts of the runtime's log lines, before their arguments are filled in. Each has the error that it
# stands for if the line comes with none.
_FAILURES: dict[str, type[Exception]] = {
    "the abort handler of run %s failed": RuntimeError,
    "the abort handler of run %s did not finish": TimeoutError,
    "a cleanup of the tool %s failed": RuntimeError,
    "overran its %g s and was cut short": TimeoutError,
    "took over %g s to close": TimeoutError,
    "the confirm of %s failed": RuntimeError,
    "the undo of the effect %s (%s of run %s) failed": RuntimeError,
    "the effect %s (%s of run %s) ran, but": TypeError,
}
# These are whole lines. The first is logged when a toolset or a model fails to close, and the
# second when an effect is refused. A refusal would otherwise reach only the model, so the scenario
# would pass without the effect ever being tried.
_WHOLE_LINES = ("%s failed: %s", "the effect %s %s")


@contextlib.contextmanager
def reading_the_log(facts: Facts, tolerated: ErrorKinds) -> Iterator[None]:
    """Send the runtime's log to the timeline, because faults make it warn thousands of times."""

    def divert(record: logging.LogRecord) -> bool:
        if facts.verbose:
            facts.note(f"log: {record.getMessage()}")
        error = _failure_in(record)
        if error is not None and not _is_excused(error, tolerated, facts):
            facts.own_failures.append((without_ids(record.getMessage()), error))
        # This line is logged while its error is being handled, and nothing else gives that away.
        is_of_recovery = str(record.msg).startswith("could not recover run")
        if is_of_recovery and isinstance(failure := sys.exception(), Exception):
            facts.recovery_errors[current_worker.get()] = failure
        return False

    # However the user has silenced the log, the kit has to hear it.
    logger = logging.getLogger("trioagent")
    level, disabled, floor = logger.level, logger.disabled, logger.manager.disable
    if is_silenced := not logger.isEnabledFor(logging.WARNING):
        logging.disable(logging.NOTSET)
        logger.disabled = False
        logger.setLevel(logging.WARNING)
    logger.filters.insert(0, divert)
    try:
        yield
    finally:
        logger.removeFilter(divert)
        if is_silenced:
            logging.disable(floor)
            logger.disabled = disabled
            logger.setLevel(level)


def _failure_in(record: logging.LogRecord) -> BaseException | None:
    line, error = str(record.msg), record.exc_info[1] if record.exc_info else None
    # An effect's own function may fail, as when a card is declined. Its line is otherwise the same.
    if line in _WHOLE_LINES or (error and record.getMessage().startswith("the check of ")):
        return error or RuntimeError(record.getMessage())
    if "raised while it was stopping" in line:
        # A run's line has only the text of its error, which is mostly the one being handled.
        error = error or sys.exception()
        if not isinstance(error, Exception) or type(error).__name__ not in record.getMessage():
            return None
        return error if _broke_while_unwinding(error) else None
    for part, kind in _FAILURES.items():
        if part in line:
            return error or kind(record.getMessage())
    return None


def _broke_while_unwinding(error: BaseException) -> bool:
    """Return whether an error was raised in a `finally` or an `except` block, under a cancel.

    An error that is raised `from` another is deliberate, and does not count. Nor does one with no
    cancel behind it, which is an ordinary failure that happened to meet a stop.
    """
    while (earlier := error.__context__) is not None:
        if not isinstance(earlier, Exception):
            return not (error.__suppress_context__ or isinstance(error, TrioAgentError))
        error = earlier
    return False


def _is_excused(error: BaseException, tolerated: ErrorKinds, facts: Facts) -> bool:
    """Return whether the scenario expects an error, or it has come of a fault."""
    if isinstance(error, BaseExceptionGroup):
        return all(_is_excused(each, tolerated, facts) for each in error.exceptions)
    if isinstance(error, tolerated):
        return True
    is_impaired = any(process.impaired for process in facts.processes)
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if is_planned(cause) or (is_impaired and isinstance(cause, TrioAgentError)):
            return True
        seen.append(cause)
        # Only an error that names its cause has come of it. A bug in an `except` block has not.
        cause = cause.__cause__
    return False
