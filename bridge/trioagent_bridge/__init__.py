"""asyncio code under trioagent, and trioagent under asyncio."""

from ._crossing import call_asyncio
from ._holding import AsyncioResource, hold_asyncio, stream_asyncio
from ._loops import choose_loop
from ._run import AsyncioRun
from ._runner import AsyncioRunner
from ._tools import asyncio_tool

__all__ = [
    "AsyncioResource",
    "AsyncioRun",
    "AsyncioRunner",
    "asyncio_tool",
    "call_asyncio",
    "choose_loop",
    "hold_asyncio",
    "stream_asyncio",
]
