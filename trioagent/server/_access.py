"""This module decides what a request may see and do, given the user that the hook named for it.

That user is the request's caller. If the server has no user hook, the caller is None, and may act
as anyone.
"""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request

from .. import RunNotFound, RunRecord
from .._ancestors import up_to_root
from ._errors import HTTPError
from ._service import Service

CALLER = "trioagent.user"  # The caller is kept under this key in a request's scope.


def acting_user(
    request: Request, named: str | None = None, state: Mapping[str, Any] | None = None
) -> str | None:
    """Return the user that a request acts as, given the one that it names and the state it sets."""
    caller: str | None = request.scope[CALLER]
    if caller is None:
        return named
    if named not in (None, caller):
        raise HTTPError(403, "Forbidden", f"you can act only as the user {caller!r}")
    if any(key.startswith("app:") for key in state or ()):
        raise HTTPError(403, "Forbidden", "app: keys are shared by all users: leave them out")
    return caller


def own_id(request: Request, run_id: str) -> str:
    """Return the id under which the caller's `run_id` is stored.

    Each caller has ids of their own, because a conflict would reveal another user's run.
    """
    if (caller := request.scope[CALLER]) is None:
        return run_id
    return f"run_{hashlib.sha256(json.dumps([caller, run_id]).encode()).hexdigest()[:32]}"


async def find_run(service: Service, request: Request, run_id: str) -> RunRecord:
    """Return a run's record. A run that is not the caller's is reported as not found."""
    for each in dict.fromkeys([own_id(request, run_id), run_id]):
        with contextlib.suppress(RunNotFound, ValueError):
            record = await service.runner.get(each)
            if is_callers(request, record) and await is_served(service, record):
                return record
    raise RunNotFound(run_id=run_id)


def is_callers(request: Request, record: RunRecord) -> bool:
    return request.scope[CALLER] in (None, record.user)


async def is_served(service: Service, record: RunRecord) -> bool:
    """Return whether a run is of this server's app, or is nested in one that is."""
    *_, last = await up_to_root(service.runner, record, until_app=service.app)
    return last.app == service.app


async def check_may_answer(service: Service, request: Request, record: RunRecord) -> None:
    """Refuse an answer from anyone but the user of the run's root, as a resume does."""
    if request.scope[CALLER] is not None:
        *_, record = await up_to_root(service.runner, record)
    if not is_callers(request, record):
        raise HTTPError(
            403, "Forbidden", "this run is nested in another user's, who answers for it"
        )


def check_is_operator(request: Request, what: str) -> None:
    if request.scope[CALLER] is not None:
        raise HTTPError(403, "Forbidden", f"only an operator may {what}, and you act as one user")
