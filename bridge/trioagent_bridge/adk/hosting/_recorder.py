"""This module keeps the books of one pass: it stores what ADK does, and gives back what is stored.

All of this code runs on the asyncio loop.
"""

import asyncio
import collections
import contextlib
import contextvars
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from google.adk.agents.invocation_context import InvocationContext
from google.adk.events.event import Event
from google.adk.sessions.base_session_service import BaseSessionService
from google.adk.sessions.session import Session

from trioagent import Note, RunIncompatible, current_stop_reason
from trioagent._sealing import KEY_VARIABLE
from trioagent.engine._guest import Guest, Lane, Report

from ..context._notes import event_from_json, event_to_json, opened
from ..context._services import Services
from ..models._reply import pieces_of
from ._changes import StateChanges
from ._units import Turns, Unit, is_at_or_under, keys_around
from ._values import Unstorable, pack, unpack

T = TypeVar("T")

current_unit = contextvars.ContextVar["tuple[Recorder, Unit] | None"](
    "trioagent.unit", default=None
)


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
    """One pass. `notes` are those of earlier tries at it, and `session` is as it was before them.

    `quiet_nodes` are those that have ended in earlier passes with nothing for ADK to know them by.
    """

    def __init__(
        self,
        guest: Guest,
        services: Services,
        session: Session,
        sessions: BaseSessionService,
        notes: Sequence[Note],
        quiet_nodes: frozenset[str],
    ) -> None:
        self.guest, self.services = guest, services
        self.session, self.sessions = session, sessions
        self.root = Unit("", services.agent.name if services.agent else "adk", sessions=sessions)
        self.quiet_nodes = quiet_nodes
        # The events that this try has put in the session, and the ids of those that it has stored.
        self.events: list[Event] = []
        self.new_ids: set[str] = set()
        # How many of the session's events are from before its host began.
        self.events_before_guest = 0
        # The `seq` of the user's message that ADK is about to put in the session as its own event.
        self.message_to_replace: int | None = None
        # Whether ADK's models are to stream although its own code has not asked for that.
        self.shows_replies = True
        # The errors that units have raised, each with its unit, and with what to raise for it.
        self.failures: list[tuple[str, Exception, Exception]] = []

        self._units_of_events: dict[str, Unit] = {}
        self._units_of_nodes: dict[str, Unit] = {}
        self._waits: dict[str, None] = {}
        self._is_leaving = False
        self._changed = asyncio.Event()
        self._read(notes)

    def _read(self, notes: Sequence[Note]) -> None:
        entries = [(note, opened(note)) for note in notes]
        self.changes = StateChanges(self.session.state, [data for _, data in entries])
        self._done: dict[str, tuple[Note, Mapping[str, Any]]] = {}
        # The events of earlier tries that this one has yet to come to, by id and by what they say.
        self._unplaced: dict[str, Mapping[str, Any]] = {}
        self._alike = collections.defaultdict[str, list[str]](list)
        for note, data in entries:
            if "done" in data:
                self._done[data["done"]] = note, data
            elif "event" in data:
                self._unplaced[data["event"]["id"]] = data
                self._alike[_what_it_says(data["event"])].append(data["event"]["id"])
            for key in data.get("forgets", ()):
                self._done.pop(key, None)
        self._stored_ids = set(self._unplaced)
        self._has_finished_work = any("error" not in data for _, data in self._done.values())
        keys = [*self._done, *(data["unit"] for data in self._unplaced.values())]
        self._keys_with_work = {outer for key in keys for outer in keys_around(f"{key}/")}
        outermost = [
            data["turn"]
            for key, (_, data) in self._done.items()
            if not any(outer in self._done for outer in keys_around(key))
        ]
        self.turns = Turns(outermost, max((d.get("turn", 0) for _, d in entries), default=0))

    @property
    def is_a_replay(self) -> bool:
        return bool(self._stored_ids - self.new_ids)

    @property
    def has_finished_work(self) -> bool:
        """Whether a unit has ended in this pass with anything but an error."""
        return self._has_finished_work

    # Units.

    @contextlib.contextmanager
    def unit(self, parent: Unit, name: str, author: str | None = None) -> Iterator[Unit]:
        """Count a new unit as under way."""
        unit = Unit(parent.next_key(name), author or parent.author, parent, parent.sessions)
        parent.children.add(unit)
        try:
            yield unit
        finally:
            parent.children.remove(unit)
            self._changed.set()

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

    def pass_over_failed_tries(self, parent: Unit, name: str) -> None:
        """Go straight to the last try at a node that ADK has retried."""
        keys = [parent.key_of(name, parent.begun(name) + more) for more in range(1, 100)]
        last = max((at for at, key in enumerate(keys) if key in self._keys_with_work), default=0)
        for _ in range(last):
            self.place_events_of(key := parent.next_key(name))
            for each in [d for k, (_, d) in self._done.items() if is_at_or_under(k, key)]:
                self.turns.drop(each["turn"])

    async def may_begin(self, unit: Unit) -> None:
        """Return unless the run is stopping, or is to be handed over before more begins."""
        await check_not_stopping()
        if self._is_leaving or self.guest.winding_down:
            await self.park(unit)

    async def park(self, unit: Unit, waits: Sequence[str] = ()) -> NoReturn:
        """Stay until the host is unwound, which it is as soon as no other unit is at work."""
        unit.is_parked = True
        self._waits |= dict.fromkeys(waits)
        self._changed.set()
        while True:
            if self.root.is_idle and not self._is_leaving:
                self._is_leaving = True
                winds_down = self.guest.winding_down
                await (self.guest.hand_over() if winds_down else self.guest.rest([*self._waits]))
            self._changed.clear()
            await self._changed.wait()

    # What units have come to.

    def stored_end(self, unit: Unit) -> tuple[Note, Mapping[str, Any]] | None:
        """Return the note of a unit that has ended in an earlier try, with its data."""
        return self._done.get(unit.key)

    def report_end(self, unit: Unit, delta: Mapping[str, Any], **fields: Any) -> Report:
        """Return the note that ends a unit, with the changes that it has made."""
        stored = {key: value for key, value in delta.items() if not key.startswith("temp:")}
        if "error" not in fields:
            self._has_finished_work = True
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
        """Wait for the turn of a unit's outcome, which `data` tells of, and keep it for a block."""
        async with self.turns.taking(data.get("turn", 0)):
            yield
            if "in_place" in data and unit.key in self._done:
                self.changes.apply(await self.restored(unit, data, "in_place"))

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

    def note_failure(self, unit: Unit, error: Exception, told: Exception | None = None) -> None:
        self.failures.append((unit.key, error, told or error))

    # Events.

    async def take(self, event: Event) -> None:
        """Put an event in the session, and store it unless an earlier try has."""
        if current_stop_reason() is not None:
            await asyncio.sleep(0)
            return  # ADK seals what a cancel has cut off, and only an Abort may do that here.
        delta, data = dict(event.actions.state_delta), self._to_json(event)
        alike = (key for key in self._alike.get(_what_it_says(data), ()) if key in self._unplaced)
        if (key := event.id if event.id in self._unplaced else next(alike, None)) is not None:
            stored = event_from_json(self._unplaced.pop(key)["event"])
            event.id, event.timestamp = stored.id, stored.timestamp
            self._units_of_events.setdefault(event.id, self.root)
        else:
            if event.id in self._stored_ids:  # It has been given twice.
                event.id = data["id"] = Event.new_id()
            await self._store(event, data, delta)
        self._place(event, delta)

    async def show(self, event: Event) -> None:
        """Show readers the text of a partial event."""
        for piece in pieces_of(event):
            await self.guest.show(self._lane_of(event), piece)

    def is_stored(self, event: Event) -> bool:
        return event.id in self._stored_ids

    def was_shown_before(self, event: Event) -> bool:
        return event.id in self._stored_ids and event.id not in self.new_ids

    def was_yielded(self, event: Event) -> bool:
        """Return whether a node or an agent has made it, and not the code that runs those."""
        return event.id in self._units_of_events

    def stored_event(self, event_id: str) -> Event | None:
        data = self._unplaced.get(event_id)
        return None if data is None else event_from_json(data["event"])

    def place_events_of(
        self, key: str, *, before: str | None = None, with_its_own: bool = True
    ) -> None:
        """Put in the session the stored events of a unit that is not run, up to the id `before`."""
        if before is not None and before not in self._unplaced:
            return
        for event_id, data in list(self._unplaced.items()):
            if event_id == before:
                return
            if is_at_or_under(data["unit"], key) and (with_its_own or data["unit"] != key):
                event = event_from_json(self._unplaced.pop(event_id)["event"])
                self._place(event, event.actions.state_delta)

    def _place(self, event: Event, delta: Mapping[str, Any]) -> None:
        self.changes.apply(delta)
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
        await self.guest.store(
            lane,
            self.changes.report(entry, delta),
            is_history=True,
            says=list(pieces_of(event)) if is_said else (),
        )
        self._stored_ids.add(event.id)
        self.new_ids.add(event.id)

    def _to_json(self, event: Event) -> dict[str, Any]:
        data = event_to_json(event)
        for _, error, told in self.failures if event.error_message else ():
            if told is not error and event.error_message == str(error):
                data["errorMessage"] = str(told)  # A model's own error may show its key.
        return data

    def _lane_of(self, event: Event) -> Lane:
        unit = self._units_of_events.get(event.id) or self._units_of_nodes.get(event.node_info.path)
        return Lane((unit or self.root).key, event.author or self.root.author)


def _what_it_says(event: Mapping[str, Any]) -> str:
    """Return all of an event's JSON that is the same when the same code makes it again."""
    return json.dumps({k: v for k, v in event.items() if k not in ("id", "timestamp")})
