"""Calling a scenario's own check."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from .. import RunRecord, Session

MAX_CHECK_SECONDS = 5.0


def wants_session(check: Callable[..., object] | None) -> bool:
    parameters = inspect.signature(check).parameters.values() if check else ()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) > 1


def run_check(
    check: Any, record: RunRecord, session: Session, *, with_session: bool
) -> BaseException | None:
    async def wait_for(verdict: Awaitable[object]) -> object:
        with trio.move_on_after(MAX_CHECK_SECONDS):
            return await verdict
        raise TimeoutError(f"it took over {MAX_CHECK_SECONDS:g} s, though the run is over")

    if check is None:
        return None
    try:
        verdict = check(record, session) if with_session else check(record)
        if inspect.isawaitable(verdict):
            verdict = trio.run(wait_for, verdict)
    except BaseException as error:
        # pytest's `Failed` is no Exception. Its skips, and Hypothesis's `assume`, are no failures.
        kind = type(error)
        is_failure = isinstance(error, Exception) or kind.__name__ == "Failed"
        if not is_failure or kind.__module__.startswith("hypothesis"):
            raise
        return error
    return AssertionError("it returned False") if verdict is False else None
