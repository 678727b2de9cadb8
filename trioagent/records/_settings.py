"""The settings that an agent sends with each model request.

They are checked when they are made, so a mistake shows where it is written and not in a run.
"""

import re
from collections.abc import Mapping
from typing import Any

import attrs

from ._values import to_json_value

# The fields of an `extra_body` that give a model tools, or that a server refuses without any.
TOOL_FIELDS = frozenset(
    {
        *("tools", "tool_choice", "parallel_tool_calls", "max_tool_calls", "mcp_servers"),
        *("functions", "function_call", "tool_config", "toolConfig", "web_search_options"),
        "container",
    }
)


def without_tools(extra_body: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a request for a summary takes of a model's own `extra_body`."""
    return {name: value for name, value in extra_body.items() if name not in TOOL_FIELDS}


def to_extra_body(body: object) -> dict[str, Any]:
    if not isinstance(body, Mapping):
        raise TypeError(f"extra_body must be a dict, not {type(body).__name__}")
    return dict(to_json_value(body, "extra_body"))


def _to_headers(headers: Mapping[str, str]) -> Mapping[str, str]:
    if not isinstance(headers, Mapping):
        raise TypeError(f"extra_headers must be a dict, not {type(headers).__name__}")
    for name, value in headers.items():
        if not (isinstance(name, str) and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)):
            raise ValueError("a name in extra_headers is no header name: use letters, digits and -")
        # The value is not quoted, as it may be a secret.
        if not (isinstance(value, str) and re.fullmatch(r"([!-~]([ -~]*[!-~])?)?", value)):
            raise ValueError(
                f"the header {name} must be one line of ASCII, with no space around it"
            )
    return dict(headers)


@attrs.frozen(kw_only=True)
class ModelSettings:
    """Settings for an agent's model requests. A setting that is None is left to the server.

    Args:
        temperature: The sampling temperature.
        top_p: The share of probability to sample from.
        max_tokens: The most tokens that one reply may have.
        tool_choice: "auto", "none", "required" or a tool's name. The last two hold only until the
            agent has made a call in its step, because it could otherwise never answer.
        extra_body: More fields for the body of each request.
        extra_headers: More headers for each request. They go to the agent's fallback too, so put no
            key here.
    """

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    tool_choice: str | None = None
    extra_body: Mapping[str, Any] = attrs.field(factory=dict, converter=to_extra_body, repr=False)
    extra_headers: Mapping[str, str] = attrs.field(factory=dict, converter=_to_headers, repr=False)

    def __attrs_post_init__(self) -> None:
        for name in ("temperature", "top_p"):
            value = getattr(self, name)
            if not (value is None or (type(value) in (int, float) and 0 <= value < 1e6)):
                raise ValueError(f"{name} must be a number, 0 or more, not {value!r}")
        if not (self.max_tokens is None or (type(self.max_tokens) is int and self.max_tokens > 0)):
            raise ValueError(f"max_tokens must be a whole number over 0, not {self.max_tokens!r}")
        if not isinstance(self.tool_choice, str | None):
            raise TypeError("tool_choice is 'auto', 'none', 'required' or the name of a tool")
