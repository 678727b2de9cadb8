"""Keeping the library's own nurseries out of what its users catch.

A nursery wraps whatever leaves it in an exception group. A user who opened no nursery expects a
plain exception, so these functions unwrap the groups again, and never lose a cancel or a Ctrl-C
in doing so.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

import trio


def leaves(error: BaseException) -> list[BaseException]:
    """Return the exceptions inside a group, however deep, or a lone one as itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def is_cancel(error: BaseException) -> bool:
    return all(isinstance(leaf, trio.Cancelled) for leaf in leaves(error))


def without_errors(
    group: BaseExceptionGroup[BaseException], take: Callable[[Exception], None]
) -> BaseException:
    """Give a group's errors to `take`, and return the cancels and interrupts, which must go on."""
    errors, others = group.split(Exception)
    if errors is not None:
        take(errors)
    return others or group


def raise_together(errors: Sequence[BaseException]) -> NoReturn:
    """Raise one error as itself, and several as a group.

    A cancel among other errors is dropped, because Trio raises it again at the next checkpoint.
    """
    errors = [error for error in errors if not is_cancel(error)] or errors[:1]
    error = errors[0] if len(errors) == 1 else BaseExceptionGroup("errors of a run", errors)
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, errors, context


@trio.lowlevel.enable_ki_protection
async def past_ctrl_c(function: Callable[[], Awaitable[object]]) -> None:
    """Run `function` where Ctrl-C cannot pierce its shields.

    Trio raises Ctrl-C in the main task even under a shield. So if the caller is the main task, the
    function gets a task of its own.
    """
    above = trio.lowlevel.current_task().parent_nursery
    try:
        if above is not None and above.parent_task is not trio.lowlevel.current_root_task():
            await function()
        else:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(function)
    except BaseExceptionGroup as group:
        raise_together(leaves(group))
