"""A runner's options, checked."""

import math
import sys
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, TypeAlias, cast, get_args

import attrs

from ..agents._agent import Agent, BaseAgent
from ..agents._hooks import Hooks, to_hooks
from ..agents._outcome import typed
from ..agents._tracer import Tracer
from ..records._events import Event
from ..records._record import Busy, RunRecord, RunRow
from ..records._values import to_name
from ..stopping._reasons import Abort, StopReason, check_reason
from ..stores._choose import StoreSpec, to_store
from ..stores._store import Store
from ..tools._tool import Tool
from ._transactions import Handles


@attrs.frozen(kw_only=True, eq=False)
class AbortContext:
    """What an abort handler is told.

    `record` has the run's receipts, and `events` its calls and their results. `descendants` are
    the records of its nested runs, which run no handler of their own for this Abort.
    """

    reason: Abort
    record: RunRecord
    events: tuple[Event, ...] = attrs.field(repr=False)
    descendants: tuple[RunRecord, ...]
    deps: Any = attrs.field(repr=False)


Update: TypeAlias = Mapping[str, Any] | None
AbortHandler: TypeAlias = Callable[[dict[str, Any], AbortContext], Update | Awaitable[Update]]


class Delegate(Tool):
    """A tool that is known to run `agent` as a child."""

    agent: BaseAgent


def agents_under(root: BaseAgent | None) -> list[BaseAgent]:
    """Return an agent, and those that tools under it are known to run: each the root of a run."""
    found = [] if root is None else [root]
    for each in found:
        for agent in each._family():
            for tool in agent.tools if isinstance(agent, Agent) else ():
                if isinstance(tool, Delegate) and tool.agent not in found:
                    found.append(tool.agent)
    return found


def typed_record(root: BaseAgent | None, record: RunRecord) -> RunRecord:
    """Return the record with its output as the `output_type`, if that is known under `root`."""
    for agent in agents_under(root) if record._typed_by else ():
        if agent.name == record.agent:
            output = typed(agent, record.text, record._typed_by, record.output)
            return attrs.evolve(record, output=output)
    return record


def optional_name(name: str | None, what: str) -> str | None:
    return None if name is None else to_name(name, what)


def to_count(number: int, what: str, *, least: int = 0) -> int:
    if not isinstance(number, int) or number < least:
        raise ValueError(f"{what} must be a whole number, {least} or more, not {number!r}")
    return min(number, sys.maxsize)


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
