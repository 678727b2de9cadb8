"""This module defines the `data` of the notes in which ADK's own work is stored.

All of this is part of the store format. `hosting/__init__.py` explains passes and units. A note's
data is a JSON object, whose kind is known by one of these keys:

- `event` is one of ADK's events, in ADK's JSON. `unit` is the key of the unit that has made it. If
  there is a `stands_for`, the event takes the place of the user's message with that `seq`.
- `done` is the key of a unit that has ended, and the other keys are its outcome. `turn` is the
  outcome's place in the order of the pass. If a node has left no event by which ADK would know that
  it has finished, `quiet` has the node's path. The ids of the calls and the digests of the inputs
  that have led to the node follow that path.
- `runs` is ADK's path for a node that `unit` is about to run, and `input` is a digest of the node's
  input. Where ADK does not number such nodes, the path is only the name and our own number.
- `cancels` is the key of a node that `unit` has cancelled after some `seconds`. It has a `turn`
  too.
- `forgets` lists the keys of units that are tried again, so that their `done` or `cancels` no
  longer counts.
- `begins` is the number of a pass, and `answered` has the ids of the questions whose answers it
  takes.
- `ends` is the same number. `asked` has the questions that the pass leaves open, each with the
  `id`, the `name` and the `branch` of ADK's call. If the pass was run more than once, `kept` has
  the ids of the events that count, in their order.
- `refused_media` is the name of an agent whose model has refused a request because of its media.
- `refused_results` has the marks of the media in tools' results that the note's author has to go
  without.
- `exchanged` is the code of a sign-in, and `tokens` is what the code was exchanged for. Both are
  only inside `sealed`.
- `sign_in` is the id of a question that a converted call has asked. `request` is what its tool has
  asked for, and `state` has the changes that the tool had made by then.

The data may also be empty, if the note only goes with a call's result or with some usage.

Any note may have `was`, the values that some keys of the state had before the pass. Each value is
in a list, which is empty if the key was missing. A note that holds a credential or a token is
stored without it, and its whole data is then in `sealed`, encrypted.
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
    """Return ADK's JSON for a value. Anything that has no JSON form becomes its class's name."""
    return pydantic_core.to_jsonable_python(
        value,
        exclude_none=True,
        bytes_mode="base64",
        inf_nan_mode="null",
        fallback=lambda unknown: f"<{type(unknown).__name__}>",
    )


def readable(value: object) -> object:
    """Return a value if it is safe to make JSON of, and otherwise the name of its class.

    It is not safe if it holds an iterator, which that would use up, or if it contains itself.
    """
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
    """Return the values that pydantic visits inside `value` when it makes JSON of it."""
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
    """Return a note's data in a form that is safe to store, with any secret encrypted.

    `secret_keys` are the keys of the state that hold credentials. `tokens` are texts that may
    appear anywhere in the data.
    """
    harmless = without_secrets(data, frozenset(secret_keys))
    if tokens:
        harmless = _without_tokens(harmless, sorted(tokens, key=len, reverse=True))
    return data if harmless == data else {**harmless, "sealed": seal(data)}


def opened(note: Note) -> Mapping[str, Any]:
    """Return a note's data, decrypted. If this process cannot do that, it still has `sealed`."""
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
    # The whole response to a sign-in is dropped, because it may be a bare API key.
    if value.get("name") == SIGN_IN and "response" in value:
        return {**value, "response": {}}
    return {k: without_secrets(v, secret_keys) for k, v in value.items() if k not in secret_keys}


def kept_events(notes: Iterable[Note]) -> Iterator[tuple[Note, Mapping[str, Any]]]:
    """Yield the data of each event that counts among one host's notes, paired with a note.

    That note gives the event its position in the run. It is the event's own note, unless the pass
    was run more than once and its events have come in another order.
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
