"""This module keeps a password that was typed in the wrong place out of the error about it."""

import re
from collections.abc import Sequence

_PASSWORDS = (
    re.compile(r"://[^:/]*(:.+)@", re.DOTALL),
    re.compile(r"(?:password|secret)(=[^&]+)", re.IGNORECASE),
)


def hide_passwords(text: str, words: Sequence[str]) -> str:
    """Return `text` without the password of any URL among the command's `words`."""
    for word in words:
        for pattern, after in zip(_PASSWORDS, ("@", ""), strict=True):
            for found in pattern.findall(word):
                for spelling in (found, repr(found)[1:-1]):
                    text = text.replace(spelling + after, f"{found[0]}...{after}")
    return text
