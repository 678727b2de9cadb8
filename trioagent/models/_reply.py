"""A model's reply: piece by piece as it comes, and checked once it is whole.

Nothing that a model returns is trusted. It is limited in size and passed through JSON, so a
fresh run sees what a resumed one would read back. Its calls get ids of our own, because an id
becomes an idempotency key, and some providers use the same id more than once.
"""

import itertools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, get_args

import attrs
from trio.lowlevel import enable_ki_protection

from ..records._errors import ModelError
from ..records._events import NO_USAGE, Finish, ModelMessage, Usage, text_of
from ..records._limits import (
    MAX_CALLS_PER_MESSAGE,
    MAX_ERROR_LENGTH,
    MAX_MESSAGE_SIZE,
    MAX_NAME_LENGTH,
    MAX_PARTS_PER_MESSAGE,
    MIB,
)
from ..records._partial_json import rest_of_json
from ..records._parts import Citation, ModelPart, Reasoning, Text, ToolCall
from ..records._request import ModelReply
from ..records._values import measured_json, to_text

_FINISHES = (None, *get_args(Finish))

# This maps the id that each call is to have to its tool's name and the pieces of its arguments.
ShownCalls: TypeAlias = dict[str, tuple[str, list[str]]]


@attrs.define(eq=False, repr=False)
class Draft:
    """The pieces of a reply that have come so far. Readers see them, and a stop stores them."""

    run_id: str
    author: str
    branch: str
    _reply_to: int
    reasoning: list[str] = attrs.Factory(list)
    text: list[str] = attrs.Factory(list)
    calls: ShownCalls = attrs.Factory(dict)
    # This is called after each piece. It is None while readers are not shown this draft.
    wake: Callable[[], None] | None = None
    # These are set when the draft is first shown: its number among its owner's drafts, and the
    # `seq` of the latest event at that time.
    number: int = 0
    since: int = 0
    _asked_at: float = attrs.Factory(time.time)
    _open: bool = True
    _size: int = 0
    _size_of_calls: int = 0

    @enable_ki_protection
    def emit(self, part: Text | Reasoning) -> None:
        if isinstance(part, Text):
            pieces = self.text
        elif isinstance(part, Reasoning):
            pieces = self.reasoning
        else:
            raise TypeError(f"emit() takes Text or Reasoning, not {type(part).__name__}")
        if self._open and part.text:
            self._size += len(part.text)
            if self._size > MAX_MESSAGE_SIZE:
                raise _too_large()
            pieces.append(part.text)
            if self.wake is not None:
                self.wake()

    @enable_ki_protection
    def begin_call(self, name: str) -> str:
        """Show that a call has begun, and return its id, or "" if it is not to be shown."""
        if not self._open or self.wake is None or len(self.calls) >= MAX_CALLS_PER_MESSAGE:
            return ""
        self.calls[call_id := _new_call_id()] = to_text(name[:MAX_NAME_LENGTH]), [""]
        self.wake()
        return call_id

    @enable_ki_protection
    def add_arguments(self, call_id: str, text: str) -> None:
        # Over the limit, arguments are no longer shown, but nothing is raised. The count includes
        # requests that failed and were made again, so only the whole reply can be judged too large.
        self._size_of_calls += len(text)
        if self._open and self.wake is not None and self._size_of_calls <= MAX_MESSAGE_SIZE:
            self.calls[call_id][1].append(text)
            self.wake()

    def cut(self) -> ModelMessage | None:
        """Close the draft, and return its text as an interrupted message.

        The result is None if no text has come, or if the draft was closed already.
        """
        was_open, self._open = self._open, False
        if not (was_open and (self.reasoning or self.text)):
            return None
        return self._interrupted("".join(self.reasoning), "".join(self.text))

    def cut_at_end(self, reply: ModelReply) -> ModelMessage:
        """Close the draft, and return what is stored of a reply that ended but will not be used."""
        self._open = False
        reasoning = text_of(reply.parts, Reasoning) or "".join(self.reasoning)
        message = self._interrupted(reasoning, text_of(reply.parts) or "".join(self.text))
        return attrs.evolve(message, usage=reply.usage, model=reply.model, finish=reply.finish)

    def _interrupted(self, reasoning: str, text: str) -> ModelMessage:
        reasoning, text = to_text(reasoning), to_text(text)
        return ModelMessage(
            run_id=self.run_id,
            author=self.author,
            branch=self.branch,
            parts=tuple(part for part in (Reasoning(reasoning), Text(text)) if part.text),
            interrupted=True,
            reply_to=self._reply_to,
            asked_at=self._asked_at,
        )


class CallStream:
    """Shows readers the arguments of one call to the tool `name`, while a model writes them.

    A `Model` makes one from the `emit` that it was given, and gives its `id` to the `ToolCall` in
    its reply. With any other function for `emit`, such as a wrapper, it shows nothing.
    """

    __slots__ = ("_draft", "_id")

    def __init__(self, emit: Callable[[Text | Reasoning], None], name: str) -> None:
        if not callable(emit) or not isinstance(name, str):
            raise TypeError("CallStream takes the emit of generate(), and then a tool's name")
        # Arguments do not pass through `emit`, because a wrapper of it expects only text.
        self._draft: Any = getattr(emit, "__self__", None)
        self._id: str = self._draft.begin_call(name) if isinstance(self._draft, Draft) else ""

    @property
    def id(self) -> str:
        """The id for the `ToolCall`. It is empty if nothing is shown."""
        return self._id

    def write(self, text: str) -> None:
        """Show the next piece of the arguments' JSON."""
        if not isinstance(text, str):
            raise TypeError(f"write() takes a piece of JSON as a string, not {type(text).__name__}")
        if self._id and text:
            self._draft.add_arguments(self._id, text)


