"""This module does an ADK client's part in a sign-in, for a user who has only a URL or a key."""

from typing import Any

from .. import Question

SIGN_IN = "adk_request_credential"


def is_sign_in(question: Question) -> bool:
    return question.tool == SIGN_IN


def oauth_of(question: Question) -> dict[str, Any]:
    """Return the OAuth fields of a sign-in. One that asks for a key has none."""
    config = question.details if isinstance(question.details, dict) else {}
    return (config.get("exchangedAuthCredential") or {}).get("oauth2") or {}


def prompt_for(question: Question) -> str:
    is_oauth = "authUri" in oauth_of(question)
    return f"{'The URL that you end up at' if is_oauth else 'The key'}, which is not shown"


def to_sign_in(question: Question, text: str, parsed: object) -> Any:
    """Return the answer that `text` gives. `parsed` is its value as JSON, or else the text."""
    if isinstance(parsed, dict):
        return parsed
    # A key such as 12e4 only looks like a number.
    text, oauth = (parsed if isinstance(parsed, str) else text).strip(), oauth_of(question)
    if "authUri" not in oauth:
        return text
    credential = question.details["exchangedAuthCredential"]
    answered = credential | {"oauth2": oauth | {"authResponseUri": text}}
    return question.details | {"exchangedAuthCredential": answered}
