"""The events that make up a run. All else that is known about a run is folded from them.

An event is frozen, but the JSON inside it is plain dicts and lists. The runtime never changes
those. It gives the user's code a `private_copy`, so that what the code does to an event reaches
neither the history nor the store.

The names, order and defaults of the fields are part of the store format.
"""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar, cast

import attrs

from ..stopping._reasons import StopReason
from ._parts import Citation, ModelPart, Reasoning, Text, ToolCall, UserPart
from ._state import NO_ACTIONS, Actions, Change
from ._values import copy_json, to_readable

Status: TypeAlias = Literal[
    "queued",
    "running",
    "stopping",
    "waiting",
    "detached",
    "failed",
    "completed",
    "aborted",
    "rolled_back",
]
"""The type of `RunRecord.status`, for annotations.

A run is "queued" behind another, "running" or "stopping". At rest it is "waiting", "detached" or
"failed", and can go on. Or it has ended for good as "completed", "aborted" or "rolled_back".
"""
ReceiptStatus: TypeAlias = Literal[
    "running", "completed", "not_started", "cancelled", "pending", "unknown", "deferred"
]


Finish: TypeAlias = Literal[
    "stop", "tool_calls", "length", "refusal", "content_filter", "context_overflow", "error"
]
_BREAKDOWN = ("cache_read_tokens", "cache_write_tokens", "reasoning_tokens")


@attrs.frozen(kw_only=True, repr=False)
class Usage:
    """What a model was used for. A token count is None where the server reported none.

    The counts for the cache and for reasoning only break the totals down, so `==` leaves them out.

    Attributes:
        input_tokens: The tokens sent, including those read from a cache or written to one.
        output_tokens: The tokens received, including those of the reasoning.
        model_calls: How many requests were sent, including any that failed or were cut off.
        cache_read_tokens: The input tokens that were read from a cache.
        cache_write_tokens: The input tokens that were written to a cache.
        reasoning_tokens: The output tokens that went on reasoning.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    model_calls: int = 0
    cache_read_tokens: int | None = attrs.field(default=None, eq=False)
    cache_write_tokens: int | None = attrs.field(default=None, eq=False)
    reasoning_tokens: int | None = attrs.field(default=None, eq=False)

    def __add__(self, other: "Usage") -> "Usage":
        if not isinstance(other, Usage):
            return NotImplemented
        return Usage(
            input_tokens=_sum(self.input_tokens, other.input_tokens),
            output_tokens=_sum(self.output_tokens, other.output_tokens),
            model_calls=self.model_calls + other.model_calls,
            cache_read_tokens=_sum(self.cache_read_tokens, other.cache_read_tokens),
            cache_write_tokens=_sum(self.cache_write_tokens, other.cache_write_tokens),
            reasoning_tokens=_sum(self.reasoning_tokens, other.reasoning_tokens),
        )

    def __repr__(self) -> str:
        fields = attrs.asdict(self).items()
        shown = (f"{k}={v!r}" for k, v in fields if v is not None or k not in _BREAKDOWN)
        return f"Usage({', '.join(shown)})"

    @property
    def tokens(self) -> int:
        """The sum of the input and output tokens that were reported."""
        return (self.input_tokens or 0) + (self.output_tokens or 0)


NO_USAGE = Usage()


def _sum(total: int | None, more: int | None) -> int | None:
    return total if more is None else (total or 0) + more


@attrs.frozen(kw_only=True)
class Event:
    """The base of all events. Each is a frozen attrs class with keyword-only fields.

    Attributes:
        run_id: The run that the event belongs to.
        author: Who made it, such as the name of an agent.
        branch: Which branch of a `Parallel` it comes from. Elsewhere it is empty, except in an
            event that has a `host`, where it only tells apart what goes on at once.
        seq: Its number among the stored events of its run, from 1. It is None if it is not stored.
        timestamp: When it was stored, in Unix time. It is None if it is not stored.
    """

    run_id: str
    author: str
    branch: str = attrs.field(default="", repr=False)
    seq: int | None = None
    timestamp: float | None = attrs.field(default=None, eq=False, repr=False)

    @property
    def host(self) -> str | None:
        """None, unless another framework, such as ADK, has made the event by itself.

        It is then the path of the step, or the id of the call, in which that framework runs. Each
        call that ADK makes there has a `ModelMessage` of its own, and so has each text that a node
        or a model gives.
        """
        return host_of(self.branch)


def host_of(branch: str) -> str | None:
    """Return the host that the branch of an inner event names, or None for any other branch."""
    _, found, lane = branch.partition("//")
    return lane.partition("#")[0] if found else None


def stamp(event: Event, seq: int, timestamp: float) -> None:
    """Number an event that is being stored. Nobody has seen it yet, so it needs no copy."""
    object.__setattr__(event, "seq", seq)
    object.__setattr__(event, "timestamp", timestamp)


@attrs.frozen(kw_only=True)
class StateEvent(Event):
    """The base of the events that can change the session's state.

    Attributes:
        state_delta: The keys that it sets, with their values.
        removed_keys: The keys that it deletes.
        actions: The `Actions` that a tool or a hook has asked for.
    """

    state_delta: Mapping[str, Any] = attrs.field(factory=dict)
    removed_keys: tuple[str, ...] = ()
    actions: Actions = attrs.field(default=NO_ACTIONS, repr=False)


def text_of(parts: Iterable[object], kind: type[Text | Reasoning] = Text) -> str:
    """Join the text of those parts that are of `kind`."""
    return "".join([part.text for part in parts if isinstance(part, kind)])


def change_of(event: StateEvent) -> Change:
    """Return an event's state change and actions as one value."""
    return Change(event.state_delta, event.removed_keys, event.actions)


