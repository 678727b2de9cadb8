"""This module takes a guest through its next pass, or through the one that was cut off.

Each time that its host is entered, a guest makes one pass at most. If questions are open after
that, the host rests until one has been answered, and is then entered again.
"""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import pydantic_core
from google.adk.events.event import Event
from google.adk.sessions.base_session_service import (
    BaseSessionService,
    GetSessionConfig,
    ListSessionsResponse,
)
from google.adk.sessions.session import Session
from google.genai import types

from trioagent import ModelError, Question, current_stop_reason
from trioagent.engine._guest import Asked, Guest, Lane, Report

from .._content import text_of
from .._refusals import Unsupported, adk_classes
from ..context._notes import event_from_json, kept_events, opened, to_json
from ..context._services import Services
from ..context._session import recent_events
from ..context._state import is_credential
from ._questions import asked_again, for_one_message, questions_in, response_to
from ._recorder import Recorder, check_not_stopping
from ._seams import wrap_adk_methods
from ._tokens import Tokens

logger = logging.getLogger("trioagent")

# A program has ADK do the work of one pass. For any pass but the first, it is given the responses
# to the calls on which ADK waits.
Program = Callable[[Recorder, types.Content | None], Awaitable[None]]


class EndedWithAnError(ModelError):
    """The last thing that an agent said was an event with an error code."""


class PassSessions(BaseSessionService):
    """The session service of a pass, which gives the events of its session to the recorder.

    Under an `AdkRunner`, all other sessions are left to that runner's service.
    """

    recorder: Recorder

    def __init__(self, others: BaseSessionService | None = None) -> None:
        self._service = others

    async def append_event(self, session: Session, event: Event) -> Event:
        if self._service and not self._is_ours(session.app_name, session.user_id, session.id):
            return await self._service.append_event(session, event)
        if not event.partial:
            await self.recorder.take(event)
        return event

    async def get_session(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        config: GetSessionConfig | None = None,
    ) -> Session | None:
        if not self._is_ours(app_name, user_id, session_id):
            return await self._others().get_session(
                app_name=app_name, user_id=user_id, session_id=session_id, config=config
            )
        ours = self.recorder.session
        ours.events[:] = recent_events(ours.events, config)
        return ours

    async def create_session(self, **arguments: Any) -> Session:
        return await self._others().create_session(**arguments)

    async def list_sessions(self, **arguments: Any) -> ListSessionsResponse:
        return await self._others().list_sessions(**arguments)

    async def delete_session(self, **arguments: Any) -> None:
        await self._others().delete_session(**arguments)

    async def get_user_state(self, **arguments: Any) -> dict[str, Any]:
        return await self._others().get_user_state(**arguments)

    def _is_ours(self, *names: str) -> bool:
        ours = self.recorder.session
        return names == (ours.app_name, ours.user_id, ours.id)

    def _others(self) -> BaseSessionService:
        if self._service is None:
            raise Unsupported(
                "an agent asked its invocation's session service for another session, and those "
                "are in trioagent's store: call runner.session(...), or run the app on an AdkRunner"
            )
        return self._service


