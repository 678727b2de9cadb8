"""This module keeps the state of a pass in step with the stored one.

Each change is stored as it is made, so the stored state is ahead of a pass that is run again from
its start. The first note to change a key therefore also has the key's earlier value. A new try
begins with those values, and makes each stored change again when it reaches it.

A change reaches the store in one of three ways:

- Most changes are in the note of the unit that has made them, and again in ADK's event.
- A change that was made in place has no event. It is stored with the next unit that ends while no
  other branch is at work.
- Whatever is still unstored when the pass ends is stored then, by `the_rest`.
"""

import contextlib
import functools
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

from trioagent.engine._guest import Edit, Report

from .._refusals import Unsupported
from ..context._notes import to_json
from ..context._state import apply_delta, is_credential, is_lasting, remove_key
from ._earlier import Entry
from ._tokens import Tokens

_MISSING: Any = object()


class StateChanges:
    """The changes that one try at a pass makes to ADK's `state`.

    Making this object sets `state` back to how the pass first found it. It compares the state with
    copies in JSON, because the app's code may change the real values in place.
    """

    def __init__(
        self, state: dict[str, Any], earlier_tries: Sequence[Entry], tokens: Tokens
    ) -> None:
        self._state, self._tokens = state, tokens
        self._in_the_store = _lasting(state)
        was = {k: v for e in reversed(earlier_tries) for k, v in e.data.get("was", {}).items()}
        written = {k: v for e in earlier_tries for k, v in e.note.state_delta.items()}
        # The keys that another session has changed since the stop, with what this pass had written.
        self._overtaken = {
            key: written[key]
            for key in was.keys() & written.keys() & self._in_the_store.keys()
            if key.startswith(("app:", "user:")) and written[key] != self._in_the_store[key]
        }
        for key, values in was.items():
            state.pop(key, None)
            state.update((key, to_json(value)) for value in values)
        self._has_a_was = set(was)
        # The state as the changes that this try has stored, or has made again, leave it.
        self._known = {k: v for k, v in self._in_the_store.items() if k not in was}
        self._known |= {key: value for key, values in was.items() for value in values}
        # For each key, the value from the latest note that this try has applied, and that note's
        # place.
        self._latest: dict[str, tuple[float, Any]] = {}

    def apply(self, delta: Mapping[str, Any], place: float) -> None:
        """Apply a change that is stored already. `place` is the position of its note in the pass.

        Finished units are given back whole, so their changes may come in another order than they
        were made in. The change that was stored last therefore stands. A change that this try has
        just stored has the place `math.inf`.
        """
        for key, value in delta.items():
            if self._is_overtaken(key, value):
                value = to_json(self._in_the_store[key])
            if place >= self._latest.get(key, (0, None))[0]:
                self._latest[key] = place, value
            self._state[key] = self._latest[key][1]
        self._known |= _lasting({key: self._state[key] for key in delta})

    def note_new_work(self, delta: Mapping[str, Any]) -> None:
        """Mark a change as the work of a unit that no earlier try has run.

        It is then stored even if it repeats a value that another session has since overwritten.
        """
        for key in delta:
            self._overtaken.pop(key, None)

    def made_in_place(self, but: Collection[str] = ()) -> dict[str, Any]:
        """Return the keys that have changed with no event, as `session.state[key] = ...` does."""
        return {
            key: value
            for key, value in list(self._state.items())
            if key not in but and _differs(key, value, self._known)
        }

    def report(
        self, data: dict[str, Any], delta: Mapping[str, Any], *, is_strict: bool = True
    ) -> Report:
        """Return a note that makes a change. Unless `is_strict`, it skips what is not JSON."""
        secrets = [key for key, value in delta.items() if is_credential(key, value)]
        delta = {key: value for key, value in delta.items() if not self._is_overtaken(key, value)}
        lasting = _lasting(delta)
        was = {
            key: [self._in_the_store[key]] if key in self._in_the_store else []
            for key in lasting
            if key not in self._has_a_was
        }
        self._has_a_was |= was.keys()
        self._known |= lasting
        self._in_the_store |= lasting
        for key in lasting:
            self._overtaken.pop(key, None)
        edit = functools.partial(self._write if is_strict else self._write_what_fits, delta)
        data = self._tokens.protected({**data, "was": was} if was else data, delta, secrets)
        return Report(data, edit if delta else None)

    def the_rest(self) -> Edit:
        """Return the edit that makes our state equal to ADK's, changes in place included."""
        # What another session has written stands, unless this try has changed that in its turn.
        theirs = self._overtaken.keys() - self.made_in_place().keys()
        delta = {
            key: value
            for key, value in self._state.items()
            if key not in theirs
            and (not is_lasting(key, value) or _differs(key, value, self._in_the_store))
        }
        gone = self._in_the_store.keys() - self._state.keys() - theirs
        return functools.partial(self._write, delta, gone=sorted(gone))

    def _write_what_fits(self, delta: Mapping[str, Any], state: MutableMapping[str, Any]) -> None:
        for key, value in delta.items():
            with contextlib.suppress(Unsupported):
                self._write({key: value}, state)

    def _write(
        self, delta: Mapping[str, Any], state: MutableMapping[str, Any], gone: Iterable[str] = ()
    ) -> None:
        for key in gone:
            remove_key(key, state)
        self._tokens.seal(delta, state)
        try:
            apply_delta(delta, state)
        except (TypeError, ValueError) as error:
            raise Unsupported(
                f"ADK's code ran, but the state's values have to be JSON: {error}"
            ) from error

    def _is_overtaken(self, key: str, value: object) -> bool:
        """Return whether a change only repeats one that another session has since overwritten."""
        return key in self._overtaken and to_json(value) == self._overtaken[key]


def _lasting(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return copies of the values that are stored."""
    return {key: to_json(value) for key, value in state.items() if is_lasting(key, value)}


def _differs(key: str, value: object, copies: Mapping[str, Any]) -> bool:
    """Return whether a value is to be stored, and is not what `copies` has for its key."""
    copy = copies.get(key, _MISSING)
    # Most values are plain JSON and unchanged, and this finds that out without copying them.
    # Comparing an array raises `ValueError`.
    with contextlib.suppress(ValueError):
        if copy is not _MISSING and value == copy:
            return False
    return is_lasting(key, value) and to_json(value) != copy
