"""This module runs a node that code has asked for with `run_node`, under a number that lasts."""

from collections.abc import Awaitable, Callable

from google.adk.agents.context import Context

from trioagent import RunIncompatible
from trioagent.engine._guest import Report

from .._private_api import next_run_id, reserve_run_id
from ._numbering import digest_of
from ._recorder import Recorder
from ._units import Unit


async def run_child(
    recorder: Recorder,
    parent: Unit,
    ctx: Context,
    name: str,
    node_input: object,
    run: Callable[..., Awaitable[Context]],
    *,
    has_a_run_id: bool,
    is_counted: bool,
) -> Context:
    """Run a node by way of `run`, with the number that it has had in any earlier try.

    `has_a_run_id` says that the app has chosen the number itself. `is_counted` says that ADK
    numbers such nodes, which it does not do under a tool.
    """
    failures_before = len(recorder.failures)
    with recorder.asking_for_a_unit(parent, failures_before):
        if has_a_run_id or not (is_counted or parent.runs_own_code):
            child = await run()
        elif is_counted:
            path = await _path_for(recorder, parent, name, node_input, counted_in=ctx)
            child = await run(run_id=path.rpartition("@")[2])
        else:
            path = await _path_for(recorder, parent, name, node_input, counted_in=None)
            with recorder.unit(parent, path) as unit, recorder.inside(unit):
                unit.runs_own_code = True
                with recorder.asking_for_a_unit(unit, failures_before):
                    child = await run()
    # A child that has to wait ends its parent too, whose code then has no use for the state.
    if parent.runs_own_code and not child.interrupt_ids:
        await recorder.catch_up(parent)
    return child


async def _path_for(
    recorder: Recorder, parent: Unit, name: str, node_input: object, *, counted_in: Context | None
) -> str:
    """Return the path that a run has had before, or store a new one for it."""
    stem = f"{counted_in.node_path}/{name}" if counted_in else name
    stored, digest = recorder.numbers[parent.key, stem], digest_of(node_input)

    def next_number() -> int:
        return next_run_id(counted_in, name) if counted_in else len(stored.digests) + 1

    path: str | None = f"{stem}@{next_number()}"
    # After a question ADK finds the finished runs by their order, so that has to stay.
    if not (counted_in and path in recorder.earlier_passes.numbered):
        try:
            path = stored.claim(digest)
            if path is None:
                with recorder.turns.held(), parent.kept_waiting():
                    path = await stored.claim_a_leftover(name, digest)
        except RunIncompatible as error:
            await recorder.guest.fail(error)
    if path is not None:
        reserve_run_id(counted_in, path)
        return path
    await recorder.catch_up(parent)  # The finished units take their numbers first.
    path = stored.add(stem, next_number(), digest)
    reserve_run_id(counted_in, path)
    note = {"runs": path, "unit": parent.key, "input": digest}
    await recorder.guest.store(parent.lane, Report(note))
    return path
