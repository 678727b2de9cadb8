"""Google ADK's tools, toolsets and models under trioagent, and ADK runners that can be detached."""

import importlib.util

if not (importlib.util.find_spec("google") and importlib.util.find_spec("google.adk")):
    raise ModuleNotFoundError(
        "trioagent_bridge.adk needs the adk extra: pip install 'trioagent[adk]'", name="google.adk"
    )
