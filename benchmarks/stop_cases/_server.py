"""The scripted model on loopback, which is also the one observer of every process."""

import contextlib
import functools
import json
import select
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import _script, _wires


class Log:
    """What one process asked of the model and reported of its tools."""

    def __init__(self, scene):
        self.scene = scene
        self.requests = []  # (agent, history)
        self.notes = []  # (what, subject, detail)
        self.stopped_at = None
        self.reply_over = threading.Event()

    def noted(self, what, subject=None):
        """The details of the matching notes."""
        return [note[2] for note in self.notes if note[0] == what and subject in (None, note[1])]

    def sent_by(self, agent):
        return [history for sender, history in self.requests if sender == agent]


@contextlib.contextmanager
def watching(scene):
    """Serve one process, and give the port and the log."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.log = Log(scene)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_port, server.log
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def do_POST(self):
        log = self.server.log
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/note":
            log.notes.append(tuple(body))
            if body[0] == "stop":
                log.stopped_at = time.monotonic()
            elif body[0] == "left":
                log.reply_over.wait()
            self._begin(streamed=False)
            self._send("")
        else:
            self._reply(log, body)

    def _reply(self, log, body):
        if "contents" in body:
            read, write, streamed = _wires.read_gemini, _wires.write_gemini, "alt=sse" in self.path
        else:
            read, write, streamed = _wires.read_chat, _wires.write_chat, body.get("stream", False)
        write = functools.partial(write, uuid.uuid4().hex, streamed=streamed)
        agent = "child" if "child" in body.get("model", self.path) else "parent"
        history = list(read(body))
        log.requests.append((agent, history))
        self._begin(streamed=streamed)
        if log.scene == "text" and not _script.is_next_turn(history):
            ending = "ran to its end" if self._ramble(log, write) else "socket closed"
            log.notes.append(("reply", ending, ""))
            log.reply_over.set()
            return
        # No id is given twice, so a call that the model made again cannot pass for the same one.
        tools = _script.calls_to_make(log.scene, agent, history)
        if not tools and "finish_task" in json.dumps(body.get("tools")):
            tools = ["finish_task"]  # How an ADK agent in task mode gives its answer.
        if _wires.DELEGATE in json.dumps(body.get("tools")):
            tools = [tool.replace("child", _wires.DELEGATE) for tool in tools]
        calls = {f"call_{uuid.uuid4().hex[:8]}": tool for tool in tools}
        self._send(write("" if calls else _script.ANSWER, calls, last=True))
        self._send("")

    def _ramble(self, log, write):
        """Stream until the client hangs up, or until patience runs out, which gives True."""
        try:
            self._send(write(_script.FIRST_WORDS, {}, last=False))
            while log.stopped_at is None or time.monotonic() < log.stopped_at + _script.PATIENCE:
                # The request has been read, so only a hang-up makes the socket readable.
                if select.select([self.connection], [], [], 0.1)[0]:
                    return False
                self._send(write(".", {}, last=False))
            self._send(write(_script.LAST_WORDS, {}, last=True))
        except ConnectionError:
            return False
        with contextlib.suppress(ConnectionError):
            self._send("")
        return True

    def _begin(self, *, streamed):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()

    def _send(self, text):
        data = text.encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def handle(self):
        # A client may hang up as soon as it has a reply's last event.
        with contextlib.suppress(ConnectionError):
            super().handle()
