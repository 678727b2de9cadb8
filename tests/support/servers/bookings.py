"""A booking service on loopback that gives its clients as little help as an effect can do with.

It does not deduplicate: two requests with one reference make two bookings, and a cancel does
nothing about a request that comes after it. All that it offers is a look-up, and the promise that
a request is applied within `WITHIN` seconds of being sent, or never.

It has threads of its own, so it serves subprocesses, and it outlives any client.
"""

import collections
import contextlib
import json
import os
import random
import socket
import socketserver
import threading
import time

import attrs
import trio

WITHIN = 1.5
# What becomes of a request, and how often. One that is late stays on its way if its client dies.
FATES = {
    "served": 72,
    "late": 10,
    "late, after hanging up": 3,
    "reply lost": 7,
    "dropped": 5,
    "dropped silently": 3,
}
_USUAL_SECONDS = 0.06


class Declined(Exception):
    """The service has refused a booking."""


@attrs.define
class Booking:
    number: str
    reference: str
    traveller: str
    item: str
    stands: bool = True


async def ask(port, action, reference, **fields):
    """Send one request to "make", "find" or "cancel", and return the booking's number or None."""
    request = {"action": action, "reference": reference, "pid": os.getpid(), **fields}
    request["sent_at"] = time.monotonic()
    try:
        with trio.fail_after(2 * WITHIN):
            async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
                await stream.send_all(json.dumps(request).encode() + b"\n")
                reply = b"".join([data async for data in stream])
    except trio.BrokenResourceError:
        reply = b""
    if not reply:
        raise ConnectionResetError("the service has hung up")
    if (number := json.loads(reply)) == "declined":
        raise Declined("the card was declined")
    return number


class BookingService:
    """`bookings` has all that were ever made, and `counts` what became of the requests."""

    def __init__(self, seed):
        self.bookings, self.counts = [], collections.Counter()
        self._random, self._fates = random.Random(seed), FATES
        self._changed = threading.Condition()
        self._by_reference = collections.defaultdict(list)
        self._unanswered = []

    def __enter__(self):
        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), self._serve, False)
        self._server.request_queue_size = 128
        self._server.server_bind()
        self._server.server_activate()
        self.port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        """Return once every request has been applied or dropped."""
        self._server.shutdown()
        self._server.server_close()

    def calm_down(self):
        """Serve every request from now on."""
        with self._changed:
            self._fates = {"served": 1}

    def next_sender(self, action, timeout):
        """Wait for a new request with this action, and return the id of its process, or None."""
        since = time.monotonic()

        def sender():
            new = (each for each in self._unanswered if each["sent_at"] > since)
            return next((each["pid"] for each in new if each["action"] == action), None)

        with self._changed:
            return self._changed.wait_for(sender, timeout)

    @contextlib.contextmanager
    def paused(self):
        """Answer nothing during the block. Give the requests whose clients still wait."""
        with self._changed:
            yield [each for each in self._unanswered if time.monotonic() < each["awaited_until"]]

    def _serve(self, client, address, server):
        with contextlib.suppress(OSError), client.makefile("rb") as lines:
            if not (line := lines.readline()).endswith(b"\n"):
                return
            request = json.loads(line)
            with self._changed:
                [fate] = self._random.choices(list(self._fates), list(self._fates.values()))
                there, back = (self._random.uniform(0, _USUAL_SECONDS / 2) for _ in range(2))
                if fate.startswith("late"):
                    there = self._random.uniform(0.5, 1) * WITHIN
                is_awaited = fate != "late, after hanging up"
                request["awaited_until"] = request["sent_at"] + WITHIN * is_awaited
                self._unanswered.append(request)
                self._changed.notify_all()
            try:
                self._deal_with(request, client, fate, there, back)
            finally:
                with self._changed:
                    self._unanswered.remove(request)

    def _deal_with(self, request, client, fate, there, back):
        if fate == "late, after hanging up":
            client.shutdown(socket.SHUT_RDWR)
        if fate == "dropped silently":
            client.recv(1)  # This lasts until the client has given up.
        else:
            time.sleep(there)
        with self._changed:
            if fate != "dropped silently" and time.monotonic() >= request["sent_at"] + WITHIN:
                fate = "dropped"
            self.counts[f"requests ({fate})"] += 1
            if fate.startswith("dropped"):
                return
            reply = self._apply(**request)
        time.sleep(back)
        if fate in ("served", "late"):
            client.sendall(json.dumps(reply).encode())

    def _apply(self, action, reference, traveller=None, item=None, is_declined=False, **_):
        same = self._by_reference[reference]
        if action == "make":
            if is_declined:
                return "declined"
            same.append(booking := Booking(f"B{len(self.bookings)}", reference, traveller, item))
            self.bookings.append(booking)
            return booking.number
        if action == "cancel":
            for booking in same:
                booking.stands = False
        return next((booking.number for booking in same if booking.stands), None)
