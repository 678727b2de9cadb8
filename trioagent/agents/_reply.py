"""From a model's reply to the message that is stored."""

import secrets

from ..records._errors import ModelError
from ..records._events import ModelMessage
from ..records._limits import MAX_CALLS_PER_MESSAGE, MAX_MESSAGE_SIZE, MAX_NAME_LENGTH, MIB
from ..records._parts import ModelPart, Reasoning, Text, ToolCall
from ..records._record import RunRow, Usage
from ..records._request import ModelReply
from ..records._values import dumps, to_json_value, to_text


def to_message(row: RunRow, reply: ModelReply) -> ModelMessage:
    """Check a reply to the run as of `row`, pass it through JSON, and give its calls ids."""
    if not isinstance(reply, ModelReply):
        raise TypeError(f"generate() must return a ModelReply, not {type(reply).__name__}")
    parts = tuple([_normalise(part) for part in reply.parts])
    if sum(isinstance(part, ToolCall) for part in parts) > MAX_CALLS_PER_MESSAGE:
        raise ModelError(
            f"the model made more than {MAX_CALLS_PER_MESSAGE:,} calls in one message, which is "
            "the limit: give it a tool that takes a list"
        )
    check_size(sum(len(dumps(p.args) if isinstance(p, ToolCall) else p.text) for p in parts))
    usage = Usage(
        input_tokens=_count(reply.usage.input_tokens),
        output_tokens=_count(reply.usage.output_tokens),
    )
    return ModelMessage(
        run_id=row.id, author=row.agent, parts=parts, usage=usage, reply_to=row.last_seq
    )


def check_size(size: int) -> None:
    if size > MAX_MESSAGE_SIZE:
        raise ModelError(
            f"the model's reply is over the limit of {MAX_MESSAGE_SIZE // MIB} MiB: "
            "limit its output tokens"
        )


def _count(tokens: int | None) -> int | None:
    return None if tokens is None else int(tokens)


def _normalise(part: object) -> ModelPart:
    if isinstance(part, Text):
        return Text(to_text(part.text))
    if not isinstance(part, Reasoning | ToolCall):
        raise TypeError(f"a reply holds Text, Reasoning and ToolCall, not {type(part).__name__}")
    extra = to_json_value(part.extra, "extra") if part.extra else {}
    if isinstance(part, Reasoning):
        return Reasoning(to_text(part.text), extra=extra)
    try:
        args, error = to_json_value(dict(part.args), "an argument"), part.error
    except (TypeError, ValueError) as problem:
        args, error = {}, str(problem)
    return ToolCall(
        id=f"call_{secrets.token_hex(12)}",
        name=to_text(part.name[:MAX_NAME_LENGTH]),
        args=args,
        error=error and to_text(error),
        extra=extra,
    )
