"""This package serves a runner over HTTP from an asyncio server, such as uvicorn."""

from trioagent._extras import require_extra

require_extra("server", __name__)

from ._app import AsyncioApp

__all__ = ["AsyncioApp"]
