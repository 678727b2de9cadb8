"""Finishing a text of JSON that was cut off, once its value is known.

A call's arguments are streamed as the model spells them, and are stored as a value. A reader that
has missed their last pieces needs an end that fits the spelling which it has had so far.
"""

import contextlib
import json
import re

from ._values import to_readable, to_text

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_TOKENS = re.compile(rf'{_STRING}|[{{}}\[\]:,]|[^\s{{}}\[\]:,"]++|".*', re.DOTALL)
# What an open string has of whole characters, and then of an escape that is not yet whole.
_OPEN_STRING = re.compile(r'"((?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+)(\\.*|)', re.DOTALL)
# A character may have been cut between the two halves in which JSON escapes it.
UTF_16 = "utf-16-le", "surrogatepass"


def rest_of_json(start: str, value: object) -> str | None:
    """Return what makes `start` a text of `value`, or None if nothing can."""
    if not start.strip():
        return to_readable(value)
    with contextlib.suppress(ValueError, RecursionError):
        return "" if _parse(to_text(start)) == value else None
    with contextlib.suppress(ValueError, IndexError, RecursionError):
        had, tokens = _TOKENS.findall(start), _TOKENS.findall(to_readable(value))
        rest = _rest_of_token(had[-1], tokens[len(had) - 1]) + "".join(tokens[len(had) :])
        if _parse(to_text(start + rest)) == value:
            return rest
    return None


def _rest_of_token(start: str, token: str) -> str:
    if not (token.startswith('"') and (string := _OPEN_STRING.fullmatch(start))):
        return token[len(start) :] if token.startswith(start) else ""
    had, escape = str(_parse(f'"{string[1]}"')), string[2]
    rest = str(_parse(token)).encode(*UTF_16)[len(had.encode(*UTF_16)) :]
    end_of_escape = ""
    if escape:
        end_of_escape = f"\\u{int.from_bytes(rest[:2], 'little'):04x}"[len(escape) :]
        rest = rest[2:]
    return end_of_escape + json.dumps(rest.decode(*UTF_16))[1:]


def _parse(text: str) -> object:
    return json.loads(text, strict=False)  # Models put raw line breaks in strings.
