"""This module says what went wrong with a request, what to do, and whether to try again."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

import attrs

from ._endpoint import CHECK_URL, Endpoint

TRY_LATER = "try again later"
# As a failure's `retries`, this leaves the limit to the model's `max_retries`.
UNLIMITED_RETRIES = 1_000_000


@attrs.define(eq=False, str=False)
class Failure(Exception):
    """One failed attempt. `cause` completes "the model server ...".

    `detail` is foreign text, which may hold a secret. `retries` is the most that are worth making.
    """

    cause: str
    remedy: str
    detail: str = attrs.field(default="", repr=False)
    retries: int = 0
    status: int | None = None
    retry_after: float = 0.0

    def describe(self, endpoint: Endpoint) -> str:
        detail = endpoint.quote(self.detail)
        cause = f"{self.cause} ({detail})" if detail else self.cause
        return f"the model server at {endpoint.name} {cause}: {self.remedy}"


def too_much(what: str) -> Failure:
    return Failure(f"sent over {what}", "limit the reply with max_tokens in extra_body")


def not_a_reply(body: str) -> Failure:
    return Failure("sent something that is not a chat completion", CHECK_URL, _detail(body))


def error_in_reply(error: object) -> Failure:
    return Failure("reported an error", f"correct what it names, or {TRY_LATER}", _message(error))


def bad_status(
    status: int, headers: Mapping[str, str], body: str, *, has_key: bool, now: float
) -> Failure:
    failure = Failure(f"answered {status}", "correct what it names", _detail(body), status=status)
    if status == 401 and not has_key:
        failure.remedy = "it needs an API key, so set OPENAI_API_KEY or pass api_key"
    elif status in (401, 403):
        failure.remedy = "check api_key or OPENAI_API_KEY, and that the key may use this model"
    elif status in (404, 405):
        failure.remedy = f"check the model's name, and {CHECK_URL}, which mostly ends in /v1"
    elif status < 400:
        failure.detail = headers.get("location", failure.detail)
        failure.remedy = f"redirects are not followed, so {CHECK_URL}"
    elif status == 402 or "insufficient_quota" in body:
        failure.remedy = "check the account's credit"
    elif status == 501:
        failure.remedy = CHECK_URL
    elif status in (408, 429) or status >= 500:
        failure.retries = UNLIMITED_RETRIES
        failure.retry_after = wait = _retry_after(headers.get("retry-after", ""), now)
        failure.remedy = f"try again in {wait:.0f} s" if wait >= 1 else TRY_LATER
    return failure


def _retry_after(value: str, now: float) -> float:
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", value):
        return float(value)
    import email.utils  # It is imported late, because it is slow to load and seldom needed.

    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(value):
            return max(0.0, email.utils.mktime_tz(date) - now)
    return 0.0


def _detail(body: str) -> str:
    if body.lstrip().startswith("<"):
        title = re.search(r"<title>([^<]*)</title>", body, re.IGNORECASE)
        return f"an HTML page, {title[1]}" if title else "an HTML page"
    try:
        return _message(json.loads(body))
    except (ValueError, RecursionError):
        return body


def _message(error: Any) -> str:
    """Dig the words out of an error, which each server wraps in its own way."""
    while not isinstance(error, str):
        if isinstance(error, list) and len(error) == 1:
            error = error[0]
        elif isinstance(error, dict) and (
            inner := error.get("message") or error.get("error") or error.get("detail")
        ):
            error = inner
        else:
            return json.dumps(error, ensure_ascii=False)
    return error
