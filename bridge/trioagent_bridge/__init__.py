"""This package runs asyncio code under trioagent, and trioagent under asyncio.

It holds all of the project's code that touches asyncio. `into_asyncio` carries calls from Trio to
an asyncio loop, `into_trio` carries them the other way, and `loops` supplies the loop. `adk`,
`server` and `temporal` are built on those, and each needs its extra.
"""

from .into_asyncio._blocks import AsyncioResource, hold_asyncio, stream_asyncio
from .into_asyncio._crossing import call_asyncio
from .into_asyncio._tool import asyncio_effect, asyncio_tool
from .into_trio._run import AsyncioRun
from .into_trio._runner import AsyncioRunner
from .into_trio._shutdown import runner_lifespan
from .loops._choice import choose_loop

__all__ = [
    "AsyncioResource",
    "AsyncioRun",
    "AsyncioRunner",
    "asyncio_effect",
    "asyncio_tool",
    "call_asyncio",
    "choose_loop",
    "hold_asyncio",
    "runner_lifespan",
    "stream_asyncio",
]
