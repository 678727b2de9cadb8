"""The service that a generated program's effects change, and what the program's code has seen."""

import collections
import math

import trio

from trioagent import NOT_DONE, EffectContext, NotDone, Retry, effect


class World:
    """All of it is kept by the places of a program's parts."""

    def __init__(self, undo_seconds, *, lands_late):
        self.standing = collections.Counter()
        self.landed = collections.Counter()
        self.keys = collections.defaultdict(set)
        # What each part has come to, as the program's own code or its model was told.
        self.seen = collections.defaultdict(set)
        # Errors that no part of the program has planned, and wrong arguments of undos.
        self.surprises = []
        self._requests = collections.Counter()
        self._on_the_way = []
        self._specs = {}
        self._undo_seconds = undo_seconds
        self._lands_late = lands_late
        self.effects = {}

    def effect_for(self, place, spec, name=None):
        """Return the effect that a `Make` stands for. Those with the same options are one."""
        self._specs[place] = spec
        options = spec.check, spec.undo, spec.attempts, spec.timeout, spec.replay
        name = name or "make_" + "_".join(str(int(option or 0)) for option in options)
        if name not in self.effects:
            retry = Retry(spec.attempts) if spec.attempts > 1 else None
            self.effects[name] = made = effect(
                self._make, name=name, retry=retry, timeout=spec.timeout, replay=spec.replay
            )
            if spec.check:
                made.check(self._find)
            if spec.undo:
                made.undo(self._take_back)
        return self.effects[name]

    def catch_up(self, now=math.inf):
        """Let the requests land whose time has come."""
        due = [place for at, place in self._on_the_way if at <= now]
        self._on_the_way = [(at, place) for at, place in self._on_the_way if at > now]
        for place in due:
            self._land(place)

    def _send(self, place, seconds):
        self._on_the_way.append((trio.current_time() + seconds * self._lands_late, place))

    def _land(self, place):
        self.landed[place] += 1
        self.standing[place] += 1

    async def _make(self, ctx: EffectContext, place: str) -> str:
        spec = self._specs[place]
        self.keys[place].add(ctx.key)
        trouble = dict(enumerate(spec.troubles)).get(self._requests[place])
        self._requests[place] += 1
        if trouble == "request lost":
            raise ConnectionError(trouble)
        if trouble == "late":
            self._send(place, 0.9 * spec.timeout)
            raise TimeoutError(trouble)
        # Only a timeout makes it safe for a request to outlive the task that has sent it.
        if spec.timeout:
            self._send(place, spec.seconds / 2)
        await trio.sleep(spec.seconds / 2)
        if not spec.timeout:
            self._land(place)
        await trio.sleep(math.inf if trouble == "hangs" else spec.seconds / 2)
        if trouble == "reply lost":
            raise ConnectionError(trouble)
        return f"made {place}"

    async def _find(self, ctx: EffectContext, place: str) -> str | NotDone:
        self.keys[place].add(ctx.key)
        self.catch_up(trio.current_time())
        found = f"made {place}" if self.standing[place] else NOT_DONE
        await trio.lowlevel.checkpoint()
        return found

    async def _take_back(self, ctx: EffectContext, result: str | None, place: str) -> None:
        self.keys[place].add(ctx.key)
        if result != f"made {place}" and (result is not None or "done" in self.seen[place]):
            self.surprises.append(f"the undo of {place} was given {result!r}")
        await trio.sleep(self._undo_seconds)
        self.catch_up(trio.current_time())
        self.standing[place] = 0
