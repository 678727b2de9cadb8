"""Storing effects, and deciding which of them are kept and which are to be undone.

Only a run's owner begins and ends its effects. What becomes of them afterwards is decided here, for
a whole tree of runs at once, and in the transaction that stores the cause. So no crash can come
between a failure or an Abort and the undos that it calls for.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..records._effects import EffectRow, describe_effects, given_up
from ..records._errors import RunConflict
from ..records._events import AgentEnded
from ..records._makers import ended_makers, makers_under
from ..records._rows import RunRow
from ..stores._store import Transaction
from ._lookups import ancestors, existing, is_owned, stays, trees

logger = logging.getLogger("trioagent")

_IN_DOUBT = (
    "run %s cannot tell whether it has passed this ctx.keep_effects before, and %s the effect %s: "
    "give each point a key that names what it keeps, as in ctx.keep_effects(key=item_id)"
)


class EffectWrite(NamedTuple):
    """An effect as its owner has it, with the times that only the store's clock can give."""

    effect: EffectRow
    # For how many more seconds a request of the effect may still land. None changes nothing.
    settles_in: float | None = None
    # Whether its function was left behind, and still runs.
    runs_on: bool = False


class GiveUp(NamedTuple):
    """A call or a step will not run again. With `also_done`, none of its effects is to stand."""

    maker: str
    also_done: bool
    # Whether `maker` is a step that stands for all the calls and steps under it.
    is_whole_step: bool = False


class NestedWork(NamedTuple):
    """The runs that a call has started, by their ids, or the steps that a workflow has taken."""

    runs: Collection[str] = ()
    # Those of the runs whose blocks its code has left.
    exited_runs: Collection[str] = ()
    steps: Collection[str] = ()


class Keep(NamedTuple):
    """A point of no return of a call or a workflow, and what that maker has reached by then.

    Its effects and nested work have to be listed, because a maker that runs again already has
    stored effects from beyond this point, and those must not be kept.
    """

    maker: str
    # The `key` that the code has given the point, if any.
    label: str
    # Which of the maker's points with that label this is, from 1. Only the empty label repeats.
    number: int
    keys: Collection[str]
    nested: NestedWork


def store_effects(
    tx: Transaction, row: RunRow, writes: Iterable[EffectWrite]
) -> tuple[RunRow, list[EffectRow]]:
    """Store an owner's effects. Return them, and the run's row, which the caller is to store."""
    stored: dict[str, EffectRow] = {}
    for effect, settles_in, runs_on in writes:
        if not effect.number and effect.key in stored:
            effect = effect._replace(number=stored[effect.key].number)
        elif not effect.number:
            row = row._replace(effects_in_tree=row.effects_in_tree + 1)
            effect = effect._replace(number=_count_in_ancestors(tx, row))
        if settles_in is not None:
            effect = effect._replace(settles_at=max(effect.settles_at, tx.now() + settles_in))
        if runs_on:
            effect = effect._replace(runs_until=tx.now() + row.lease)
        if effect.status == "done":
            row = row._replace(progress=row.progress + 1)
        stored[effect.key] = effect
    tx.put_effects(stored.values())
    return row, list(stored.values())


def _count_in_ancestors(tx: Transaction, row: RunRow) -> int:
    """Count a new effect in the runs above, and return its number in the whole tree."""
    for ancestor in list(ancestors(tx, row)):
        tx.put_run(row := ancestor._replace(effects_in_tree=ancestor.effects_in_tree + 1))
    return row.effects_in_tree


def note_still_running(tx: Transaction, run_id: str, key: str, seconds: float) -> None:
    """Store for how much longer an effect's abandoned function counts as running."""
    if (effect := tx.effect(run_id, key)) is not None:
        tx.put_effects([effect._replace(runs_until=tx.now() + seconds if seconds else 0.0)])


# Giving up and keeping. These functions store the rows that they change, including the run's own.


def give_up(tx: Transaction, row: RunRow, wanted: GiveUp) -> None:
    """Make the undos due that the end of a call or a step calls for."""
    makers = _makers_of(tx, row, wanted)
    # A failure's undos get no time, so workers leave them alone. The failure is held back until
    # the owner has tried them, and a Detach has to pause both together.
    undo_at = None if wanted.also_done else tx.now()
    _give_up(tx, row, makers.__contains__, also_done=wanted.also_done, undo_at=undo_at)


