"""This module presents one tool of an MCP server as a trioagent `Tool`."""

import functools
import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import mcp_types as types

from ..tools._context import ToolContext
from ..tools._tool import InvalidArguments, Tool

Invoke: TypeAlias = Callable[[types.Tool, dict[str, Any], ToolContext], Awaitable[Any]]

_LONGEST_NAME = 64


class MCPTool(Tool):
    """A tool that a server has listed. Its toolset makes the calls, through `invoke`."""

    def __init__(self, listed: types.Tool, prefix: str, invoke: Invoke, **options: Any) -> None:
        super().__init__(_name_for_models(prefix + listed.name), **options)
        self.listed = listed
        self._invoke = invoke

    @property
    def description(self) -> str:
        return self.listed.description or self.listed.title or ""

    @property
    def parameters(self) -> Mapping[str, Any]:
        # Some models refuse an object without properties.
        return {"type": "object", "properties": {}, **self.listed.input_schema}

    def bind(self, args: Mapping[str, Any]) -> Callable[[ToolContext], Any]:
        # The server checks the schema, so only values that cannot be sent to it are refused here.
        try:
            json.dumps(dict(args), ensure_ascii=False, allow_nan=False).encode()
        except ValueError:
            raise InvalidArguments("they hold NaN, an infinity or a lone surrogate") from None
        return functools.partial(self._invoke, self.listed, dict(args))


def _name_for_models(name: str) -> str:
    """Return a name that models accept.

    It depends on no other tool's name, so that a stored call finds the same tool on a resume.
    """
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if name.isascii() and 0 < len(name) <= _LONGEST_NAME:
        return plain
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{plain[: _LONGEST_NAME - len(digest) - 1]}_{digest}"
