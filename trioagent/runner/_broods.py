"""The runs that a run's calls have started, until each is finished or aborted."""

import functools
import logging
from typing import TYPE_CHECKING

import attrs
import trio

from ..records._errors import StoreError
from ..records._record import RunRow
from ..stopping._cleanup import Cleanup
from ._aborts import stop_run

if TYPE_CHECKING:
    from ._supervisor import Supervisor

logger = logging.getLogger("trioagent")


@attrs.define(eq=False, repr=False)
class Brood:
    """The runs that one attempt at a call has started."""

    occurrences: dict[str, int] = attrs.Factory(dict)
    ids: set[str] = attrs.Factory(set)
    # In order, as is every collection that tasks are woken by, so that a seeded schedule replays.
    unfinished: dict["Supervisor", None] = attrs.Factory(dict)


class Broods:
    __slots__ = ("_run", "_strays", "by_call")

    def __init__(self, run: "Supervisor") -> None:
        self.by_call: dict[str, Brood] = {}
        self._run = run
        # Unfinished children of calls that have ended, until they are aborted.
        self._strays: dict[str, Supervisor] = {}

    @property
    def unfinished(self) -> list["Supervisor"]:
        return [child for brood in self.by_call.values() for child in brood.unfinished]

    def of(self, call_id: str) -> dict["Supervisor", None]:
        """Return the unfinished children of a call that is open."""
        brood = self.by_call.get(call_id)
        return brood.unfinished if brood else {}

    def close(self, call_id: str, *, tried_before: bool, attempted: bool) -> None:
        """Queue the Abort of the children that a call leaves unfinished, on any attempt."""
        brood = self.by_call.pop(call_id, None) or Brood()
        if tried_before or brood.unfinished:
            self._strays.update((child.log.row.id, child) for child in brood.unfinished)
            self._run.log.sweep(call_id, brood.ids if attempted else None, self._run.stage.abort)

    def finish_abort(self, child: RunRow) -> None:
        """Run the handler of a child whose Abort is now stored, if nobody else will."""
        stray = self._strays.pop(child.id, None)
        if child.handler == "due" and child.owner is None:
            self._run.stage.spawn(functools.partial(self._abort, child, stray), "abort of a child")

    @trio.lowlevel.enable_ki_protection
    async def _abort(self, child: RunRow, stray: "Supervisor | None") -> None:
        assert child.reason is not None
        link, with_code, own = self._run.link, stray or self._run, (child.agent,) if stray else ()
        settings, deps = with_code.worker.settings, with_code.stage.deps
        try:
            # Shielded so that the child's handler runs although its parent stops.
            with Cleanup(settings.on_abort_timeout + 4 * link.patience, "aborting a child"):
                await stop_run(link, settings, child.id, child.reason, deps=deps, own=own)
        except StoreError as error:
            logger.warning("the abort handler of run %s is left for `recover`: %s", child.id, error)
