"""This module describes tools to the server: the agent's own, and those that the server runs.

The server refuses every request if one parameter of one tool has a name such as `$top` or `ids[]`,
which MCP servers often have. Such a parameter goes under an alias, and calls are translated.
"""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence

import attrs

from .._schemas import portable_schema
from ..models.wire._content import Item
from ..models.wire._forms import Json, wire_name
from ..records._parts import ToolCall
from ..records._request import ToolSpec
from ..records._values import to_json_value

# The API defines these tools, but the client has to run them, and nothing here would.
_CLIENT_TOOLS = "custom$|(bash|browser|computer|memory|text_editor|wait)_"
_REFUSED_IN_NAME = re.compile(r"[^a-zA-Z0-9_.-]")
_MAX_NAME = 64


def to_server_tools(given: object) -> list[Json]:
    """Check the option `server_tools`, and return a copy."""
    if not isinstance(given, list | tuple) or not all(
        isinstance(tool, Mapping) and isinstance(tool.get("type"), str) for tool in given
    ):
        raise TypeError(
            "server_tools must be a list of dicts that each have a type, such as "
            '{"type": "web_search_20250305", "name": "web_search"}: give functions to the agent'
        )
    for tool in given:
        if re.match(_CLIENT_TOOLS, tool["type"]):
            raise ValueError(
                f"the server does not run this {tool['type']!r} tool, so it cannot be in "
                "server_tools: give the agent a function for it in tools=[...]"
            )
    return list(to_json_value(given, "server_tools"))


class Tools:
    """The agent's tools in one request. `definitions` are what the server is told of them."""

    def __init__(self, specs: Sequence[ToolSpec]) -> None:
        self.definitions: list[Json] = []
        self._aliases: dict[str, dict[str, str]] = {}
        for spec in specs:
            schema = portable_schema(spec.parameters)
            self._aliases[spec.name] = aliases = _aliases(schema["properties"])
            if aliases:
                schema["properties"] = _renamed(schema["properties"], aliases)
                schema["required"] = [aliases.get(n, n) for n in schema.get("required", ())]
            self.definitions.append(
                Item(name=spec.name, description=spec.description, input_schema=schema)
            )

    def __eq__(self, other: object) -> bool:
        """Whether the two put every call in the same form."""
        return isinstance(other, Tools) and self._aliases == other._aliases

    def to_block(self, call: ToolCall, id: str) -> Json:
        name = wire_name(call, self._aliases)
        args = _renamed(call.args, self._aliases.get(call.name, {}))
        return {"type": "tool_use", "id": id, "name": name, "input": args}

    def without_aliases(self, call: ToolCall) -> ToolCall:
        names = {alias: name for name, alias in self._aliases.get(call.name, {}).items()}
        return attrs.evolve(call, args=_renamed(call.args, names))


def _aliases(names: Collection[str]) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for name in names:
        if not 0 < len(name) <= _MAX_NAME or _REFUSED_IN_NAME.search(name):
            plain, taken = _REFUSED_IN_NAME.sub("_", name) or "_", {*names, *aliases.values()}
            endings = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
            forms = (plain[: _MAX_NAME - len(ending)] + ending for ending in endings)
            aliases[name] = next(form for form in forms if form not in taken)
    return aliases


def _renamed(fields: Mapping[str, object], names: Mapping[str, str]) -> Json:
    return {names.get(name, name): value for name, value in fields.items()}
