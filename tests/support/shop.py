"""A small outside world with effects, for tests of what happens to them."""

import math

import trio

from trioagent import NOT_DONE, EffectContext, NotDone, effect


class Shop:
    """Makes effects that note what they do. `standing` is what is out there now, by key."""

    def __init__(self):
        self.log = []
        self.standing = {}
        self.effects = []
        # By a line of the log: what that step does after it has been noted, the next few times.
        self.troubles = {}
        self._hung = trio.Semaphore(0)

    def effect(self, name, *, check=True, undo=True, **options):
        async def make(ctx: EffectContext, what: str = "it") -> str:
            await self._note(f"before {name}", quietly=True)
            self.standing[ctx.key] = f"{name}-{what}"
            await self._note(name)
            return f"{name}-{what}"

        async def find(ctx: EffectContext, what: str) -> str | NotDone:
            await self._note(f"check {name}")
            return self.standing.get(ctx.key, NOT_DONE)

        async def take_back(ctx: EffectContext, result: str | None, what: str) -> None:
            await self._note(f"undo {name}")
            self.standing.pop(ctx.key, None)

        made = effect(make, name=name, **options)
        if check:
            made.check(find)
        if undo:
            made.undo(take_back)
        self.effects.append(made)
        return made

    def hang_in(self, step, seconds=math.inf):
        self.troubles.setdefault(step, []).append(seconds)

    def fail_in(self, step, error=None, times=1):
        self.troubles.setdefault(step, []).extend([error or ConnectionError("lost")] * times)

    async def hung(self):
        await self._hung.acquire()

    async def _note(self, step, *, quietly=False):
        if not quietly:
            self.log.append(step)
        if self.troubles.get(step):
            if isinstance(trouble := self.troubles[step].pop(0), Exception):
                raise trouble
            self._hung.release()
            await trio.sleep(trouble)


def statuses(record):
    return [(effect.name, effect.status) for effect in record.effects]
