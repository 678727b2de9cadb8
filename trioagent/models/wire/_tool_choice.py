"""This module decides what becomes of a choice of tool in a request that has no tools."""

from ...records._errors import ModelError
from ...records._settings import ModelSettings
from ._forms import Json


def settle_tool_choice(body: Json, settings: ModelSettings) -> None:
    """Refuse an agent's demand for a call that cannot be made, and take any other choice out.

    Servers refuse a choice with no tools, so one in a model's `extra_body` would fail each request
    for a summary.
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
