"""Google ADK's agents, tools and models under trioagent, and ADK runners that can be detached."""

from trioagent._extras import require_extra

require_extra("adk", __name__)

from ._detachable import detachable
from ._folder import load_adk
from ._from_adk import from_adk
from ._import import ImportReport, import_adk

__all__ = ["ImportReport", "detachable", "from_adk", "import_adk", "load_adk"]
