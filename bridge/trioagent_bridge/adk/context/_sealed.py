"""This module keeps what a sign-in has given in our state, encrypted, so that it outlasts a stop.

Each credential lasts as long as it does under ADK: one under a `temp:` key for its run, and one
that a tool has cached under another key for the session. A process that cannot open one goes
without it, and so asks for a new sign-in.
"""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from google.adk.events.event import Event

from trioagent import RunContext, StepContext
from trioagent._sealing import seal, unseal

from ._notes import to_json
from ._session import SEALED_PREFIX
from ._state import is_credential

logger = logging.getLogger("trioagent")


def seal_credentials(ctx: StepContext, delta: Mapping[str, Any], *, has_signed_in: bool) -> None:
    """Keep the credentials that come of a sign-in, and later changes to them, such as a refresh."""
    for key, value in delta.items():
        if SEALED_PREFIX + key in ctx.state or (has_signed_in and is_credential(key, value)):
            ctx.state[SEALED_PREFIX + key] = seal([_owner(ctx, key), to_json(value)])


def opened_credentials(ctx: RunContext) -> dict[str, Any]:
    """Return the credentials that `seal_credentials` has kept, by ADK's keys."""
    found = {}
    for key in (k.removeprefix(SEALED_PREFIX) for k in ctx.state if k.startswith(SEALED_PREFIX)):
        try:
            owner, value = unseal(ctx.state[SEALED_PREFIX + key])
        except LookupError as error:
            logger.debug("a credential of run %s is left out, as %s", ctx.run_id, error)
        else:
            if owner == _owner(ctx, key):
                found[key] = value
    return found


def credentials_in(events: Iterable[Event]) -> dict[str, Any]:
    """Return the credentials that ADK's own events have set. Their notes keep those encrypted."""
    found: dict[str, Any] = {}
    for event in events:
        for key, value in event.actions.state_delta.items():
            if key in found or is_credential(key, value):
                found[key] = value
    return found


def _owner(ctx: RunContext, key: str) -> list[str | None]:
    """Return whose a credential is. Clients see the state, and a copy must be of no use."""
    return [ctx.app, ctx.user, key, ctx.run_id if key.startswith("temp:") else None]
