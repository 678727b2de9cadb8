"""A small MCP server on HTTP, in a thread, which each test scripts, and an agent that uses it."""

import http.server
import json
import threading

import trio

from tests.support.basics import results, scripted
from trioagent.testing import call

MODERN, OLD = "2026-07-28", "2025-11-25"


class Refusal(Exception):
    """Raised by a handler, it is an HTTP error, or with status 200 a JSON-RPC error."""

    def __init__(self, status, message="no", code=-32000, data=None, headers=()):
        self.status, self.headers = status, dict(headers)
        self.error = {"code": code, "message": message, "data": data}


class Desk(http.server.ThreadingHTTPServer):
    """`on` has a handler of the parameters for each method, and `pages` JSON for other paths."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.path, self.url, self.version = "/mcp", f"{self.origin}/mcp", MODERN
        self.offers, self.tool = {"tools": {}}, {"name": "act", "inputSchema": {"type": "object"}}
        self.seen, self.pages, self.sessions = [], {}, 0
        self.guard = lambda headers: None
        self.on = {
            "server/discover": self._discover,
            "initialize": self._initialize,
            "tools/list": lambda params: {"tools": [self.tool]},
            "tools/call": lambda params: text("done"),
        }
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def got(self, method):
        return [params for each, params, _ in self.seen if each == method]

    async def gets(self, method, count=1):
        await eventually(lambda: len(self.got(method)) >= count)

    def toolset(self, **options):
        from trioagent.mcp import MCPToolset

        return MCPToolset.http(self.url, **options)

    def agent(self, **options):
        return scripted(call("act"), "the end", tools=[self.toolset(**options)])

    def handle_error(self, request, client_address):
        pass  # A client that has been stopped hangs up.

    def _discover(self, params):
        if self.version != MODERN:
            raise Refusal(400)
        return {"supportedVersions": [MODERN], "capabilities": self.offers}

    def _initialize(self, params):
        self.sessions += 1
        about = {"name": "desk", "version": "1"}
        return {"protocolVersion": self.version, "capabilities": self.offers, "serverInfo": about}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        page = self.server.pages.get(self.path)
        self.reply(405 if self.path == "/mcp" else 200 if page else 404, page)

    def do_DELETE(self):
        self.server.seen.append(("DELETE", {}, self.headers))
        self.reply(200)

    def do_POST(self):
        desk, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        if self.path != desk.path:
            return self.do_GET()
        request = json.loads(body)
        method, params = request["method"], request.get("params", {})
        desk.seen.append((method, params, self.headers))
        envelope = {"jsonrpc": "2.0", "id": request.get("id")}
        try:
            desk.guard(self.headers)
            if "id" not in request:
                return self.reply(202)
            if method not in desk.on:
                raise Refusal(200, code=-32601)
            result = desk.on[method](params)
        except Refusal as refusal:
            return self.reply(refusal.status, {**envelope, "error": refusal.error}, refusal.headers)
        if desk.version == MODERN:
            result = {"resultType": "complete", "ttlMs": 60_000, "cacheScope": "private", **result}
        session = {"mcp-session-id": f"s{desk.sessions}"} if method == "initialize" else {}
        return self.reply(200, {**envelope, "result": result}, session)

    def reply(self, status, body=None, headers=()):
        data = b"" if body is None else json.dumps(body).encode()
        self.send_response(status)
        fields = {"content-type": "application/json", "content-length": len(data), **dict(headers)}
        for name, value in fields.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


def text(words):
    return {"content": [{"type": "text", "text": words}]}


def in_turn(*replies):
    """A handler that gives or raises each of these, and then the last one again."""
    left = list(replies)

    def handler(params):
        reply = left.pop(0) if len(left) > 1 else left[0]
        if isinstance(reply, Exception):
            raise reply
        return reply

    return handler


async def eventually(condition):
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


async def outcome(runner, record):
    """Return the value of a run's one call."""
    [result] = await results(runner, record.id)
    return result.value
