"""Where each state key lives, and how a change to the state is described.

A key's prefix gives its home. `app:` and `user:` keys are shared between sessions, and have a
table of their own. `temp:` keys are never stored. All other keys are the session's own. Those
are stored only as changes inside events, so a rollback takes them back just by leaving a run's
events out.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import attrs

from ._limits import MAX_SHARED_KEYS, MAX_SHARED_SIZE, MAX_SHARED_VALUES
from ._values import count_values, dumps


def is_shared(key: str) -> bool:
    """Return whether other sessions see the key too."""
    return key.startswith(("app:", "user:"))


def is_temp(key: str) -> bool:
    """Return whether the key lasts only as long as the run's block."""
    return key.startswith("temp:")


def is_stored(key: str) -> bool:
    return not is_temp(key)


def is_sessions_own(key: str) -> bool:
    return not key.startswith(("app:", "user:", "temp:"))


def _to_pairs(versions: Mapping[str, int] | Iterable[Any]) -> tuple[tuple[str, int], ...]:
    # Events share their actions, so those must hold nothing that a reader could change.
    return tuple(dict(versions).items())


@attrs.frozen(kw_only=True)
class Actions:
    """What a tool or hook has asked for, to take effect once the open calls have their results.

    Attributes:
        transfer: The name of the agent that is to go on, from `StepContext.transfer`.
        ends_turn: Whether `StepContext.end_turn` was called.
        ends_loop: Whether `StepContext.end_loop` was called.
        artifacts: The name and version of each file that `StepContext.note_artifact` has recorded.
            This asks for nothing.
    """

    transfer: str | None = None
    ends_turn: bool = False
    ends_loop: bool = False
    artifacts: tuple[tuple[str, int], ...] = attrs.field(
        default=(), converter=_to_pairs, repr=False
    )

    def _with(self, more: "Actions") -> "Actions":
        """Return these actions and `more` as those of one event, with the artifacts of both."""
        both, saved = self._then(more), self.artifacts + more.artifacts
        return attrs.evolve(both, artifacts=saved) if saved else both

    def _then(self, later: "Actions") -> "Actions":
        """Return what is asked for after two events. Artifacts stay with their own event."""
        return Actions(
            transfer=later.transfer or self.transfer,
            ends_turn=self.ends_turn or later.ends_turn,
            ends_loop=self.ends_loop or later.ends_loop,
        )


NO_ACTIONS = Actions()


class Change(NamedTuple):
    """Keys that were set, keys that were removed, and the actions that were asked for."""

    delta: Mapping[str, Any] = {}
    removed: tuple[str, ...] = ()
    actions: Actions = NO_ACTIONS

    def __bool__(self) -> bool:
        return bool(self.delta or self.removed)

    def only(self, keep: Callable[[str], bool]) -> "Change":
        """Return the change without the keys that `keep` refuses."""
        delta = {key: value for key, value in self.delta.items() if keep(key)}
        return Change(delta, tuple(filter(keep, self.removed)), self.actions)

    def then(self, later: "Change") -> "Change":
        """Return the one change that does what this one and then `later` do."""
        overruled = {*later.delta, *later.removed}
        kept = self.only(lambda key: key not in overruled)
        delta, removed = {**kept.delta, **later.delta}, kept.removed + later.removed
        return Change(delta, removed, self.actions._with(later.actions))

    def as_fields(self) -> dict[str, Any]:
        """Return it as the arguments of an event."""
        return {
            "state_delta": dict(self.delta),
            "removed_keys": self.removed,
            "actions": self.actions,
        }

    def apply_to(self, state: dict[str, Any]) -> None:
        state.update(self.delta)
        for key in self.removed:
            state.pop(key, None)


NO_CHANGE = Change()


def shared_overflow(state: Mapping[str, Any], change: Change) -> str | None:
    """Return why the shared keys of `state` have no room for `change`, or None if they have.

    Only growth is refused, so keys that are already over a limit can be changed and removed.
    """
    for prefix in ("app:", "user:"):
        if not (added := {k: v for k, v in change.delta.items() if k.startswith(prefix)}):
            continue
        before = {key: value for key, value in state.items() if key.startswith(prefix)}
        Change(added, change.removed).apply_to(after := dict(before))
        for measure, limit, unit in _SHARED_LIMITS:
            if (amount := measure(after)) > limit and amount > measure(before):
                return (
                    f"the {prefix} keys would come to {amount:,} {unit}, over the limit of "
                    f"{limit:,}: have a tool delete some, or keep the data in a database"
                )
    return None


_SHARED_LIMITS: list[tuple[Callable[[dict[str, Any]], int], int, str]] = [
    (len, MAX_SHARED_KEYS, "keys"),
    (count_values, MAX_SHARED_VALUES, "values"),
    (lambda keys: len(dumps(keys)), MAX_SHARED_SIZE, "bytes of JSON"),
]
