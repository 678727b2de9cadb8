"""This module says what went wrong with a request, what to do, and whether to try again.

It serves every model. Providers and gateways agree on little but the status, and an error in a
stream has no status. So the kind of a failure is also worked out from its codes and its words.
"""

import contextlib
import re
import socket
import ssl
import time
from collections.abc import Iterator, Mapping

import attrs
import trio

from ...records._errors import ContextOverflow, MediaRefused, ModelError
from ._complaints import Complaint, read_complaint
from ._server import Server

TRY_LATER = "try again later"
SEND_LESS = "the request is too long, so send less"
# As a failure's `retries`, this leaves the limit to the model's `max_retries`.
UNLIMITED_RETRIES = 1_000_000
CONNECT_TIMEOUT = 10.0

# Like 5xx, these statuses are worth a retry. They stand for a timeout, a lock, a request that is
# too early, a rate limit, and Groq's lack of capacity.
_PASSING = (408, 409, 425, 429, 498)
# An error in a stream is treated as the status that its code or its type stands for.
_STATUS_OF_LABEL = {
    429: "rate_?limit|too_?many_?requests|resource_exhausted|throttl|slow_down",
    503: "overloaded|unavailable|capacity|server_?error|api_error|internal|timeout|modelstream",
    401: "authentication|unauthenticated|invalid_api_key",
    403: "permission",
    413: "request_too_large",
    400: "invalid|bad_?request|validation",
}
_STATUS_OF_WORDS = {
    429: "rate.?limit|too many requests",
    503: "overloaded|temporarily unavailable|at capacity",
}
_NO_CREDIT = (
    "insufficient.(quota|balance|credit|funds)|billing_(error|hard_limit|not_active)"
    "|credit.balance|exceeded_current_quota|spend(ing)?.limit|api usage limits"
)
_OVERFLOW = (
    "context.(length|window|size|limit).{0,20}(exceed|overflow)|maximum (context|prompt) length"
    "|(exceed|greater than|longer than|larger than|overflows).{0,40}context(?! deadline| cancel)"
    "|(prompt|input|conversation)( is)?.too.(long|large)|request.too.large|string_above_max_length"
    "|(input|prompt) (token count|tokens|length).{0,40}exceed|prompt exceeds max"
    "|reduce the length of the (messages|prompt)|exceeded model token limit|too many total text"
    "|tokens exceed the configured limit|prompt_tokens_exceeded|maximum allowed input length"
    "|range of input length|`inputs` (tokens|must have less)|longer than the maximum model length"
    "|payload (size exceeds|too large)|tokens in the prompt cannot exceed|context the overflows"
    "|'(messages|input)': array too long|max_tokens must be at least 1, got -"
)
# A rate limit also speaks of tokens that exceed a limit. OpenAI says "too large" only if the
# request alone is over the limit for a minute, and then no wait helps.
_OVERFLOW_AS_429 = "request.too.large|context_length_exceeded|maximum context length"
_MEDIA = (
    r"(?<![a-z])(images?|pictures?|audio|video|pdf|documents?|vision|multi-?modal|media|mime)"
    r"(?![a-z])|file_data|input_file|(unsupported|invalid).file|file (type|content|input)"
)
_FILTERED = "content_?filter|content_policy|responsibleaipolicy|data_?inspection|invalid_prompt"
# A refusal that names one of these is not about a picture, even if the request has one.
_NOT_MEDIA = (
    r"api.?key|temperature|top_[pk]|max_\w*tokens|tool_choice|tool_use|schema|response_format"
    r"|stream_options|thinking|reasoning|signature|model_not_found|(invalid|unknown|valid) model"
)
_CONNECT_ERRORS = [
    (socket.gaierror, "its host name is unknown"),
    (ConnectionRefusedError, "the connection was refused"),
    (trio.TooSlowError, f"no connection within {CONNECT_TIMEOUT:g} s"),
]


@attrs.define(eq=False, str=False)
class Failure(Exception):
    """One failed attempt. `cause` completes "the model server ...".

    `detail` is the server's or a library's text, which may hold a secret. `retries` is how many
    retries are worth making. `status` is the response's status, or the one that an error in a
    stream stands for. `kind` is the error that is raised if no retry succeeds. `is_vague` is true
    if the server has refused the request without giving a cause that is known here.
    """

    cause: str
    remedy: str
    detail: str = attrs.field(default="", repr=False)
    retries: int = 0
    status: int | None = None
    retry_after: float = 0.0
    kind: type[ModelError] = ModelError
    complaint: Complaint = attrs.field(factory=Complaint, repr=False)
    is_vague: bool = False

    def describe(self, server: Server) -> str:
        detail = server.quote(self.detail)
        cause = f"{self.cause} ({detail})" if detail else self.cause
        return f"the model server at {server.name} {cause}: {self.remedy}"

    def blames(self, field: str) -> bool:
        """Whether the server has turned the request down as malformed, and names this field."""
        if self.status not in (400, 422) or self.kind is ContextOverflow:
            return False
        return bool(re.search(rf"\b{re.escape(field)}\b", f"{self.complaint.param} {self.detail}"))


def bad_status(
    status: int, headers: Mapping[str, str], body: object, server: Server, *, has_media: bool
) -> Failure:
    """Judge a response by its headers, in lower case, and its body, as text or parsed."""
    complaint = read_complaint(body)
    complaint.wait = _retry_after(headers) or complaint.wait
    failure = _judge(f"answered {status}", status, complaint, server, has_media)
    if status < 400:
        failure.detail = headers.get("location", failure.detail)
        failure.remedy = f"redirects are not followed, so {server.remedies.check_url}"
    elif (verdict := headers.get("x-should-retry")) == "false":
        failure.retries = 0
    elif verdict == "true" and failure.kind is not ContextOverflow:
        failure.retries, failure.retry_after = UNLIMITED_RETRIES, complaint.wait
    return failure


