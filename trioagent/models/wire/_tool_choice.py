"""This module decides what becomes of a choice of tool in a request that has no tools."""

from ...records._errors import ModelError
from ...records._settings import ModelSettings
from ._forms import Json


def settle_tool_choice(body: Json, settings: ModelSettings) -> None:
    """If a request has no tools, remove its choice of tool, or raise if the agent demands a call.

    Servers refuse a choice with no tools. A request for a summary has none, so a choice in the
    model's `extra_body` would otherwise fail every such request.
    """
    if body.get("tools"):
        return
    if settings.tool_choice not in (None, "auto", "none"):
        raise ModelError(
            f"tool_choice is {settings.tool_choice!r}, but the request has no tools: "
            "give the agent tools, or leave tool_choice out"
        )
    if "tool_choice" not in settings.extra_body:
        body.pop("tool_choice", None)
