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
    """What an abort handler is told about the run that was aborted.

    Attributes:
        reason: The `Abort`. It is your own object if this process was given it, and otherwise the
            reason as it was stored.
        record: The run, with its receipts, and with its effects as their undos have left them. The
            receipt of a tool that raised is "completed" too, so check the call's result.
        events: The run's stored events, which have the arguments and the results of its calls.
        descendants: The records of its nested runs in this store. They run no handler of their own
            for this Abort.
        deps: The deps of the live run. For a run at rest, they are those given to the `stop`,
            `resume` or `start` that sealed it, or else those that `make_deps` makes.
    """

    reason: Abort
    record: RunRecord
    events: tuple[Event, ...] = attrs.field(repr=False)
    descendants: tuple[RunRecord, ...]
    deps: HeldDeps = attrs.field(repr=False)


Update: TypeAlias = Mapping[str, Any] | None
AbortHandler: TypeAlias = Callable[[dict[str, Any], AbortContext[Deps]], Update | Awaitable[Update]]
