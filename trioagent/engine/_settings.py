"""A runner's options, checked once and then shared by all of its runs.

`Runner` says what each one means.
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, cast, get_args

import attrs

from ..agents._abort_context import AbortHandler
from ..agents._agent import BaseAgent
from ..agents._family import agents_under, effects_by_name
from ..agents._hooks import Hooks, to_hooks
from ..records._record import RunRecord
from ..records._rows import Busy, RunRow
from ..records._values import to_count
from ..stopping._reasons import StopReason, check_reason
from ..stores._choose import StoreSpec, to_store
from ..stores._store import Store
from ..tools._effect import Effect
from ..transactions._stops import HasHandler
from ._tracer import Tracer


def to_busy(word: str) -> Busy:
    if word not in get_args(Busy):
        raise ValueError(f"{word!r} is no busy policy: choose from {', '.join(get_args(Busy))}")
    return cast(Busy, word)


def _to_store(store: StoreSpec | None) -> Store | None:
    return None if store is None else to_store(store)


def _to_effects(effects: Iterable[Effect[..., Any]]) -> tuple[Effect[..., Any], ...]:
    if not isinstance(effects, Iterable):
        raise TypeError("effects takes a list of effects: put this one in a list")
    return tuple(effects)


def _to_reason(reason: StopReason | type[StopReason]) -> StopReason:
    return check_reason(reason() if isinstance(reason, type) else reason)


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Settings:
    """A runner's options. A store or an app that is None is the parent run's, if there is one."""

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
    effects: tuple[Effect[..., Any], ...] = attrs.field(converter=_to_effects)
    # Those effects and the ones that its agents have as tools, by name.
    known_effects: Mapping[str, Effect[..., Any]] = attrs.field(init=False)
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
        for name in ("grace", "lease", "on_abort_timeout", "max_seconds"):
            seconds = getattr(self, name)
            is_off = (name, seconds) in (("grace", 0), ("max_seconds", None))
            if not (is_off or 0 < seconds < math.inf):
                raise ValueError(f"{name} must be a finite, positive number, not {seconds!r}")
        for name in ("make_deps", "on_abort"):
            if not ((function := getattr(self, name)) is None or callable(function)):
                raise TypeError(f"{name} must be a function, not {type(function).__name__}")
        to_count(self.max_model_calls, "max_model_calls", least=1)
        object.__setattr__(self, "known", frozenset(a.name for a in agents_under(self.agent)))
        object.__setattr__(self, "known_effects", effects_by_name(self.agent, self.effects))

    def has_code(self, run: RunRow | RunRecord, own_agents: Collection[str] = ()) -> bool:
        """Return whether this runner has a run's code. For `own_agents` the app plays no part."""
        if run.agent in own_agents or self.agent is None:
            return run.agent in own_agents
        # A runner with no app of its own gives a nested run the parent's, so any app may be its.
        of_app = run.app == (self.app or self.agent.name) or (run.parent_id and not self.app)
        return bool(of_app) and run.agent in self.known

    def has_handler(self, own_agents: Collection[str] = ()) -> HasHandler:
        """Return the test by which a transaction learns whose abort handlers this runner has."""
        return lambda row: self.on_abort is not None and self.has_code(row, own_agents)

    async def deps_for(self, record: RunRecord) -> Any:
        """Return the deps of a run whose caller has given none."""
        deps = None if self.make_deps is None else self.make_deps(record)
        # Only a coroutine is awaited, because deps such as a connection pool may be awaitable.
        return await deps if inspect.iscoroutine(deps) else deps
