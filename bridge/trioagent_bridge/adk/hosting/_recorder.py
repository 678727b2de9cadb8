"""This module stores what ADK does in one try at a pass, and gives back what is stored.

It runs on the asyncio loop. Only `report_end` is also called on Trio, while its unit waits.
"""

import asyncio
import contextlib
import contextvars
import math
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from google.adk.agents.invocation_context import InvocationContext
from google.adk.events.event import Event
from google.adk.sessions.base_session_service import BaseSessionService
from google.adk.sessions.session import Session

from trioagent import Note, RunIncompatible, current_stop_reason
from trioagent._sealing import KEY_VARIABLE
from trioagent.engine._guest import Guest, Lane, Report

from .._private_api import reserve_run_id
from ..context._notes import event_from_json, event_to_json
from ..context._services import Services
from ..models._reply import pieces_of
from ._changes import StateChanges
from ._earlier import EarlierPasses, EarlierTries, Entry
from ._failures import Failures
from ._numbering import StoredNumbers
from ._tokens import Tokens
from ._units import Turns, Unit
from ._values import Unstorable, pack, unpack

T = TypeVar("T")

current_unit = contextvars.ContextVar["tuple[Recorder, Unit] | None"](
    "trioagent.unit", default=None
)
_asked_for = contextvars.ContextVar[dict[Unit, int] | None]("asked_for", default=None)


def unit_around(invocation: InvocationContext) -> "tuple[Recorder, Unit] | None":
    """Return the pass and the unit that some of ADK's code is running in, if any."""
    if (found := current_unit.get()) is None:
        return None
    unit = found[1]
    unit.sessions = unit.sessions or invocation.session_service
    return found if unit.sessions is invocation.session_service else None


async def check_not_stopping() -> None:
    """Raise the cancel of a stop, even in code that never waits or that has swallowed it."""
    await asyncio.sleep(0)
    if (reason := current_stop_reason()) is not None:
        raise asyncio.CancelledError(reason)


