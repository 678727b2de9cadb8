"""This module keeps what a sign-in has given in our state, encrypted, so that it outlasts a stop.

Each credential lasts as long as it does under ADK: one under a `temp:` key for its run, and one
that a tool has cached under another key for the session. A process that cannot open one goes
without it, and so asks for a new sign-in.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from google.adk.events.event import Event

from trioagent import RunContext, StepContext
from trioagent._sealing import seal, unseal

from ._notes import to_json
from ._session import SEALED_PREFIX
from ._state import drop_placeholder, holds_a_token, is_credential, tokens_in

logger = logging.getLogger("trioagent")


def seal_credentials(ctx: StepContext, delta: Mapping[str, Any], *, has_signed_in: bool) -> None:
    """Keep the credentials that come of a sign-in, and later changes to them, such as a refresh."""
    for key in keys_to_seal(ctx, delta, has_signed_in=has_signed_in):
        drop_placeholder(key, ctx.state)
        # A value in the clear stays, for a process that cannot open the one that replaces it.
        replaced = [ctx.state[key]] if key in ctx.state and not key.startswith("temp:") else []
        ctx.state[SEALED_PREFIX + key] = seal([_owner(ctx, key), to_json(delta[key]), *replaced])


def keys_to_seal(ctx: RunContext, delta: Mapping[str, Any], *, has_signed_in: bool) -> list[str]:
    """Return the keys of a change that hold what a sign-in has given, in whatever form."""
    if not delta:
        return []
    new = {k: v for k, v in delta.items() if has_signed_in and is_credential(k, v)}
    tokens = tokens_in([new, [value for _, value, _ in _opened(ctx)]])
    return [
        key
        for key, value in delta.items()
        if key in new
        or SEALED_PREFIX + key in ctx.state
        or (not key.startswith("temp:") and holds_a_token(value, tokens))
    ]


def with_credentials(ctx: RunContext, state: dict[str, Any]) -> dict[str, Any]:
    """Return ADK's state with what `seal_credentials` has kept, unless that has been set since."""
    kept = {k: v for k, v, replaced in _opened(ctx) if k not in state or [state[k]] == replaced}
    return state | kept


def _opened(ctx: RunContext) -> Iterator[tuple[str, Any, list[Any]]]:
    """Yield each credential's key and value, and in a list the value that it has replaced."""
    for key in (k.removeprefix(SEALED_PREFIX) for k in ctx.state if k.startswith(SEALED_PREFIX)):
        try:
            owner, value, *replaced = unseal(ctx.state[SEALED_PREFIX + key])
        except LookupError as error:
            logger.debug("a credential of run %s is left out, as %s", ctx.run_id, error)
        else:
            if owner == _owner(ctx, key):
                yield key, value, replaced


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