def give_up_run(tx: Transaction, row: RunRow, *, also_finished: bool) -> RunRow:
    """Make the undos due that an Abort calls for, and return the run's row."""
    finished: set[str] = set()
    if not also_finished:
        events = tx.events(row.id)
        failed_steps = [each.path for each in row.held_back if isinstance(each, AgentEnded)]
        finished = ended_makers(events) - makers_under(events, failed_steps)
    _give_up(tx, row, lambda maker: maker not in finished, also_done=True, undo_at=tx.now())
    return existing(tx, row.id)


def _give_up(
    tx: Transaction,
    row: RunRow,
    is_chosen: Callable[[str], bool],
    *,
    also_done: bool,
    undo_at: float | None,
) -> None:
    # A nested run that still has an owner has yet to unwind. It has been told to abort, and makes
    # its own undos due as it comes to rest.
    under = _nested_under(rows_with_effects(tx, [row]), is_chosen)
    nested = [each for each in under if not is_owned(tx, each)]

    def change(effect: EffectRow) -> EffectRow:
        if effect.run_id == row.id and not is_chosen(effect.maker):
            return effect
        return given_up(effect, also_done=also_done, undo_at=undo_at)

    change_effects(tx, [row, *nested], change)


def keep(tx: Transaction, row: RunRow, wanted: Keep) -> None:
    """Keep the done effects that lie before a point of no return.

    When a point is passed again, stored results may have let the maker's other tasks get ahead of
    it, so it should keep nothing more. But only a label proves that it is the same point. Without
    one it keeps what the code has left behind, because refunding a ticket that was sent is worse.
    """
    point = f"{wanted.maker}\n{wanted.label}" if wanted.label else wanted.maker
    is_new = wanted.number > (row := existing(tx, row.id)).keeps.get(point, 0)
    if is_new:
        tx.put_run(row := row._replace(keeps={**row.keeps, point: wanted.number}))
    elif wanted.label:
        return
    by_run = read_effects(tx, whole := rows_with_effects(tx, [row]))
    # The events are needed only if there is an effect to keep that the maker has not made itself.
    effects = (effect for own in by_run.values() for effect in own)
    open_to_undo = {each.key for each in effects if each.status == "done" and not each.kept}
    events = [] if open_to_undo <= set(wanted.keys) else tx.events(row.id)
    earlier = ended_makers(events, before=wanted.maker) | makers_under(events, wanted.nested.steps)
    nested = _nested_under(whole, earlier.__contains__, wanted.nested.runs)
    exited = _nested_under(whole, earlier.__contains__, wanted.nested.exited_runs)
    still_open = {each.id for each in nested} - {each.id for each in exited}

    def change(effect: EffectRow) -> EffectRow:
        is_chosen = effect.run_id != row.id or effect.maker in earlier or effect.key in wanted.keys
        if is_chosen and not is_new and effect.key in open_to_undo:
            is_chosen = effect.run_id not in still_open
            choice = "keeps" if is_chosen else "does not keep"
            logger.warning(_IN_DOUBT, row.id, choice, effect.name)
        return _kept(effect) if is_chosen else effect

    _store_changes(tx, {each.id: by_run.get(each.id, []) for each in (row, *nested)}, change)


def choose_for_rollback(tx: Transaction, row: RunRow, choice: str | None, *, is_over: bool) -> None:
    """Apply what a caller has chosen for the effects of a run that is about to be rolled back."""
    if not is_over and choice == "keep":
        raise RunConflict(
            f"run {row.id} is unfinished, so to keep its effects could leave them half done: "
            "let it finish first, or roll it back with effects='undo'",
            run_id=row.id,
        )
    if not (is_over and row.effects_in_tree) or choice == "undo":
        return
    rows = rows_with_effects(tx, [row])
    if choice == "keep":
        change_effects(tx, rows, _kept)
    elif names := {each.name: None for each in _effects_in(tx, rows) if each.status == "done"}:
        raise RunConflict(
            f"run {row.id} has effects that stand ({', '.join(names)}): say what is to become of "
            "them, by giving stop the option effects, as 'undo' or 'keep'",
            run_id=row.id,
        )


