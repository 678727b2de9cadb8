"""This module reads one user's chat from the store, and names its runs.

A client names a turn by the id of the user's message, and the server keeps no table of such ids. So
a run's id ends with the id of its message. It begins with a digest of whose chat it is, and of
which try at the message this is. A request that is repeated therefore names the same run on any
replica.
"""

import itertools
import json
import re
from typing import Any, NamedTuple

import attrs
from starlette.requests import Request

from ... import Handover, Runner, RunRecord
from .._access import acting_user
from .._errors import bad_request, checking_request
from .._records import LIVE
from .._service import Service
from ._turn import Turn, digest

_PLAIN_ID = r"[A-Za-z0-9_-]{1,100}"
_RUN_ID = re.compile(rf"chat_[0-9a-f]{{32}}_({_PLAIN_ID})")
_LONGEST_CHAT_ID = 400


class Past(NamedTuple):
    """All of a chat, as it is now."""

    turns: list[tuple[Turn, RunRecord]]
    state: dict[str, Any]


@attrs.frozen
class Chat:
    """A session of the user that a request acts as. The routes reach runs only through a chat."""

    service: Service
    user: str
    id: str

    @property
    def runner(self) -> Runner:
        return self.service.runner

    def run_id(self, message_id: str, attempt: str | int) -> str:
        message = plain_id(message_id)
        whose = digest(json.dumps([self.service.app, self.user, self.id, message, attempt]))
        return f"chat_{whose}_{message}"

    def fork_id(self, first_run: str, last_run: str) -> str:
        """Return the id of the chat that keeps these runs and those between them."""
        ending = "~" + digest(json.dumps([first_run, last_run]), 12)
        return self.id[: _LONGEST_CHAT_ID - len(ending)] + ending

    async def runs(self) -> list[RunRecord]:
        """Return all of its runs, oldest first, with those that were rolled back."""
        with checking_request():
            return await self.runner.runs(session=self.id, user=self.user, limit=None)

    async def turn(self, run_id: str) -> Turn:
        turn = Turn(run_id)
        async for event in self.runner.events(run_id, follow=False):
            turn.take(event)
        return turn

    async def state(self) -> dict[str, Any]:
        return (await self.runner.states([self.id], user=self.user))[self.id]

    async def past(self) -> Past:
        """Read the whole chat. The caller holds `whole_reads`."""
        # The records come first, so that a run which reads as finished has all of its events.
        records = {record.id: record for record in standing(await self.runs())}
        order = {run_id: place for place, run_id in enumerate(records)}
        session = await self.runner.session(self.id, user=self.user)
        turns = [
            (Turn(run_id, events), records.pop(run_id))
            for run_id, events in itertools.groupby(session.events, lambda event: event.run_id)
            if run_id in records
        ]
        # The rest are queued, or were stopped while they were. Their user has still sent them.
        turns += [(await self.turn(run.id), run) for run in records.values()]
        return Past(sorted(turns, key=lambda each: order[each[1].id]), session.state)


def open_chat(service: Service, request: Request, chat_id: str, user: str | None) -> Chat:
    if not (0 < len(chat_id) <= _LONGEST_CHAT_ID and chat_id.isprintable()):
        raise bad_request(f"a chat's id must be 1 to {_LONGEST_CHAT_ID} printable characters")
    if chat_id in (".", ".."):
        raise bad_request(f"the chat's id {chat_id!r} cannot be part of a URL: choose another")
    return Chat(service, acting_user(request, user) or "default", chat_id)


def plain_id(message_id: str) -> str:
    """Return a message's id as it stands in a run's id. To apply this twice changes nothing."""
    return message_id if re.fullmatch(_PLAIN_ID, message_id) else digest(message_id)


def message_id_of(run_id: str) -> str:
    """Return the id of the message that began a run, also if no chat client has sent it."""
    found = _RUN_ID.fullmatch(run_id)
    return found[1] if found else plain_id(f"{run_id}-user")


def standing(runs: list[RunRecord]) -> list[RunRecord]:
    """Return the runs that are turns of the chat. The agent "user" only sets state."""
    return [run for run in runs if run.status != "rolled_back" and run.agent != "user"]


def goes_on(record: RunRecord) -> bool:
    """Return whether a run is live, or is about to be without anyone's help."""
    if record.status == "waiting":
        return not record.questions and record.wakes_at is None
    if record.status == "detached":
        return isinstance(record.reason, Handover)
    return record.status in LIVE


def describe(turn: Turn, record: RunRecord) -> dict[str, Any]:
    """Return a turn's metadata. It always has every key, because clients merge it with the last."""
    is_live = goes_on(record)
    messages = [reply.message for reply in turn.replies() if reply.message is not None]
    is_completed = record.status == "completed"
    return {
        "runId": record.id,
        "status": "running" if is_live else record.status,
        "finish": messages[-1].finish if messages and is_completed else None,
        "error": record.error if record.status == "failed" else None,
        "reason": None if is_live or record.reason is None else record.reason.message,
        "wakesAt": record.wakes_at,
        "output": None if record.output == record.text else record.output,
        "usage": {
            "inputTokens": record.total_usage.input_tokens,
            "outputTokens": record.total_usage.output_tokens,
        },
    }
