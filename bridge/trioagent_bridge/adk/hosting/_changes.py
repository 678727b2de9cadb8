"""This module keeps the state of a pass in step with the stored one.

Each change is stored as it is made, so the stored state is ahead of a pass that is run again from
its start. The first note to change a key therefore also has what that key was before.
"""

import contextlib
import functools
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from typing import Any

from trioagent.engine._guest import Edit, Report

from .._refusals import Unsupported
from ..context._notes import protected, to_json
from ..context._state import apply_delta, is_credential


class StateChanges:
    """The changes that one pass makes to `state`, which it takes back to how the pass found it."""

    def __init__(self, state: dict[str, Any], earlier_tries: Iterable[Mapping[str, Any]]) -> None:
        self._state = state
        was = {k: v for data in reversed([*earlier_tries]) for k, v in data.get("was", {}).items()}
        for key, values in was.items():
            state.pop(key, None)
            state.update((key, to_json(value)) for value in values)
        self._at_start = _lasting(state)
        # What the store has been told in this try, and the keys that only earlier ones changed.
        self._told = dict(self._at_start)
        self._ahead = set(was)

    def apply(self, delta: Mapping[str, Any]) -> None:
        """Make a change that is stored already."""
        self._state.update(delta)
        self._told |= _lasting(delta)

    def made_in_place(self, but: Collection[str]) -> dict[str, Any]:
        """Return the keys that have changed with no event, as `session.state[key] = ...` does."""
        now = _lasting({key: value for key, value in self._state.items() if key not in but})
        return {key: self._state[key] for key in now if now[key] != self._told.get(key, ...)}

    def report(
        self, data: dict[str, Any], delta: Mapping[str, Any], *, is_strict: bool = True
    ) -> Report:
        """Return a note that makes a change. Unless `is_strict`, it skips what is not JSON."""
        secrets = [key for key, value in delta.items() if is_credential(key, value)]
        was = {
            key: [self._at_start[key]] if key in self._at_start else []
            for key in delta
            if not (key.startswith("temp:") or key in secrets or key in self._ahead)
            and self._told.get(key, ...) == self._at_start.get(key, ...)
        }
        self._told |= _lasting(delta)
        self._ahead -= delta.keys()
        edit = functools.partial(_write if is_strict else _write_what_fits, dict(delta))
        return Report(
            protected({**data, "was": was} if was else data, secrets), edit if delta else None
        )

    def the_rest(self) -> Edit:
        """Return what leaves our state as the pass has left its own, even by changes in place."""
        now = _lasting(self._state)
        delta = {
            key: value
            for key, value in self._state.items()
            if key not in now or key in self._ahead or now[key] != self._told.get(key, ...)
        }
        gone = [key for key in (*self._told, *self._ahead) if key not in self._state]
        return functools.partial(_write, delta, gone=gone)


def _lasting(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return copies of the values that are stored."""
    return {
        key: to_json(value)
        for key, value in state.items()
        if not (key.startswith("temp:") or is_credential(key, value))
    }


def _write_what_fits(delta: Mapping[str, Any], state: MutableMapping[str, Any]) -> None:
    for key, value in delta.items():
        with contextlib.suppress(Unsupported):
            _write({key: value}, state)


def _write(
    delta: Mapping[str, Any], state: MutableMapping[str, Any], gone: Iterable[str] = ()
) -> None:
    for key in gone:
        state.pop(key, None)
    try:
        apply_delta(delta, state)
    except (TypeError, ValueError) as error:
        raise Unsupported(
            f"ADK's code ran, but the state's values have to be JSON: {error}"
        ) from error
