"""A runner's options, checked."""

import math
from collections.abc import Callable, Collection
from typing import Any, cast, get_args

import attrs

from ..agents._agent import BaseAgent
from ..agents._hooks import Hooks, to_hooks
from ..agents._tracer import Tracer
from ..records._record import Busy, RunRecord, RunRow
from ..records._values import to_count
from ..stopping._reasons import StopReason, check_reason
from ..stores._choose import StoreSpec, to_store
from ..stores._store import Store
from ._abort_context import AbortHandler
from ._endings import Handles
from ._family import agents_under


def to_busy(word: str) -> Busy:
    if word not in get_args(Busy):
        raise ValueError(f"{word!r} is no busy policy: choose from {', '.join(get_args(Busy))}")
    return cast(Busy, word)


def _to_store(store: StoreSpec | None) -> Store | None:
    return None if store is None else to_store(store)


def _to_reason(reason: StopReason | type[StopReason]) -> StopReason:
    return check_reason(reason() if isinstance(reason, type) else reason)


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Settings:
    """A store or app that is None is inherited, where there is a parent."""

    agent: BaseAgent | None
    store: Store | None = attrs.field(converter=_to_store)
    app: str | None
    plain_cancel: StopReason = attrs.field(converter=_to_reason)
    grace: float
    lease: float
    max_model_calls: int
    max_tokens: int | None
    max_seconds: float | None
    max_parallel_calls: int | None
    hooks: tuple[Hooks, ...] = attrs.field(converter=to_hooks)
    tracing: Tracer | None
    make_deps: Callable[[RunRecord], Any] | None
    on_abort: AbortHandler | None
    on_abort_timeout: float
    busy: Busy = attrs.field(converter=to_busy)
    # The names of the agents whose code this runner has.
    known: frozenset[str] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.agent, BaseAgent | None):
            raise TypeError(f"a Runner takes an Agent, not {type(self.agent).__name__}")
        if not isinstance(self.tracing, Tracer | None):
            raise TypeError("tracing takes a trioagent.otel.Tracing()")
        for name in ("max_tokens", "max_parallel_calls"):
            if (most := getattr(self, name)) is not None:
                to_count(most, name, least=1)
        for name in ["grace", "lease", "on_abort_timeout"] + ["max_seconds"] * (
            self.max_seconds is not None
        ):
            seconds = getattr(self, name)
            if not (0 < seconds < math.inf or (name, seconds) == ("grace", 0)):
                raise ValueError(f"{name} must be a finite, positive number, not {seconds!r}")
        for name in ("make_deps", "on_abort"):
            if not ((function := getattr(self, name)) is None or callable(function)):
                raise TypeError(f"{name} must be a function, not {type(function).__name__}")
        to_count(self.max_model_calls, "max_model_calls", least=1)
        object.__setattr__(self, "known", frozenset(a.name for a in agents_under(self.agent)))

    def has_code(self, run: RunRow | RunRecord, own: Collection[str] = ()) -> bool:
        """Whether a run is this runner's to finish. The agents in `own` are, whatever their app."""
        if run.agent in own or self.agent is None:
            return run.agent in own
        # A nested run has its parent's app, which a runner without one of its own takes on.
        of_app = run.app == (self.app or self.agent.name) or (run.parent_id and not self.app)
        return bool(of_app) and run.agent in self.known

    def handles(self, own: Collection[str] = ()) -> Handles:
        return lambda row: self.on_abort is not None and self.has_code(row, own)
