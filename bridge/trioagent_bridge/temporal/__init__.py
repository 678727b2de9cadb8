"""Runs as Temporal workflows: Temporal queues and retries them, and the store keeps them."""

import importlib.util

if not importlib.util.find_spec("temporalio"):
    raise ModuleNotFoundError(
        "trioagent_bridge.temporal needs the temporal extra: pip install 'trioagent[temporal]'",
        name="temporalio",
    )

from ._payloads import AgentRequest, AgentResult
from ._plugin import AgentPlugin
from ._workflow import AgentWorkflow

__all__ = ["AgentPlugin", "AgentRequest", "AgentResult", "AgentWorkflow"]
