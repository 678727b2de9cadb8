"""This module does what a chat client asks, in whichever protocol it has asked.

The store is the history. Of all that a client sends, only three things reach it: the user's last
message, answers to questions that are open in this chat, and the options. Each action can be
repeated, because a client that has lost a response cannot know whether its request arrived.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs
from pydantic import Field

from ... import (
    Abort,
    Answer,
    BadAnswer,
    Linger,
    Run,
    RunBusy,
    RunConflict,
    RunRecord,
    SessionBusy,
)
from .._errors import HTTPError, checking_request
from .._inputs import OpenBody
from .._records import FINAL, attempts_of
from .._run_inputs import MAX_LINGER
from .._service import ON_DISCONNECT
from ._chat import Chat, goes_on, message_id_of, plain_id, standing
from ._media import Part
from ._rewind import rewinding
from ._turn import Turn, key_of


class ChatOptions(OpenBody):
    """What a chat client may add to a request, beside its protocol's own fields."""

    on_disconnect: Literal["detach", "abort", "continue"] = "detach"
    linger: float = Field(
        default=30,
        ge=0,
        le=MAX_LINGER,
        description="`on_disconnect` applies once nobody has followed the run for so many seconds.",
    )
    busy: Literal["reject", "queue", "interrupt"] | None = None
    effects: Literal["undo", "keep"] | None = Field(
        default=None,
        description="For the effects of the turns that a regenerate or an edit takes back.",
    )
    state: dict[str, Any] | None = Field(
        default=None, description="Keys to set with a new message."
    )

    def to_linger(self) -> Linger | None:
        reason = ON_DISCONNECT[self.on_disconnect]
        return Linger(self.linger, reason) if self.linger and reason else None


@attrs.frozen(kw_only=True)
class Sent:
    """A user's message, and what its client means by sending it if the chat has it already.

    `copies` are the ids of equal messages that stand just before this one, with no reply in
    between. They arise when a user who has had no response sends the same words again, under a new
    id.
    """

    id: str
    copies: Sequence[str]
    parts: tuple[Part, ...]
    # What the client means if the chat has the message. It is "unsure" if the request could be
    # either.
    again: Literal["retry", "regenerate", "unsure"] = "retry"
    # If an "unsure" request is refused, the error gives this remedy.
    remedy: str
    may_edit: bool = True
    # Whether the client takes the message for the chat's last one.
    is_last: bool = False
    # The id of the run whose answer is to be regenerated, if the client has named one. It is "" if
    # the client has seen no answer.
    replaces: str | None = None
    # What tells this request from all others, if the protocol has that.
    request_id: str | None = None


@attrs.frozen
class Outcome:
    """The turn that a request is to be shown, as far as it had come before the request."""

    turn: Turn
    # The run is given only if this request has started or resumed it, and there is no `linger`.
    # Then `on_disconnect` applies as soon as this request's client leaves.
    run: Run | None = None
    on_disconnect: str = "continue"
    # The session that has the turns which an edit or a regenerate has taken out of the chat.
    fork: str | None = None


async def send(chat: Chat, sent: Sent, options: ChatOptions) -> Outcome:
    """Act on a user's message.

    A new message begins a turn. A repeated one goes on with the turn that it has begun. An edit or
    a regenerate rolls that turn back, and begins another in its place.
    """
    runs = await chat.runs()
    known = await _find_turn(chat, standing(runs), sent)
    message_id = message_id_of(known.id) if known else plain_id(sent.id)
    tries = [run for run in runs if message_id_of(run.id) == message_id]
    run_id = chat.run_id(message_id, sent.request_id or len(tries))
    if not tries:
        return await _start(chat, run_id, sent, options)

    # No try at this message may be standing, because the last was rolled back. If no turn has
    # followed, an edit was cut off just there, and this request finishes it. Otherwise the client
    # is out of date.
    later = runs[runs.index(known or tries[-1]) :]
    is_stale = known is None and bool(standing(later))
    if is_stale or any(run.id == run_id and run is not known for run in tries):
        raise RunConflict("this message's turn was taken back: load the chat again")
    turn = await chat.turn(later[0].id)
    if known is not None:
        is_edited = turn.opening is None or turn.opening.parts != sent.parts
        if not is_edited and (known.id == run_id or _is_retry(sent, known)):
            return await go_on(chat, turn, {}, options)
        _check_is_meant(sent, standing(later), run_id, is_edited=is_edited)

    before = turn.opening.state_delta if turn.opening else {}
    # Shared keys are not rolled back, and may have been changed since.
    state = {key: value for key, value in before.items() if not key.startswith(("app:", "user:"))}
    options = options.model_copy(update={"state": state | (options.state or {})})
    with checking_request():  # A message that will be refused must not cost the chat its turns.
        chat.runner.start(sent.parts, state=options.state)
    async with rewinding(chat, later, options.effects, run_id) as fork:
        return attrs.evolve(await _start(chat, run_id, sent, options), fork=fork)


