"""What the runtime does for a guest: another framework's code, run by a call or a workflow.

The guest keeps its own loop. It asks here for each reply and each call, so the runner's hooks,
limits, receipts and spans hold for those as for an agent's own. It stores notes as it goes, and
when its host is entered again it reads them to find what it need not repeat. Only the guest knows
what a note means.

The bridge is the one user of this module, which is not public. The async methods may be awaited
from bridged code, as an effect may. A stop does not cut a write short.
"""

import contextlib
import functools
import hashlib
import itertools
import time
from collections.abc import (
    Awaitable,
    Callable,
    Collection,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from ..agents._agent import BaseAgent
from ..agents._composed import Hosting
from ..agents._hooks import first_of
from ..models._bad_endings import billed_error_for, has_ended_badly
from ..models._model import Model
from ..models._reply import Draft
from ..records._background import OUTCOMES_KEY
from ..records._calls import CallRow, Receipt
from ..records._conversation import notes_of
from ..records._errors import ModelError
from ..records._events import (
    Event,
    ModelMessage,
    Note,
    Question,
    ToolResult,
    Usage,
    UserMessage,
    host_of,
    is_under,
    text_of,
)
from ..records._guests import inner_branch
from ..records._limits import MAX_MESSAGE_SIZE
from ..records._parts import Reasoning, Text, ToolCall
from ..records._questions import EndedWait, holder_of_wait
from ..records._request import ModelReply, ModelRequest
from ..records._state import Change
from ..records._values import to_json_value, to_text
from ..stopping._reasons import Detach
from ..stopping._scope import current_stop_reason
from ..tools._context import DurableContext, StepContext
from ._answers import StepAnswer
from ._asking import ask_between_hooks
from ._attempt import Attempt
from ._budgets import spend_and_check_tokens
from ._calls import room_for_calls
from ._inner_calls import Edit, InnerAttempt, InnerTool, Report, end_guests
from ._maker import Maker
from ._sending import Sender
from ._step import Paused, Step, leave_by_the_stop

__all__ = [
    "OUTCOMES_KEY",
    "Asked",
    "Change",
    "Edit",
    "Guest",
    "Hosting",
    "InnerTool",
    "Lane",
    "Report",
    "check_ending",
    "has_ended_badly",
    "is_under",
    "notes_of",
]

T = TypeVar("T")

# A note may hold a whole message, whose bytes take more room as JSON.
_MAX_NOTE_SIZE = 2 * MAX_MESSAGE_SIZE
_CANCELLED = Detach("the code that made the call has cancelled it")


class Lane(NamedTuple):
    """One line of a guest's work, and the name of the agent that is at work in it."""

    name: str
    author: str


class Asked(NamedTuple):
    """A question of a guest's. The answer to a secret one is stored encrypted."""

    id: str
    author: str
    tool: str
    args: Mapping[str, Any]
    kind: str
    details: Any = None
    is_secret: bool = False


class InnerModel(Model, Protocol):
    """A guest's way of making one request."""

    @property
    def was_asked(self) -> bool:
        """Whether it has really asked a model, and not had a reply from the guest's own code."""

    @property
    def is_whole(self) -> bool:
        """Whether its reply had ended before any stop, and so cannot have been cut short by one."""

    def report(self, outcome: ModelReply | ModelError, asked: Change) -> Report:
        """Return the note of the reply. What hooks have `asked` for is the guest's to carry out."""


class _InnerStep(Step):
    """The position from which one lane's hooks are called, and its events made."""

    __slots__ = ()

    @property
    def winding_down(self) -> bool:
        return False  # Only the guest knows when all its lanes have come to a halt.


class Guest:
    """The runtime as one guest sees it, for one pass through its host.

    The constructor must be called on Trio.
    """

    def __init__(self, ctx: DurableContext) -> None:
        maker = ctx._maker_for("a guest")
        assert isinstance(maker, Maker)
        self._ctx, self._maker, self._host, self._step = ctx, maker, maker._work, maker._step
        self._run, self._journal = self._host.run, self._host.run.journal
        self._guests = self._journal.history.guests
        # The path of the workflow's step, or the id of the call.
        self.host = self._host.key
        # A call's changes to the state are stored with its result, and a step's as they are made.
        self.is_in_call = isinstance(self._host, Attempt)

    # What it may read.

    @property
    def notes(self) -> Sequence[Note]:
        """The guest's stored notes, in order. They must not be changed."""
        return self._guests.notes.get(self.host, ())

    @property
    def winding_down(self) -> bool:
        """Whether the guest must begin nothing more, and call `hand_over` once it is idle."""
        return self._run.winding_down and not self.is_in_call

    def has_hooks(self, name: str) -> bool:
        return any(getattr(hooks, name) is not None for hooks in self._run.settings.hooks)

    def context(self) -> StepContext:
        """Return a context with the state as it is now. What is done to it is not stored."""
        return StepContext(**self._fields(self._step, self._step.state()))

    @property
    def results(self) -> Mapping[str, ToolResult]:
        """The stored results of the run's inner calls, by their ids."""
        return self._guests.results

    def result_of(self, call_id: str) -> ToolResult:
        """Return the result of a call whose note is stored, unless that call was deferred."""
        result = self._guests.results.get(call_id) or self._journal.row.held(call_id)
        assert isinstance(result, ToolResult)
        return result

    def end_of(self, question_id: str) -> EndedWait | None:
        return self._journal.history.questions.ended.get(question_id)

    # Storing.

    async def store(
        self,
        lane: Lane,
        report: Report,
        *,
        is_history: bool = False,
        says: Sequence[Text | Reasoning] = (),
        asks: Sequence[Asked] = (),
        heard: str = "",
        usage: Usage | None = None,
        model: str | None = None,
    ) -> None:
        """Store a note in one transaction with a message and with questions.

        A note that `is_history` is given to later steps and runs of the session, by `notes_of`.
        A guest with connections of its own tells here what it has `heard` the user say, and the
        `usage` and the `model` of a reply that it did not ask for here. That may use up
        `max_tokens`.
        """

        def queue() -> None:
            step = self._step_in(lane)
            name = to_text(model) if usage is not None and model else None
            note = self._note(step, report, is_history=is_history, usage=usage, model=name)
            events = [note, *map(self._question, asks)]
            if heard:
                message = step.event(UserMessage, parts=(Text(to_text(heard)),))
                events.insert(0, attrs.evolve(message, author="user"))
            if says:
                self._say(step, says)
            for event in events:
                self._journal.add(event)
            if usage is not None:
                spend_and_check_tokens(self._run, usage)

        await self._on_trio(self._commit, queue)

    async def id_for_question(self, wanted: str, taken: Collection[str]) -> str:
        """Return `wanted`, with a number after it if it is `taken` or is another guest's.

        The questions of nested runs all appear on their root's record. So in a nested run the id
        also gets a suffix that is derived from the run's id.
        """
        if self._journal.row.parent_id is not None:
            wanted += "@" + hashlib.sha256(self._run.id.encode()).hexdigest()[:8]

        async def choose() -> str:
            askers, waits = self._guests.askers, self._journal.history.questions.open
            free = (each for each in _numbered(wanted) if each not in taken and each not in waits)
            # Another guest may come here before the question is stored, so the id is set aside.
            return next(each for each in free if askers.setdefault(each, self.host) == self.host)

        return await self._on_trio(choose)

    async def show(self, lane: Lane, piece: Text | Reasoning) -> None:
        """Show readers more of the next message of a lane."""

        async def show() -> None:
            step, drafts = self._step_in(lane), self._journal.drafts
            if step.branch not in drafts and not self._host.stopping:
                draft = Draft(self._run.id, lane.author, step.branch, self._journal.row.last_seq)
                self._journal.show_reply(draft)
            if step.branch in drafts:
                drafts[step.branch].emit(piece)

        await self._on_trio(show)

    async def finish(self, lane: Lane, value: object) -> StepAnswer:
        """Close what the guest has left open, and return `value` as the answer of its workflow."""
        answer = StepAnswer() if value is None else StepAnswer.of(value)
        await self._journal.stored()
        self._step.check_not_stopping()
        end_guests(self._run, lambda branch: host_of(branch) == self.host)
        if answer.text and answer.text != self._guests.latest_texts.get(self.host):
            self._say(self._step_in(lane), [Text(answer.text)])
        await self._journal.committed()
        return answer

    # Replies, calls and hooks.

    async def ask_model(self, lane: Lane, request: ModelRequest, model: InnerModel) -> Note:
        """Get a reply within the run's limits and between its hooks, and store a note of it.

        How the reply has ended is for the guest to judge, and so is what to do about an error.
        """

        async def ask() -> Note:
            step, journal, began = self._step_in(lane), self._journal, time.time()
            outcome: ModelReply | ModelError

            def send(request: ModelRequest, reply_to: int | None) -> Awaitable[ModelReply]:
                return Sender(step, request, reply_to).send(model)

            try:
                try:
                    outcome = await ask_between_hooks(step, send, request, state := step.state())
                except ModelError as error:
                    outcome = error
                if isinstance(outcome, ModelError) or not model.is_whole:
                    step.check_not_stopping()
                if step.branch in journal.awaiting_reply and not model.was_asked:
                    journal.take_back_request()
                bill = {}
                if isinstance(outcome, ModelReply) and model.was_asked:
                    bill = {"usage": outcome.usage, "model": outcome.model, "asked_at": began}
                note = self._note(step, model.report(outcome, state.change()), **bill)
                await self._commit(functools.partial(journal.add, note))
            finally:
                journal.awaiting_reply.discard(step.branch)
                journal.wake()
            return note

        return await self._on_trio(self._failing_the_run, ask)

    async def call(self, author: str, call: ToolCall, tool: InnerTool) -> Note | Sequence[str]:
        """Make a call, or take it up if it is open, and return its note.

        If a hook or a nested run of the call has to wait, return the ids of those waits. If its id
        is taken by another call, it gets that id with a number after it.
        """
        return await self._on_trio(self._failing_the_run, lambda: self._call(author, call, tool))

    async def call_hooks(self, lane: Lane, name: str, *args: object) -> tuple[str | None, Change]:
        """Call the runner's agent hooks. Return their answer, and what they have asked for."""

        async def call() -> tuple[str | None, Change]:
            step = self._step_in(lane)
            step.check_not_stopping()
            ctx = StepContext(**self._fields(step, state := step.state()))
            value = await first_of(step.hooks(name), ctx, *args)
            return None if value is None else StepAnswer.of(value).text, state.change()

        return await self._on_trio(self._failing_the_run, call)

    # Leaving off.

    async def rest(self, waits: Sequence[str]) -> None:
        """Have the host unwound, and entered again once one of these waits has ended."""

        async def rest() -> NoReturn:
            if not self._host.stopping:
                self._maker.rest_on(tuple(waits))
            await leave_by_the_stop(self._host)

        await self._on_trio(rest)

    async def hand_over(self) -> None:
        """Stop a run that is winding down, now that the guest has nothing under way."""

        async def hand_over() -> NoReturn:
            self._maker.rest_on(())
            await leave_by_the_stop(self._host)

        await self._on_trio(hand_over)

    async def fail(self, error: Exception) -> NoReturn:
        """Fail the run by a cancel, so that the guest's own code cannot catch the error."""

        async def fail() -> NoReturn:
            raise error

        await self._on_trio(self._failing_the_run, fail)
        raise error

    # These run on Trio.

    def set_aside_call_id(self, call_id: str) -> bool:
        """Keep an id for a call that a reply asks for. Return whether no other call has it."""
        is_free = call_id not in self._guests.promised_ids and call_id not in self._journal.receipts
        self._guests.promised_ids.add(call_id)
        return is_free

    def _on_trio(self, function: Callable[..., Awaitable[T]], *args: object) -> Awaitable[T]:
        return self._ctx._on_trio("a guest's request", functools.partial(function, *args))

    def _step_in(self, lane: Lane) -> Step:
        host, branch = self._step, inner_branch(self._step.branch, self.host, lane.name)
        return _InnerStep(
            self._run, (*host.lineage, BaseAgent(lane.author)), host.key, branch, host.guard
        )

    def _note(self, step: Step, report: Report, **fields: Any) -> Note:
        data = to_json_value(report.data, f"what {step.agent.name} has made", _MAX_NOTE_SIZE)
        if report.edit is not None and not self.is_in_call:
            report.edit(state := step.state())
            fields |= step.change_to_store(state).as_fields()
        return step.event(Note, data=data, **fields)

    def _fields(self, step: Step, state: MutableMapping[str, Any]) -> dict[str, Any]:
        return {**step.context_fields(state), "messages": self._ctx.messages}

    @enable_ki_protection
    async def _commit(self, queue: Callable[[], None]) -> None:
        if self._maker.may_store:
            queue()
            if await self._journal.committed():
                return
        await leave_by_the_stop(self._host)

    @enable_ki_protection
    async def _failing_the_run(self, function: Callable[[], Awaitable[T]]) -> T:
        """Call `function`. Its error fails the step at once, because the guest might catch it."""
        try:
            with contextlib.suppress(Paused):
                return await function()
        except Exception as error:
            self._step.fail(error)
        return await leave_by_the_stop(self._host)

    def _say(self, step: Step, parts: Sequence[Text | Reasoning]) -> None:
        parts = tuple(type(part)(to_text(part.text)) for part in parts)
        draft = self._journal.drafts.get(step.branch)
        # The deltas before a message must add up to it, so any others get a message of their own.
        if draft is not None and not (
            text_of(parts).startswith(to_text("".join(draft.text)))
            and text_of(parts, Reasoning).startswith(to_text("".join(draft.reasoning)))
        ):
            self._journal.drop_replies(lambda branch: branch == step.branch)
        self._journal.add(
            step.event(ModelMessage, parts=parts, reply_to=self._journal.row.last_seq)
        )

    def _question(self, asked: Asked) -> Event:
        earlier = self.end_of(asked.id)
        return self._step_in(Lane("", asked.author)).event(
            Question,
            call_id=to_text(asked.id),
            tool=asked.tool,
            args=to_json_value(asked.args, "what is asked"),
            kind=asked.kind,
            details=to_json_value(asked.details, "what is asked"),
            attempt=earlier.wait.attempt + 1 if earlier else 0,
            is_secret=asked.is_secret,
        )

    async def _call(self, author: str, call: ToolCall, tool: InnerTool) -> Note | Sequence[str]:
        journal, questions = self._journal, self._journal.history.questions
        await trio.lowlevel.checkpoint()
        if isinstance(self._host, Attempt):
            self._host.is_host = True
        while not (tool.is_background or room_for_calls(self._step) > 0):
            await journal.changed()
        call = attrs.evolve(call, args=to_json_value(call.args, f"an argument of {call.name}"))
        call = attrs.evolve(call, id=self._id_for(call))
        step = self._step_in(Lane(call.id, author))
        step.check_not_stopping()
        if call.id not in questions.waiting:
            if (receipt := journal.receipts.get(call.id)) is None:
                receipt = Receipt(call_id=call.id, tool=call.name, status="not_started")
                journal.add(step.event(ModelMessage, parts=(call,), reply_to=journal.row.last_seq))
            before = CallRow(receipt, "open", author, step.branch)
            await self._see_through(attempt := InnerAttempt(step, call, tool, before, self._note))
            if attempt.note is not None:
                return attempt.note
            step.check_not_stopping()
        waits = [key for key, wait in questions.open.items() if holder_of_wait(wait) == call.id]
        # They may have ended while the call was unwinding.
        return waits or await self._call(author, call, tool)

    async def _see_through(self, attempt: InnerAttempt) -> None:
        """Start an attempt, and wait until it has ended and all that came of it is stored."""
        journal, run = self._journal, self._run
        await journal.committed()
        attempt.start()  # Under a stop it finds that it must not enter its tool.
        try:
            while attempt.key in run.work or journal.row.held(attempt.key) or not journal.idle:
                await journal.changed()
        except trio.Cancelled:
            if not run.stopping:
                # The attempt's own timer gives it up after one grace, which bounds this shield.
                with trio.CancelScope(shield=True):
                    await self._cut_off(attempt)
            raise
        attempt.temp_change.apply_to(run.temp)

    async def _cut_off(self, attempt: InnerAttempt) -> None:
        """Stop a call whose caller alone has been cancelled, and wait until it has unwound."""
        attempt.cut_off(current_stop_reason() or _CANCELLED)
        while attempt.key in self._run.work and not self._run.stopping:
            await self._journal.changed()

    def _id_for(self, call: ToolCall) -> str:
        """Return the first id that is free, or that an open call just like this one has."""
        ids = _numbered(call.id)
        return next(each for each in ids if self._may_take(attrs.evolve(call, id=each)))

    def _may_take(self, call: ToolCall) -> bool:
        if call.id in self._run.work:
            return False
        if (message := self._guests.open_calls.get(call.id)) is not None:
            return message.host == self.host and message.calls == (call,)
        return call.id not in self._journal.receipts


def _numbered(wanted: str) -> Iterator[str]:
    """Yield an id, and then that id with each number after it."""
    yield (wanted := to_text(wanted))
    yield from (f"{wanted}.{number}" for number in itertools.count(2))


def check_ending(reply: ModelReply, whose: str) -> None:
    """Raise for a reply that has ended badly, in such a way that its tokens still count."""
    if has_ended_badly(reply):
        raise billed_error_for(reply, whose)
