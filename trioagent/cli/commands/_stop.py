"""This module is the `stop` command, which stops a run in whichever process it is."""

from argparse import Namespace

from ... import Abort, Detach, Rollback, Runner, RunRecord, StopReason
from .._app import App
from .._console import Console
from .._effects import check_is_own, count_due, due_in, effect_lines
from .._hints import command_for
from .._outcomes import Exit, UsageError, checking_arguments
from .._signals import StopRequests
from .._stores import existing, store_named
from .._text import status_of


def stop(args: Namespace, console: Console, stops: StopRequests) -> int:
    if args.effects and not args.rollback:
        raise UsageError("--effects goes with --rollback: an abort undoes, and a detach keeps")
    reason: StopReason = Detach("trioagent stop")
    if args.abort:
        reason = Abort("trioagent stop --abort")
    elif args.rollback:
        reason = Rollback("trioagent stop --rollback")
    if args.app is None:
        runner = Runner(None, store=store_named(args.store))
    else:
        app = App.parse(args.app)
        with stops.interruptible():
            runner = app.load(args.store)

    async def stop_and_look() -> tuple[RunRecord, list[RunRecord]]:
        async with existing(runner):
            with checking_arguments():
                await runner.get(args.run_id)
            if args.app is not None:
                await check_is_own(runner, args.run_id)
            record = await runner.stop(args.run_id, reason, effects=args.effects)
            tree = await runner.tree(record.id) if isinstance(reason, Abort) else []
            return record, [each for each, _ in tree]

    record, tree = stops.run(stop_and_look)
    if console.json:
        console.send(record)
    else:
        console.say(f"Run {record.id} is {status_of(record)}.")
    if record.status != "completed" and args.effects != "keep":
        _list_what_stands(tree, console)
    if due := due_in(tree):
        command = command_for("try-undos", args.app or "APP", record.id, store=args.store)
        why = (
            "" if args.app or due[0].effect.undo_tries else ", as this command lacks the app's code"
        )
        console.note(f"{count_due(due)} left due{why}. A worker will try, or run: {command}")
    if record.abort_handler == "due":
        command = command_for("resume", "APP", record.id, store=args.store)
        console.note(f"To run the handler now: {command}")
    elif record.status == "completed":
        console.note("It had already ended, so nothing has changed.")
    return Exit.OK


def _list_what_stands(tree: list[RunRecord], console: Console) -> None:
    """Name the effects that no undo will take back, as they are kept or have none."""
    left = [each for run in tree for each in run.effects if each.status in ("done", "uncertain")]
    if left:
        console.note("These are not undone:")
    for effect in left:
        for line in effect_lines(effect, is_live=False):
            console.note(f"  {line}")
