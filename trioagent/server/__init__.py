"""A runner as an HTTP service."""

import importlib.util

if not (importlib.util.find_spec("starlette") and importlib.util.find_spec("hypercorn")):
    raise ModuleNotFoundError(
        "trioagent.server needs the server extra: pip install 'trioagent[server]'", name="starlette"
    )

from ._app import App, create_app
from ._serve import serve

__all__ = ["App", "create_app", "serve"]
