"""This module defines everything that goes into Temporal's history.

The classes are dataclasses because Temporal's converter does not know attrs.
"""

import dataclasses
import itertools
import json
import math
import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

import attrs
from pydantic_core import to_jsonable_python
from temporalio.common import RetryPolicy

from trioagent import ModelMessage, Question, RunRecord

# Histories hold these names, so they are kept for good.
WORKFLOW = "trioagent"
CONTINUED = "trioagent.continued"
RUN = "trioagent.run"
RESUME = "trioagent.resume"
WATCH = "trioagent.watch"
ANSWER = "trioagent.answer"
ABORT = "trioagent.abort"
UNDO = "trioagent.undo"
READ_PARCEL = "trioagent.read_parcel"
# JSON has no `Decline`, so a dict with this one key, whose value is the reason, stands for one.
DECLINE = "trioagent.decline"
# This is among the details of the failure of a run that has due undos.
UNDOS_DUE = "undos_due"

FINAL = ("completed", "aborted", "rolled_back")

# Temporal requires a time limit for each activity. This one is never reached, because a dead worker
# is found by its missing heartbeats.
NO_LIMIT = timedelta(days=365)
LONGEST_PAUSE = timedelta(seconds=60)
RETRY = RetryPolicy(maximum_interval=LONGEST_PAUSE)

# Temporal refuses a payload of 2 MiB. Our largest is a `Continuation`, which has one result, the
# ids of its questions once more, and two values of `MAX_INLINE_SIZE`.
MAX_INLINE_SIZE = 256 * 1024
KEPT_TEXT = 8192
_KEPT_QUESTION_SIZE = 64 * 1024
_MAX_QUESTIONS_SIZE = 1024 * 1024
_LARGE_FIELDS = "args", "full_args", "details"
# These fields of a result are left out of a parcel, because older workers do not know them, and all
# workers must make the same parcel.
_DETAILS = "usage", "total_usage", "model", "finish", "citations"
_MAX_CITATIONS_SIZE = 64 * 1024
# This marks the place of an `Encoded` while JSON is written. No value can hold it by chance.
_PLACEHOLDER = os.urandom(16).hex()


