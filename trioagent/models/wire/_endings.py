"""This module reads how a reply has ended. Each provider has finish reasons of its own.

A reason that is not known here counts as a normal end, because servers have many words for that.
"""

import re
from typing import Any, NamedTuple

from ...records._events import Finish
from ._fields import field

_REASONS: dict[Finish, str] = {
    # Gateways pass on Claude's "refusal", which means that a classifier has cut the reply off.
    "content_filter": (
        "content.filter.*|sensitive|refusal|(image_)?(safety|recitation|prohibited_content)"
        "|blocklist|spii|language|model_armor|guardrail_intervened|error_toxic"
    ),
    "context_overflow": "model_length|error_limit|.*context_(window|length).*",
    "length": "(max_)?length|max_(output_|completion_)?tokens|token_limit",
    "error": (
        "(.*_)?error|insufficient_system_resource|abort(ed)?|cancell?ed|timeout|time_limit"
        "|repetition|function_call_filter.*|malformed_.*|unexpected_tool_call|too_many_tool_calls"
        # In capitals this is Gemini's word for a cut. In lower case it only means "not known".
        "|(?-i:OTHER)|missing_thought_signature|failed|incomplete|(.*_)?(interrupted|overloaded)"
    ),
}


class Ending(NamedTuple):
    """How a reply has ended.

    `finish` is "stop" for any normal ending. For any other, `detail` has the server's own words.
    """

    finish: Finish
    detail: str


def read_ending(choice: dict[str, Any]) -> Ending | None:
    if not (reason := field(choice, "finish_reason", str)):
        return None
    # OpenRouter gives its own word, and beside it the provider's, which says more.
    reasons = [field(choice, "native_finish_reason", str), reason]
    for each in filter(None, reasons):
        if each not in ("stop", "tool_calls"):
            for finish, pattern in _REASONS.items():
                if re.fullmatch(pattern, each[:100], re.IGNORECASE):
                    return Ending(finish, ": ".join([each, *_filtered_for(choice)]))
    return Ending("stop", "")


def _filtered_for(choice: dict[str, Any]) -> list[str]:
    """Return the categories that Azure's filter has cut the reply for."""
    results = field(choice, "content_filter_results", dict) or {}
    return [name for name, each in results.items() if type(each) is dict and each.get("filtered")]
