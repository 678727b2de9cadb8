"""An app on loopback, and a client for it.

async with serving(Runner(agent), token="secret") as client:  # client.base_url is its address
    async with client.stream("POST", "/runs", json={"message": "hi"}) as response:
        async for event in events_of(response): ...
"""

import contextlib
import functools
import json
from collections.abc import AsyncIterator

import httpx2
import trio

from trioagent import Runner
from trioagent.server import create_app, serve


def client_of(url, **options) -> httpx2.AsyncClient:
    limits = httpx2.Limits(max_connections=None)
    # With no TLS to verify, each client is spared the loading of the certificates.
    return httpx2.AsyncClient(
        base_url=url, timeout=60, limits=limits, trust_env=False, verify=False, **options
    )


@contextlib.asynccontextmanager
async def serving(runner: Runner, **options) -> AsyncIterator[httpx2.AsyncClient]:
    """`runner` is entered while the block lasts. `options` are those of `create_app`."""
    done = trio.Event()
    start = functools.partial(serve, create_app(runner, **options), port=0, until=done.wait)
    try:
        async with trio.open_nursery() as nursery:
            async with client_of(await nursery.start(start)) as client:
                yield client
            done.set()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        raise group.exceptions[0] from None


def events_in(text: str) -> list[dict]:
    """Return the events of a whole SSE body."""
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: ")]


class events_of:
    """The events of a streamed response. A loop over it may be left, and another begun.

    Leaving it as an `async with` block closes the connection.
    """

    def __init__(self, response: httpx2.Response) -> None:
        self._lines = response.aiter_lines()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info) -> None:
        # Closing the outermost of the client's generators would leave the others to the collector.
        with trio.CancelScope() as scope:
            scope.cancel()
            async for _ in self._lines:
                pass

    def __aiter__(self):
        return self

    async def line(self) -> str:
        return await anext(self._lines)

    async def __anext__(self) -> dict:
        while not (line := await self.line()).startswith("data: "):
            pass
        return json.loads(line[6:])
