"""A model server on loopback, which streams its replies with one event in each HTTP chunk.

It keeps no state. The prompt says what to play, and the results in a request say how far the run
has come. It refuses a request that lacks a tool or an earlier result.
"""

import contextlib
import http.server
import re
import threading
import time
import urllib.parse
from typing import NamedTuple

from ._script import SPARE_TOOLS
from ._wires import WIRES


class Plan(NamedTuple):
    """A run of `rounds` calls, one at a time, and then a last reply with no call.

    If `bulk` is not 0, a first reply makes that many calls at once, which fills the history.
    Every reply has `words` chunks of text, which are sent `gap` seconds apart.
    """

    rounds: int
    bulk: int = 0
    words: int = 30
    gap: float = 0

    @property
    def prompt(self):
        return f"Play the plan {' '.join(map(str, self))} please."

    @property
    def pieces(self):
        return [f" word{n}" for n in range(self.words)]

    @property
    def whole_text(self):
        return "".join(self.pieces) * (self.rounds + bool(self.bulk) + 1)

    def size_of_result(self, n):
        return 20_000 if n < self.bulk else 2000

    def calls_after(self, done):
        if done < self.bulk:
            return range(self.bulk)
        return [done] if done < self.bulk + self.rounds else []


def _fault_in(body, plan, results):
    if sorted(results) != list(range(len(results))):
        return "a result is missing or doubled"
    if len(body) < sum(map(plan.size_of_result, results)):
        return "the results are cut short"
    if not all(name.encode() in body for name in SPARE_TOOLS):
        return "a tool is missing"
    return None


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        *counts, gap = re.search(rb"Play the plan (.+?) please", body)[1].split()
        plan = Plan(*map(int, counts), float(gap))
        results = [int(n) for n in re.findall(rb"result-(\d+)", body)]
        if fault := _fault_in(body, plan, results):
            self.send_error(400, fault)
            return
        wire = WIRES[urllib.parse.urlsplit(self.path).path.rpartition("/")[2]]
        lines = [line.encode() for line in wire(plan.pieces, plan.calls_after(len(results)))]
        chunks = [b"%x\r\n%b\r\n" % (len(line), line) for line in lines]
        chunks[-1] += b"0\r\n\r\n"
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in chunks:
            if plan.gap:
                time.sleep(plan.gap)
            self.wfile.write(chunk)

    def handle(self):
        with contextlib.suppress(ConnectionError):  # A client may hang up at the last event.
            super().handle()

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving():
    """Serve in threads, and give the base URL."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