def checked_reply(reply: ModelReply, shown: ShownCalls | None = None) -> ModelReply:
    """Check a reply, pass it through JSON, and give its calls ids."""
    if not isinstance(reply, ModelReply):
        raise TypeError(f"generate() must return a ModelReply, not {type(reply).__name__}")
    parts, size, unclaimed = [], 0, dict(shown) if shown else None
    for given in _few_enough(tuple(reply.parts)):
        part, part_size = _normalise(given, unclaimed)
        parts.append(part)
        _check_size(size := size + part_size)
    usage = reply.usage
    if usage is not NO_USAGE:
        usage = Usage(
            input_tokens=_count(usage.input_tokens),
            output_tokens=_count(usage.output_tokens),
            cache_read_tokens=_count(usage.cache_read_tokens),
            cache_write_tokens=_count(usage.cache_write_tokens),
            reasoning_tokens=_count(usage.reasoning_tokens),
        )
    if reply.finish not in _FINISHES:
        raise TypeError(f"the finish of a reply is one of {get_args(Finish)}, not {reply.finish!r}")
    return ModelReply(
        tuple(parts),
        usage=usage,
        model=reply.model and to_text(reply.model[:MAX_NAME_LENGTH]),
        finish=reply.finish,
        finish_detail=reply.finish_detail and to_text(reply.finish_detail[:MAX_ERROR_LENGTH]),
        citations=_checked_citations(reply.citations, size) if reply.citations else (),
        has_server_output=bool(reply.has_server_output),
    )


def is_empty(reply: ModelReply) -> bool:
    """Return whether a reply has nothing but thoughts and blanks."""
    for part in reply.parts:
        if isinstance(part, ToolCall) or (isinstance(part, Text) and part.text.strip()):
            return False
    return not reply.has_server_output


def _checked_citations(citations: Sequence[Citation], size: int) -> tuple[Citation, ...]:
    checked = []
    for each in citations[:MAX_PARTS_PER_MESSAGE]:
        if not isinstance(each, Citation):
            raise TypeError(f"the citations of a reply are Citations, not {type(each).__name__}")
        url, title, quote = (text and to_text(text) for text in (each.url, each.title, each.quote))
        _check_size(size := size + sum(map(len, filter(None, (url, title, quote)))))
        checked.append(attrs.evolve(each, url=url, title=title, quote=quote))
    return tuple(checked)


def _few_enough(parts: Sequence[ModelPart]) -> Sequence[ModelPart]:
    """Check the number of parts. If there are too many, such as one a token, texts are joined."""
    if len(parts) <= MAX_CALLS_PER_MESSAGE:
        return parts
    if sum(isinstance(part, ToolCall) for part in parts) > MAX_CALLS_PER_MESSAGE:
        raise ModelError(
            f"the model made more than {MAX_CALLS_PER_MESSAGE:,} calls in one message, which is "
            "the limit: give it a tool that takes a list"
        )
    if len(parts) <= MAX_PARTS_PER_MESSAGE:
        return parts
    joined: list[ModelPart] = []
    for kind, group in itertools.groupby(parts, _joins_as):
        if kind is None:
            joined += group
        else:
            joined.append(kind(text_of(group, kind)))
        if len(joined) > MAX_PARTS_PER_MESSAGE:
            raise ModelError(
                f"the model's reply has over {MAX_PARTS_PER_MESSAGE:,} parts, even with its texts "
                "joined, which is the limit: limit its output tokens"
            )
    return joined


def _joins_as(part: object) -> type[Text | Reasoning] | None:
    if isinstance(part, Reasoning):
        return None if part.extra else Reasoning
    return Text if isinstance(part, Text) else None


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_SIZE:
        raise _too_large()


def _too_large() -> ModelError:
    return ModelError(
        f"the model's reply is over the limit of {MAX_MESSAGE_SIZE // MIB} MiB: "
        "limit its output tokens"
    )


def _count(tokens: int | None) -> int | None:
    return None if tokens is None else int(tokens)


def _new_call_id() -> str:
    return f"call_{os.urandom(12).hex()}"


def _normalise(part: object, shown: ShownCalls | None) -> tuple[ModelPart, int]:
    """Return the part as it is stored, and its size."""
    if isinstance(part, Text):
        return Text(text := to_text(part.text)), len(text)
    if not isinstance(part, (Reasoning, ToolCall)):
        raise TypeError(f"a reply holds Text, Reasoning and ToolCall, not {type(part).__name__}")
    extra, extra_size = measured_json(part.extra, "extra") if part.extra else ({}, 0)
    if isinstance(part, Reasoning):
        return Reasoning(text := to_text(part.text), extra=extra), len(text) + extra_size
    try:
        (args, size), error = measured_json(dict(part.args), "an argument"), part.error
    except (TypeError, ValueError) as problem:
        args, size, error = {}, 0, str(problem)
    name = to_text(part.name[:MAX_NAME_LENGTH])
    # If a call differs from what readers were shown of it, it gets a new id. Readers then know that
    # the pieces which they got under the old id belong to no call.
    seen = shown.pop(str(part.id), None) if shown else None
    is_as_shown = seen and seen[0] == name and rest_of_json("".join(seen[1]), args) is not None
    call = ToolCall(
        id=part.id if is_as_shown else _new_call_id(),
        name=name,
        args=args,
        error=error and to_text(error),
        extra=extra,
    )
    return call, size + extra_size
