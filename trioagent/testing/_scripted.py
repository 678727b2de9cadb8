"""A stand-in for a model, which gives the replies that a test has scripted."""

import copy
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

import trio

from .. import ModelError, ModelReply, ModelRequest, Reasoning, Text, ToolCall

Item: TypeAlias = str | ToolCall | ModelError
Reply: TypeAlias = Item | Sequence[Item] | ModelReply


def call(tool_name: str, /, **args: Any) -> ToolCall:
    """Return a scripted call to a tool."""
    return ToolCall(name=tool_name, args=args)


class ScriptedModel:
    """A model that gives the replies it is told to, and streams their text word by word.

    A reply is a string, a `call`, a `ModelError` to raise, or a list of them. To give it a usage or
    a `finish`, make it a `ModelReply`. `replies` is a function from the request to a reply, sync or
    async, or else a list that is indexed by the whole model messages since the last user message.
    It counts nothing itself, so a script goes on in another process.
    """

    def __init__(
        self, replies: Sequence[Reply] | Callable[[ModelRequest], Reply | Awaitable[Reply]]
    ) -> None:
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
            for part in reply.parts:
                if isinstance(part, Text | Reasoning):
                    await _stream(part, emit)
            return reply
        parts: list[Text | ToolCall] = []
        for item in reply if isinstance(reply, list | tuple) else [reply]:
            if isinstance(item, ToolCall):
                parts.append(item)
            elif isinstance(item, str):
                parts.append(text := Text(item))
                await _stream(text, emit)
            elif isinstance(item, ModelError):
                raise copy.copy(item)  # A run writes its id into an error, and scripts are reused.
            else:
                raise ModelError(f"a scripted reply holds strings and call(...), not {item!r}")
        return ModelReply(parts)


async def _stream(part: Text | Reasoning, emit: Callable[[Text | Reasoning], None]) -> None:
    for word in re.findall(r"\S+\s*|\s+", part.text):
        emit(type(part)(word))
        # Two checkpoints, so that a reader who stops the run at this word is in time.
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()


def _by_step(replies: Sequence[Reply], request: ModelRequest) -> Reply:
    if request.step >= len(replies):
        raise ModelError(
            f"the script has {len(replies)} replies, and the model was asked for one more: "
            "end it with a string"
        )
    return replies[request.step]
