"""A TCP proxy that stands for a network in front of a test's server on loopback.

It delays, limits the bandwidth, counts round trips, and can be cut. It has threads of its own, so
it serves subprocesses too, and goes on while Trio's thread blocks.

    with SlowLink(cluster.port, delay=0.02) as link:
        store = PostgresStore(link.reroute(url))
        before = link.trips
        ...
        link.cut()
        link.restore()
"""

import contextlib
import queue
import socket
import threading
import time


class SlowLink:
    """`delay` is the seconds of a round trip. It and `bits_per_second` may be set at any time.

    `trips` counts how often a client has spoken first or after an answer, on all connections
    together. `connections` counts the clients that have come, even while the link was cut.
    """

    def __init__(self, server_port, *, delay=0.0, bits_per_second=None):
        self.delay, self.bits_per_second = delay, bits_per_second
        self.trips = self.connections = 0
        self._server_port = server_port
        self._lock = threading.Lock()
        self._sockets = set()
        self._refuses = False
        self._flows = threading.Event()
        self._flows.set()

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._is_closed = False
        self._accepting = _start(self._accept)
        return self

    def __exit__(self, *exc_info):
        self._is_closed = True
        socket.create_connection(("127.0.0.1", self.port)).close()  # This ends the `accept`.
        self._accepting.join()
        self._listener.close()
        self.cut()

    def reroute(self, url):
        """Return the server's URL, changed to lead through this link."""
        return url.replace(f":{self._server_port}/", f":{self.port}/")

    def cut(self, *, silently=False):
        """End all connections and turn new ones away. With `silently`, only hold all data back."""
        if silently:
            self._flows.clear()
            return
        with self._lock:
            self._refuses = True
            _hang_up(*self._sockets)
        self._flows.set()

    def restore(self):
        self._refuses = False
        self._flows.set()

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self._is_closed:
                client.close()
                return
            self.connections += 1
            _start(self._relay, client)

    def _relay(self, client):
        was_answered = True

        def asked():
            nonlocal was_answered
            with self._lock:
                self.trips += was_answered
                was_answered = False

        def answered():
            nonlocal was_answered
            was_answered = True

        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._server_port)) as server,
        ):
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            with self._lock:
                if self._refuses:
                    return
                self._sockets |= {client, server}
            # The queues are bounded, so that an end that stops reading holds up the other.
            up, down = queue.Queue(64), queue.Queue(64)
            for thread in [
                _start(self._take, client, up, asked),
                _start(self._take, server, down, lambda: None),
                _start(self._deliver, up, server, lambda: None),
                _start(self._deliver, down, client, answered),
            ]:
                thread.join()
            with self._lock:
                self._sockets -= {client, server}

    def _take(self, source, on_the_way, note):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                note()
                if rate := self.bits_per_second:
                    time.sleep(len(data) * 8 / rate)
                on_the_way.put((time.monotonic() + self.delay / 2, data))
        on_the_way.put(None)

    def _deliver(self, on_the_way, target, note):
        for due, data in iter(on_the_way.get, None):
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            self._flows.wait()
            note()
            with contextlib.suppress(OSError):
                target.sendall(data)
        self._flows.wait()
        _hang_up(target)


def _start(function, *args):
    thread = threading.Thread(target=function, args=args, name="slow link", daemon=True)
    thread.start()
    return thread


def _hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
