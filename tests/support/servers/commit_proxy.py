"""A TCP proxy in front of a test's cluster, which spoils the next commit."""

import contextlib

import trio


class Proxy:
    """Set `spoil` to one of `WAYS`, or to "request too late". It is None once that has been done.

    With `clog` set, the next connection whose answer holds those bytes is no longer read.
    """

    WAYS = ("answer lost", "answer withheld", "request lost", "request late")

    def __init__(self, server_port):
        self.spoil = None
        self.clog, self.clogged = None, trio.Event()
        self._server_port = server_port
        self._asked_again = trio.Event()
        self._may_deliver, self._was_answered = trio.Event(), trio.Event()

    async def serve(self, task_status):
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.port = listener.socket.getsockname()[1]
        await trio.serve_listeners(self._relay, [listener], task_status=task_status)

    async def deliver_late_request(self):
        """Let the server have the request that was "too late", and wait for its answer."""
        self._may_deliver.set()
        await self._was_answered.wait()

    async def _relay(self, client):
        way = None

        async def up():
            nonlocal way
            async for data in client:
                if self.spoil and b"WITH numbered" in data:
                    way, self.spoil, self._asked_again = self.spoil, None, trio.Event()
                    if way == "request lost":
                        return
                    if way in ("request late", "request too late"):
                        await client.aclose()
                        late = self._asked_again if way == "request late" else self._may_deliver
                        await late.wait()
                        await server.send_all(data)
                        await trio.sleep_forever()
                await server.send_all(data)
                if b"RETURNING commit_number" in data:
                    self._asked_again.set()

        async def down():
            nonlocal way
            async for data in server:
                if self.clog and self.clog in data:
                    way, self.clog = "clogged", None
                    self.clogged.set()
                    await trio.sleep_forever()
                if way == "request too late":
                    self._was_answered.set()
                if way is None:
                    await client.send_all(data)
                elif way != "answer withheld":
                    return

        async def until_it_ends(direction):
            with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                await direction()
            if way != "clogged":  # The server must not learn that the client has given up.
                nursery.cancel_scope.cancel()

        server = await trio.open_tcp_stream("127.0.0.1", self._server_port)
        async with server, trio.open_nursery() as nursery:
            nursery.start_soon(until_it_ends, up)
            nursery.start_soon(until_it_ends, down)