def _check_is_meant(sent: Sent, turns: list[RunRecord], run_id: str, *, is_edited: bool) -> None:
    """Refuse to take back `turns` for a client that may not know of them."""
    if is_edited and (turns[0].id == run_id or not sent.may_edit):
        raise RunConflict("the chat has another message with this id: send this one as a new one")
    if sent.replaces not in (None, turns[0].id) or (sent.is_last and len(turns) > 1):
        raise RunConflict("the chat has changed, as in another tab: load it again")
    if not is_edited and sent.again == "unsure" and any(run.receipts for run in turns):
        raise RunConflict(
            "this message has been answered, with calls of tools that would be made again: "
            + sent.remedy
        )


async def _find_turn(chat: Chat, runs: list[RunRecord], sent: Sent) -> RunRecord | None:
    """Return the run that the message has begun, or a copy of it whose response was lost."""
    for run in runs:
        if message_id_of(run.id) == plain_id(sent.id):
            return run
    if not runs or message_id_of((last := runs[-1]).id) not in map(plain_id, sent.copies):
        return None
    # A client also has no reply if its turn was stopped at once, or had nothing to say. The same
    # words are then a new message, and no repeat.
    if last.status == "completed":
        return last if (await chat.turn(last.id)).replies() else None
    return None if last.status == "aborted" else last


def _is_retry(sent: Sent, known: RunRecord) -> bool:
    is_copy = message_id_of(known.id) != plain_id(sent.id)
    if sent.again == "retry" or (is_copy and sent.again == "unsure"):
        return True
    if sent.replaces is not None:
        return sent.replaces != known.id  # The answer that it names has been replaced already.
    # Clients offer a regenerate after an error. That is taken as a retry, because going on from the
    # error repeats no finished call.
    return goes_on(known) or known.status in ("failed", "detached")


async def _start(chat: Chat, run_id: str, sent: Sent, options: ChatOptions) -> Outcome:
    run = None
    try:
        run = await chat.service.start(
            sent.parts,
            session=chat.id,
            user=chat.user,
            run_id=run_id,
            state=options.state,
            busy=options.busy,
            linger=options.to_linger(),
        )
    except RunBusy:
        pass  # The same request has come twice at once.
    except SessionBusy:
        raise HTTPError(
            409,
            "SessionBusy",
            "the chat's last turn is unfinished: wait for it, answer its question, stop it, "
            'or send "busy": "interrupt"',
        ) from None
    opening = await anext(chat.runner.events(run_id, follow=False))
    return _outcome(Turn(run_id, [opening]), run, options)


async def go_on(
    chat: Chat, turn: Turn, answers: Mapping[str, Any], options: ChatOptions
) -> Outcome:
    """Give a turn the `answers` that it still waits for, and resume it if it has stopped.

    The answers are by the keys of `key_of`.
    """
    for key in answers:
        if key not in turn.questions:
            raise BadAnswer(f"this turn has asked no question {key[:100]!r}: load the chat again")
    record = await chat.runner.get(turn.run_id)
    if record.parent_id is not None:
        # Its root may be another user's, who alone answers for it.
        raise HTTPError(403, "Forbidden", "this turn is nested in another run: go on with that one")
    while True:
        due = {q.id: answers[key_of(q)] for q in record.questions if key_of(q) in answers}
        try:
            run = await _resume(chat, record, due, options)
            break
        except BadAnswer:
            # It is no fault if another request has answered first. Otherwise nothing has changed.
            seen, record = record, await chat.runner.get(turn.run_id)
            if record.questions == seen.questions:
                raise
    # The client is not to be shown as open what it has just answered.
    async for event in chat.runner.events(turn.run_id, turn.seq, follow=False):
        if not isinstance(event, Answer):
            break
        turn.take(event)
    return _outcome(turn, run, options)


async def _resume(
    chat: Chat, record: RunRecord, answers: Mapping[str, Any], options: ChatOptions
) -> Run | None:
    attempts = attempts_of(record, answers)
    if record.status in ("failed", "detached") or (answers and record.status == "waiting"):
        with contextlib.suppress(RunBusy):
            return await chat.service.resume(
                record.id, answers or None, attempts, options.to_linger()
            )
    if answers:
        await chat.runner.answer(record.id, answers, attempts=attempts)
    return None


def _outcome(turn: Turn, run: Run | None, options: ChatOptions) -> Outcome:
    return Outcome(turn) if options.linger else Outcome(turn, run, options.on_disconnect)


async def latest_turn(chat: Chat) -> Turn | None:
    runs = standing(await chat.runs())
    return await chat.turn(runs[-1].id) if runs else None


async def asking_turn(chat: Chat) -> Turn | None:
    """Return the turn that has open questions. Others may be queued behind it."""
    for run in standing(await chat.runs()):
        if run.questions and run.status not in FINAL:
            return await chat.turn(run.id)
    return None


async def stop(chat: Chat) -> list[str]:
    """Abort the chat's unfinished runs, and return their ids."""
    # The newest goes first, or one that is queued would get its turn.
    ids = [run.id for run in reversed(await chat.runs()) if run.status not in FINAL]
    for run_id in ids:
        await chat.runner.stop(run_id, Abort("its user has stopped it"))
    return ids
