"""This package runs Google ADK's agents, tools and models under trioagent.

`_from_adk.py` is the place to start. It hands an ADK component to `agents`, `models` or `tools`,
and `context` supplies what ADK's runner would. What cannot be converted, such as a graph, goes to
`hosting`, where ADK itself runs it. `generators` has the tools that stream.

`runner` has the stand-in for ADK's `Runner`, and `live` has its live sessions. `loading` loads an
agent folder, `importing` copies ADK's stored sessions, and `detaching` lets ADK's own runners be
detached. Everything private that the package uses of ADK is named in `_private_api.py`.
"""

from trioagent._extras import require_extra

require_extra("adk", __name__)

from ._from_adk import from_adk
from .detaching._service import detachable
from .importing._copy import ImportReport, import_adk
from .loading._folder import load_adk
from .runner._runner import AdkRunner

__all__ = ["AdkRunner", "ImportReport", "detachable", "from_adk", "import_adk", "load_adk"]
