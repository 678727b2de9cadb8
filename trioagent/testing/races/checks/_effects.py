"""Checks promise 11, and that each stored status of an effect is true, as things happen.

The evidence is what the effect's function, its check and its undo really did. A stored row is
trusted only to say which call an effect belongs to.
"""

from collections.abc import Sequence
from typing import Any

from .._facts import EffectEntry, Facts, as_json
from ._entries import Broken


def check_effect_entry(facts: Facts, entry: EffectEntry) -> Broken:
    """Check an entry into an effect's own function, against the earlier entries under its key."""
    effect, row, earlier = entry.effect, facts.effect_rows.get(entry.key), facts.effects[entry.key]
    name, attempts = effect.name, _in_role(earlier, "effect")
    if entry.run_id in facts.rows:
        if row is None or row.attempts <= len(attempts):
            yield 11, f"{name} was entered before that attempt was stored"
        elif row.status != "running":
            yield 11, f"{name} is {row.status}, and was entered again"
        elif any(_is_twin(row, other) for other in facts.effect_rows.values()):
            yield 11, f"{name} was entered again under another key"
    if any(each.role != "undo" and each.end == "returned" and each.counts for each in earlier):
        yield 11, f"{name} had given its result, and was entered again"
    elif attempts and effect._check is not None:
        if (doubt := _doubt(facts, earlier, "check")) is not None:
            yield 11, f"{name} was entered again, though its check {doubt}"
    elif attempts and not effect.replay:
        yield 11, f"{name} has replay=False, and was entered again"


def check_undo_entry(facts: Facts, entry: EffectEntry, given: object) -> Broken:
    """Check an entry into an undo, whose second argument is `given`."""
    name, row = entry.effect.name, facts.effect_rows.get(entry.key)
    if row is None or not facts.in_tree(row.run_id):
        return
    if row.status != "undo_due":
        yield 12, f"{name} is {row.status}, and its undo was entered"
    before = [each for each in facts.effects[entry.key] if each.worker is entry.worker][-1:]
    found = [each.value for each in before if each.role == "check" and each.end == "returned"]
    due = as_json(row.result) if row.has_result or not found else found[0]
    if None not in (due, as_json(given)) and as_json(given) != due:
        yield 12, f"the undo of {name} was given {as_json(given)}, and its result is {due}"

    for other in _others_in_tree(facts, row):
        for each in _in_role(facts.effects[other.key], "undo"):
            if each.end is None and not (each.worker.process.impaired or each.was_left_behind()):
                yield 12, f"the undos of {name} and {other.name} ran side by side"
        came_due_together = facts.due_since.get(other.key) == facts.due_since.get(row.key)
        is_passed_over = came_due_together and other.status == "undo_due" and not other.undo_tries
        if is_passed_over and _is_newer(facts, other, row):
            yield 12, f"{name} was undone before {other.name}, which is newer"


def check_effect_row(facts: Facts, before: Any, row: Any) -> Broken:
    """Check a row that is being stored, given the one that it replaces, if any."""
    entries, name = facts.effects[row.key], row.name
    if row.attempts < len(_in_role(entries, "effect")):
        yield 11, f"{name} is stored with fewer attempts than it has had"
    if before is not None and before.has_result and row.status in ("running", "failed"):
        yield 11, f"{name} was done, and is {row.status} again"
    if row.has_result and not any(e.role != "undo" and e.end == "returned" for e in entries):
        yield 11, f"{name} is stored as done, and has given no result"
    if row.status == (before and before.status):
        return
    if row.status == "failed" and (doubt := _doubt(facts, entries, "check")) is not None:
        yield 12, f"{name} is stored as failed, though its check {doubt}"
    if row.status == "undone" and (doubt := _doubt(facts, entries, "undo")) is not None:
        yield 12, f"{name} is stored as undone, though its undo {doubt}"


def _doubt(facts: Facts, entries: Sequence[EffectEntry], role: str) -> str | None:
    """Return None if the check or the undo has shown that the effect does not stand.

    `role` says which of the two is meant. Otherwise return the reason for doubt, as the end of a
    sentence whose subject is that function.
    """
    attempts = _in_role(entries, "effect")
    since = entries[entries.index(attempts[-1]) + 1 :] if attempts else entries
    good_end = "found nothing" if role == "check" else "returned"
    witnesses = [each for each in _in_role(since, role) if each.end == good_end]
    if not witnesses:
        return "has not said NOT_DONE" if role == "check" else "has not returned"
    witness = witnesses[-1]
    sound = [each for each in attempts if not each.worker.process.may_lose_work]
    if any(each.end is None or each.ended > witness.began for each in sound):
        return "was called while an attempt still ran"
    # If a check has found a result, the request has landed, so there is no need to wait for it.
    # If the store's clock has stepped, the kit cannot tell how long the runtime has waited.
    has_landed = any(each.role == "check" and each.end == "returned" for each in since)
    seconds = witness.effect.timeout
    if seconds is None or has_landed or facts.clock_steps:
        return None
    cut_off = [each for each in attempts if each.end in ("cancelled", "timed out")]
    if any(witness.began + facts.slack + 1e-6 < each.began + seconds for each in cut_off):
        return f"was called within the {seconds:g} s in which a request may still land"
    return None


def _in_role(entries: Sequence[EffectEntry], role: str) -> list[EffectEntry]:
    return [each for each in entries if each.role == role]


def _is_twin(row: Any, other: Any) -> bool:
    fields = "run_id", "maker", "name", "label"
    return other.key != row.key and all(getattr(row, f) == getattr(other, f) for f in fields)


def _others_in_tree(facts: Facts, row: Any) -> list[Any]:
    rows = facts.effect_rows.values()
    return [other for other in rows if other.key != row.key and facts.in_tree(other.run_id)]


def _is_newer(facts: Facts, one: Any, other: Any) -> bool:
    keys = list(facts.effect_rows)
    return keys.index(one.key) > keys.index(other.key)
