"""This module makes tools and effects of asyncio functions."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from trioagent import effect, tool

from ._crossing import call_asyncio, name_of
from ._exits import exit_as_error

F = TypeVar("F")


def _typed_as(model: F) -> Callable[[object], F]:
    """Return a decorator that gives a function the type of `model`, overloads included."""
    return lambda function: cast(F, function)


async def _on_the_loop(function: Callable[[], Any]) -> Any:
    # The guard is around the call and not its await, so it covers only a sync function.
    guarded = exit_as_error()(function)
    guarded.__qualname__ = name_of(function)
    return await call_asyncio(guarded)


@_typed_as(tool)
def asyncio_tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a tool of an asyncio function, with the options of `tool`.

    The function and the cleanups that it adds run on the loop, each as under `call_asyncio`.
    """
    make = tool(via=_on_the_loop, **options)
    return make if function is None else make(function)


@_typed_as(effect)
def asyncio_effect(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make an effect of an asyncio function, with the options of `effect`.

    The function, its check and its undo run on the loop, each as under `call_asyncio`.
    """
    make = effect(via=_on_the_loop, **options)
    return make if function is None else make(function)
