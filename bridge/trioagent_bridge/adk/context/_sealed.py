"""This module stores the credentials of a sign-in in our state, encrypted, to outlast a stop.

Each credential lasts as long as it does under ADK. One under a `temp:` key lasts for its run, and
one that a tool has cached under another key lasts for the session. A process that cannot decrypt a
credential goes without it, and so asks for a new sign-in.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

from google.adk.events.event import Event

from trioagent import RunContext, StepContext
from trioagent._sealing import seal, unseal

from ._notes import to_json
from ._session import SEALED_PREFIX
from ._state import drop_placeholder, holds_a_token, is_credential, tokens_in, tokens_of_credentials

logger = logging.getLogger("trioagent")


class _Kept(NamedTuple):
    key: str
    value: Any
    # The tokens that are in the value, by which a later copy of one is known.
    tokens: list[str]
    # The value in the clear that it has replaced, if there was one.
    replaced: list[Any]


def seal_credentials(ctx: StepContext, delta: Mapping[str, Any], *, has_signed_in: bool) -> None:
    """Keep the credentials that come of a sign-in, and later changes to them, such as a refresh."""
    if keys := keys_to_seal(ctx, delta, has_signed_in=has_signed_in):
        tokens = sealed_tokens(ctx) | tokens_of_credentials(delta)
        for key in keys:
            seal_value(ctx, ctx.state, key, delta[key], tokens)


def seal_value(
    ctx: RunContext, state: MutableMapping[str, Any], key: str, value: object, tokens: Iterable[str]
) -> None:
    """Put a value in the run's state, encrypted, with a list of the `tokens` that it holds."""
    drop_placeholder(key, state)
    # A value in the clear stays, for a process that cannot open the one that replaces it.
    replaced = [state[key]] if key in state and not key.startswith("temp:") else []
    held = [token for token in tokens if holds_a_token(value, [token])]
    state[SEALED_PREFIX + key] = seal([_owner(ctx, key), to_json(value), held, replaced])


def keys_to_seal(ctx: RunContext, delta: Mapping[str, Any], *, has_signed_in: bool) -> list[str]:
    """Return the keys of a change that hold what a sign-in has given, in whatever form."""
    if not delta:
        return []
    credentials = {k: v for k, v in delta.items() if is_credential(k, v)}
    # A sign-in of a graph inside this call is known only by the credential that it has left.
    sealed, fresh = sealed_tokens(ctx), tokens_in(credentials)

    def is_secret(key: str, value: object) -> bool:
        if key in credentials and has_signed_in:
            return True
        tokens = sealed if key in credentials else sealed | fresh
        return not key.startswith("temp:") and holds_a_token(value, tokens)

    return [k for k, v in delta.items() if SEALED_PREFIX + k in ctx.state or is_secret(k, v)]


def sealed_tokens(ctx: RunContext) -> set[str]:
    """Return the tokens that are in the encrypted values of the state."""
    return {token for kept in _opened(ctx) for token in kept.tokens}


def with_credentials(ctx: RunContext, state: dict[str, Any]) -> dict[str, Any]:
    """Return ADK's state with the values that `seal_value` has stored, decrypted.

    If a key has been set in the clear since then, that newer value stands.
    """
    kept = {k: v for k, v, _, replaced in _opened(ctx) if k not in state or [state[k]] == replaced}
    return state | kept


def _opened(ctx: RunContext) -> Iterator[_Kept]:
    for key in (k.removeprefix(SEALED_PREFIX) for k in ctx.state if k.startswith(SEALED_PREFIX)):
        try:
            owner, *fields = unseal(ctx.state[SEALED_PREFIX + key])
        except LookupError as error:
            logger.debug("a credential of run %s is left out, as %s", ctx.run_id, error)
        else:
            if owner == _owner(ctx, key):
                yield _Kept(key, *fields)


def credentials_in(events: Iterable[Event]) -> dict[str, Any]:
    """Return the credentials that ADK's own events have set. Their notes keep those encrypted."""
    found: dict[str, Any] = {}
    for event in events:
        for key, value in event.actions.state_delta.items():
            if key in found or is_credential(key, value):
                found[key] = value
    return found


def _owner(ctx: RunContext, key: str) -> list[str | None]:
    """Return the names of a credential's owner, which are encrypted together with it.

    Clients can see the state. Because of these names, a value that is copied to another user or key
    is of no use there.
    """
    return [ctx.app, ctx.user, key, ctx.run_id if key.startswith("temp:") else None]
