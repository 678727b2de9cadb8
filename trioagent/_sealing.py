"""Encrypting the secrets that a run needs again, such as the answer to a sign-in.

The key is never in the store. It comes from the environment, so that all the workers of an app can
share it. If none is set, each process makes its own, and can then decrypt only what it has
encrypted itself.
"""

import base64
import functools
import hashlib
import json
import os
import secrets
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

KEY_VARIABLE = "TRIOAGENT_SECRET_KEY"
# A shorter key is likely to be a password, which someone who has the store could guess.
_SHORTEST_KEY = 32
_KEY_OF_THIS_PROCESS = secrets.token_hex(_SHORTEST_KEY)


def seal(value: Any) -> dict[str, str]:
    """Return JSON data, encrypted. Raises `ValueError` if that cannot be done here."""
    return {"sealed": _cipher().encrypt(json.dumps(value).encode()).decode()}


def unseal(sealed: object) -> Any:
    """Return what `seal` was given. Raises `LookupError` if it was sealed with another key."""
    cipher = _cipher()
    from cryptography.fernet import InvalidToken

    if not (isinstance(sealed, dict) and isinstance(sealed.get("sealed"), str)):
        raise LookupError("it is not an encrypted value")
    try:
        return json.loads(cipher.decrypt(sealed["sealed"].encode(errors="replace")))
    except InvalidToken:
        raise LookupError(
            f"it was encrypted with another key: give every process the same {KEY_VARIABLE}"
        ) from None


def _cipher() -> "Fernet":
    key = os.environ.get(KEY_VARIABLE, "").strip() or _KEY_OF_THIS_PROCESS
    if len(key) < _SHORTEST_KEY:
        raise ValueError(
            f"{KEY_VARIABLE} must have at least {_SHORTEST_KEY} random characters: "
            "make one with `openssl rand -hex 32`"
        )
    return _cipher_for(key)


@functools.cache
def _cipher_for(key: str) -> "Fernet":
    try:
        from cryptography.fernet import Fernet
    except ImportError:
        raise ValueError(
            "a sign-in is stored encrypted, which needs the cryptography package: "
            "install trioagent's adk extra in this process too"
        ) from None
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(key.encode()).digest()))
