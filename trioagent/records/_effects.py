"""The life of an effect: its stored row, the table of its statuses, and what a model is told of it.

An effect is one change to the world outside. Its **maker** is the call, or the step of a
`Workflow`, that awaits it. Its undo may stay due for days. So unlike everything else in a run, an
effect can change after the run has ended, and a process that never owned the run can change it.
That is why it is stored as a row that is overwritten, and not as events.

Three invariants make those rows true.

- An effect is stored as "running" before it is entered, and its outcome before its maker sees it.
- It is "failed" only if its check has said that it did not happen. Any doubt is "uncertain".
- It becomes "undo_due" in the transaction that gives its maker up, and stays so until an undo has
  worked or an operator has dismissed it.

The names and defaults of `EffectRow`'s fields are part of the store format.
"""

import hashlib
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from ._effect_media import with_labels
from ._values import copy_json, dumps, to_readable

EffectStatus: TypeAlias = Literal["running", "done", "failed", "uncertain", "undo_due", "undone"]

# Which status may follow which. An effect that was cut off stays "running" for as long as its maker
# can go on. One whose undo is dismissed goes back to what it was before.
# fmt: off
EFFECT_STATUSES: dict[EffectStatus, set[EffectStatus]] = {
    "running":   {"done", "failed", "uncertain"},
    "done":      {"undo_due"},
    "failed":    set(),
    "uncertain": {"undo_due"},
    "undo_due":  {"undone", "done", "uncertain"},
    "undone":    set(),
}
# fmt: on

# Under this key, the result of a built-in effect holds data that other workers need, and that no
# record or span may show.
UNSHOWN = "trioagent/unshown"

# In seconds: the pause after an undo's first failure, and the longest pause. The pause doubles with
# each further failure.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 3600.0
# How many effects of each kind a model is told of, and how many characters of their arguments.
_MOST_TOLD, _LONGEST_ARGUMENTS = 50, 200


class EffectRow(NamedTuple):
    """An effect as it is stored. All of its times are on the store's clock."""

    run_id: str
    key: str
    name: str
    # The id of its call, or with `in_workflow` the path of its step.
    maker: str
    args: Mapping[str, Any]
    label: str = ""
    in_workflow: bool = False
    has_undo: bool = False
    # Its place among the effects of its whole tree of runs, from 1, in the order of their starts.
    number: int = 0
    # Whether it only stores something for its maker, and has changed nothing outside. A model is
    # not told of a note.
    is_note: bool = False

    status: EffectStatus = "running"
    # A result that does not fit its type is stored without `has_result`, for the undo alone.
    has_result: bool = False
    result: Any = None
    # For each picture or file in `result`, the keys and indexes that lead to it.
    media_at: list[list[str | int]] | None = None
    error: str | None = None
    # The class of the exception that its own function last raised.
    error_type: str | None = None
    # How often it may have been entered. If this is 0, the effect has not begun, and the row is
    # never shown.
    attempts: int = 0
    # How many of its `Retry`'s attempts are used up, and whether it is to be entered no more.
    failures: int = 0
    is_spent: bool = False
    # Until when a request of an attempt that was cut off may still land.
    settles_at: float = 0.0
    # Until when its function counts as still running, if that has outlasted its grace. The
    # function's process keeps moving this time ahead until the function has ended.
    runs_until: float = 0.0

    kept: bool = False
    dismissed: bool = False
    # From when any worker may try its undo. If this is None, the first try is left to whoever goes
    # on with its run.
    undo_at: float | None = None
    undo_tries: int = 0
    # Why its undo is still due after a try. It is None until a try has ended.
    undo_error: str | None = None

    def with_status(self, status: EffectStatus, **fields: Any) -> "EffectRow":
        """Return the row with another status, which `EFFECT_STATUSES` must allow."""
        if status not in EFFECT_STATUSES[self.status]:
            raise AssertionError(f"effect {self.key} cannot go from {self.status} to {status}")
        return self._replace(status=status, **fields)


