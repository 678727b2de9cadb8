"""This module keeps the errors that the units of one pass have raised. It does no I/O.

An error is a unit's outcome like any other, because the code around the unit may have caught it and
gone another way. If the pass fails, the errors that no other work has followed are forgotten, so
that a resume tries those units again.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ._units import is_at_or_under, keys_around


class _Failure(NamedTuple):
    key: str
    error: Exception
    # What our own code raises and stores in its place. A model's own error may show its key.
    told: Exception
    # Whether an agent has raised it because of its model's reply, which is then asked for again.
    blames_the_reply: bool


class Failures:
    """The errors of one try at a pass, in the order in which they were raised."""

    def __init__(self) -> None:
        self._all: list[_Failure] = []
        # How many of the errors have been followed by a unit that did not fail itself.
        self._followed = 0

    def __len__(self) -> int:
        return len(self._all)

    def add(
        self,
        key: str,
        error: Exception,
        told: Exception | None = None,
        *,
        blames_the_reply: bool = False,
    ) -> None:
        self._all.append(_Failure(key, error, told or error, blames_the_reply))

    def note_work_after(self, count: int) -> None:
        """Keep the first `count` errors, as a unit that has begun since may depend on them."""
        self._followed = max(self._followed, count)

    def told(self, error: Exception) -> Exception:
        """Return the error to raise or to store in the place of `error`, which may show a key."""
        for each in self._all:
            if each.error is error and each.told is not error:
                return each.told
        text = self.without_keys(str(error))
        return error if text == str(error) else RuntimeError(f"{type(error).__name__}: {text}")

    def without_keys(self, data: Any) -> Any:
        """Return JSON data in which any quotation of a model's error has its keys hidden."""
        for each in self._all:
            if each.told is not each.error and str(each.error) not in str(each.told):
                data = _replaced(data, str(each.error), str(each.told))
        return data

    def to_forget(self, error: Exception, notes: Sequence[Mapping[str, Any]]) -> list[str]:
        """Return the keys of the units to try again, now that `error` has ended the pass."""
        causes = list(_with_causes(error))
        keys = []
        for place, each in enumerate(self._all):
            if place >= self._followed or any(each.error is cause for cause in causes):
                keys.append(each.key)
                keys += _last_reply(each.key, notes) if each.blames_the_reply else ()
        return list(dict.fromkeys(keys))


def _last_reply(agent: str, notes: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the key of the reply that an agent has ended on, if any, with those around it."""
    ends = (data for data in reversed(notes) if is_at_or_under(data.get("done", ""), agent))
    # The agent's own end, and that of code that was looked for in the reply, come after it.
    last = next((data for data in ends if "events" not in data), None)
    if last is None or "responses" not in last:
        return []
    return [key for key in keys_around(f"{last['done']}/") if is_at_or_under(key, agent)]


def _replaced(data: Any, old: str, new: str) -> Any:
    if isinstance(data, str):
        return data.replace(old, new)
    if isinstance(data, list):
        return [_replaced(item, old, new) for item in data]
    if isinstance(data, dict):
        return {key: _replaced(item, old, new) for key, item in data.items()}
    return data


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen: set[int] = set()
    pending = [error]
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            inner = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            pending += [each.__cause__, each.__context__, *inner]
