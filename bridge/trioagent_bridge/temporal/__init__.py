"""This package makes runs into Temporal workflows.

Temporal queues and retries the runs, and the store keeps them.
"""

from trioagent._extras import require_extra

require_extra("temporal", __name__)

from ._payloads import AgentRequest, AgentResult
from ._plugin import AgentPlugin
from ._workflow import AgentWorkflow

__all__ = ["AgentPlugin", "AgentRequest", "AgentResult", "AgentWorkflow"]
