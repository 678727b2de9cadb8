"""Google ADK's agents, tools and models under trioagent, and ADK runners that can be detached."""

import importlib.util

if not (importlib.util.find_spec("google") and importlib.util.find_spec("google.adk")):
    raise ModuleNotFoundError(
        "trioagent_bridge.adk needs the adk extra: pip install 'trioagent[adk]'", name="google.adk"
    )

from ._detachable import detachable
from ._folder import load_adk
from ._from_adk import from_adk
from ._import import import_adk

__all__ = ["detachable", "from_adk", "import_adk", "load_adk"]
