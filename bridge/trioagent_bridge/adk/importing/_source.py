"""This module says what `import_adk` needs of a source, and has what the sources share."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import pydantic
from google.adk.events.event import Event

from trioagent import StoreError

COLUMNS = {
    "sessions": {"app_name", "user_id", "id", "state", "create_time"},
    "events": {"app_name", "user_id", "session_id", "timestamp", "event_data"},
    "app_states": {"app_name", "state"},
    "user_states": {"app_name", "user_id", "state"},
}
_PASSWORD = re.compile(r"(?<=://)\S+(?=@)|(?<=password=)[^&\s]+", re.IGNORECASE)


class SessionKey(NamedTuple):
    """The primary key of a session in ADK."""

    app: str
    user: str
    id: str


class Source(Protocol):
    """A reader of ADK's sessions. It holds only their keys, and reads one session at a time.

    A `ValueError` means that one session or state cannot be read, and a `StoreError` that none can.
    """

    # What an error calls the source. It holds no password.
    name: str
    sessions: list[SessionKey]
    # The pairs of app and user that are known to have `user:` keys.
    users: set[tuple[str, str]]

    async def read(self, key: SessionKey) -> tuple[Sequence[Event], Mapping[str, Any]]:
        """Return a session's events, and its state with the `app:` and `user:` keys."""

    async def shared(self, app: str, user: str) -> Mapping[str, Any]:
        """Return the `app:` and `user:` keys of one of `users`."""


def check_not_pickled(name: str, columns: Mapping[str, set[str]]) -> None:
    if columns["sessions"] and columns["events"] & {"actions", "event_data"} == {"actions"}:
        raise StoreError(
            f"{name} has ADK's old pickle schema (v0), which can run code when it is read: convert "
            "it with `adk migrate session --source_db_url OLD_URL --dest_db_url NEW_URL`, where "
            "a file's URL is sqlite:///PATH, and import the new one"
        )


def check_version(name: str, versions: Collection[object]) -> None:
    for version in versions:
        if str(version) != "1":
            raise StoreError(
                f"{name} has ADK's schema {version!r}, and this trioagent reads schema 1: "
                "upgrade trioagent"
            )


def to_event(data: object) -> Event:
    return Event.model_validate(_to_object(data, "one of its events"))


def to_state(data: object, prefix: str) -> dict[str, Any]:
    """Return a `state` column, whose keys ADK stores without the `prefix` of their scope."""
    state = _to_object(data, f"the {prefix and prefix + ' '}state")
    return {prefix + name: value for name, value in state.items()}


def why_unreadable(error: Exception) -> str:
    if not isinstance(error, pydantic.ValidationError):
        return str(error)
    # The text of pydantic's error is not used, because it quotes the event, which may hold a
    # secret.
    place = ".".join(map(str, error.errors()[0]["loc"])) or "the top"
    return f"the installed ADK cannot read one of its events, at {place}"


def describe(error: Exception, secrets: Sequence[str] = ()) -> str:
    """Return one line on what a service or a driver has raised, with no password in it."""
    if isinstance(error, pydantic.ValidationError):
        return why_unreadable(error)
    text = _PASSWORD.sub("...", str(error))
    for secret in filter(None, secrets):
        text = text.replace(secret, "...")
    return ": ".join([type(error).__name__, *text.strip().splitlines()[:1]])


def _to_object(data: object, what: str) -> dict[str, Any]:
    """Return a JSON column as an object. Some drivers have parsed it, and others give its text."""
    try:
        value = json.loads(data) if isinstance(data, str | bytes) else data
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object")
    return value