@attrs.frozen(kw_only=True)
class EffectRecord:
    """An effect, as the store tells it.

    Attributes:
        name: The name that the effect is stored under.
        label: The label that `Effect.keyed` gave it.
        key: Its idempotency key, which is `EffectContext.key`.
        call_id: The call that made it, or None if a `Workflow` did.
        step: The path of the workflow's step, if a workflow made it.
        args: Its arguments as JSON, with the defaults filled in.
        status: One of "running", "done", "failed", "uncertain", "undo_due" and "undone". An effect
            that was cut off stays "running" until its call goes on or ends.
        result: What it returned, as JSON.
        error: Why it gave no result.
        attempts: How often it may have been entered.
        kept: Whether it is past the point of no return.
        dismissed: Whether an operator has given up its undo.
        undo_tries: How often its undo has been tried.
        undo_error: While its undo is due, why the last try did not settle it.
        undo_at: While its undo is due, when a worker may try next.
    """

    name: str
    label: str
    key: str
    call_id: str | None
    step: str | None
    args: Mapping[str, Any]
    status: EffectStatus
    result: Any
    error: str | None
    attempts: int
    kept: bool
    dismissed: bool
    undo_tries: int
    undo_error: str | None
    undo_at: datetime | None


def derive_key(prefix: str, *names: object) -> str:
    """Return the key of an effect or a wait. The way it is derived is part of the store format."""
    return f"{prefix}_{hashlib.sha256(dumps(names).encode()).hexdigest()[:32]}"


def in_order_of_starts(effects: Iterable[EffectRow]) -> list[EffectRow]:
    """Return those of some effects that may have been entered, oldest first."""
    return sorted((effect for effect in effects if effect.attempts), key=lambda each: each.number)


def as_shown(result: Any) -> Any:
    """Return an effect's result as records and spans have it."""
    if isinstance(result, dict) and UNSHOWN in result:
        return {key: value for key, value in result.items() if key != UNSHOWN}
    return result


def to_effect_record(effect: EffectRow) -> EffectRecord:
    return EffectRecord(
        name=effect.name,
        label=effect.label,
        key=effect.key,
        call_id=None if effect.in_workflow else effect.maker,
        step=effect.maker if effect.in_workflow else None,
        args=copy_json(effect.args),
        status=effect.status,
        result=as_shown(with_labels(effect.result, effect.media_at)),
        error=effect.error,
        attempts=effect.attempts,
        kept=effect.kept,
        dismissed=effect.dismissed,
        undo_tries=effect.undo_tries,
        undo_error=effect.undo_error,
        undo_at=None if effect.undo_at is None else datetime.fromtimestamp(effect.undo_at, UTC),
    )


def given_up(effect: EffectRow, *, also_done: bool, undo_at: float | None) -> EffectRow:
    """Return an effect as it is stored once its maker will not run again.

    The undo of an uncertain effect becomes due. That of a done one does only with `also_done`.
    """
    if effect.status == "running":
        effect = effect.with_status("uncertain", error=effect.error or "it was cut off")
    if effect.status == "undo_due":
        return effect._replace(undo_at=undo_at) if effect.undo_at is None else effect
    is_unwanted = effect.status == "uncertain" or (effect.status == "done" and also_done)
    if is_unwanted and effect.has_undo and not (effect.kept or effect.dismissed):
        return effect.with_status("undo_due", undo_at=undo_at)
    return effect


def dismissed(effect: EffectRow) -> EffectRow:
    """Return an effect whose due undo an operator has taken over."""
    status: EffectStatus = "done" if effect.has_result else "uncertain"
    return effect.with_status(status, dismissed=True, undo_at=None)


def pause_after(undo_tries: int) -> float:
    """Return the seconds for which an undo is left alone after so many tries."""
    return min(_FIRST_PAUSE * 2.0 ** min(undo_tries - 1, 32), _LONGEST_PAUSE)


def describe_effects(effects: Iterable[EffectRow]) -> str:
    """Tell a model which of some effects were undone, which stand, and which may."""
    groups: dict[str, list[EffectRow]] = {}
    for effect in in_order_of_starts(effects):
        if not effect.is_note:
            groups.setdefault(_FOR_THE_MODEL[effect.status], []).append(effect)
    return " ".join(f"{words}: {_listed(group)}." for words, group in groups.items())


_FOR_THE_MODEL: dict[EffectStatus, str] = {
    "running": "Effects that may stand",
    "done": "Effects that stand",
    "failed": "Effects that did not happen",
    "uncertain": "Effects that may stand",
    "undo_due": "Effects that may stand until their undo, which is due, has worked",
    "undone": "Effects that were undone",
}


def _listed(effects: list[EffectRow]) -> str:
    names = []
    for effect in effects[-_MOST_TOLD:]:
        args = to_readable(effect.args)
        more = "..." * (len(args) > _LONGEST_ARGUMENTS)
        names.append(f"{effect.name} {args[:_LONGEST_ARGUMENTS]}{more}")
    earlier = len(effects) - len(names)
    return "; ".join(names) + (f"; and {earlier} earlier" if earlier else "")
