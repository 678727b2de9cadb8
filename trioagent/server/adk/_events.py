"""This module translates our events and sessions into ADK's JSON. It does no I/O."""

import collections
import itertools
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence

import attrs

from ... import (
    AgentEnded,
    AgentStarted,
    Answer,
    Event,
    ModelMessage,
    Question,
    ReasoningDelta,
    RunEnded,
    Session,
    TextDelta,
    ToolReport,
    ToolResult,
    UserMessage,
)
from ._guests import GuestEvents, as_kept, is_in_main_lane, is_told_by_notes
from ._parts import (
    SIGN_IN,
    Json,
    answer_part,
    confirmation_of,
    id_of,
    is_awaited,
    model_parts,
    question_part,
    response_part,
    result_part,
    user_part,
)
from ._replies import about_reply

_CHANGES = (UserMessage, ModelMessage, ToolResult, ToolReport, AgentStarted, AgentEnded, RunEnded)
_UNCONFIRMED = {"error": "This tool call requires confirmation, please approve or reject."}


@attrs.define
class _Branch:
    """What a `Translator` remembers about one branch of a run."""

    replies: int = 0
    # The latest model message, and the place of each of its calls.
    said: Json = attrs.Factory(dict)
    calls: dict[str, int] = attrs.Factory(dict)
    # An answer is held back until its step ends, because ADK puts the step's state change in the
    # same event.
    held: bool = False
    running: set[str] = attrs.Factory(set)
    outcomes: list[ToolResult | Question] = attrs.Factory(list)


class Translator:
    """A converter that takes one run's events in order, and gives ADK's as each is complete.

    ADK marks a long-running call in the event that makes the call. But here that is known only once
    the tool has run. So the event is then given a second time, with the same id and with the mark.
    """

    def __init__(self) -> None:
        self._branches = collections.defaultdict[str, _Branch](_Branch)
        self._questions: dict[str, Question] = {}
        self._supplied: set[str] = set()
        self._in_background = False
        self._has_appended_events = False
        self.guests = GuestEvents()

    def take(self, event: Event) -> list[Json]:
        if is_told_by_notes(event):
            return self._inner(event)
        branch = self._branches[event.branch]
        if branch.held and isinstance(event, AgentEnded | RunEnded):
            branch.said = {**branch.said, "actions": _actions([event], branch.said["actions"])}
            return [*self._release(branch), *(self.rest() if isinstance(event, RunEnded) else ())]
        return [*self._release(branch), *self._translate(event, branch)]

    def rest(self) -> list[Json]:
        """Give all that is held back."""
        branches = self._branches.values()
        return [each for b in branches for each in (*self._release(b), *self._round(b))]

    def _inner(self, event: Event) -> list[Json]:
        if isinstance(event, TextDelta | ReasoningDelta):
            # The main lane's deltas only put the guest's last output into words. They are left out,
            # because no whole message would follow them.
            is_shown = not is_in_main_lane(event)
            return list(self._translate(event, self._branches[event.branch])) if is_shown else []
        if isinstance(event, Question) and event.id not in self.guests.call_ids:
            # The sign-in of a converted call has no event of ADK's.
            self._questions[event.id] = event
            asks = to_event(event, "asks", [question_part(event)], "model")
            return [{**asks, "longRunningToolIds": [event.id]}]
        if isinstance(event, Answer) and event.id not in self.guests.call_ids:
            return [to_event(event, "", [answer_part(self._questions[event.id], event)], "user")]
        if isinstance(event, ModelMessage) and event.branch in self._branches:
            self._branches[event.branch].replies += 1
        return list(self.guests.take(event))

    def _translate(self, event: Event, branch: _Branch) -> Iterator[Json]:
        match event:
            case TextDelta() | ReasoningDelta():
                thought = {"thought": True} if isinstance(event, ReasoningDelta) else {}
                parts = [{"text": event.text, **thought}]
                yield {
                    **to_event(event, f"reply {branch.replies}", parts, "model"),
                    "partial": True,
                }
            case UserMessage():
                yield to_event(event, "", map(user_part, event.parts), "user", [event])
            case ModelMessage(interrupted=True, parts=()):
                # This request has led to no reply. Only its cost is given, which a client may want.
                yield from self._round(branch)
                if about := about_reply(event):
                    yield to_event(event, "") | about | {"interrupted": True}
            case ModelMessage():
                yield from self._round(branch)
                yield from self._reply(event, branch)
            case Question() if is_awaited(event):
                # A nested run's question comes up again whenever its call has rested.
                if event.id not in self._questions:
                    asks = to_event(event, "asks", [question_part(event)], "model")
                    yield {**asks, "longRunningToolIds": [event.id]}
                self._questions[event.id] = event
            case ToolResult() | Question():
                call_id = event.call_id
                if isinstance(event, Question):
                    self._questions[call_id], call_id = event, event.under or call_id
                branch.running.discard(call_id)
                branch.outcomes.append(event)
                if not branch.running:
                    yield from self._round(branch)
            case Answer():
                question = self._questions[event.id]
                if (call_id := question.under or event.call_id) in branch.calls:
                    branch.running.add(call_id)
                if question.kind == "result":
                    self._supplied.add(event.call_id)
                yield to_event(event, "", [answer_part(question, event)], "user")
            case AgentStarted(author="user"):
                self._has_appended_events = True
            case AgentEnded(author="user") if self._has_appended_events:
                pass  # The events that an `AdkRunner` has appended have this change of the state.
            case _:
                if isinstance(event, RunEnded):
                    yield from self.rest()
                    if event.status == "aborted":
                        seals = self.guests.seals(event)
                        yield from (seal | {"actions": _actions([])} for seal in seals)
                if _only_sets_state(event) or _actions([event]) != _actions([]):
                    yield to_event(event, "", changes=[event])

    def _reply(self, message: ModelMessage, branch: _Branch) -> Iterator[Json]:
        parts = model_parts(message.parts)
        said = to_event(message, f"reply {branch.replies}", parts, "model", [message])
        said |= about_reply(message)
        if message.interrupted:
            said["interrupted"] = True
        if message.calls:
            said["longRunningToolIds"] = []
        self._in_background |= any(call.kind == "background" for call in message.calls)
        branch.replies += 1
        branch.said = said
        branch.calls = {call.id: place for place, call in enumerate(message.calls)}
        branch.running = set(branch.calls)
        branch.held = not (message.calls or self._in_background)
        if not branch.held:
            yield said

    def _release(self, branch: _Branch) -> list[Json]:
        held, branch.held = branch.held, False
        return [branch.said] if held else []

    def _round(self, branch: _Branch) -> Iterator[Json]:
        """Give the questions of a model message's calls, and then their responses as one event."""
        places = branch.calls
        outcomes = sorted(branch.outcomes, key=lambda each: places.get(each.call_id, len(places)))
        branch.outcomes = []
        questions = [each for each in outcomes if isinstance(each, Question)]
        own = {q.call_id for q in questions if q.call_id in places and not confirmation_of(q)}
        if own:
            ids = {*branch.said["longRunningToolIds"], *own}
            branch.said = {**branch.said, "longRunningToolIds": sorted(ids, key=places.__getitem__)}
            yield branch.said
        if asked := [question for question in questions if question.call_id not in own]:
            event = to_event(asked[0], "asks", map(question_part, asked), "model")
            yield {**event, "longRunningToolIds": list(map(id_of, asked))}
        if shown := [(each, part) for each in outcomes if (part := self._response(each))]:
            results = [each for each, _ in shown if isinstance(each, ToolResult)]
            event = to_event(shown[-1][0], "", [part for _, part in shown], "user", results)
            for question in questions:
                if confirmation := confirmation_of(question):
                    event["actions"]["requestedToolConfirmations"][question.call_id] = confirmation
                    event["actions"]["skipSummarization"] = True
            yield event

    def _response(self, outcome: ToolResult | Question) -> Json | None:
        if isinstance(outcome, Question):
            if outcome.tool == SIGN_IN:  # Its details are the request, and no interim result.
                return None
            value = _UNCONFIRMED if confirmation_of(outcome) else outcome.details
            return None if value is None else response_part(outcome.call_id, outcome.tool, value)
        news = outcome.error_code or outcome.from_hook or _actions([outcome]) != _actions([])
        return result_part(outcome) if news or outcome.call_id not in self._supplied else None


