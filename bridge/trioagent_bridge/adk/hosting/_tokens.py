"""This module knows the tokens that a guest's code may have seen, and keeps them out of the store.

Code may put a token anywhere, as a bare string or inside a header, so it is looked for by its text.
"""

from collections.abc import Collection, Iterable, Mapping, MutableMapping
from typing import Any

from trioagent.engine._guest import Guest

from ..context._notes import opened, protected
from ..context._sealed import seal_value, sealed_tokens
from ..context._session import SEALED_PREFIX
from ..context._state import (
    holds_a_token,
    is_adks_credential,
    is_credential,
    tokens_in,
    tokens_of_credentials,
)


class Tokens:
    """The tokens that have appeared in a session. `state` is that session's state in ADK."""

    def __init__(self, guest: Guest, state: Mapping[str, Any]) -> None:
        self._guest, self._state, self._ctx = guest, state, guest.context()
        self._known = sealed_tokens(self._ctx) | tokens_of_credentials(state)
        self._notes_read = 0

    def protected(
        self, data: dict[str, Any], delta: Mapping[str, Any], secret_keys: Iterable[str] = ()
    ) -> dict[str, Any]:
        """Return the data of a note that makes a change to the state, as it may be stored."""
        return protected(data, secret_keys, self._with_those_of(delta))

    def seal(self, delta: Mapping[str, Any], state: MutableMapping[str, Any]) -> None:
        """Encrypt each value of a change that holds a token, or that replaces an encrypted one.

        A value that is recognised as a credential is skipped, because its note stores it encrypted.
        """
        tokens = self._with_those_of(delta)
        for key, value in delta.items():
            if not key.startswith("temp:") and (
                SEALED_PREFIX + key in state
                or (holds_a_token(value, tokens) and not is_credential(key, value))
            ):
                seal_value(self._ctx, state, key, value, tokens)

    def _with_those_of(self, delta: Mapping[str, Any]) -> Collection[str]:
        notes = self._guest.notes[(start := self._notes_read) :]
        exchanged = [data["tokens"] for data in map(opened, notes) if "exchanged" in data]
        # ADK puts the answer to a sign-in straight into the state, with no event.
        in_place = [v for k, v in list(self._state.items()) if is_adks_credential(k, v)]
        self._known |= tokens_in([exchanged, in_place]) | tokens_of_credentials(delta)
        self._notes_read = start + len(notes)
        return frozenset(self._known)
