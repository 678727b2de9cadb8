"""When a long history is summarised, and where it is cut.

The cut depends only on the stored messages, so a resumed run cuts where an unstopped one would.
It never parts a call from its result, because providers refuse such a history.
"""

from collections.abc import Sequence

import attrs

from ..models._model import Model
from ..records._conversation import Conversation
from ..records._events import Seen, Summary, ToolResult, UserMessage
from ..records._parts import Text
from ..records._request import ModelRequest
from ..records._transcript import retell

_CHARACTERS_A_TOKEN = 4


@attrs.frozen(kw_only=True)
class Compaction:
    """Has a model summarise all but the last `keep` messages, once there are too many.

    That is when there are over `after_messages`, or they come to over `after_tokens`. `model` is
    by default the agent's.
    """

    after_messages: int | None = None
    after_tokens: int | None = None
    keep: int = 6
    model: Model | None = None
    instruction: str = (
        "Summarise this conversation for the agent that goes on with it. Keep what the user wants, "
        "what was decided, what has been done and with what result, and every name and number."
    )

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


def cut_of(compaction: Compaction, conversation: Conversation) -> int:
    """Return how many messages are to be summarised now. A result stays with its call."""
    messages, most = conversation.placed, compaction.after_messages
    too_many = most is not None and len(messages) > most
    most = compaction.after_tokens
    if not (too_many or (most is not None and _tokens(conversation) > most)):
        return 0
    cut = max(0, len(messages) - compaction.keep)
    while isinstance(messages[cut], ToolResult):
        cut -= 1
    return 0 if cut == 1 and isinstance(messages[0], Summary) else cut


def request_for(compaction: Compaction, agent: str, messages: Sequence[Seen]) -> ModelRequest:
    """Return the request that asks a model to summarise `messages`, retold as one text."""
    text = Text("\n".join(filter(None, map(retell, messages))))
    message = UserMessage(run_id=messages[-1].run_id, author="user", parts=(text,))
    return ModelRequest(agent=agent, instruction=compaction.instruction, messages=[message])


def _tokens(conversation: Conversation) -> int:
    if conversation.tokens is not None:
        return conversation.tokens
    return sum(len(retell(event)) for event in conversation.placed) // _CHARACTERS_A_TOKEN
