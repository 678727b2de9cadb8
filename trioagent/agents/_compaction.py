"""When a long history is summarised, where it is cut, and what its summary is made from.

The cut depends only on the stored messages, so a resumed run cuts where an unstopped one would.
It never parts a call from its result, because providers refuse such a history.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs

from ..models._model import Model
from ..records._conversation import Conversation, latest_first
from ..records._events import ModelMessage, Seen, Summary, ToolReport, ToolResult
from ..records._limits import MIN_SHOWN_CHARS
from ..records._media import media_in
from ..records._settings import TOOL_FIELDS, ModelSettings
from ..records._stand_ins import shorten
from ..records._transcript import retell

_CHARACTERS_A_TOKEN = 4
# Providers count about 1,500 tokens for a screenshot, or for a page of a PDF.
_CHARACTERS_A_PICTURE = 1500 * _CHARACTERS_A_TOKEN
# A model is assumed to take at least this many characters. A smaller `after_tokens` is there to
# save money, and says little about what the model can take.
_LEAST_ROOM = 16_000

# The fields of `extra_body` that a server refuses without tools, or that shape an agent's answer.
_NOT_FOR_A_SUMMARY = frozenset(
    {
        *TOOL_FIELDS,
        *("response_format", "text.format", "output_format", "output_config.format"),
        *("response_schema", "response_json_schema", "response_mime_type", "structured_outputs"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        *("grammar", "json_schema", "stop", "stop_sequences"),
    }
)


@attrs.frozen(kw_only=True)
class Compaction:
    """Has a model summarise the older messages of a conversation, once there are too many.

    A summary is also made when the model refuses the conversation as too long.

    Args:
        after_messages: Summarise once there are more messages than this.
        after_tokens: Summarise once the messages come to more tokens than this.
        keep: How many of the latest messages are left as they are.
        model: The model that writes the summary. By default it is the agent's, which is asked with
            the agent's settings. Another model gets none of those, because they may hold a key.
        instruction: What that model is told to keep in the summary.
        settings: The settings for that request, in place of the agent's.
    """

    after_messages: int | None = None
    after_tokens: int | None = None
    keep: int = 6
    model: Model | None = None
    instruction: str = (
        "Summarise this conversation for the agent that goes on with it. Keep what the user wants, "
        "what was decided, what has been done and with what result, and every name and number."
    )
    settings: ModelSettings | None = None

    def __attrs_post_init__(self) -> None:
        limits = [limit for limit in (self.after_messages, self.after_tokens) if limit is not None]
        if not limits or not all(isinstance(n, int) and n > 0 for n in (*limits, self.keep)):
            raise ValueError(
                "a Compaction takes after_messages or after_tokens: those and keep are whole "
                "numbers over 0"
            )
        if self.after_messages is not None and self.keep >= self.after_messages:
            raise ValueError(f"keep is {self.keep}, and must be less than after_messages")
        if not (self.model is None or callable(getattr(self.model, "generate", None))):
            raise TypeError("the model of a Compaction must be a model object")
        if not isinstance(self.settings, ModelSettings | None):
            raise TypeError("the settings of a Compaction must be a ModelSettings(...)")

    @property
    def _room(self) -> int | None:
        """How many characters the model can be expected to take, going by `after_tokens`."""
        return self.after_tokens and max(self.after_tokens * _CHARACTERS_A_TOKEN, _LEAST_ROOM)

    def _settings_beside(self, agents_model: Model, agents: ModelSettings) -> ModelSettings:
        """Return the settings of a request for a summary, given the agent's model and settings."""
        if self.settings is not None:
            return self.settings
        if self.model is not None and self.model is not agents_model:
            return ModelSettings()
        body = _without(agents.extra_body, _NOT_FOR_A_SUMMARY)
        return attrs.evolve(agents, tool_choice=None, extra_body=body)


def cut_of(compaction: Compaction, conversation: Conversation, agent: str) -> int:
    """Return how many messages are to be summarised before `agent` is asked."""
    most = compaction.after_messages
    too_many = most is not None and len(conversation.placed) > most
    most = compaction.after_tokens
    if too_many or (most is not None and _tokens(conversation, agent) > most):
        return possible_cut(compaction, conversation.placed)
    return 0


def possible_cut(compaction: Compaction, messages: Sequence[Seen]) -> int:
    """Return how many messages a summary could replace now. A result stays with its call."""
    cut = max(0, len(messages) - compaction.keep)
    while isinstance(messages[cut], ToolResult):
        cut -= 1
    return 0 if cut == 1 and isinstance(messages[0], Summary) else cut


def retold(messages: Sequence[Seen], room: int | None) -> tuple[str, int]:
    """Return as one text as many of `messages` as fit in `room` characters, and how many those are.

    It always takes enough messages for a summary to leave fewer, and shortens them if need be.
    """
    lines = list(map(retell, messages))
    if room is not None:
        lines = [shorten(line, room // 2) for line in lines]
        ends = [end for end in range(1, len(lines)) if not isinstance(messages[end], ToolResult)]
        ends = [end for end in ends if end > isinstance(messages[0], Summary)] + [len(lines)]
        sizes = list(itertools.accumulate(map(len, lines)))
        lines = lines[: max((end for end in ends if sizes[end - 1] <= room), default=ends[0])]
        most = cap_to_fit(list(map(len, lines)), room)
        lines = [shorten(line, most) for line in lines]
    text = "\n".join(filter(None, lines))
    return text if room is None else shorten(text, room + len(lines)), len(lines)


def room_after_overflow(size: int, overflows: int) -> int:
    """Return how many characters to try, when `size` has been too many.

    Most requests are only a little too long. If half is still too much, far less may be needed.
    """
    return max(size // (2 if overflows == 1 else 4), MIN_SHOWN_CHARS)


def cap_to_fit(sizes: Sequence[int], room: int) -> int:
    """Return the size to which the largest items have to be cut, for all to fit in `room`."""
    for done, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - done)):
            return max(share, MIN_SHOWN_CHARS)
        room -= size
    return max(*sizes, MIN_SHOWN_CHARS)


def _tokens(conversation: Conversation, agent: str) -> int:
    """Return the size that the latest usage gave, plus an estimate of what was added since."""
    characters = 0
    for message in latest_first(conversation.shown_to(agent)):
        if isinstance(message, ModelMessage) and message.usage.tokens == conversation.tokens:
            return conversation.tokens + characters // _CHARACTERS_A_TOKEN
        characters += len(retell(message))
        if isinstance(message, ToolResult | ToolReport):
            characters += _CHARACTERS_A_PICTURE * len(media_in(message))
    return max(conversation.tokens or 0, characters // _CHARACTERS_A_TOKEN)


def _without(body: Mapping[str, Any], fields: Collection[str], within: str = "") -> dict[str, Any]:
    """Return `body` without some fields. A name with a dot in it is a field one level down."""
    kept = {}
    for name, value in body.items():
        if (path := within + name) in fields:
            continue
        if isinstance(value, dict) and value and not within:
            if value := _without(value, fields, f"{path}."):
                kept[name] = value
        else:
            kept[name] = value
    return kept
