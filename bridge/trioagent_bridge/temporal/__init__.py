"""This package makes runs into Temporal workflows.

Temporal queues and retries the runs, and the store keeps them. Start with `_workflow.py`, which
follows one run, and `_activities.py`, which does the work. `_payloads.py` has what passes between
the two.
"""

from trioagent._extras import require_extra

require_extra("temporal", __name__)

from ._payloads import AgentRequest, AgentResult
from ._plugin import AgentPlugin
from ._workflow import AgentWorkflow

__all__ = ["AgentPlugin", "AgentRequest", "AgentResult", "AgentWorkflow"]
