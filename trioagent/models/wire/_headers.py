"""This module gets a model's own headers, which a user's function may make for each request."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import trio

from ...records._errors import ModelError
from ...records._settings import ModelSettings

Headers: TypeAlias = (
    Mapping[str, str] | Callable[[], Mapping[str, str] | Awaitable[Mapping[str, str]]]
)


def checked_headers(headers: Headers | None) -> Headers:
    if headers is None:
        return {}
    return headers if callable(headers) else _checked_mapping(headers)


async def current_headers(headers: Headers, idle_timeout: float) -> Mapping[str, str]:
    """Return the headers to send now, with their names in lower case, or raise `ModelError`."""
    if not callable(headers):
        return headers
    problem = f"has not returned in {idle_timeout:g} s: mend it, or raise idle_timeout"
    with trio.move_on_after(idle_timeout):
        try:
            given = await _call(headers)
        except Exception as error:
            # The error's text would be stored, and may hold a secret that is unknown here.
            problem = f"raised {type(error).__name__}: call it by itself to see why"
        else:
            try:
                return _checked_mapping(given)
            except (TypeError, ValueError) as error:
                problem = f"returned what cannot be sent: {error}"
    raise ModelError(f"the function given as the model's headers {problem}")


async def _call(function: Callable[[], Any]) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function()
    # A function that renews a token blocks on the network, which would stall every other run.
    given = await trio.to_thread.run_sync(lambda: [function()], abandon_on_cancel=True)
    return await given[0] if inspect.isawaitable(given[0]) else given[0]


def _checked_mapping(headers: Mapping[str, str]) -> dict[str, str]:
    try:
        checked = ModelSettings(extra_headers=headers).extra_headers
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("extra_headers", "headers")) from None
    return {name.lower(): value for name, value in checked.items()}
