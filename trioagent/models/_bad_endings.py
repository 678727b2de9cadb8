"""The endings that leave a reply of no use, and the errors that they stand for.

A model may return such a reply, or raise its error. Code that calls or wraps a model can overlook
a `finish`, but not an error. The error then carries the reply's cost, for the engine to count.
"""

import attrs

from ..records._errors import ContextOverflow, ModelError
from ..records._request import ModelReply
from ._reply import is_empty

# For each ending that leaves a reply unfinished: its error, the cause, and the remedy.
_BAD_ENDINGS: dict[str | None, tuple[type[ModelError], str, str]] = {
    "length": (
        ModelError,
        "ran out of tokens before it answered",
        "raise max_tokens, or shorten the conversation",
    ),
    "content_filter": (
        ModelError,
        "was stopped by a content filter",
        "reword the message, or give the agent a fallback",
    ),
    "context_overflow": (
        ContextOverflow,
        "ran out of room in its context window",
        "send it less",
    ),
    "error": (
        ModelError,
        "broke off its reply with an error",
        "resume the run to ask again, or give the agent a fallback",
    ),
}


def has_ended_badly(reply: ModelReply) -> bool:
    """Return whether a reply is of no use. An answer that the token limit has cut stands."""
    return is_empty(reply) if reply.finish == "length" else reply.finish in _BAD_ENDINGS


def error_for(reply: ModelReply, whose: str) -> ModelError:
    """Return the error of a reply that has ended badly. `whose` names what has given it."""
    kind, cause, remedy = _BAD_ENDINGS[reply.finish]
    detail = f" ({reply.finish_detail})" if reply.finish_detail else ""
    return kind(f"{whose} {cause}{detail}: {remedy}")


def billed_error_for(reply: ModelReply, whose: str) -> ModelError:
    """Return that error, for `generate` to raise.

    It carries no text, because a wrapper may have changed what was emitted before that is stored.
    """
    error = error_for(reply, whose)
    vars(error)["_bill"] = attrs.evolve(reply, parts=(), citations=())
    return error


def bill_in(error: ModelError) -> ModelReply | None:
    """Return the reply that an error stands for, without its parts."""
    return vars(error).get("_bill")
