"""This module finds the undos that are due, and puts effects into words."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .. import EffectRecord, RunIncompatible, Runner, RunRecord
from .._ancestors import up_to_root
from .._json import fields_of
from ._text import arguments_of, brief, time_of, value_of


class DueUndo(NamedTuple):
    """An effect whose undo is due, with the run that has made it."""

    run: RunRecord
    effect: EffectRecord

    @property
    def fields(self) -> dict[str, object]:
        return fields_of(self.effect) | {"run_id": self.run.id, "app": self.run.app}


def due_in(records: Iterable[RunRecord]) -> list[DueUndo]:
    effects = ((run, effect) for run in records for effect in run.effects)
    return [DueUndo(run, effect) for run, effect in effects if effect.status == "undo_due"]


async def read_due(runner: Runner, run_id: str | None) -> list[DueUndo]:
    """Return the due undos of a run and of those nested in it, or else all that the store has."""
    if run_id is None:
        return due_in(await runner.runs(undo_due=True, limit=None))
    return due_in(record for record, _ in await runner.tree(run_id))


async def check_is_own(runner: Runner, run_id: str) -> None:
    """Refuse another app's run, whose effects may have the names of ours and mean other things."""
    own = (await runner.session("-")).app
    apps = [record.app for record in await up_to_root(runner, await runner.get(run_id))]
    if own not in apps:
        raise RunIncompatible(
            f"run {run_id} is of the app {apps[-1]!r}, and APP is {own!r}, whose undos must not be "
            "run for it: name the app that the run is of",
            run_id=run_id,
        )


def count_due(due: list[DueUndo]) -> str:
    return "1 undo is" if len(due) == 1 else f"{len(due):,} undos are"


def name_of(effect: EffectRecord) -> str:
    label = f"[{brief(effect.label)}]" if effect.label else ""
    return f"{effect.name}{label}({brief(arguments_of(effect.args))})"


def effect_lines(effect: EffectRecord, *, is_live: bool, terse: bool = False) -> Iterator[str]:
    """Draw an effect. If it needs an operator, add its key, by which a service may know it."""
    # An effect that was cut off stays "running" in the store until its run goes on.
    status = "cut off" if effect.status == "running" and not is_live else effect.status
    notes = [status, *["kept"] * effect.kept, *["undo dismissed"] * effect.dismissed]
    if effect.attempts > 1:
        notes.append(f"{effect.attempts} attempts")
    line = f"effect {name_of(effect)}: {', '.join(notes)}"
    if effect.result is not None:
        line += f" -> {brief(value_of(effect.result))}"
    elif effect.error:
        line += f" ({brief(effect.error)})"
    yield line
    if effect.status == "undo_due":
        yield f"  undo: {undo_state(effect)}"
    if not terse and (status in ("cut off", "uncertain", "undo_due") or effect.dismissed):
        yield f"  key: {effect.key}"


def undo_state(effect: EffectRecord) -> str:
    if not effect.undo_tries:
        return "not tried yet"
    text = "1 try" if effect.undo_tries == 1 else f"{effect.undo_tries} tries"
    if effect.undo_at is not None:
        text += f", next from {time_of(effect.undo_at)}"
    return f"{text}: {brief(effect.undo_error)}" if effect.undo_error else text