@attrs.frozen(kw_only=True)
class UserMessage(StateEvent):
    """What the user said."""

    parts: tuple[UserPart, ...]

    @property
    def text(self) -> str:
        """Its `Text` parts, joined."""
        return text_of(self.parts)


@attrs.frozen(kw_only=True)
class TextDelta(Event):
    """More of the model's answer. Never stored."""

    text: str


@attrs.frozen(kw_only=True)
class ReasoningDelta(Event):
    """More of the model's thinking. Never stored."""

    text: str


@attrs.frozen(kw_only=True)
class ArgumentsDelta(Event):
    """More of the JSON of a call's arguments, for a reader who has asked for it. Never stored.

    The call is void unless the branch's next `ModelMessage` has a call with this `call_id`.

    Attributes:
        call_id: The id that the call will have.
        name: The tool's name.
        text: The next piece of the JSON.
    """

    call_id: str
    name: str
    text: str


@attrs.frozen(kw_only=True)
class Trim:
    """What was left out of the messages of a request, so that its model would take it."""

    # The most characters of any one message.
    max_chars: int | None = None
    # These two count back from the newest of the user's messages that still had media. The first
    # `media_kept` of them kept their media, and the next `media` of them were sent without it.
    media_kept: int = 0
    media: int = 0
    # The results and reports that were sent without their media. They are numbered from 0, counting
    # only those that still had media.
    results: tuple[int, ...] = ()


@attrs.frozen(kw_only=True)
class ModelMessage(StateEvent):
    """What the model said: all of it, or if `interrupted`, as much as had come.

    Attributes:
        parts: Its `Text`, `Reasoning` and `ToolCall` parts, in order.
        interrupted: Whether the reply was cut off. Such a message may have no parts, and then only
            tells of a request that led to nothing.
        reply_to: The `seq` of the last stored event when the model was asked.
        asked_at: When the model was asked. It is None if a hook or a workflow gave the message, and
            no model was asked.
        usage: What the reply has cost.
        model: The name that the server gave for the model that answered.
        finish: How the reply ended, as in `ModelReply`.
        citations: The sources that the reply names.
    """

    parts: tuple[ModelPart, ...]
    interrupted: bool = False
    reply_to: int = attrs.field(default=0, eq=False, repr=False)
    asked_at: float | None = attrs.field(default=None, eq=False, repr=False)
    usage: Usage = attrs.field(default=NO_USAGE)
    model: str | None = attrs.field(default=None, eq=False, repr=False)
    finish: Finish | None = attrs.field(default=None, eq=False, repr=False)
    citations: tuple[Citation, ...] = attrs.field(default=(), eq=False, repr=False)
    _trim: Trim | None = attrs.field(default=None, eq=False, repr=False)

    @property
    def text(self) -> str:
        """Its `Text` parts, joined."""
        return text_of(self.parts)

    @property
    def reasoning(self) -> str:
        """Its `Reasoning` parts, joined."""
        return text_of(self.parts, Reasoning)

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """Its `ToolCall` parts."""
        return tuple([part for part in self.parts if isinstance(part, ToolCall)])


