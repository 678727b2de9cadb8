"""A model server on loopback, which streams Chat Completions with one word in each HTTP chunk."""

import contextlib
import http.server
import json
import re
import threading
import time


def ask_for(count, gap):
    return f"Say {count} words, {gap} s apart."


def words(count):
    return [f" word{n}" for n in range(count)]


def _event(choices, **more):
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "bench"}
    return json.dumps({**head, "choices": choices, **more}, separators=(",", ":"))


def _delta(finish=None, **delta):
    return _event([{"index": 0, "delta": delta, "finish_reason": finish}])


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        asked = re.search(r"Say (\d+) words, (\S+) s apart", body)
        count, gap = int(asked[1]), float(asked[2])
        usage = {"prompt_tokens": 1, "completion_tokens": count, "total_tokens": count + 1}
        events = [
            _delta(role="assistant", content=""),
            *[_delta(content=word) for word in words(count)],
            _delta("stop"),
            _event([], usage=usage),
            "[DONE]",
        ]
        lines = [f"data: {event}\n\n".encode() for event in events]
        chunks = [b"%x\r\n%b\r\n" % (len(line), line) for line in lines]
        chunks[-1] += b"0\r\n\r\n"
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in chunks:
            if gap:
                time.sleep(gap)
            self.wfile.write(chunk)

    def handle(self):
        with contextlib.suppress(ConnectionError):  # A client may hang up at [DONE].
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
