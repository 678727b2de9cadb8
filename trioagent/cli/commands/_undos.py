"""This module has the commands for undos that are due: `undos`, `try-undos` and `dismiss-undo`."""

from argparse import Namespace

from ... import Runner, RunRecord
from ..._ancestors import up_to_root
from .._app import App
from .._console import Console
from .._effects import DueUndo, check_is_own, count_due, name_of, read_due, undo_state
from .._outcomes import Exit, checking_arguments
from .._signals import StopRequests
from .._stores import existing, with_store


def undos(args: Namespace, console: Console, stops: StopRequests) -> int:
    due = with_store(args.store, stops, lambda runner: read_due(runner, args.run_id))
    _list(due, console)
    if not (due or console.json):
        console.note("No undo is due.")
    return Exit.OK


def try_undos(args: Namespace, console: Console, stops: StopRequests) -> int:
    app = App.parse(args.app)
    with stops.interruptible():
        runner = existing(app.load(args.store))

    async def try_all() -> tuple[list[DueUndo], list[DueUndo]]:
        async with runner:
            with checking_arguments():
                if args.run_id is not None:
                    await check_is_own(runner, args.run_id)
                run_ids = await _own_roots(runner) if args.run_id is None else [args.run_id]
                before = [due for run_id in run_ids for due in await read_due(runner, run_id)]
            for run_id in run_ids:
                await runner.try_undos(run_id)
            return before, [due for run_id in run_ids for due in await read_due(runner, run_id)]

    before, left = stops.run(try_all)
    still_due = {due.effect.key for due in left}
    for run, effect in before:
        if effect.key not in still_due:
            console.note(f"Undone: {name_of(effect)} of run {run.id}")
    _list(left, console)
    if left:
        console.note(f"{count_due(left)} still due.")
    elif not before:
        console.note("No undo is due.")
    return Exit.UNDO_DUE if left else Exit.OK


def dismiss_undo(args: Namespace, console: Console, stops: StopRequests) -> int:
    record = with_store(args.store, stops, lambda each: each.dismiss_undo(args.run_id, args.key))
    if console.json:
        console.send(record)
    else:
        console.say(f"The undo of {args.key} is dismissed. Its effect may still stand.")
    return Exit.OK


async def _own_roots(runner: Runner) -> list[str]:
    """Return the root runs of this app that have an undo due.

    Another app in the same store may have an effect of the same name, which is not ours to undo.
    """
    app = (await runner.session("-")).app
    roots: dict[str, RunRecord] = {}
    for record in await runner.runs(undo_due=True, limit=None):
        *_, root = await up_to_root(runner, record)
        roots[root.id] = root
    return [root.id for root in roots.values() if root.app == app]


def _list(due: list[DueUndo], console: Console) -> None:
    if console.json:
        console.send([each.fields for each in due])
        return
    for run, effect in due:
        console.say(f"{run.id}  {effect.key}  {name_of(effect)}  {undo_state(effect)}")
