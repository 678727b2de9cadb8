"""Offers Hypothesis strategies, so that `@given` finds and shrinks races."""

from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import attrs

from ... import Abort, Detach, Handover, Rollback, StopReason
from ..._extras import require_extra
from ._schedule import WORKER_KINDS, Fault, Schedule, allows_message, variants_of

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


def reasons() -> "SearchStrategy[StopReason]":
    """Draw a stop reason with a message. It shrinks towards `Detach()`."""
    st = _strategies()
    kinds = st.sampled_from([Detach, Handover, Abort, Rollback])
    strategy: SearchStrategy[StopReason] = st.builds(
        lambda kind, text: kind(text), kinds, st.text()
    )
    return strategy


def schedules(
    *, faults: Iterable[str] = WORKER_KINDS, max_faults: int = 2
) -> "SearchStrategy[Schedule]":
    """Draw a schedule for `explore(build, replay=...)`. It shrinks towards one early fault.

    Args:
        faults: The kinds of fault to draw. By default they are the four stops, "cancel", "leave",
            "lease", "crash" and "write", which can land in any scenario.
        max_faults: The most faults in one schedule.
    """
    if max_faults < 1:
        raise ValueError(f"max_faults must be 1 or more, not {max_faults!r}")
    st = _strategies()
    chosen = variants_of(faults)
    variants = st.sampled_from(chosen)
    # A message disturbs the run a second time, as a second fault does.
    messages = [False, False, True] if max_faults > 1 and allows_message(chosen) else [False]

    def schedule(first: Fault, rest: list[Fault], seed: int, message: bool) -> Schedule:
        *earlier, last = first, *rest
        return Schedule((*earlier, attrs.evolve(last, via="message") if message else last), seed)

    def fault(steps: range) -> Any:
        # Sampled, since `integers` favours the ends of its range.
        return st.builds(lambda v, step: Fault(v[0], step, v[1]), variants, st.sampled_from(steps))

    strategy: SearchStrategy[Schedule] = st.builds(
        schedule,
        fault(range(2000)),
        st.lists(fault(range(12)) | fault(range(150)), max_size=max_faults - 1),
        st.integers(0, 2**16),
        st.sampled_from(messages),
    )
    return strategy


def _strategies() -> ModuleType:
    require_extra("testing", "drawing schedules and reasons")
    from hypothesis import strategies

    return strategies
