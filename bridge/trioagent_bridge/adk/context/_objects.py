"""This module keeps the objects that ADK's code puts under `temp:` keys, as they are.

Our state holds only JSON, so an object takes two keys. Its own key has what our tools and hooks
see, which is its JSON form, or else the name of its type. A hidden key has a **handle**, which is a
string that carries the object.

Both are `temp:` keys. So they are never stored, they pass into and out of a nested run, and they
end with the run's block. If our code changes the object's own key, the handle is dropped.
"""

import itertools
import json
from collections.abc import Mapping, MutableMapping
from typing import Any

HANDLE_PREFIX = "temp:adk-object:"

_SCALARS = (type(None), bool, int, float, str)
_numbers = itertools.count()


class _Handle(str):
    """A string that carries an object. No two have the same text, so a new one is a change."""

    # This asks the state to keep the handle itself, and not a plain copy of its text.
    __trioagent_handle__ = True

    value: object
    # The JSON text of what the object's own key was given.
    shown: str
    outline: str | None

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        # A copy or a pickle of the state must not reach the object.
        return str, (str(self),)


def is_object(key: str, value: object) -> bool:
    """Return whether this item of ADK's state is one that keeps its identity."""
    return key.startswith("temp:") and type(value) not in _SCALARS


def objects_in(state: Mapping[str, Any]) -> dict[str, object]:
    """Return the objects that our state holds, by ADK's keys."""
    return {
        key: each.value for key, each in _handles(state).items() if _is_current(each, key, state)
    }


def put_object(state: MutableMapping[str, Any], key: str, value: object) -> None:
    """Have our state, or a dict that will be given as one, hold `value` under a `temp:` key."""
    handle = _Handle(f"object {next(_numbers)}")
    try:
        state[key] = value
        handle.shown = json.dumps(state[key])
    except Exception:  # The conversion runs the object's own code, which may raise anything.
        state[key] = f"<{type(value).__name__} object>"
        handle.shown = json.dumps(state[key])
    handle.value, handle.outline = value, _outline(value)
    state[HANDLE_PREFIX + key] = handle


def refresh_objects(state: MutableMapping[str, Any]) -> None:
    """Let go of replaced objects, and show our code the dicts and lists that changed in place."""
    for key, handle in _handles(state).items():
        if not _is_current(handle, key, state):
            del state[HANDLE_PREFIX + key]
        elif _outline(handle.value) != handle.outline:
            put_object(state, key, handle.value)


def _handles(state: Mapping[str, Any]) -> dict[str, _Handle]:
    found = {key: state[key] for key in state if key.startswith(HANDLE_PREFIX)}
    return {k.removeprefix(HANDLE_PREFIX): v for k, v in found.items() if isinstance(v, _Handle)}


def _is_current(handle: _Handle, key: str, state: Mapping[str, Any]) -> bool:
    return key in state and _outline(state[key]) == handle.shown


def _outline(value: object) -> str | None:
    """Return a text that changes with the dicts and lists in `value`, and enters nothing else."""
    try:
        return json.dumps(value, default=id, skipkeys=True)
    except (ValueError, RuntimeError):  # It contains itself, or a thread is changing it.
        return None
