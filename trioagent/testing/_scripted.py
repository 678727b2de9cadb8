"""A stand-in for a model, which gives the replies that a test has scripted."""

import copy
import functools
import inspect
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

import attrs
import trio

from .. import CallStream, ModelError, ModelReply, ModelRequest, Reasoning, Text, ToolCall

Item: TypeAlias = str | ToolCall | ModelError
Reply: TypeAlias = Item | Sequence[Item] | ModelReply

_WORDS = re.compile(r"\S+\s*|\s+")


def call(tool_name: str, /, **args: Any) -> ToolCall:
    """Return a scripted call to a tool."""
    return ToolCall(name=tool_name, args=args)


class ScriptedModel:
    """A model that gives the replies it is told to, and streams their text word by word.

    A reply is a string, a `call("tool_name", **args)`, a `ModelError` to raise, or a list of those.
    To give a reply a usage or a `finish`, make it a whole `ModelReply`.

    Trio's `autojump_clock` does not wait for threads. In a test that uses it, use the memory store,
    async tools and an async abort handler.

    Args:
        replies: A list of replies, or a function, sync or async, from the `ModelRequest` to a
            reply. A list is indexed by `ModelRequest.step`, which counts this agent's whole model
            messages since the last user message. The model counts nothing itself, so a script goes
            on in another process. A request that is sent again has the same `step`, so use a
            function to answer it differently.
        stream_arguments: Whether the arguments of its calls are streamed word by word too.
    """

    def __init__(
        self,
        replies: Sequence[Reply] | Callable[[ModelRequest], Reply | Awaitable[Reply]],
        *,
        stream_arguments: bool = False,
    ) -> None:
        # It is off by default, as the race kit's tokens, which users keep, count the checkpoints.
        self._streams_arguments = stream_arguments
        if isinstance(replies, list | tuple):
            replies = functools.partial(_by_step, replies)
        if not callable(replies):
            raise TypeError("replies must be a list of replies, or a function of the request")
        self._choose: Callable[[ModelRequest], Reply | Awaitable[Reply]] = replies

    async def generate(
        self, request: ModelRequest, emit: Callable[[Text | Reasoning], None]
    ) -> ModelReply:
        """Return the reply that is due. A cancel can land before it and after each word."""
        reply = self._choose(request)
        if inspect.isawaitable(reply):
            reply = await reply
        await trio.lowlevel.checkpoint()
        if isinstance(reply, ModelReply):
            given = list(reply.parts)
            for index, part in enumerate(given):
                if isinstance(part, Text | Reasoning):
                    await _stream(part, emit)
                elif self._streams_arguments and isinstance(part, ToolCall):
                    given[index] = await _stream_call(part, emit)
            return attrs.evolve(reply, parts=given) if self._streams_arguments else reply
        parts: list[Text | ToolCall] = []
        for item in reply if isinstance(reply, list | tuple) else [reply]:
            if isinstance(item, ToolCall):
                parts.append(await _stream_call(item, emit) if self._streams_arguments else item)
            elif isinstance(item, str):
                parts.append(text := Text(item))
                await _stream(text, emit)
            elif isinstance(item, ModelError):
                raise copy.copy(item)  # A run writes its id into an error, and scripts are reused.
            else:
                raise ModelError(f"a scripted reply holds strings and call(...), not {item!r}")
        return ModelReply(parts)


async def _stream(part: Text | Reasoning, emit: Callable[[Text | Reasoning], None]) -> None:
    for word in _WORDS.findall(part.text):
        emit(type(part)(word))
        # Two checkpoints, so that a reader who stops the run at this word is in time.
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()


async def _stream_call(call: ToolCall, emit: Callable[[Text | Reasoning], None]) -> ToolCall:
    stream = CallStream(emit, call.name)
    for word in _WORDS.findall(json.dumps(dict(call.args), ensure_ascii=False, default=str)):
        stream.write(word)
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()
    return attrs.evolve(call, id=stream.id)


def _by_step(replies: Sequence[Reply], request: ModelRequest) -> Reply:
    if request.step >= len(replies):
        raise ModelError(
            f"the script has {len(replies)} replies, and the model was asked for one more: "
            "end it with a string"
        )
    return replies[request.step]
