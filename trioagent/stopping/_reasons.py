"""Why something stops, and which of two reasons wins.

From weakest to strongest they are Handover, Detach, Abort and Rollback. Each leaves less of the
run to go on with than the one before, so letting the stronger win never revives what someone has
ended.
"""

from typing import ClassVar

import attrs


@attrs.frozen
class StopReason:
    """The base of all reasons for a stop. Each is a frozen attrs class.

    Subclass one of the built-in reasons to add fields of your own. A run treats any reason that is
    not an `Abort` as a `Detach`.

    Args:
        message: Words for whoever reads the run later.
    """

    message: str = ""

    _strength: ClassVar[int] = 2


@attrs.frozen
class Detach(StopReason):
    """Pause until someone asks to resume. Open tool calls stay open."""


@attrs.frozen
class Handover(Detach):
    """This worker is leaving, and another should pick the run up unasked."""

    _strength: ClassVar[int] = 1


@attrs.frozen
class LeaseLost(Handover):
    """This worker no longer owns the run."""


@attrs.frozen
class OverBudget(Detach):
    """The run has used up its tokens or its time. A runner with a larger budget can resume it."""


@attrs.frozen
class Abort(StopReason):
    """Stop for good. Open tool calls are sealed, and effects are undone.

    Attributes:
        run_handler: Whether the runner's abort handler then runs. It is a class attribute, which a
            subclass can set to False.
    """

    run_handler: ClassVar[bool] = True
    _strength: ClassVar[int] = 3


@attrs.frozen
class Rollback(Abort):
    """Stop for good, and take the run's events and state out of its session."""

    run_handler: ClassVar[bool] = False
    _strength: ClassVar[int] = 4


def strength(reason: StopReason | None) -> int:
    return 0 if reason is None else reason._strength


def stronger(first: StopReason | None, second: StopReason | None) -> StopReason | None:
    """Return the stronger reason, or the first of two equals."""
    return second if strength(second) > strength(first) else first


def check_reason(reason: object) -> StopReason:
    if isinstance(reason, StopReason):
        return reason
    raise TypeError(
        f"{reason!r} is not a stop reason: pass an instance, such as Detach() or Abort('why')"
    )