class Passes:
    """The passes of one guest, as its notes tell of them. Use it on the asyncio loop.

    `session` is the one that its host was entered with. The passes so far are added to it.
    """

    def __init__(self, guest: Guest, services: Services, session: Session, author: str) -> None:
        self._guest, self._services, self._session = guest, services, session
        self._lane = Lane("", author)
        # The events of all its passes, and the calls on which ADK waits, by the ids of questions.
        self.events: list[Event] = []
        self.open_calls: dict[str, Mapping[str, str]] = {}
        # The settings that were stored when the latest pass began.
        self.settings: Mapping[str, Any] = {}
        # The error of ADK's own that has failed this pass, or has turned its answers down.
        self.error: Exception | None = None
        # The service that has the sessions besides this one, if any does.
        self.other_sessions: BaseSessionService | None = None
        self._number = 0
        # The note that began a pass that was cut off, and the place of the notes that follow it.
        self.cut_off: Mapping[str, Any] | None = None
        self._start = 0
        self._read()

    def _read(self) -> None:
        notes, ended = self._guest.notes, 0
        for place, note in enumerate(notes, 1):
            data = opened(note)
            if "begins" in data:
                self._number, self.cut_off, self._start = data["begins"], data, place
                self.settings = data
            elif "ends" in data:
                self._close(data["answered"], data["asked"])
                self.cut_off, ended = None, place
        for _, data in kept_events(notes[:ended]):
            event = event_from_json(data["event"])
            self.events.append(event)
            # All else that they have changed is in the state that the host was entered with.
            for key, value in event.actions.state_delta.items():
                if self._guest.is_in_call or is_credential(key, value):
                    self._session.state[key] = value
        if self.events:
            self._session.events += self.events

    async def go_on(
        self, program: Program, given: types.Content | None = None, **settings: Any
    ) -> None:
        """Make the next pass, if one is due. Then rest if any question is still open.

        `given` is the caller's own message of responses, which may hold more than our stored
        answers do. `settings` are stored when a new pass begins.
        """
        answered = self._answered()
        is_due = self.cut_off is not None or self._number == 0 or bool(answered)
        if is_due and (responses := await self._responses(answered)) is not None:
            if self.cut_off is None:
                await self._begin(answered, _same_calls(given, responses), settings)
            assert self.cut_off is not None
            if "message" in self.cut_off and "sealed" not in self.cut_off:
                message = pydantic_core.to_json(self.cut_off["message"])
                responses = types.Content.model_validate_json(message).parts or []
            await self._make(program, responses, answered)
        if self.open_calls:
            await self._guest.rest([key for key in self.open_calls if self._is_awaited(key)])

    def answer(self) -> object:
        """Return the last thing that was said or given as an output."""
        given = (
            text_of(each.content) or each.output for each in self.events if each.author != "user"
        )
        return next((each for each in reversed([*given]) if each is not None), None)

    def _answered(self) -> list[str]:
        if self.cut_off is not None:
            return list(self.cut_off["answered"])
        return for_one_message({k: v for k, v in self.open_calls.items() if self._guest.end_of(k)})

    def _is_awaited(self, key: str) -> bool:
        # Answers that have come since a pass began must not wake a host that cannot finish it.
        return self.cut_off is None or (
            key in self.cut_off["answered"] and not self._guest.end_of(key)
        )

    async def _responses(self, answered: Sequence[str]) -> list[types.Part] | None:
        """Return ADK's responses for some answers. If one is missing, ask for it again."""
        responses, again = [], []
        for key in answered:
            if (ended := self._guest.end_of(key)) is None:
                return None  # It has been asked again already.
            assert isinstance(ended.wait, Question)
            assert ended.answer is not None
            try:
                responses.append(response_to(self.open_calls[key], ended.wait, ended.answer))
            except LookupError as error:
                logger.error("run %s asks for a sign-in again, as %s", ended.wait.run_id, error)
                again.append(asked_again(ended.wait))
        if again:
            await self._guest.store(self._lane, Report({}), asks=again)
        return None if again else responses

    async def _begin(
        self, answered: Sequence[str], given: types.Content | None, settings: Mapping[str, Any]
    ) -> None:
        self._number += 1
        self.cut_off = {"begins": self._number, "answered": answered, **settings}
        if given is not None:
            self.cut_off = {**self.cut_off, "message": to_json(given)}
        data = Tokens(self._guest, self._session.state).protected(dict(self.cut_off), {})
        await self._guest.store(self._lane, Report(data))
        self._start = len(self._guest.notes)

    async def _make(
        self, program: Program, responses: list[types.Part], answered: Sequence[str]
    ) -> None:
        wrap_adk_methods()
        guest, sessions = self._guest, PassSessions(self.other_sessions)
        notes, before = guest.notes[self._start :], guest.notes[: self._start]
        recorder = Recorder(guest, self._services, self._session, sessions, notes, before)
        sessions.recorder = recorder
        recorder.events_before_guest = len(self._session.events) - len(self.events)
        message = types.Content(role="user", parts=responses) if responses else None
        failure: Exception | None
        try:
            with recorder.inside(recorder.root):
                await program(recorder, message)
        except Exception as error:
            if current_stop_reason() is not None:
                raise
            if (
                answered
                and "WorkflowDataError" in adk_classes(error)
                and not recorder.has_finished_work
            ):
                await self._turn_down(recorder, answered, error)
                return
            self.error, failure = error, await self._forget_failures(recorder, error)
        else:
            await check_not_stopping()
            if (failure := _last_error(recorder)) is None:
                await self._end(recorder, answered)
                return
        raise failure

    async def _end(self, recorder: Recorder, answered: Sequence[str]) -> None:
        still_open = self.open_calls.keys() - set(answered)
        waited_on = {self.open_calls[key]["id"] for key in still_open}
        asks: list[Asked] = []
        calls: dict[str, Mapping[str, str]] = {}
        for asked, call in questions_in(recorder.events):
            if call["id"] not in waited_on:
                waited_on.add(call["id"])
                key = await self._guest.id_for_question(asked.id, taken={*still_open, *calls})
                asks.append(asked._replace(id=key))
                calls[key] = call
        data: dict[str, Any] = {"ends": self._number, "answered": answered, "asked": calls}
        if recorder.is_a_replay:
            data["kept"] = [event.id for event in recorder.events]
        # The last pass of a call stores no end, because the tool's value is in no note. If the call
        # is cut off just here, the pass has to be run again to get that value.
        if calls or still_open or not self._guest.is_in_call:
            await self._store_end(data, recorder, asks)
        self.events += recorder.events
        self._close(answered, calls)

    async def _turn_down(
        self, recorder: Recorder, answered: Sequence[str], error: Exception
    ) -> None:
        """Take back a pass whose answers do not fit, and ask again. It could never succeed."""
        ended = filter(None, map(self._guest.end_of, answered))
        waits = [each.wait for each in ended if isinstance(each.wait, Question)]
        # The error is not logged, as it quotes the answer.
        logger.error("an answer does not fit, so %s is asked again", ", ".join(answered))
        data = {"ends": self._number, "answered": [], "asked": {}, "kept": []}
        await self._store_end(data, recorder, list(map(asked_again, waits)))
        self.error = error

    async def _store_end(self, data: dict[str, Any], recorder: Recorder, asks: list[Asked]) -> None:
        report = Report(data, recorder.changes.the_rest())
        await self._guest.store(self._lane, report, is_history=True, asks=asks)
        self.cut_off = None

    async def _forget_failures(self, recorder: Recorder, error: Exception) -> Exception:
        """Have a resume try again the units that have failed the pass. Return what to raise."""
        notes = [opened(note) for note in self._guest.notes[self._start :]]
        if keys := recorder.failures.to_forget(error, notes):
            await self._guest.store(self._lane, Report({"forgets": keys}))
        if isinstance(error, KeyError) and "temp:" in str(error) and recorder.earlier.entries:
            error.add_note(
                "A resumed run does not have the temp: keys that finished work has set. "
                "Keep this value under a key without that prefix."
            )
        return recorder.failures.told(error)

    def _close(self, answered: Sequence[str], asked: Mapping[str, Mapping[str, str]]) -> None:
        self.open_calls = {k: v for k, v in self.open_calls.items() if k not in answered}
        self.open_calls.update(asked)


def _same_calls(given: types.Content | None, responses: list[types.Part]) -> types.Content | None:
    """Return `given` if it responds to the very same calls, and says more than `responses` do."""

    def ids(parts: Sequence[types.Part]) -> set[str | None]:
        return {part.function_response.id if part.function_response else None for part in parts}

    fits = given and responses and ids(given.parts or ()) == ids(responses)
    return given if given and fits and given.parts != responses else None


def _last_error(recorder: Recorder) -> Exception | None:
    for event in reversed(recorder.events):
        if text_of(event.content) or event.output is not None or event.long_running_tool_ids:
            return None
        if event.error_code and recorder.was_yielded(event):
            return EndedWithAnError(
                f"{event.author} ended with {event.error_code}: resume the run to try again"
            )
    return None
