"""Which state keys live where, and how a change is applied."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


def is_shared(key: str) -> bool:
    return key.startswith(("app:", "user:"))


def is_temp(key: str) -> bool:
    return key.startswith("temp:")


def is_stored(key: str) -> bool:
    return not is_temp(key)


def is_sessions_own(key: str) -> bool:
    return not key.startswith(("app:", "user:", "temp:"))


class Change(NamedTuple):
    """Keys that were set, and keys that were removed."""

    delta: Mapping[str, Any] = {}
    removed: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.delta or self.removed)

    def only(self, keep: Callable[[str], bool]) -> "Change":
        delta = {key: value for key, value in self.delta.items() if keep(key)}
        return Change(delta, tuple(filter(keep, self.removed)))

    def apply_to(self, state: dict[str, Any]) -> None:
        state.update(self.delta)
        for key in self.removed:
            state.pop(key, None)


NO_CHANGE = Change()
