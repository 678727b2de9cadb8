"""This module has the tree of the units under way in one pass, and the order of their ends.

A unit's key is its parent's, its name, and how many of that name the parent has begun. So the same
code finds the same keys each time that it is run. A node's name has ADK's number for that run of
it, which `_numbering.py` keeps the same.
"""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator

import attrs
from google.adk.agents.context import Context
from google.adk.models.llm_response import LlmResponse

from trioagent.engine._guest import Lane

from ._timers import Timer

# An outcome waits this long for one that came before it in an earlier try. After that it takes it
# that the other will not be asked for.
_SECONDS_FOR_AN_EARLIER_END = 2.0


@attrs.define(eq=False, repr=False)
class Unit:
    """One node, agent, reply, call or run of code. `author` names the agent that is at work."""

    key: str
    author: str
    parent: "Unit | None" = None
    # The session service that tells the ADK code of this pass from that of a runner inside a tool.
    # Under an `AgentTool` it is None, until the runner that ADK makes for that has shown its own.
    sessions: object = None
    # For a node, ADK's context of it, and what holds it to its `timeout`.
    context: Context | None = None
    timer: Timer | None = None
    # Whether the user's own code is between the units under it, and not only ADK's.
    runs_own_code: bool = False
    # The ids of the calls and the digests of the inputs that have led to it. ADK's path for a node
    # has neither, so this tells apart two runs with the same path.
    trail: str = ""
    # If the code around it cancelled it in an earlier try, the loop's time at which that cancel is
    # expected again.
    cancel_is_due: float = 0
    # Whether it can go on only in a later pass through its host.
    is_parked: bool = False
    # For a reply, what its model has yielded, as that was before any callback could replace it.
    model_responses: list[LlmResponse] = attrs.Factory(list)
    children: set["Unit"] = attrs.Factory(set)
    _begun: collections.Counter[str] = attrs.Factory(collections.Counter)

    @property
    def lane(self) -> Lane:
        return Lane(self.key, self.author)

    @property
    def is_idle(self) -> bool:
        """Whether nothing at or under it is at work."""
        return self.is_parked or (bool(self.children) and all(c.is_idle for c in self.children))

    @property
    def is_alone(self) -> bool:
        """Whether no other unit is under way, but those around it."""
        return self.parent is None or (len(self.parent.children) == 1 and self.parent.is_alone)

    @property
    def is_under_way(self) -> bool:
        return self.parent is None or (self in self.parent.children and self.parent.is_under_way)

    @property
    def lineage(self) -> Iterator["Unit"]:
        """It, and then the units around it."""
        yield self
        if self.parent is not None:
            yield from self.parent.lineage

    def next_key(self, name: str) -> str:
        self._begun[name] += 1
        return f"{self.key}/{name}#{self._begun[name]}"

    @contextlib.contextmanager
    def kept_waiting(self, *, only_if_idle: bool = False) -> Iterator[None]:
        """Pause the timers of this unit and of the nodes around it, while we keep it waiting.

        With `only_if_idle`, a node's timer keeps running if other work is under way in that node.
        """
        with contextlib.ExitStack() as stack:
            for unit in self.lineage:
                if unit.timer is not None and (unit.is_idle or not only_if_idle):
                    stack.enter_context(unit.timer.paused())
            yield


def is_at_or_under(key: str, outer: str) -> bool:
    return f"{key}/".startswith(f"{outer}/")


def keys_around(key: str) -> Iterable[str]:
    """Yield the keys of a unit's ancestors, from the outermost on."""
    return (key[:at] for at, char in enumerate(key) if char == "/" and at)


class Turns:
    """The order in which units give their outcomes to the code around them.

    Branches race, and which one ends first can decide what follows. So each outcome has a number,
    which is stored with it, and is given only after those with lower numbers.
    """

    def __init__(self, stored: Iterable[int], highest: int) -> None:
        self._waiting = {number: asyncio.Event() for number in sorted(stored)}
        self._numbers, self._given = itertools.count(highest + 1), 0
        self._kept: dict[Unit, int] = {}
        self._stored, self._caught_up = set(self._waiting), asyncio.Event()
        self._holds = 0
        self._call_next()

    @property
    def has_caught_up(self) -> bool:
        """Whether all the outcomes that earlier tries have stored have been given."""
        return self._caught_up.is_set()

    async def catch_up(self, unit: Unit) -> None:
        """Wait until all stored outcomes are given, or the rest seem not to be asked for."""
        if not await self._wait(unit, self._caught_up):
            self._caught_up.set()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep all outcomes waiting for their turns, however long this block takes.

        Use it around a wait that we impose, because that wait may be why an earlier outcome is
        late.
        """
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            self._given += 1

    async def wait_for_a_cancel(self, unit: Unit) -> None:
        """Keep a unit from doing more for as long as a cancel is due to it or to one around it."""
        due = max(each.cancel_is_due for each in unit.lineage)
        seconds = due + _SECONDS_FOR_AN_EARLIER_END - asyncio.get_running_loop().time()
        if due and seconds > 0:
            with self.held(), unit.kept_waiting():
                await asyncio.sleep(seconds)

    def number_for(self, unit: Unit) -> int:
        """Return the number of a unit's outcome. It is safe in any thread."""
        kept = self._kept.get(unit)
        return kept if kept is not None and kept in self._waiting else next(self._numbers)

    @contextlib.contextmanager
    def kept_for(self, unit: Unit) -> Iterator[None]:
        """Reserve a turn for a unit that is only beginning, so that later outcomes wait for it.

        They stop waiting after `_SECONDS_FOR_AN_EARLIER_END`.
        """
        self.line_up(self._kept.setdefault(unit, next(self._numbers)))
        try:
            yield
        finally:
            self.drop(self._kept.pop(unit))

    def line_up(self, number: int) -> None:
        self._waiting.setdefault(number, asyncio.Event())
        self._call_next()

    def drop(self, number: int) -> None:
        if self._waiting.pop(number, None) is not None:
            self._given += 1
            self._stored.discard(number)
            self._call_next()

    @contextlib.asynccontextmanager
    async def taking(self, unit: Unit, number: int) -> AsyncIterator[None]:
        """Wait for the turn of a unit's outcome, and keep it until the block is left."""
        self.line_up(number)
        try:
            if not await self._wait(unit, self._waiting[number]):
                self._pass_over_before(number)
            yield
        finally:
            self.drop(number)

    async def take(self, unit: Unit, number: int) -> None:
        """Wait for the turn of a unit's outcome, and then let the next outcome have its turn."""
        async with self.taking(unit, number):
            pass

    async def _wait(self, unit: Unit, event: asyncio.Event) -> bool:
        """Wait for an event for as long as outcomes are being given. Return whether it has come."""
        while not event.is_set():
            given = self._given
            with unit.kept_waiting(), contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_FOR_AN_EARLIER_END):
                    await event.wait()
            if self._given == given and not self._holds:
                break
        return event.is_set()

    def _pass_over_before(self, number: int) -> None:
        for earlier in list(itertools.takewhile(lambda each: each != number, self._waiting)):
            self._waiting[earlier].set()
            self.drop(earlier)

    def _call_next(self) -> None:
        if not self._stored:
            self._caught_up.set()
        if (first := next(iter(self._waiting.values()), None)) is not None:
            first.set()
