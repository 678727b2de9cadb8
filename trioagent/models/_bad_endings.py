"""The endings that make a reply unusable, and the errors that they stand for.

A model may return such a reply, or raise its error. Raising is the safer of the two, because code
that calls or wraps a model can overlook a `finish`, but not an error. A raised error carries the
reply's cost, so that the engine still counts it.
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
    """Return whether a reply is unusable. One cut by the token limit is so only if it is empty."""
    return is_empty(reply) if reply.finish == "length" else reply.finish in _BAD_ENDINGS


def error_for(reply: ModelReply, whose: str) -> ModelError:
    """Return the error of a reply that has ended badly. `whose` names the reply's source."""
    kind, cause, remedy = _BAD_ENDINGS[reply.finish]
    detail = f" ({reply.finish_detail})" if reply.finish_detail else ""
    return kind(f"{whose} {cause}{detail}: {remedy}")


def billed_error_for(reply: ModelReply, whose: str) -> ModelError:
    """Return the error of a reply that has ended badly, with its cost, for `generate` to raise.

    The error does not carry the reply's text. What is stored is the text that was emitted, because
    a wrapper of the model may have changed that on its way.
    """
    error = error_for(reply, whose)
    vars(error)["_bill"] = attrs.evolve(reply, parts=(), citations=())
    return error


def bill_in(error: ModelError) -> ModelReply | None:
    """Return the reply that an error stands for, without its parts."""
    return vars(error).get("_bill")
