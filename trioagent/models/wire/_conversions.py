"""This module lets a model convert only what is new in a request, to the form of its API.

A conversation mostly grows at its end. So each model has a `Converter` that takes messages in
order, and the conversation keeps that converter until the run ends. The next request reuses it only
if the request begins with the very objects that the converter has had, and has the same options.
After a summary, a trim or a hook's change, a new converter is made. So what is sent never depends
on what was kept.

Many runs have the same tools, but a user may change a tool's schema in place. So converted lists of
tools are cached by their contents, and not by their identity.
"""

import contextlib
import functools
import json
import marshal
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from ...records._conversation import memo_of, uncopied
from ...records._events import ModelMessage, ToolResult, UserMessage
from ...records._request import ModelRequest, ToolSpec
from ...records._transcript import as_told_to

Told: TypeAlias = UserMessage | ModelMessage | ToolResult

# Each converter holds the conversation again, and there is one for each agent and model.
_MOST_CONVERTERS = 4
_MOST_LISTS_OF_TOOLS = 32


class Converter(Protocol):
    def add(self, events: Sequence[Told]) -> None:
        """Take the next messages. What was given out for an earlier request must stay as it is."""


C = TypeVar("C", bound=Converter)
T = TypeVar("T")


@contextlib.contextmanager
def converter_of(
    request: ModelRequest, kind: Callable[..., C], origin: str, *options: object
) -> Iterator[C]:
    """Give a `kind(origin, *options)` that has been given the request's messages.

    The block must not await, because the converter is out of the conversation's memo meanwhile.
    """
    memo, key = memo_of(request.messages), (kind, origin, request.agent)
    messages = list(uncopied(request.messages))
    # Taking the converter out of the memo drops it if an error leaves its work half done.
    converter, had, old_options = memo.pop(key, (None, (), ()))
    goes_on = len(had) <= len(messages) and all(map(operator.is_, had, messages))
    if converter is None or old_options != options or not goes_on:
        converter, had = kind(origin, *options), ()
    converter.add(as_told_to(request.agent, messages[len(had) :]))
    yield converter
    memo[key] = converter, messages, options
    for oldest in list(memo)[:-_MOST_CONVERTERS]:
        memo.pop(oldest, None)


def converted_tools(tools: Sequence[ToolSpec], convert: Callable[[Sequence[ToolSpec]], T]) -> T:
    """Return `convert(tools)`, which other requests share, and so must not be changed."""
    try:
        # This key is ten times as quick to make as JSON. Unlike `==`, it tells 1 from true and
        # sees the order of keys. It is version 2 of the format, because in later ones the bytes
        # also depend on which objects are shared.
        held = marshal.dumps([(tool.name, tool.description, tool.parameters) for tool in tools], 2)
    except ValueError:  # A schema has a type of the user's own in it.
        return convert(tools)
    converted: T | None = _from_marshalled(held, convert)
    return convert(tools) if converted is None else converted


@functools.lru_cache(_MOST_LISTS_OF_TOOLS)
def _from_marshalled(held: bytes, convert: Callable[[Sequence[ToolSpec]], Any]) -> Any:
    """Return the converted tools, or None if `marshal` has not kept them as they were."""
    tools = marshal.loads(held)
    try:
        json.dumps(tools)
    except TypeError:  # `marshal` turns any object with a buffer into bytes, as NumPy's numbers.
        return None
    return convert([ToolSpec(name=n, description=d, parameters=p) for n, d, p in tools])