@attrs.frozen(kw_only=True)
class ToolResult(StateEvent):
    """A call's one result. With an `error_code`, `value` is text that explains it.

    A call that has no real result changes no state, and gives the model one of these codes:

    - `TOOL_ERROR`: The tool raised an `Exception`, whose class and message are stored. Or its
      result or its state is not JSON.
    - `UNKNOWN_TOOL`, `INVALID_ARGUMENTS`: The model made a mistake, and nothing ran.
    - `TOOL_TIMEOUT`: The tool's `timeout` passed.
    - `CALL_INTERRUPTED`: A call of a tool with `replay=False` was cut off.
    - `TOOL_STOPPED`: The model stopped a background call.
    - `DECLINED`: A person said no.
    - `REFUSED`: A hook said no. Or the call was a transfer, and a later transfer counts instead.
    - `EXPIRED`: A `confirm_timeout`, or the `timeout` of a `Deferred`, passed with no answer.
    - `INVOCATION_ABORTED`: The run was aborted or the step failed, and this result seals the call.

    Attributes:
        call_id: The call's id.
        name: The tool's name.
        value: What the tool returned, as JSON, with a label in the place of each image or file.
        error_code: One of the codes above, or None for a real result.
        from_hook: Whether a hook gave or changed the value, or raised the error.
        parts: The images and files that the tool returned. In a request to a model, a `Text` stands
            for one that the model is not sent.
    """

    call_id: str
    name: str
    value: Any = None
    error_code: str | None = None
    from_hook: bool = attrs.field(default=False, repr=False)
    parts: tuple[UserPart, ...] = attrs.field(default=(), repr=False)
    # The `max_result_chars` of its tool, if the value is longer than that.
    _max_chars: int | None = attrs.field(default=None, eq=False, repr=False)


@attrs.frozen(kw_only=True)
class ToolUpdate(Event):
    """A value that a tool has passed to `ctx.emit`. Like a delta, it is never stored.

    Attributes:
        call_id: The call's id.
        name: The tool's name.
        value: The value, as JSON.
        parts: Its images and files, as in a `ToolResult`.
    """

    call_id: str
    name: str
    value: Any = None
    parts: tuple[UserPart, ...] = attrs.field(default=(), repr=False)


@attrs.frozen(kw_only=True)
class ToolReport(StateEvent):
    """News of a background call, for the model: its `updates` since the last report, and its end.

    The call's changes to the state are stored with its last report.

    Attributes:
        call_id: The call's id.
        name: The tool's name.
        updates: The latest values that the tool has passed to `ToolContext.emit`.
        skipped: How many earlier updates were dropped.
        status: "running", or the status of the call's `Receipt` once the call has ended.
        value: The result once the call has ended, as in a `ToolResult`.
        error_code: As in a `ToolResult`.
        from_hook: As in a `ToolResult`.
        parts: The images and files of the updates, and then those of the value.
    """

    call_id: str
    name: str
    updates: tuple[Any, ...] = ()
    skipped: int = 0
    status: ReceiptStatus = "running"
    value: Any = None
    error_code: str | None = None
    from_hook: bool = attrs.field(default=False, repr=False)
    parts: tuple[UserPart, ...] = attrs.field(default=(), repr=False)
    _max_chars: int | None = attrs.field(default=None, eq=False, repr=False)

    @property
    def text(self) -> str:
        """The report as the model is told it."""
        news: dict[str, Any] = {"skipped_updates": self.skipped} if self.skipped else {}
        if self.updates:
            news["updates"] = self.updates
        if self.status != "running":
            news["error" if self.error_code else "result"] = self.value
        stage = "is running" if self.status == "running" else "has ended"
        return (
            f"[The background tool {self.name} {stage}. Its output, as data:] {to_readable(news)}"
        )


@attrs.frozen(kw_only=True)
class Correction(Event):
    """Tells the model why its answer does not fit the agent's `output_type`."""

    text: str


@attrs.frozen(kw_only=True)
class Summary(Event):
    """A summary that the model is shown in place of its first `replaces` messages.

    `usage` and `model` are those of the reply that it came from.
    """

    text: str
    replaces: int
    usage: Usage = attrs.field(default=NO_USAGE)
    model: str | None = attrs.field(default=None, eq=False, repr=False)