def _kept(effect: EffectRow) -> EffectRow:
    return effect._replace(kept=True) if effect.status == "done" else effect


def change_effects(
    tx: Transaction, rows: Sequence[RunRow], change: Callable[[EffectRow], EffectRow]
) -> None:
    """Pass each effect of some runs through `change`, and bring their rows up to date."""
    _store_changes(tx, tx.effects_of([row.id for row in rows]), change)


def _store_changes(
    tx: Transaction, by_run: Mapping[str, list[EffectRow]], change: Callable[[EffectRow], EffectRow]
) -> None:
    for run_id, before in by_run.items():
        after = list(map(change, before))
        tx.put_effects(new for new, old in zip(after, before, strict=True) if new != old)
        due = [effect.undo_at for effect in after if effect.status == "undo_due"]
        summary = len(due), min((at for at in due if at is not None), default=None)
        if before and summary != ((row := existing(tx, run_id)).undos_due, row.undo_at):
            tx.put_run(row._replace(undos_due=summary[0], undo_at=summary[1]))


# Reading.


def rows_with_effects(tx: Transaction, roots: Sequence[RunRow]) -> list[RunRow]:
    """Return the runs in the trees of `roots` that have effects, or have any under them."""
    found = trees(tx, [row for row in roots if row.effects_in_tree]).values()
    return [row for whole in found for row in whole if row.effects_in_tree]


def read_effects(tx: Transaction, rows: Iterable[RunRow]) -> dict[str, list[EffectRow]]:
    """Return each run's own effects. A run whose tree has none is left out, and costs no read."""
    return tx.effects_of(ids) if (ids := [row.id for row in rows if row.effects_in_tree]) else {}


def effects_of_maker(tx: Transaction, run_id: str, wanted: GiveUp) -> list[EffectRow]:
    """Return the effects of a call or a step, with those of the runs that are nested under it."""
    makers = _makers_of(tx, row := existing(tx, run_id), wanted)
    nested = _nested_under(rows_with_effects(tx, [row]), makers.__contains__)
    effects = _effects_in(tx, [row, *nested])
    return [effect for effect in effects if effect.run_id != run_id or effect.maker in makers]


def notice_after(tx: Transaction, rows: Sequence[RunRow], last: RunRow | None = None) -> str:
    """Return what the run that follows `last` is to be told of effects, given its session's `rows`.

    `last` is by default the latest run that `stays`. The model has to be told of two things that
    the history does not show: the effects of the runs after `last`, and, if `last` was aborted,
    that effects whose results it sees have since been undone.
    """
    last = last or max(filter(stays, rows), key=lambda row: row.turn, default=None)
    told = [last.notice] if last else []
    for row in sorted(rows, key=lambda row: row.turn):
        if row.turn > (last.turn if last else 0):
            what = "A turn that is not shown in this conversation had effects."
        elif last and row.id == last.id and row.status == "aborted":
            what = "The previous turn was aborted."
        else:
            continue
        if text := describe_effects(_effects_in(tx, rows_with_effects(tx, [row]))):
            told.append(f"[{what} What became of its effects, as data:] {text}")
    return "\n".join(filter(None, told))


def _effects_in(tx: Transaction, rows: Iterable[RunRow]) -> list[EffectRow]:
    return [effect for effects in read_effects(tx, rows).values() for effect in effects]


def _makers_of(tx: Transaction, row: RunRow, wanted: GiveUp) -> set[str]:
    if wanted.is_whole_step:
        return makers_under(tx.events(row.id), [wanted.maker])
    return {wanted.maker}


def _nested_under(
    whole: Sequence[RunRow], is_chosen: Callable[[str], bool], also: Collection[str] = ()
) -> list[RunRow]:
    """Return the runs of the tree `whole` that are under the root's chosen calls.

    The children named in `also` are returned too, with all the runs under them.
    """
    inside: dict[str, RunRow] = {}
    for each in whole[1:]:  # Each comes before its own children.
        is_chosen_child = each.parent_id == whole[0].id and is_chosen(each.parent_call_id or "")
        if is_chosen_child or each.id in also or each.parent_id in inside:
            inside[each.id] = each
    return list(inside.values())