@dataclasses.dataclass(frozen=True)
class AgentRequest:
    """The arguments of `Runner.start`, without `deps`. All of it goes into Temporal's history.

    If a worker sends no heartbeat for `heartbeat_timeout` seconds, Temporal retries its run on
    another worker.
    """

    message: str
    _: dataclasses.KW_ONLY
    session: str | None = None
    user: str | None = None
    run_id: str | None = None
    state: dict[str, Any] | None = None
    busy: Literal["reject", "queue", "interrupt", "rollback"] | None = None
    heartbeat_timeout: float = 30.0

    def __post_init__(self) -> None:
        if not isinstance(self.message, str):
            raise TypeError(
                f"a message through Temporal is a string, not a {type(self.message).__name__}: "
                "name a file in it, and let a tool read that"
            )
        if any(str(key).startswith("temp:") for key in self.state or ()):
            raise ValueError(
                "a temp: key is never stored, and Temporal would store it: "
                "give the tools that value with the runner's make_deps"
            )
        if not 1 <= self.heartbeat_timeout < math.inf:
            raise ValueError(
                f"heartbeat_timeout must be finite, and 1 or more, not {self.heartbeat_timeout!r}"
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class AgentResult:
    """A summary of a run that is at rest.

    `reason` is the message of the run's stop, and `output` is JSON data. If the result is
    `truncated`, `runner.get(run_id)` has the whole text, output and questions. `undos_due` counts
    the due undos of the run and of those nested in it. `usage` and `total_usage` are dicts with the
    fields of a `Usage`. Once the run has ended, `model`, `finish` and `citations` describe the
    reply that `text` comes from.
    """

    run_id: str
    session_id: str
    status: str
    text: str
    output: Any
    reason: str | None
    questions: list[dict[str, Any]]
    updated_at: str
    truncated: bool = False
    wakes_at: str | None = None
    undos_due: int = 0
    usage: dict[str, Any] | None = dataclasses.field(default=None, compare=False)
    total_usage: dict[str, Any] | None = dataclasses.field(default=None, compare=False)
    model: str | None = dataclasses.field(default=None, compare=False)
    finish: str | None = dataclasses.field(default=None, compare=False)
    citations: list[dict[str, Any]] | None = dataclasses.field(default=None, compare=False)


class Encoded:
    """An answer that is kept as JSON text, so that passing it on costs no more than a copy.

    It must never reach a history in this form. That is why it is not a dataclass, which a converter
    would take.
    """

    def __init__(self, value: object) -> None:
        self.kind = type(value)
        self.text = to_json(value)


@dataclasses.dataclass(frozen=True)
class Reply:
    """An answer to a question.

    It has the question's `attempt`, so that a retry cannot give it to the next question that the
    same call asks.
    """

    # This is the question's id. Histories hold the field's name, which is from when that id was
    # always the id of a call.
    call_id: str
    attempt: int
    value: Any


@dataclasses.dataclass(frozen=True)
class RunTarget:
    """An activity's argument, which names the run to work on.

    It carries `request` until an activity has checked that the stored run is the one that the
    request asked for.
    """

    run_id: str
    request: AgentRequest | None = None
    replies: list[Reply] = dataclasses.field(default_factory=list)
    # The run's `updated_at` when the workflow last saw it. A watch waits for that to change, and a
    # resume that was asked for continues a detached run only if it has not changed.
    seen: str | None = None


@dataclasses.dataclass(frozen=True)
class Parcel:
    """Stands for a value that is too large for a payload, and is held by a workflow's `execution`.

    No field is named `run_id`, because a worker from before parcels would then take this for an
    empty `RunTarget`. As it is, such a worker's attempt fails, and Temporal tries another worker.
    """

    run: str
    execution: str
    digest: str
    size: int


@dataclasses.dataclass(frozen=True)
class Backlog:
    """The answers that an execution had yet to pass on when it continued as new.

    `early` has the messages for questions that the workflow had not yet heard of.
    """

    replies: list[Reply]
    early: list[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Delivery:
    """A `RunTarget` with further answers, which earlier executions hold as `backlogs`.

    `rest` is the run as it last came to rest. The early answers are checked against its questions.
    """

    target: RunTarget
    backlogs: list[Parcel]
    rest: AgentResult


Work = RunTarget | Delivery | Parcel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Continuation:
    """All that one execution of a workflow hands to the next, which begins by doing `work`."""

    run_id: str
    heartbeat_timeout: float
    work: Work
    latest: AgentResult | None
    # The ids of the open questions, and the attempts of those that the backlogs answer.
    open: list[str]
    answered: dict[str, int]
    backlogs: list[Backlog | Parcel]
    resume_asked: str | None
    cancelled: bool


def to_result(record: RunRecord, undos_due: int, replies: Sequence[ModelMessage]) -> AgentResult:
    """Return the result for a record, cut to fit a payload. `replies` make up the record's text."""
    # If the token limit has cut one branch of a `Parallel`, the whole text counts as cut.
    main = next((each for each in replies if each.finish == "length"), None)
    main = main or (replies[-1] if replies else None)
    citations = [each for reply in replies for each in _citations_of(reply, record.text)]
    sizes = itertools.accumulate(len(to_json(each)) for each in citations)
    kept = sum(size <= _MAX_CITATIONS_SIZE for size in sizes)
    result = AgentResult(
        run_id=record.id,
        session_id=record.session_id,
        status=record.status,
        text=record.text,
        output=to_jsonable_python(record.output, inf_nan_mode="null", serialize_unknown=True),
        reason=None if record.reason is None else record.reason.message[:KEPT_TEXT],
        questions=[_to_dict(each) for each in record.questions],
        updated_at=record.updated_at.isoformat(),
        wakes_at=None if record.wakes_at is None else record.wakes_at.isoformat(),
        undos_due=undos_due,
        usage=attrs.asdict(record.usage),
        total_usage=attrs.asdict(record.total_usage),
        model=main.model if main else None,
        finish=main.finish if main else None,
        citations=citations[:kept],
    )
    if len(to_json(result)) <= MAX_INLINE_SIZE:
        return result
    share = _KEPT_QUESTION_SIZE // max(1, len(result.questions))
    short = [
        each if len(to_json(each)) <= share else each | dict.fromkeys(_LARGE_FIELDS)
        for each in result.questions
    ]
    totals = itertools.accumulate(len(to_json(each)) for each in short)
    return dataclasses.replace(
        result,
        text=result.text[:KEPT_TEXT],
        output=None,
        questions=short[: sum(total <= _MAX_QUESTIONS_SIZE for total in totals)],
        truncated=True,
    )


def _citations_of(reply: ModelMessage, text: str) -> Iterator[dict[str, Any]]:
    """Yield a reply's citations, with their offsets counted in `text`, which contains the reply."""
    offset = text.find(reply.text)
    for citation in reply.citations:
        places = {"start": citation.start, "end": citation.end}.items()
        yield attrs.asdict(citation) | {k: offset + at for k, at in places if at is not None}


def _to_dict(question: Question) -> dict[str, Any]:
    names = "id", "call_id", "tool", "kind", *_LARGE_FIELDS, "attempt"
    at = question.deadline
    deadline = None if at is None else datetime.fromtimestamp(at, UTC).isoformat()
    return {name: getattr(question, name) for name in names} | {"deadline": deadline}


def to_json(value: object) -> str:
    """Return `value` as JSON in ASCII, at the size that Temporal's default converter gives it.

    The digest of this text names a parcel, so a replay must get the same text as earlier versions
    did. That is why a result's `_DETAILS` are left out. They have a size limit of their own.
    """
    texts: list[str] = []

    def to_plain(value: object) -> object:
        if type(value) is Encoded:
            texts.append(value.text)
            return _PLACEHOLDER
        if type(value) is AgentResult:
            return {name: each for name, each in vars(value).items() if name not in _DETAILS}
        if dataclasses.is_dataclass(value):
            return vars(value)
        return to_jsonable_python(value, serialize_unknown=True)

    outline = json.dumps(value, separators=(",", ":"), default=to_plain, check_circular=False)
    if not texts:
        return outline
    pairs = zip(outline.split(f'"{_PLACEHOLDER}"'), [*texts, ""], strict=True)
    return "".join(itertools.chain.from_iterable(pairs))


def decoded(value: Any) -> Any:
    """Return an activity's argument or a backlog with its `Encoded` answers as data again."""
    match value:
        case Encoded():
            return json.loads(value.text)
        case Reply():
            return Reply(value.call_id, value.attempt, decoded(value.value))
        case RunTarget():
            return dataclasses.replace(value, replies=list(map(decoded, value.replies)))
        case Delivery():
            return dataclasses.replace(value, target=decoded(value.target))
        case Backlog():
            early = [{key: decoded(each) for key, each in sent.items()} for sent in value.early]
            return Backlog(list(map(decoded, value.replies)), early)
    return value
