"""This package serves a runner over HTTP.

Start with `_app.py`, which takes each request to its route, and `_service.py`, which holds the live
runs.
"""

from .._extras import require_extra

require_extra("server", __name__)

from ._app import App, create_app
from ._serve import serve

__all__ = ["App", "create_app", "serve"]
