"""What a user's abort handler is given, and what it returns.

All of it is read from the store once the run is sealed, so a handler sees the same in any
process.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, TypeAlias

import attrs

from ..records._events import Event
from ..records._record import RunRecord
from ..records._type_variables import Deps, HeldDeps
from ..stopping._reasons import Abort


@attrs.frozen(kw_only=True, eq=False)
class AbortContext(Generic[HeldDeps]):
    """What an abort handler is told.

    `record` has the run's receipts, and `events` its calls and their results. `descendants` are
    the records of its nested runs, which run no handler of their own for this Abort.
    """

    reason: Abort
    record: RunRecord
    events: tuple[Event, ...] = attrs.field(repr=False)
    descendants: tuple[RunRecord, ...]
    deps: HeldDeps = attrs.field(repr=False)


Update: TypeAlias = Mapping[str, Any] | None
AbortHandler: TypeAlias = Callable[[dict[str, Any], AbortContext[Deps]], Update | Awaitable[Update]]
