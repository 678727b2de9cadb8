"""This module stores the actions that a unit has asked of ADK, and asks for them again."""

from collections.abc import Mapping
from typing import Any

import pydantic_core
from google.adk.events.event_actions import EventActions

from trioagent.engine._guest import Change

from ..context._notes import to_json


def actions_to_json(actions: EventActions) -> dict[str, Any]:
    """Return all but the changes to the state, which are stored with their types."""
    data = to_json(actions.model_copy(update={"state_delta": {}}))
    return {field: value for field, value in data.items() if value}


def ask_again(data: Mapping[str, Any], actions: EventActions) -> None:
    """Add to `actions` those that `actions_to_json` was given."""
    for field, value in EventActions.model_validate_json(pydantic_core.to_json(data)):
        if value:
            setattr(actions, field, value)


def asked_by_hooks(asked: Change, actions: EventActions) -> None:
    """Add to `actions` what the runner's hooks have asked of their context."""
    actions.state_delta.update({**dict.fromkeys(asked.removed), **asked.delta})
    actions.transfer_to_agent = asked.actions.transfer or actions.transfer_to_agent
    actions.skip_summarization = asked.actions.ends_turn or actions.skip_summarization
    actions.escalate = asked.actions.ends_loop or actions.escalate
    actions.artifact_delta.update(asked.actions.artifacts)