def error_in_reply(error: object, server: Server, *, has_media: bool) -> Failure:
    """Judge an error that came under status 200, as text or parsed."""
    complaint = read_complaint(error)
    return _judge("reported an error", _implied_status(complaint), complaint, server, has_media)


def not_a_reply(body: object, expected: str, server: Server) -> Failure:
    cause = f"sent something that is not {expected}"
    return Failure(cause, server.remedies.check_url, read_complaint(body).words)


def cut_off(detail: str = "", remedy: str = TRY_LATER) -> Failure:
    return Failure("cut its reply off", remedy, detail, retries=UNLIMITED_RETRIES)


def silent(idle_timeout: float) -> Failure:
    return Failure(f"sent nothing for {idle_timeout:g} s", f"{TRY_LATER}, or raise idle_timeout")


def too_much(what: str) -> Failure:
    return Failure(f"sent over {what}", "limit the reply with max_tokens")


def unreachable(error: BaseException, server: Server) -> Failure:
    """Judge the error of a connection that could not be made."""
    detail, check_url = str(error), server.remedies.check_url
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
            remedy = f"{check_url} for http or https, or name a private CA in SSL_CERT_FILE"
            return Failure("failed the TLS handshake", remedy, str(cause))
        if known := [words for kind, words in _CONNECT_ERRORS if isinstance(cause, kind)]:
            detail = known[0]
            break
    # One retry gets past a brief outage, and a wrong URL still fails within a second.
    return Failure("cannot be reached", f"start it, or {check_url}", detail, retries=1)


def _judge(
    cause: str, status: int | None, complaint: Complaint, server: Server, has_media: bool
) -> Failure:
    failure = Failure(
        cause, "correct what it names", complaint.words, status=status, complaint=complaint
    )
    remedies = server.remedies
    said = " ".join([*complaint.labels, complaint.param, complaint.words[:4000]]).lower()
    known = "|".join([_NO_CREDIT, _OVERFLOW, _MEDIA, _FILTERED, _NOT_MEDIA])
    failure.is_vague = status in (400, 422) and not (complaint.param or re.search(known, said))
    if status == 401:
        failure.remedy = remedies.check_key if server.has_key else remedies.set_key
    elif status == 402 or re.search(_NO_CREDIT, said):
        failure.remedy = "check the account's credit"
    # Gateways pass an overflow on under any status.
    elif status == 413 or re.search(_OVERFLOW_AS_429 if status == 429 else _OVERFLOW, said):
        failure.kind, failure.remedy = ContextOverflow, SEND_LESS
    elif has_media and _may_be_media(status, said, complaint.param):
        failure.kind = MediaRefused
        failure.remedy = "correct what it names, or leave out the picture, audio or file"
    elif re.search(_FILTERED, said) or (status == 403 and "flagged" in said):
        failure.remedy = (
            "its content filter has refused the request, so reword the message. Stop its run with "
            "Rollback() first, or later turns send it again"
        )
    elif status == 403:
        failure.remedy = remedies.check_key
    elif status in (404, 405):
        failure.remedy = f"check the model's name, and {remedies.check_path}"
    elif status == 501:
        failure.remedy = remedies.check_url
    elif status is None:
        failure.remedy = f"correct what it names, or {TRY_LATER}"
    elif status in _PASSING or status >= 500:
        failure.retries = UNLIMITED_RETRIES
        failure.retry_after = wait = complaint.wait
        failure.remedy = f"try again in {wait:.0f} s" if wait >= 1 else TRY_LATER
    return failure


def _may_be_media(status: int | None, said: str, param: str) -> bool:
    if status in (400, 415, 422):
        if param and not param.startswith(("messages", "input", "prompt", "url", "file", "image")):
            return False
        return bool(re.search(_MEDIA, said)) or not re.search(_NOT_MEDIA, said)
    # llama.cpp answers 500 to a picture that its model cannot see, and OpenRouter 404. A model's
    # name can hold a word such as "vision", so here the server must also say what is wrong.
    fault = "support|invalid|decod|pars(e|ing)|load|missing"
    return status in (None, 404, 500, 501) and all(re.search(p, said) for p in (_MEDIA, fault))


def _implied_status(complaint: Complaint) -> int | None:
    for label in complaint.labels:
        if re.fullmatch("[45][0-9][0-9]", label):
            return int(label)
    labels, words = " ".join(complaint.labels), complaint.words.lower()
    for patterns, text in ((_STATUS_OF_LABEL, labels), (_STATUS_OF_WORDS, words)):
        for status, pattern in patterns.items():
            if re.search(pattern, text):
                return status
    return None


def _retry_after(headers: Mapping[str, str]) -> float:
    for name, unit in (("retry-after-ms", 1e-3), ("x-ms-retry-after-ms", 1e-3), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", value := headers.get(name, "")):
            return float(value) * unit
    if not value:
        return 0.0
    import email.utils  # It is imported late, because it is slow to load and seldom needed.

    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(value):
            return max(0.0, email.utils.mktime_tz(date) - time.time())
    return 0.0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        # httpcore2 re-raises `from None`, which leaves only the context.
        group = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        error = group[0] if group else error.__cause__ or error.__context__
