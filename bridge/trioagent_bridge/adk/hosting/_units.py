"""This module has the tree of the units under way in one pass, and the order of their ends.

A unit's key is its parent's, its name, and how many of that name the parent has begun. So the same
code finds the same keys each time that it is run, however its tasks are scheduled.
"""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator

import attrs

from trioagent.engine._guest import Lane

# For how long the end of a unit waits for one that had come before it, and does not come again.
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
    # For a node, ADK's context of it.
    context: object = None
    # Whether it can go on only in a later pass through its host.
    is_parked: bool = False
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

    def next_key(self, name: str) -> str:
        self._begun[name] += 1
        return self.key_of(name, self._begun[name])

    def key_of(self, name: str, number: int) -> str:
        return f"{self.key}/{name}#{number}"

    def begun(self, name: str) -> int:
        return self._begun[name]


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
        self._call_next()

    def number_for(self, unit: Unit) -> int:
        """Return the number of a unit's outcome. It is safe in any thread."""
        kept = self._kept.get(unit)
        return kept if kept is not None and kept in self._waiting else next(self._numbers)

    @contextlib.contextmanager
    def kept_for(self, unit: Unit) -> Iterator[None]:
        """Have later outcomes wait for that of a unit that is only beginning, for a while."""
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
            self._call_next()

    @contextlib.asynccontextmanager
    async def taking(self, number: int) -> AsyncIterator[None]:
        """Wait for the turn of an outcome, and keep it until the block is left."""
        self.line_up(number)
        try:
            while (called := self._waiting.get(number)) and not called.is_set():
                given = self._given
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_SECONDS_FOR_AN_EARLIER_END):
                        await called.wait()
                if self._given == given and not called.is_set():
                    self._pass_over_before(number)
            yield
        finally:
            self.drop(number)

    def _pass_over_before(self, number: int) -> None:
        for earlier in list(itertools.takewhile(lambda each: each != number, self._waiting)):
            self._waiting[earlier].set()
            self.drop(earlier)

    def _call_next(self) -> None:
        if (first := next(iter(self._waiting.values()), None)) is not None:
            first.set()
