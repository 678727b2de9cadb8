"""Cancel scopes that carry a reason, and finding the reason that is in force.

Trio's cancel says only that something must end. A `StopScope` keeps a reason beside it, and sets
that before it cancels, so no task wakes from a stop without being able to learn why. A reason
only ever grows stronger. Each is stamped with when it came, so that of two equals in different
scopes the first counts.
"""

import itertools
import math
import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import TracebackType
from typing import ClassVar, Self

import trio
from trio.lowlevel import enable_ki_protection

from ._reasons import StopReason, check_reason, strength
from ._threads import call_on_trio
from ._tree import Block, blocks_around_caller, blocks_from, has_shield_between

# Read only where there is no Trio task to look up from: in threads, and in asyncio code.
_innermost: ContextVar["StopScope | None"] = ContextVar("trioagent.stop_scope", default=None)
_lock = threading.RLock()
_ticks = itertools.count()
_NEVER = -math.inf, 0


class StopScope(Block):
    """A Trio cancel scope that carries a reason. Use it once, in a `with` block.

    It absorbs its own cancel and no other. Reaching `deadline` is a plain cancel, unless the
    scope came from `stop_after`.
    """

    __slots__ = (
        "_clock",
        "_deadline_reason",
        "_outer",
        "_reason",
        "_reason_at_exit",
        "_scope",
        "_since",
        "_token",
        "_watchers",
    )

    # Whether this is the scope of a run, which ignores the stops behind an enclosing shield.
    _holds_a_run: ClassVar[bool] = False

    def __init__(self, *, deadline: float = math.inf) -> None:
        super().__init__()
        self._scope = trio.CancelScope(deadline=deadline)
        self._reason: StopReason | None = None
        self._since = _NEVER
        self._deadline_reason: StopReason | None = None
        self._reason_at_exit: StopReason | None = None
        self._clock: trio.abc.Clock | None = None
        self._token: trio.lowlevel.TrioToken | None = None
        self._watchers: dict[Callable[[], None], None] | None = None

    @property
    def reason(self) -> StopReason | None:
        """The strongest reason that this scope was stopped with, if any."""
        if self._deadline_reason is not None:
            self._notice_deadline()
        return self._reason

    @property
    def cancelled_caught(self) -> bool:
        """Whether the block ended by absorbing this scope's cancel."""
        return self._scope.cancelled_caught

    @property
    def deadline(self) -> float:
        """When the scope cancels itself, on Trio's clock. It can be moved."""
        return self._scope.deadline

    @deadline.setter
    def deadline(self, deadline: float) -> None:
        self._notice_deadline()
        self._scope.deadline = deadline

    @enable_ki_protection
    def stop(self, reason: StopReason) -> None:
        """Cancel the block, and say why. Safe from any task or thread, any number of times.

        A stronger reason replaces a weaker one, and among equals the first stays.
        """
        check_reason(reason)
        self._notice_deadline()
        clock = self._clock
        self._adopt(reason, -math.inf if clock is None else clock.current_time())

    @enable_ki_protection
    def __enter__(self) -> Self:
        self._enter(self._scope)
        self._outer = _innermost.get()
        _innermost.set(self)
        self._clock = trio.lowlevel.current_clock()
        self._token = trio.lowlevel.current_trio_token()
        if self._reason is not None:
            self._scope.cancel()
        return self

    @enable_ki_protection
    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if self._task is not None:
            # A thread that was left behind may still ask for the reason once the tree is gone.
            self._reason_at_exit = strongest(scopes_in(blocks_from(self)))
            self._deadline_reason = None
            _innermost.set(self._outer)
            self._outer = None  # Contexts that were copied inside outlive the block.
            self._detach()
        return self._scope.__exit__(exc_type, exc, traceback)

    def _notice_deadline(self) -> None:
        """Take on the deadline's reason if it is due. Trio's own timer cannot do that for us."""
        reason, clock = self._deadline_reason, self._clock
        if reason is not None and clock is not None and clock.current_time() >= self.deadline:
            self._adopt(reason, self.deadline)

    def _adopt(self, reason: StopReason, when: float) -> None:
        """Keep `reason` if it is stronger than the one before, and have its cancel delivered."""
        with _lock:
            if strength(reason) <= strength(self._reason):
                return
            self._since = (when, next(_ticks))
            self._reason = reason
        if self._token is not None:
            call_on_trio(self._token, self._deliver)

    def _deliver(self) -> None:
        self._scope.cancel()
        for watcher in list(self._watchers or ()):
            watcher()


def stop_after(seconds: float, reason: StopReason) -> StopScope:
    """Return a `StopScope` that stops itself with `reason`, `seconds` after it is entered."""
    scope = StopScope()
    scope._scope = trio.CancelScope(relative_deadline=seconds)
    scope._deadline_reason = check_reason(reason)
    return scope


def current_stop_reason() -> StopReason | None:
    """Return the strongest reason among the stopped scopes that enclose the caller.

    It goes by the nursery tree, and sees through shields. In a thread or an asyncio task it
    answers for the innermost `StopScope` in that context.
    """
    scope = _innermost.get()
    # An asyncio loop on Trio runs its tasks inside a Trio task, but in contexts of their own.
    if (
        trio.lowlevel.in_trio_task()
        and trio.lowlevel.current_task().context.get(_innermost) is scope
    ):
        return strongest(scopes_in(blocks_around_caller()))
    if scope is None:
        return None
    reason = strongest(scopes_in(blocks_from(scope)))
    return reason if scope._task is not None else scope._reason_at_exit


def scopes_in(blocks: Iterable[Block]) -> list[StopScope]:
    """Pick the scopes whose stops count, out of blocks that are listed innermost first.

    Within its own run, code hears every reason around it, through any shield. Outside that run, a
    shield hides the scopes behind it, because a stop that cannot cancel a run is not that run's
    stop.
    """
    scopes: list[StopScope] = []
    outside_a_run = False
    for block in blocks:
        if isinstance(block, StopScope):
            if outside_a_run and has_shield_between(scopes[-1]._scope, block._scope):
                break
            scopes.append(block)
            outside_a_run = outside_a_run or block._holds_a_run
    return scopes


def strongest(scopes: Iterable[StopScope]) -> StopReason | None:
    """Return the strongest reason of these scopes, and of two equals the earlier."""
    stopped = [scope for scope in scopes if scope.reason is not None]
    if len(stopped) < 2:
        return stopped[0]._reason if stopped else None
    return min(stopped, key=lambda scope: (-strength(scope._reason), scope._since))._reason


def stop_at(scope: StopScope, deadline: float, reason: StopReason) -> None:
    """Give a scope that exists a deadline with a reason, unless it has an earlier one."""
    if deadline < scope.deadline:
        scope._deadline_reason, scope.deadline = reason, deadline


def watch(scope: StopScope, watcher: Callable[[], None]) -> None:
    """Call `watcher` in Trio's thread whenever the scope's reason grows.

    Trio delivers only the first cancel, so nothing else tells of an Abort that follows a Detach.
    """
    if scope._watchers is None:
        scope._watchers = {}
    scope._watchers[watcher] = None


def unwatch(scope: StopScope, watcher: Callable[[], None]) -> None:
    if scope._watchers is not None:
        scope._watchers.pop(watcher, None)
