"""This module takes a chat's last turns back, for an edit or a regenerate.

That takes a fork, a Rollback of each run, and then a new run. Each of those is a separate
transaction, so a request can be cut off between them. Three things make that safe. All that can be
checked is checked first. The fork is made before anything is taken away. And the same request, sent
again, goes on from wherever it was cut off.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import Literal, TypeAlias

from ... import Rollback, RunConflict, RunNotFound, RunRecord
from .._errors import HTTPError, explain
from .._records import FINAL
from ._chat import Chat, standing

Choice: TypeAlias = Literal["undo", "keep"] | None

_MAY_STAND = "running", "done", "uncertain"


@contextlib.asynccontextmanager
async def rewinding(
    chat: Chat, runs: list[RunRecord], effects: Choice, new_id: str
) -> AsyncIterator[str | None]:
    """Roll back `runs`, which are the chat's last ones, for a block that starts the run `new_id`.

    If they are more than one turn, they are first kept in a fork, and the block is given the fork's
    id. It is the old turns that get a new id, because a client knows only the chat's own.
    """
    chat.service.check_room()
    due = [(run, await _choose(chat, run, effects)) for run in runs if run.status != "rolled_back"]
    fork = await _fork(chat, runs)
    has_changed = False
    try:
        for run, choice in reversed(due):
            try:
                await chat.runner.stop(run.id, Rollback("its user has asked again"), effects=choice)
            except RunConflict:
                if any(each.id == new_id for each in await chat.runs()):
                    break  # The same request has come twice, and the other has done it all.
                raise RunConflict("the chat has moved on meanwhile: load it again") from None
            has_changed = True
        yield fork
    except Exception as error:
        if not has_changed:
            raise
        problem, kept = explain(error), f", and the chat {fork!r} has them" if fork else ""
        message = f"{problem}. Turns were taken back already{kept}: repeat the request to finish"
        raise HTTPError(problem.status, problem.kind, message) from None


async def _fork(chat: Chat, runs: list[RunRecord]) -> str | None:
    """Return the fork that has these runs. A request that was cut off may have made it."""
    fork = chat.fork_id(runs[0].id, runs[-1].id)
    if len(standing(runs)) > 1:
        with contextlib.suppress(RunConflict, RunNotFound):
            await chat.runner.fork(chat.id, user=chat.user, new_id=fork)
    return fork if await chat.runner.runs(session=fork, user=chat.user, limit=1) else None


async def _choose(chat: Chat, run: RunRecord, effects: Choice) -> Choice:
    """Return what is to become of a run's effects, or raise if the client has not chosen.

    This is checked here because a Rollback of an unfinished run would undo them without asking.
    """
    async with chat.service.whole_reads:
        records = [record for record, _ in await chat.runner.tree(run.id)]
    made = (effect for record in records for effect in record.effects)
    names = ", ".join({effect.name: None for effect in made if effect.status in _MAY_STAND})
    if not names:
        return None
    if effects is None:
        raise HTTPError(
            409,
            "EffectsStand",
            f"a turn that this would take back has made effects ({names}), which a new answer "
            'may make again: send "effects": "undo" or "keep"',
        )
    if effects == "keep" and run.status not in FINAL:
        raise RunConflict(
            f"an unfinished turn's effects ({names}) may be half done, so they cannot be kept: "
            'let it finish, or send "effects": "undo"'
        )
    return effects