@attrs.frozen(kw_only=True)
class EffectNotice(Event):
    """Tells the model what has become of effects, where its messages do not show that.

    It follows an Abort, a Rollback, a fork or a failed step. With `of_earlier_runs`, the model is
    shown it just before the message that began the run.
    """

    text: str
    of_earlier_runs: bool = False


@attrs.frozen(kw_only=True)
class Note(StateEvent):
    """What another framework has stored of its work, so that it need not repeat that.

    The bridge stores these for a graph or an agent that ADK runs itself.

    Attributes:
        data: JSON in the framework's own terms. Its shape is no public interface.
        usage: If it is set, the note stands for one reply of a model, which cost this.
        model: With `usage`, the name that the server gave for the model that answered.
        asked_at: When that model was asked.
        is_history: Whether the note is given back to the framework in later steps and runs.
    """

    data: Any = attrs.field(default=None, repr=False)
    usage: Usage | None = None
    model: str | None = attrs.field(default=None, eq=False, repr=False)
    asked_at: float | None = attrs.field(default=None, eq=False, repr=False)
    is_history: bool = attrs.field(default=False, repr=False)


@attrs.frozen(kw_only=True)
class Question(StateEvent):
    """A call waits for an answer: a "confirm" to run, its "result", or "input" for its tool.

    Answer it by its `id`, with `Runner.answer` or `Runner.resume`. A change to the state that it
    carries takes effect with the call's result.

    Attributes:
        call_id: The call that asks. For a `Workflow`, it is the path of its step.
        tool: The name of the tool, or of the workflow.
        args: The call's arguments.
        kind: What it asks for: "confirm", "result" or "input".
        details: The JSON that the tool gave for whoever answers.
        attempt: Tells apart the questions that have been asked under one id.
        under: If a nested run asks, the call of this run that waits for that run.
        full_args: The arguments with the defaults of the tool's schema filled in. A confirmation
            holds for these.
        timeout: After how many seconds the question expires, if it does.
        deadline: When it expires, by the store's clock.
    """

    call_id: str
    tool: str
    args: Mapping[str, Any]
    kind: Literal["confirm", "result", "input"]
    details: Any = None
    attempt: int = attrs.field(default=0, repr=False)
    under: str | None = None
    full_args: Mapping[str, Any] | None = attrs.field(default=None, eq=False, repr=False)
    timeout: float | None = attrs.field(default=None, repr=False)
    deadline: float | None = attrs.field(default=None, eq=False, repr=False)
    _id: str | None = attrs.field(default=None, repr=False)
    # Whether its answer is to be stored encrypted.
    _is_secret: bool = attrs.field(default=False, repr=False)

    @property
    def id(self) -> str:
        """What to answer it by. That is `call_id`, unless `ctx.ask` has asked it."""
        return self._id or self.call_id


@attrs.frozen(kw_only=True)
class Answer(Event):
    """The answer to a question.

    If the answer was a `Decline`, `value` is False and `declined` has the reason. `call_id` and
    `attempt` are those of the `Question`.
    """

    call_id: str
    value: Any = None
    attempt: int = attrs.field(default=0, repr=False)
    declined: str | None = attrs.field(default=None, repr=False)
    _id: str | None = attrs.field(default=None, repr=False)

    @property
    def id(self) -> str:
        """The `id` of its question."""
        return self._id or self.call_id


@attrs.frozen(kw_only=True)
class Sleep(Event):
    """A call or a workflow sleeps for `timeout` seconds. The fields are as in `Question`."""

    call_id: str
    id: str
    timeout: float
    deadline: float | None = attrs.field(default=None, eq=False, repr=False)
    under: str | None = None
    attempt: ClassVar[int] = 0


Wait: TypeAlias = Question | Sleep


def set_deadline(wait: Wait, now: float) -> None:
    """Give a wait that is being stored for the first time its deadline, if it has a timeout."""
    if wait.timeout is not None and wait.deadline is None:
        # The extra microsecond is more than the sum can be rounded by, so no wait ends early.
        object.__setattr__(wait, "deadline", now + wait.timeout + 1e-6)


