"""What a model is shown in place of a message that is too long, or has media that it refuses.

The stored message stays whole, and so does the one that readers, hooks and tools get. A stand-in
follows from stored events alone, so every later request has the very same one, in any process.

- A result or a report has the cap of its tool, which holds for every model.
- A model's message has the `Trim` that its request needed. From then on that holds for the messages
  before it, and for its own agent alone, because another agent's model may well take them.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from ._events import ModelMessage, Seen, ToolReport, ToolResult, Trim, UserMessage
from ._limits import MIN_SHOWN_CHARS
from ._media import left_out, media_in
from ._parts import ModelPart, Text, ToolCall, UserPart
from ._transcript import retell
from ._values import to_readable

Key: TypeAlias = tuple[str, int | None]

_EVERY_AGENT = ""


class StandIn(NamedTuple):
    """A message as a model is shown it, and what was done to the stored one to get that."""

    message: Seen
    max_chars: int | None
    without_media: bool


def key_of(message: Seen) -> Key:
    return message.run_id, message.seq


@attrs.define(eq=False)
class StandIns:
    """The stand-ins of one conversation, by agent. Most conversations have none.

    A request that is under way keeps a reference to its agent's dict, and must not see it change.
    So keys are only added for messages that are newer than that request, and any other change
    replaces the dict.
    """

    by_agent: dict[str, dict[Key, StandIn]] = attrs.Factory(dict)

    def of(self, agent: str) -> Mapping[Key, StandIn]:
        return self.by_agent.get(agent) or self.by_agent.get(_EVERY_AGENT, {})

    def cap(self, outcome: ToolResult | ToolReport) -> None:
        """Apply the cap that a new result or report has from its tool."""
        self.by_agent.setdefault(_EVERY_AGENT, {})
        stand_in = _stand_in(outcome, outcome._max_chars, without_media=False)
        for stand_ins in self.by_agent.values():
            stand_ins[key_of(outcome)] = stand_in

    def trim(self, agent: str, messages: Sequence[Seen], trim: Trim) -> None:
        self.by_agent[agent] = trimmed(self.of(agent), messages, trim)

    def keep_only(self, messages: Iterable[Seen]) -> None:
        kept = set(map(key_of, messages))
        self.by_agent = {
            agent: {key: each for key, each in stand_ins.items() if key in kept}
            for agent, stand_ins in self.by_agent.items()
        }

    def copy(self) -> "StandIns":
        return StandIns({agent: dict(each) for agent, each in self.by_agent.items()})

    def join(self, branch: "StandIns") -> None:
        """Take in a branch's stand-ins. If a message has two, the one that shows less is kept."""
        joined = {}
        for agent in {**self.by_agent, **branch.by_agent}:
            both = [*self.of(agent).items(), *branch.of(agent).items()]
            joined[agent] = dict(sorted(both, key=lambda item: _strictness(item[1])))
        self.by_agent = joined

    def to_entries(self, messages: Sequence[Seen]) -> list[list[Any]]:
        """Return, for a checkpoint, what `restore` cannot tell from the messages themselves."""
        return [
            [agent, place, stand_in.max_chars, stand_in.without_media]
            for agent, stand_ins in self.by_agent.items()
            if agent != _EVERY_AGENT
            for place, message in enumerate(messages)
            if (stand_in := stand_ins.get(key_of(message)))
        ]

    def restore(self, messages: Sequence[Seen], entries: Iterable[Sequence[Any]]) -> None:
        for message in messages:
            if isinstance(message, ToolResult | ToolReport) and message._max_chars:
                self.cap(message)
        for agent, place, max_chars, without_media in entries:
            stand_in = _stand_in(messages[place], max_chars, without_media=without_media)
            self.by_agent.setdefault(agent, {})[key_of(stand_in.message)] = stand_in


