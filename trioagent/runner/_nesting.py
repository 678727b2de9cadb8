"""Finding the tool call that a run is started under, and the same child on a later attempt."""

import hashlib
from typing import NamedTuple

import trio

from ..agents._attempt import CallScope
from ..records._codec import encode_event
from ..records._errors import RunnerClosed
from ..records._events import UserMessage
from ..records._limits import MAX_NESTING_DEPTH
from ..records._values import dumps
from ..stopping._cleanup import Cleanup
from ..stopping._tree import blocks_around_caller
from ..stores._store import Store
from ..tools._threads import call_origin
from ._broods import Brood
from ._claims import Caller
from ._supervisor import RunScope, Supervisor


class Parent(NamedTuple):
    run: Supervisor
    call_id: str

    def caller(self, store: Store) -> Caller:
        run = self.run
        return Caller(run.log.row.id, run.lease.owner, self.call_id, store is run.link.store)

    @property
    def brood(self) -> Brood:
        attempt = self.run.stage.attempts.get(self.call_id)
        if attempt is None or attempt.closed:
            raise RunnerClosed(
                f"call {self.call_id} has outlived its grace, so it can start no nested run: "
                "let the cancel through, or start the run under cleanup()"
            )
        return self.run.stage.broods.by_call.setdefault(self.call_id, Brood())

    def child_id(self, message: UserMessage, *names: str | None) -> str:
        """Return an id that is the same on every attempt at the call, in any process.

        All that tells children apart goes into it, since those that are started side by side
        come in another order each time.
        """
        identity = dumps([self.call_id, names, encode_event(message)])
        digest = hashlib.sha256(identity.encode()).hexdigest()
        occurrences = self.brood.occurrences
        occurrences[digest] = occurrences.get(digest, 0) + 1
        return "run_" + hashlib.sha256(f"{digest}{occurrences[digest]}".encode()).hexdigest()[:20]

    def child_depth(self) -> int:
        depth = self.run.log.row.depth + 1
        if depth > MAX_NESTING_DEPTH:
            raise ValueError(
                f"runs are nested {MAX_NESTING_DEPTH} deep, which is the limit: "
                "check whether an agent keeps calling itself"
            )
        return depth


def find_parent(*, to_start: bool = False) -> Parent | None:
    """Return the call that encloses the current task, unless a `cleanup` stands in between."""
    call = None
    for block in blocks_around_caller(eventually=True):
        if isinstance(block, Cleanup):
            return None
        if isinstance(block, CallScope):
            call = block
        elif isinstance(block, RunScope):
            return None if call is None else Parent(block.supervisor, call.call_id)
    token = trio.lowlevel.current_trio_token()
    if to_start and call_origin.get(token) is not token:
        raise RuntimeError(
            "a run cannot be started from a tool's thread, where no stop would reach it: "
            "make the tool async"
        )
    return None