def to_event(
    event: Event,
    name: str,
    parts: Iterable[Json] | None = None,
    role: str = "model",
    changes: Sequence[Event] = (),
) -> Json:
    """Return an ADK event, whose id is the same whenever the run is read.

    The deltas of a reply have the same id as the reply.
    """
    place = name if name.startswith("reply") else f"{name} {event.seq}"
    json: Json = {} if parts is None else {"content": {"parts": list(parts), "role": role}}
    if (branch := event.branch.partition("//")[0]) and event.author != "user":
        json["branch"] = ".".join(branch.split("/")[1:])
    return json | {
        "id": str(uuid.uuid5(uuid.NAMESPACE_OID, f"{event.run_id} {event.branch} {place}")),
        "invocationId": event.run_id,
        "author": event.author,
        "actions": _actions(changes),
        "timestamp": event.timestamp or time.time(),
    }


def latest_of_each(events: Iterable[Json]) -> list[Json]:
    return list({event["id"]: event for event in events}.values())


def to_session(session: Session, updated: float) -> Json:
    runs = itertools.groupby(session.events, lambda event: event.run_id)
    events: list[Json] = []
    for number, (_, run) in enumerate(runs):
        translator, stored = Translator(), as_kept(list(run))
        # ADK has no event for the making of a session, so a first run that only did that is left
        # out.
        if number or not _only_sets_state(stored[0]):
            events += [each for event in stored for each in translator.take(event)]
            events += translator.rest()
    return {
        "id": session.id,
        "appName": session.app,
        "userId": session.user,
        "state": session.state,
        "events": latest_of_each(events),
        "lastUpdateTime": updated,
    }


def _only_sets_state(event: Event) -> bool:
    return isinstance(event, AgentEnded) and event.author == "user"


def _actions(events: Iterable[Event], before: Json | None = None) -> Json:
    names = "stateDelta", "artifactDelta", "requestedAuthConfigs", "requestedToolConfirmations"
    actions: Json = dict(before or {name: {} for name in names})
    delta = actions["stateDelta"] = dict(actions["stateDelta"])
    saved = actions["artifactDelta"] = dict(actions["artifactDelta"])
    for event in events:
        if not isinstance(event, _CHANGES):
            continue
        delta |= {**event.state_delta, **dict.fromkeys(event.removed_keys)}
        saved |= event.actions.artifacts
        if isinstance(event, AgentEnded):  # Its other actions repeat those of its calls.
            continue
        asked = {
            "transferToAgent": event.actions.transfer,
            "skipSummarization": event.actions.ends_turn,
            "escalate": event.actions.ends_loop,
        }
        actions |= {name: value for name, value in asked.items() if value}
    return actions
