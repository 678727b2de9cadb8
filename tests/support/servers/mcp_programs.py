"""Real MCP servers, as programs: `python mcp_programs.py KIND [FLAW ...]`.

`stdio` and `http` are the mcp package's own server, and `old-stdio` and `old-http` the same with
only the handshake of before 2026; `bare` in the name means no streams and no sessions.
`plain` is written by hand: it starts at once, and has flaws.
Each appends what it sees to the file `notes` in its working directory.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time


def note(*words):
    with open("notes", "a") as notes:
        notes.write(json.dumps(words) + "\n")


def official(kind):
    from typing import Annotated

    import anyio
    import pydantic
    import uvicorn
    from mcp.server.mcpserver import Context, Elicit, Image, MCPServer, Resolve
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.server.streamable_http import EventMessage, EventStore

    server = MCPServer("test", log_level="ERROR")

    @server.tool()
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    @server.tool()
    def order() -> dict[str, list[int]]:
        return {"items": [1, 2]}

    @server.tool()
    def names() -> list[str]:
        return ["a", "b"]

    @server.tool()
    def picture() -> Image:
        return Image(data=b"12345", format="png")

    @server.tool()
    def large() -> str:
        return "x" * 2_000_000

    @server.tool()
    def refuse() -> str:
        raise ToolError("no such order")

    @server.tool()
    async def count(ctx: Context) -> str:
        for step in (1, 2):
            await ctx.report_progress(step, 2, f"step {step}")
        return ctx.request_context.meta["trioagent/call_id"]

    @server.tool()
    async def wait(ctx: Context) -> str:
        call_id = ctx.request_context.meta["trioagent/call_id"]
        try:
            note("waiting", call_id)
            await anyio.sleep_forever()
        except anyio.get_cancelled_exc_class():
            note("cancelled", call_id)
            raise

    @server.tool()
    async def grow(name: str, ctx: Context) -> str:
        server.add_tool(lambda: "new", name=name)
        if kind.startswith("old"):
            await ctx.session.send_tool_list_changed()
        else:
            await ctx.notify_tools_changed()
        return "grown"

    @server.tool()
    async def hang_up(ctx: Context) -> str:
        await ctx.close_sse_stream()
        return "resumed"

    class Seat(pydantic.BaseModel):
        row: str

    def choose(show: str) -> Elicit[Seat]:
        note("asking", show)
        return Elicit(f"Which row for {show}?", Seat)

    @server.tool()
    def book(show: str, seat: Annotated[Seat, Resolve(choose)]) -> str:
        return f"{show} {seat.row}"

    @server.tool()
    def die() -> str:
        os._exit(3)

    if kind == "old-stdio":
        # A byte at a time, so that the rest is left for the server.
        probe = json.loads(b"".join(iter(lambda: os.read(0, 1), b"\n")))
        send(id=probe["id"], error={"code": -32601, "message": "unknown"})
    if kind.endswith("stdio"):
        return server.run()

    class Events(EventStore):
        def __init__(self):
            self.all = []

        async def store_event(self, stream_id, message):
            self.all.append((stream_id, message))
            return str(len(self.all))

        async def replay_events_after(self, last_event_id, send_callback):
            stream = self.all[int(last_event_id) - 1][0]
            for number, (each, message) in enumerate(self.all, 1):
                if each == stream and message and number > int(last_event_id):
                    await send_callback(EventMessage(message, str(number)))
            return stream

    events = Events() if kind == "old-resumable-http" else None
    bare = "bare" in kind
    inner = server.streamable_http_app(
        event_store=events, retry_interval=100, json_response=bare, stateless_http=bare
    )

    async def app(scope, receive, reply):
        if scope["type"] == "http":
            headers = {key.decode(): value.decode() for key, value in scope["headers"]}
            query, key = scope["query_string"].decode(), headers.get("authorization")
            note("request", scope["method"], query, key, headers.get("mcp-method"))
            status = None
            if scope["path"] == "/locked":
                status = 401
            elif kind.startswith("old") and headers.get("mcp-method") == "server/discover":
                status = 400
            if status:
                error = {"code": -32600, "message": f"refused {key} with {query}"}
                body = json.dumps({"jsonrpc": "2.0", "id": None, "error": error}).encode()
                fields = [(b"content-type", b"application/json")]
                await reply({"type": "http.response.start", "status": status, "headers": fields})
                return await reply({"type": "http.response.body", "body": body})
        return await inner(scope, receive, reply)

    # The test holds the listening socket, so a second server can take over its port.
    listener = socket.socket(fileno=int(os.environ["LISTENER"]))
    return uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(words):
    return {"content": [{"type": "text", "text": words}]}


def plain(flaws):
    tools = json.loads(os.environ.get("TOOLS", '["answer", "act", "wait"]'))
    if "stubborn" in flaws:
        signal.signal(signal.SIGTERM, lambda *_: note("term"))
    if "parent" in flaws:
        child = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
        note("pid", child.pid)
    note("ready")
    if "crash" in flaws:
        sys.exit(f"cannot log in with {os.environ['TOKEN']}")
    for line in sys.stdin:
        request = json.loads(line)
        method, params = request["method"], request.get("params", {})
        note(method, params)
        if os.path.exists(f"hang-{method.replace('/', '-')}"):
            time.sleep(600)
        if method == "initialize":
            about = {"name": "plain", "version": "1"}
            result = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": about}
        elif method == "tools/list":
            at = int(params.get("cursor", 0))
            page = [{"name": name, "inputSchema": {"type": "object"}} for name in tools[at:][:2]]
            result = {"tools": page}
            if at + 2 < len(tools):
                result["nextCursor"] = str(at + 2 * ("circular" not in flaws))
        elif method == "tools/call":
            if params["name"] == "wait":
                continue
            if params["name"] == "answer":
                send(id=request["id"], **params["arguments"])
                continue
            result = text(act(params["arguments"].get("how"), tools) or params["name"])
        elif "strict" in flaws and "id" in request:
            sys.exit("expected initialize")
        else:
            if "id" in request:
                send(id=request["id"], error={"code": -32601, "message": "unknown"})
            continue
        send(id=request["id"], result=result)
    note("end of input")
    if "stubborn" in flaws:
        time.sleep(600)


def act(how, tools):
    match how:
        case "die":
            sys.exit("out of memory")
        case "hang":
            time.sleep(600)
        case "close":
            os.close(1)
            time.sleep(600)
        case "flood":
            print("x" * 65 * 2**20, end="", flush=True)
        case "chatter":
            print("not JSON", flush=True)
            for number in range(300):
                print(number, "." * 1000, file=sys.stderr)
            sys.stderr.buffer.write(b"\xff no line break")
            sys.stderr.flush()
        case "grow":
            tools.append("grown")
            send(method="notifications/tools/list_changed")
        case "environment":
            return " ".join(os.environ)
    return None


if __name__ == "__main__":
    note("pid", os.getpid())
    if sys.argv[1] == "plain":
        plain(sys.argv[2:])
    else:
        official(sys.argv[1])