class Recorder:
    """The record of one try at a pass.

    `notes` are those of the earlier tries, and `session` is as it was before the first of them.
    """

    def __init__(
        self,
        guest: Guest,
        services: Services,
        session: Session,
        sessions: BaseSessionService,
        notes: Sequence[Note] = (),
        earlier_passes: Sequence[Note] = (),
    ) -> None:
        self.guest, self.services = guest, services
        self.session, self.sessions = session, sessions
        self.root = Unit("", services.agent.name if services.agent else "adk", sessions=sessions)
        self.earlier = EarlierTries(notes)
        self.earlier_passes = EarlierPasses(earlier_passes)
        self.changes = StateChanges(
            session.state, self.earlier.entries, Tokens(guest, session.state)
        )
        self.turns = Turns(self.earlier.turns, self.earlier.highest_turn)
        self.numbers = StoredNumbers.read(entry.data for entry in self.earlier.entries)
        self.failures = Failures()
        # Whether a unit has ended in this pass with anything but an error.
        self.has_finished_work = any("error" not in e.data for e in self.earlier.ends.values())
        # The events that this try has put in the session, and the ids of those that it has stored.
        self.events: list[Event] = []
        self.new_ids: set[str] = set()
        # How many of the session's events are from before its host began.
        self.events_before_guest = 0
        # The `seq` of the user's message that ADK is about to put in the session as its own event.
        self.message_to_replace: int | None = None
        # Whether ADK's models are to stream although its own code has not asked for that.
        self.shows_replies = True
        # The places for sync tools and nodes, if the run's config limits those.
        self.pool: asyncio.Semaphore | None = None

        self._units_of_events: dict[str, Unit] = {}
        self._units_of_nodes: dict[str, Unit] = {}
        self._waits: dict[str, None] = {}
        self._is_leaving = False
        self._changed = asyncio.Event()
        self._stored_ids = set(self.earlier.events)

    @property
    def is_a_replay(self) -> bool:
        return bool(self._stored_ids - self.new_ids)

    # Units.

    @contextlib.contextmanager
    def unit(self, parent: Unit, name: str, author: str | None = None) -> Iterator[Unit]:
        """Count a new unit as under way."""
        unit = Unit(parent.next_key(name), author or parent.author, parent, parent.sessions)
        unit.trail = parent.trail
        parent.children.add(unit)
        failures_before = len(self.failures)
        if (asked := _asked_for.get()) is not None:
            # The count is used only once, because a retry does follow the error of the try before
            # it.
            failures_before = asked.pop(parent, failures_before)
        try:
            yield unit
        except Exception:
            failures_before = 0
            raise
        finally:
            self.failures.note_work_after(failures_before)
            parent.children.remove(unit)
            self._changed.set()

    @contextlib.contextmanager
    def asking_for_a_unit(self, parent: Unit, failures_before: int) -> Iterator[None]:
        """Have the unit that begins in this block follow only the first `failures_before` errors.

        The unit may have to wait for the store before it begins. The code that has asked for it
        cannot have seen an error that was raised during that wait.
        """
        token = _asked_for.set({parent: failures_before})
        try:
            yield
        finally:
            _asked_for.reset(token)

    @contextlib.contextmanager
    def inside(self, unit: Unit) -> Iterator[None]:
        """Have the ADK code in this block, and the tasks that it starts, belong to a unit."""
        token = current_unit.set((self, unit))
        try:
            yield
        finally:
            current_unit.reset(token)

    async def next_of(self, unit: Unit, items: AsyncGenerator[T, None]) -> T | None:
        """Return the next item of a unit's own generator, or None at its end."""
        with self.inside(unit):
            item = await anext(items, None)
        if isinstance(item, Event):
            self._units_of_events.setdefault(item.id, unit)
        return item

    def note_node(self, path: str, unit: Unit) -> None:
        self._units_of_nodes[path] = unit

    async def catch_up(self, unit: Unit) -> None:
        """If a unit is about to go further than it has before, wait for all the stored outcomes.

        Its code would otherwise see the state without the changes of other branches that have
        finished, and write over those.
        """
        if not self.earlier.has_more_of(unit.key):
            await self.turns.wait_for_a_cancel(unit)
            await self.turns.catch_up(unit)

    async def may_begin(self, unit: Unit) -> None:
        """Return unless the run is stopping, or is to be handed over before more begins."""
        await self.catch_up(unit)
        await check_not_stopping()
        if self._is_leaving or self.guest.winding_down:
            await self.park(unit)

    async def park(self, unit: Unit, waits: Sequence[str] = ()) -> NoReturn:
        """Hold a unit until its host is unwound, which happens once no other unit is at work.

        The host then rests on `waits`, or is handed over if the run is winding down.
        """
        unit.is_parked = True
        self._waits |= dict.fromkeys(waits)
        self._changed.set()
        while True:
            if self.root.is_idle and not self._is_leaving:
                self._is_leaving = True
                winds_down = self.guest.winding_down
                await (self.guest.hand_over() if winds_down else self.guest.rest([*self._waits]))
            self._changed.clear()
            with unit.kept_waiting(only_if_idle=True):
                await self._changed.wait()

    # What units have come to.

    def stored_end(self, unit: Unit) -> Entry | None:
        """Return the note of a unit that has ended in an earlier try."""
        return self.earlier.ends.get(unit.key)

    def report_end(self, unit: Unit, delta: Mapping[str, Any], **fields: Any) -> Report:
        """Return the note that ends a unit, with the changes that it has made."""
        stored = {key: value for key, value in delta.items() if not key.startswith("temp:")}
        if "error" not in fields:
            self.has_finished_work = True
        if not self.earlier.has_anything_of(unit.key):
            self.changes.note_new_work(delta)
        fields = self.failures.without_keys(fields)
        data = {"done": unit.key, "turn": self.turns.number_for(unit), **fields}
        data |= {"state": pack(stored)} if stored else {}
        # A change in place is in no event, and is known to be this unit's only if it is alone.
        if unit.is_alone and (in_place := self.changes.made_in_place(but=delta)):
            data["in_place"], delta = pack(in_place), {**in_place, **delta}
        # A value that cannot be stored fails the event that sets it, and must not cost the note.
        return self.changes.report(data, delta, is_strict=False)

    async def store_end(self, unit: Unit, delta: Mapping[str, Any], **fields: Any) -> int:
        """Store that a unit has ended, and return its turn. A stop does not cut this short."""
        report = self.report_end(unit, delta, **fields)
        turn: int = report.data["turn"]
        self.turns.line_up(turn)
        try:
            await self.guest.store(unit.lane, report)
        except BaseException:
            self.turns.drop(turn)
            raise
        return turn

    @contextlib.asynccontextmanager
    async def giving(self, unit: Unit, data: Mapping[str, Any]) -> AsyncIterator[None]:
        """Wait for the turn of the outcome in `data`, and hold that turn for this block.

        If the unit has finished in an earlier try, its remaining notes are given back as the block
        ends.
        """
        async with self.turns.taking(unit, data.get("turn", 0)):
            try:
                yield
            finally:
                if self.stored_end(unit):
                    self.give_back_inside(unit, with_its_events=False)
                    self.earlier.note_given(unit.key)

    def give_back_inside(
        self, unit: Unit, *, before: str | None = None, with_its_events: bool = True
    ) -> None:
        """Apply to the session the stored events and changes from under a finished unit.

        With `before`, stop at the event with that id. Without `with_its_events`, skip the unit's
        own events.
        """
        context = next((each.context for each in unit.lineage if each.context), None)
        for entry in self.earlier.take_inside(unit.key, before=before):
            data = entry.data
            if "done" in data:
                for field in "in_place", "state":
                    # A value with no JSON form never reached the stored state either, so it is
                    # skipped.
                    with contextlib.suppress(Unstorable):
                        self.changes.apply(unpack(data.get(field, {})), entry.place)
            elif "runs" in data:
                if "/" in data["runs"]:  # The others have a number that ADK does not know of.
                    reserve_run_id(context, data["runs"])
            elif entry.event_id in self.earlier.events and (
                with_its_events or entry.unit != unit.key
            ):
                self.earlier.take_event(data["event"])
                event = event_from_json(data["event"])
                self._place(event, event.actions.state_delta, entry.place)

    async def restored(self, unit: Unit, data: Mapping[str, Any], field: str) -> Any:
        """Return a stored value of a unit, or fail the run if that cannot be had."""
        try:
            if "sealed" not in data:
                return unpack(data.get(field))
            problem = f"holds a credential: resume with the {KEY_VARIABLE} that it was stored under"
        except Unstorable as error:
            problem = f"is a {error}, which has no JSON form: abort the run, and have it give data"
        name = unit.key.rpartition("/")[2].rpartition("#")[0]
        text = f"{name} has finished and is not run again, but what it gave {problem}"
        return await self.guest.fail(RunIncompatible(text))

    # Events.

    async def take(self, event: Event) -> None:
        """Put an event in the session, and store it unless an earlier try has."""
        if current_stop_reason() is not None:
            await asyncio.sleep(0)
            return  # ADK seals what a cancel has cut off, and only an Abort may do that here.
        delta = dict(event.actions.state_delta)
        data = self.failures.without_keys(event_to_json(event))
        if (entry := self.earlier.take_event(data)) is not None:
            stored = event_from_json(entry.data["event"])
            if unit := self._units_of_events.get(event.id):
                self._units_of_events[stored.id] = unit
            event.id, event.timestamp = stored.id, stored.timestamp
        else:
            if event.id in self._stored_ids:  # It has been given twice.
                event.id = data["id"] = Event.new_id()
            await self._store(event, data, delta)
        self._place(event, delta, entry.place if entry else math.inf)

    async def show(self, event: Event) -> None:
        """Show readers the text of a partial event."""
        for piece in pieces_of(event):
            await self.guest.show(self._lane_of(event), piece)

    def is_stored(self, event: Event) -> bool:
        return event.id in self._stored_ids

    def was_shown_before(self, event: Event) -> bool:
        return event.id in self._stored_ids and event.id not in self.new_ids

    def was_yielded(self, event: Event) -> bool:
        """Return whether a node or an agent has yielded an event, as opposed to ADK's runner."""
        return event.id in self._units_of_events

    def stored_event(self, event_id: str) -> Event | None:
        entry = self.earlier.events.get(event_id)
        return entry and event_from_json(entry.data["event"])

    def _place(self, event: Event, delta: Mapping[str, Any], place: float) -> None:
        self.changes.apply(delta, place)
        event.actions.state_delta = {k: v for k, v in delta.items() if not k.startswith("temp:")}
        self.session.events.append(event)
        self.events.append(event)
        if event.author == "user":
            self.message_to_replace = None

    async def _store(self, event: Event, data: dict[str, Any], delta: Mapping[str, Any]) -> None:
        lane, is_said = self._lane_of(event), event.author != "user"
        entry: dict[str, Any] = {"event": data, "unit": lane.name}
        if not is_said and self.message_to_replace is not None:
            entry["stands_for"] = self.message_to_replace
        self.earlier.note_new_event(lane.name)
        if lane.name and not self.earlier.has_anything_of(lane.name):
            self.changes.note_new_work(delta)
        await self.guest.store(
            lane,
            self.changes.report(entry, delta),
            is_history=True,
            says=list(pieces_of(event)) if is_said else (),
        )
        self._stored_ids.add(event.id)
        self.new_ids.add(event.id)

    def _lane_of(self, event: Event) -> Lane:
        unit = self._units_of_events.get(event.id) or self._units_of_nodes.get(event.node_info.path)
        return Lane((unit or self.root).key, event.author or self.root.author)
