"""This module checks a PostgreSQL URL, and gives the form of it that is safe to show."""

import re
from urllib.parse import unquote

SCHEMES = ("postgresql://", "postgres://")

MALFORMED = (
    "this is not a PostgreSQL URL: write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with any of @ / ? & % and space inside a part percent-encoded"
)

# An `@` anywhere else means that a password has spilled into a part that errors quote.
_URL = re.compile(r"(\w+://)(?:([^:@/?]*)(?::[^@/?]*)?@)?([^@?]*)(?:\?([^@]*))?")
_SECRET = re.compile(r"password|secret|scram_")


def without_secrets(url: str) -> str:
    parts = _URL.fullmatch(url)
    if parts is None or parts[1] not in SCHEMES or not url.isprintable():
        raise ValueError(MALFORMED)
    scheme, user, place, query = parts.groups("")
    kept = [
        option
        for option in query.split("&")
        if option and not _SECRET.search(unquote(option.partition("=")[0]))
    ]
    return scheme + (user and f"{user}@") + place + (f"?{'&'.join(kept)}" if kept else "")