def trimmed(
    stand_ins: Mapping[Key, StandIn], messages: Sequence[Seen], trim: Trim
) -> dict[Key, StandIn]:
    """Return the stand-ins that hold once `trim` is applied on top of those that there are."""
    result, with_media = dict(stand_ins), 0
    results = results_with_media(stand_ins.get(key_of(each), (each,))[0] for each in messages)
    bare = {key_of(results[number]) for number in trim.results if number < len(results)}
    for message in reversed(messages):
        shown, max_chars, without_media = stand_ins.get(key_of(message), (message, None, False))
        if key_of(message) in bare:
            without_media = True
        elif isinstance(shown, UserMessage) and media_in(shown):
            with_media += 1
            without_media = 0 < with_media - trim.media_kept <= trim.media
        if trim.max_chars and trim.max_chars < (max_chars or math.inf):
            max_chars = trim.max_chars if _shortened(shown, trim.max_chars) != shown else max_chars
        if max_chars or without_media:
            result[key_of(message)] = _stand_in(message, max_chars, without_media=without_media)
    return result


def results_with_media(messages: Iterable[Seen]) -> list[ToolResult | ToolReport]:
    """Return what the numbers in `Trim.results` stand for."""
    return [
        each for each in messages if isinstance(each, ToolResult | ToolReport) and media_in(each)
    ]


def with_cap(outcome: ToolResult | ToolReport, max_chars: int | None) -> ToolResult | ToolReport:
    """Return a new outcome with its tool's cap noted in it, if it is longer than the cap."""
    is_over = max_chars is not None and _shortened(outcome, max_chars) != outcome
    return attrs.evolve(outcome, max_chars=max_chars) if is_over else outcome


def shorten(text: str, max_chars: int) -> str:
    """Return `text`, or else its start and its end around a note of how much is left out."""
    if len(text) <= (max_chars := max(max_chars, MIN_SHOWN_CHARS)):
        return text
    note = "\n[... {:,} characters are left out ...]\n"
    kept = max_chars - len(note.format(len(text)))
    return text[: kept - kept // 3] + note.format(len(text) - kept) + text[-(kept // 3) :]


def _strictness(stand_in: StandIn) -> tuple[bool, float]:
    return stand_in.without_media, -(stand_in.max_chars or math.inf)


def _stand_in(message: Seen, max_chars: int | None, *, without_media: bool) -> StandIn:
    if max_chars is not None:
        message = _shortened(message, max_chars)
    if without_media and isinstance(message, UserMessage | ToolResult | ToolReport):
        message = attrs.evolve(message, parts=tuple(map(_as_text, message.parts)))
    return StandIn(message, max_chars, without_media)


def with_words_for_media(message: Seen) -> Seen:
    return _stand_in(message, None, without_media=True).message


def _as_text(part: UserPart) -> Text:
    return part if isinstance(part, Text) else left_out(part, "your server did not take it")


def _shortened(message: Seen, max_chars: int) -> Seen:
    match message:
        case ToolResult():
            return attrs.evolve(message, value=_shorten_value(message.value, max_chars))
        case ToolReport(updates=updates, value=value):
            share = max_chars // 2 if updates and value is not None else max_chars
            if isinstance(text := _shorten_value(updates, share), str):
                updates = (text,)
            return attrs.evolve(message, updates=updates, value=_shorten_value(value, share))
        case UserMessage(text=text):
            parts = (Text(shorten(text, max_chars)), *media_in(message))
            return attrs.evolve(message, parts=parts) if len(text) > max_chars else message
        case ModelMessage():
            if len(retell(message)) <= max_chars:
                return message
            return attrs.evolve(message, parts=tuple(_shorten_parts(message.parts, max_chars)))
    return attrs.evolve(message, text=shorten(message.text, max_chars))


def _shorten_parts(parts: Sequence[ModelPart], max_chars: int) -> Iterator[ModelPart]:
    """Shorten a model's texts and arguments. Reasoning may be signed, so it is left as it is."""
    share = max_chars // max(1, sum(isinstance(part, Text | ToolCall) for part in parts))
    for part in parts:
        if isinstance(part, Text):
            yield Text(shorten(part.text, share))
        elif isinstance(part, ToolCall) and part.args and len(to_readable(part.args)) > share:
            each = share // len(part.args)
            args = {name: _shorten_value(value, each) for name, value in part.args.items()}
            yield attrs.evolve(part, args=args)
        else:
            yield part


def _shorten_value(value: Any, max_chars: int) -> Any:
    """Return a value that is short enough as it is, and any other as shortened text."""
    text = value if isinstance(value, str) else to_readable(value)
    return value if (short := shorten(text, max_chars)) is text else short
