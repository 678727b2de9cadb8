"""This module converts our state to an ADK session's and back, and keeps credentials unstored.

ADK's auth code caches tokens under keys that would be stored. Here they go under a `temp:` key, so
they last for the run, and ADK still finds them where it put them.

An object under a `temp:` key must never be copied, so do not use `deepcopy` to take a snapshot of
ADK's state. To see what ADK's code changes, call `to_adk_state` twice, give ADK one of the results,
and compare the two with `changed` afterwards.
"""

import copy
import logging
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any

from google.adk.auth.auth_credential import AuthCredential, AuthCredentialTypes
from pydantic import BaseModel

from ._objects import HANDLE_PREFIX, is_object, objects_in, put_object, refresh_objects
from ._session import KEPT_EVENT_PREFIX, SEALED_PREFIX

logger = logging.getLogger("trioagent")

_CREDENTIAL_PREFIX = "temp:adk-credential:"
# ADK's OpenAPI tools and its Google Cloud tools keep their tokens under keys that end so.
_CREDENTIAL_KEYS = ("_existing_exchanged_credential", "_token_cache")
_AUTH_TYPES = tuple(AuthCredentialTypes)
_TOKEN_FIELDS = (
    *("access_token", "refresh_token", "id_token", "api_key", "token", "password"),
    *("accessToken", "refreshToken", "idToken", "apiKey"),
)
# A shorter text could be in any value by chance.
_SHORTEST_TOKEN = 8


def to_adk_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return our state as ADK's: the `temp:` objects themselves, and copies of all else."""
    objects = objects_in(state)
    keys = (key for key in state if not key.startswith((KEPT_EVENT_PREFIX, HANDLE_PREFIX)))
    hidden_last = sorted(keys, key=lambda key: key.startswith(_CREDENTIAL_PREFIX))
    return {
        key.removeprefix(_CREDENTIAL_PREFIX): objects[key]
        if key in objects
        else copy.deepcopy(state[key])
        for key in hidden_last
    }


def changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of one of ADK's states that are new or different since an earlier one."""
    return {k: v for k, v in after.items() if k not in before or _differs(k, before[k], v)}


def apply_delta(
    delta: Mapping[str, Any], state: MutableMapping[str, Any], *, is_noted: bool = True
) -> None:
    """Write ADK's changes to our state, or to a dict that is to be a new run's `state`.

    `is_noted` says that the change is also stored in a note, where later runs find its credentials,
    encrypted.
    """
    for key, value in delta.items():
        if is_object(key, value):
            put_object(state, key, value)
        else:
            state[ours := _key_for(key, value, state)] = value
            state.pop(HANDLE_PREFIX + key, None)
            if is_noted and ours != key and is_credential(key, value):
                drop_placeholder(key, state)
    refresh_objects(state)


def drop_placeholder(key: str, state: MutableMapping[str, Any]) -> None:
    """Remove a key's value if it is empty, because it would hide a credential from later runs.

    An empty value that is stored afterwards does hide the credential. That is how an app signs its
    user out.
    """
    if not state.get(key):
        state.pop(key, None)


def remove_key(key: str, state: MutableMapping[str, Any]) -> None:
    """Remove one of ADK's keys from our state, in whichever form it is kept."""
    for prefix in "", _CREDENTIAL_PREFIX, SEALED_PREFIX:
        state.pop(prefix + key, None)


def is_credential(key: str, value: object) -> bool:
    return key.endswith(_CREDENTIAL_KEYS) or _holds_secret(value)


def is_lasting(key: str, value: object) -> bool:
    """Return whether an item of ADK's state is stored as it is, under its own key."""
    return not (key.startswith("temp:") or is_credential(key, value))


def tokens_in(credentials: object) -> set[str]:
    """Return the tokens and keys that are in some credentials."""
    holders = filter(None, map(_fields_of, _values_in(credentials)))
    found = (fields.get(name) for fields in holders for name in _TOKEN_FIELDS)
    return {each for each in found if isinstance(each, str) and len(each) >= _SHORTEST_TOKEN}


def tokens_of_credentials(state: Mapping[str, Any]) -> set[str]:
    """Return the tokens and keys of those values of ADK's state that are credentials."""
    return tokens_in([value for key, value in state.items() if is_credential(key, value)])


def is_adks_credential(key: str, value: object) -> bool:
    """Return whether a value is a credential as ADK keeps one. It does not look deep inside."""
    return key.endswith(_CREDENTIAL_KEYS) or (key.startswith("temp:") and _is_secret(value))


def holds_a_token(value: object, tokens: Collection[str]) -> bool:
    texts = (each for each in _values_in(value) if isinstance(each, str))
    return bool(tokens) and any(token in text for text in texts for token in tokens)


def _differs(key: str, before: object, after: object) -> bool:
    if is_object(key, after) and type(after) not in (dict, list):
        return before is not after
    try:
        # The values are compared inside lists, so that a NaN equals itself.
        return [before] != [after]
    # Comparing arrays or data frames raises, so they count as changed.
    except Exception:
        return True


def _key_for(key: str, value: object, state: Mapping[str, Any]) -> str:
    """Return the key of our state for one of ADK's items. A credential gets a `temp:` key."""
    if key.startswith("temp:"):
        return key
    is_known = _CREDENTIAL_PREFIX + key in state or SEALED_PREFIX + key in state
    if key.endswith(_CREDENTIAL_KEYS) or is_known:
        return _CREDENTIAL_PREFIX + key
    if _holds_secret(value):
        logger.warning(
            "state[%r] holds a credential, so it lasts for this run and is not stored: "
            "keep credentials in a credential_service",
            key,
        )
        return _CREDENTIAL_PREFIX + key
    return key


def _holds_secret(value: object) -> bool:
    return any(map(_is_secret, _values_in(value)))


def _is_secret(value: object) -> bool:
    if isinstance(value, AuthCredential):
        return True
    if (fields := _fields_of(value)) is not None:
        return _has_credential_fields(fields)
    # google-auth's `to_json` gives a credential as a string of this form.
    return isinstance(value, str) and value.startswith("{") and '"refresh_token"' in value


def _has_credential_fields(fields: Mapping[str, Any]) -> bool:
    kind = fields.get("auth_type", fields.get("authType"))
    secret_fields = ("api_key", "apiKey", "http", "oauth2", "service_account", "serviceAccount")
    if kind in _AUTH_TYPES and any(map(fields.get, secret_fields)):
        return True
    if "tokenEndpointAuthMethod" in fields:  # It is ADK's `OAuth2Auth`, dumped by its aliases.
        return any(map(fields.get, ("accessToken", "refreshToken", "clientSecret")))
    return any(map(fields.get, ("access_token", "refresh_token", "client_secret")))


def _fields_of(value: object) -> Mapping[str, Any] | None:
    if isinstance(value, BaseModel):
        return dict(value)
    return value if isinstance(value, Mapping) else None


def _values_in(value: object) -> Iterator[object]:
    """Yield a value and all that is inside it. One under a `temp:` key may contain itself."""
    pending, entered = [value], {}
    while pending:
        yield (each := pending.pop())
        if isinstance(each, BaseModel | Mapping | list | tuple) and id(each) not in entered:
            entered[id(each)] = each  # It is kept, so that nothing else gets its id.
            fields = _fields_of(each)
            pending += each if fields is None else fields.values()
