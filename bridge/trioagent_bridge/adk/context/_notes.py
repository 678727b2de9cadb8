"""This module is the stored form of what ADK has done by itself: the `data` of its notes.

It is part of the store format. A note is a JSON object, of one of these kinds:

- `event`: one of ADK's events, in ADK's JSON. `unit` has made it. With `stands_for`, it takes the
  place of the user's message with that `seq`.
- `done`: the key of a unit that has ended, with what came of it. `turn` orders those of a pass.
  A node that has given ADK nothing to know it by has its path in `quiet`, followed by the ids
  of the calls and the digests of the inputs that have led to it.
- `runs`: ADK's path for a node that `unit` is about to run, with a digest of its `input`.
  Where ADK does not number such nodes, the path is only the name and our own number.
- `cancels`: the key of a node that `unit` has cancelled after some `seconds`, with a `turn`.
- `forgets`: the keys of units whose `done` or `cancels` no longer counts, as they are tried again.
- `begins`: the number of a pass, with the ids of the questions that it has `answered`.
- `ends`: the same number, with the questions that it has `asked`, each with the `id`, the `name`
  and the `branch` of ADK's call. If the pass was run more than once, `kept` has the ids of the
  events that count, in their order.
- `refused_media`: the name of an agent whose model has refused a request for its media.
- `refused_results`: the marks of media in tools' results that the note's author goes without.
- `exchanged`: the code of a sign-in, with the `tokens` that it has had. All of it is in `sealed`.
- `sign_in`: the id of a question of a converted call, with the `request` that its tool has made,
  and the changes to the `state` that it had made by then.

A note that only goes with a call's result or with some usage may be empty.

Any of them may have `was`, the values that state keys had before the pass, each in a list that is
empty if the key was missing. A note that holds a credential or a token is stored without it, and
has the whole of itself in `sealed`, encrypted.
"""

import collections
import dataclasses
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pydantic
import pydantic_core
from google.adk.auth.auth_credential import AuthCredentialTypes
from google.adk.events.event import Event

from trioagent import Note
from trioagent._sealing import seal, unseal

logger = logging.getLogger("trioagent")

SIGN_IN = "adk_request_credential"

_STATE_FIELDS = ("state", "was", "in_place", "state_delta", "stateDelta")
_AUTH_TYPES = tuple(kind.value for kind in AuthCredentialTypes)
# The fields of an `AuthCredential`, at any depth, that a client needs to sign its user in.
_PUBLIC_FIELDS = {
    *("authtype", "oauth2", "clientid", "authuri", "state", "nonce", "redirecturi", "audience"),
    *("tokenendpointauthmethod", "codechallengemethod", "prompt", "resourceref"),
}


def to_json(value: object) -> Any:
    """Return ADK's JSON for a value. What has no such form is told by its class."""
    return pydantic_core.to_jsonable_python(
        value,
        exclude_none=True,
        bytes_mode="base64",
        inf_nan_mode="null",
        fallback=lambda unknown: f"<{type(unknown).__name__}>",
    )


def readable(value: object) -> object:
    """Return a value, or only its class if making JSON of it would use it up or never end."""
    return value if _is_readable(value, set()) else f"<{type(value).__name__}>"


def _is_readable(value: object, around: set[int]) -> bool:
    if value is None or isinstance(value, str | int | float | bytes):
        return True
    if isinstance(value, Iterator) or id(value) in around:
        return False
    around.add(id(value))
    try:
        return all(_is_readable(part, around) for part in parts_of(value))
    finally:
        around.remove(id(value))


def parts_of(value: object) -> Iterable[object]:
    """Return the values inside one that pydantic goes through as it makes JSON of that."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return value
    if isinstance(value, pydantic.BaseModel):
        return (item for _, item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return (getattr(value, field.name, None) for field in dataclasses.fields(value))
    return ()


def event_to_json(event: Event) -> dict[str, Any]:
    """Return an event as it is stored, which is without the `temp:` keys that it sets."""
    delta = {k: v for k, v in event.actions.state_delta.items() if not k.startswith("temp:")}
    actions = event.actions.model_copy(update={"state_delta": delta})
    update = {"actions": actions, "output": readable(event.output)}
    data: dict[str, Any] = to_json(event.model_copy(update=update))
    return data


def event_from_json(data: Mapping[str, Any]) -> Event:
    return Event.model_validate_json(pydantic_core.to_json(data))


def protected(
    data: dict[str, Any], secret_keys: Iterable[str] = (), tokens: Collection[str] = ()
) -> dict[str, Any]:
    """Return a note's data as it may be stored.

    `secret_keys` of the state hold credentials, and `tokens` may be anywhere in it.
    """
    harmless = without_secrets(data, frozenset(secret_keys))
    if tokens:
        harmless = _without_tokens(harmless, sorted(tokens, key=len, reverse=True))
    return data if harmless == data else {**harmless, "sealed": seal(data)}


def opened(note: Note) -> Mapping[str, Any]:
    """Return a note's data, which still has `sealed` if this process cannot open that."""
    data: Mapping[str, Any] = note.data or {}
    if "sealed" in data:
        try:
            data = unseal(data["sealed"])
        except LookupError as error:
            logger.debug("a credential of run %s is left out, as %s", note.run_id, error)
    return data


def without_secrets(value: Any, secret_keys: frozenset[str] = frozenset()) -> Any:
    """Return JSON data without the credentials that are in it."""
    if isinstance(value, list):
        return [without_secrets(item, secret_keys) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("authType", value.get("auth_type")) in _AUTH_TYPES:
        return _public_part(value)
    if value.get("name") == SIGN_IN and "response" in value:  # It may be a bare key.
        return {**value, "response": {}}
    return {k: without_secrets(v, secret_keys) for k, v in value.items() if k not in secret_keys}


def kept_events(notes: Iterable[Note]) -> Iterator[tuple[Note, Mapping[str, Any]]]:
    """Yield the events of one host that count, each as a note's data.

    With each goes the note that is stored in its place, which is its own unless a pass has been
    run more than once.
    """
    current: list[tuple[Note, Mapping[str, Any]]] = []
    for note in notes:
        data = opened(note)
        if "event" in data:
            current.append((note, data))
        elif "ends" in data:
            by_id = {each["event"]["id"]: each for _, each in current}
            kept = [by_id[key] for key in data.get("kept", by_id)]
            yield from zip((place for place, _ in current), kept, strict=False)
            current = []
    yield from current


def _without_tokens(value: Any, tokens: Sequence[str], *, is_state: bool = False) -> Any:
    """Return JSON data with a mark in the place of each token.

    A key of the state is left out instead, so that a process that cannot open the note does not
    take the mark for a token.
    """
    if isinstance(value, str):
        for token in tokens:
            value = value.replace(token, "<token>")
    elif isinstance(value, list):
        return [_without_tokens(item, tokens) for item in value]
    elif isinstance(value, dict):
        return {
            _without_tokens(key, tokens): harmless
            for key, item in value.items()
            if (harmless := _without_tokens(item, tokens, is_state=key in _STATE_FIELDS)) == item
            or not is_state
        }
    return value


def _public_part(credential: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _public_part(value) if isinstance(value, dict) else value
        for key, value in credential.items()
        if value is None or key.replace("_", "").lower() in _PUBLIC_FIELDS
    }