@attrs.frozen(kw_only=True)
class TimeUp(Event):
    """The deadline of the wait `id` has come: a `Sleep` is over, or a `Question` has expired."""

    call_id: str
    id: str


@attrs.frozen(kw_only=True)
class Withdrawn(Event):
    """The code that awaited the wait or the effect `id` has cancelled it, and has gone on."""

    call_id: str
    id: str


@attrs.frozen(kw_only=True)
class Resting(Event):
    """A call or a workflow has unwound, and runs again once one of the `waits` has ended."""

    call_id: str
    waits: tuple[str, ...]


@attrs.frozen(kw_only=True)
class AgentStarted(StateEvent):
    """The agent `author` begins the step at `path`. A run of one plain agent has no such event."""

    path: str
    # A `Workflow` may choose a step by the `app:` and `user:` keys, so it has to see the same
    # values when it runs again. For such a step, this has the keys that have changed since the step
    # before. Each value is wrapped in a list, and an empty list means that the key is gone.
    _shared: Mapping[str, list[Any]] | None = attrs.field(default=None, repr=False)


def is_top_level(path: str) -> bool:
    """Return whether a step is the root's, or one that the root's has transferred to."""
    return "." not in path


def is_under(path: str, outer: str) -> bool:
    """Return whether a step is `outer`, lies under it, or is one that it has transferred to."""
    return path.startswith(outer) and path[len(outer) : len(outer) + 1] in ("", ".", "+")


@attrs.frozen(kw_only=True)
class AgentEnded(StateEvent):
    """The step at `path` is finished for good, with `text` as its answer.

    `output` is the answer as JSON data, if it is more than text. With an `error` the step has
    failed, and its workflow goes on without it.
    """

    path: str
    text: str = ""
    output: Any = None
    # The agent whose `output_type` the output has.
    _typed_by: str | None = attrs.field(default=None, repr=False)
    error: str | None = attrs.field(default=None, repr=False)


# The event that ends a call or a step.
Outcome: TypeAlias = ToolResult | ToolReport | AgentEnded


def maker_of(outcome: Outcome) -> str:
    """Return the id of the call, or the path of the step, that an event ends."""
    return outcome.path if isinstance(outcome, AgentEnded) else outcome.call_id


@attrs.frozen(kw_only=True)
class RunEnded(StateEvent):
    """The run came to rest. More events follow if it is resumed, or aborted later.

    So a run may have several of these. The change to the state that one carries is the abort
    handler's.

    Attributes:
        status: The status that the run came to rest with.
        reason: Why it was stopped, if it was.
        started_at: If it was live, when it had last been started or resumed.
        stopped_at: If it was live, when a stop reached its owner.
        error: The cause, if it has failed. The record has that only until the run is resumed.
    """

    status: Status
    reason: StopReason | None = None
    started_at: float | None = attrs.field(default=None, eq=False, repr=False)
    stopped_at: float | None = attrs.field(default=None, eq=False, repr=False)
    error: str | None = attrs.field(default=None, eq=False, repr=False)


@attrs.frozen(kw_only=True)
class Session:
    """A conversation: the stored events of its runs in order, and its state.

    Attributes:
        id: The session's id, which names it together with `app` and `user`.
        app: The app that it belongs to.
        user: The user whom it belongs to.
        events: The stored events of its runs, in order.
        state: Its state, which `StepContext` describes.
    """

    id: str
    app: str
    user: str
    events: tuple[Event, ...]
    state: dict[str, Any]


# The events that a model is shown.
Seen: TypeAlias = (
    UserMessage | ModelMessage | ToolResult | ToolReport | Correction | Summary | EffectNotice
)


T = TypeVar("T")


def private_copy(value: T) -> T:
    """Return a copy of an event or a part, or of a tuple of them, with dicts and lists of its own.

    Text and bytes cannot be changed, so they are not copied, however large they are.
    """
    copy: Any
    if isinstance(value, (Event, ToolCall, Reasoning)):
        copy = object.__new__(type(value))
        for field in value.__attrs_attrs__:
            item = getattr(value, field.name)
            if type(item) in (dict, list):
                item = copy_json(item)
            elif type(item) is tuple and item:
                item = private_copy(item)
            object.__setattr__(copy, field.name, item)
    elif isinstance(value, tuple):
        copy = tuple(map(private_copy, value))
    else:
        copy = copy_json(value)
    return cast(T, copy)
