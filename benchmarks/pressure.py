"""What bodies of many tiny items, and clients that stop reading, cost a real server.

    uv run python benchmarks/pressure.py [bodies] [readers] [sockets]

Each row starts `trioagent serve` on a new SQLite file, and reads its CPU time, memory and sockets
from /proc, so this needs Linux. The file is also the app that is served.
"""

import contextlib
import http.client
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trio

from trioagent import Agent, ModelRequest, ToolCall, UserMessage
from trioagent.testing import ScriptedModel

READERS = 30
SESSION = "/apps/agent/users/default/sessions/s"


async def big() -> str:
    """Return 10 MB."""
    return "x" * 10_000_000


async def wait() -> None:
    """Never return."""
    await trio.sleep_forever()


def reply(request: ModelRequest) -> str | ToolCall:
    last = request.messages[-1]
    if isinstance(last, UserMessage) and last.text in ("big", "wait"):
        return ToolCall(name=last.text)
    return "Done."


agent = Agent("agent", model=ScriptedModel(reply), tools=[big, wait])


class Server:
    def __init__(self, pid: int, port: int) -> None:
        self.proc, self.port = Path(f"/proc/{pid}"), port

    def ask(self, path: str, body: Any = None) -> int:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as client:
            client.request("GET" if body is None else "POST", path, body and encoded(body))
            response = client.getresponse()
            response.read()
            return response.status

    def stall(self, path: str, body: Any = None) -> socket.socket:
        """Send a request, and read nothing."""
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", self.port))
        method, data = ("GET", b"") if body is None else ("POST", encoded(body))
        head = f"{method} {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(data)}\r\n\r\n"
        client.sendall(head.encode() + data)
        return client

    def cpu(self) -> float:
        fields = (self.proc / "stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def megabytes(self, name: str) -> int:
        return int((self.proc / "status").read_text().split(f"{name}:")[1].split()[0]) // 1000

    def sockets(self) -> int:
        return sum("socket:" in os.path.realpath(each) for each in (self.proc / "fd").iterdir())

    def wait_until_idle(self) -> None:
        before = -1.0
        while (now := self.cpu()) > before + 0.02:
            before = now
            time.sleep(0.5)


def encoded(body: Any) -> bytes:
    return body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()


@contextlib.contextmanager
def serving() -> Iterator[Server]:
    command = [sys.executable, "-m", "trioagent", "serve", os.path.abspath(__file__)]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [*command, "--port=0", "--json", "--store=runs.db"], cwd=folder, stdout=subprocess.PIPE
        ) as process,
    ):
        try:
            assert process.stdout is not None
            url = json.loads(process.stdout.readline())["url"]
            server = Server(process.pid, int(url.rpartition(":")[2]))
            server.ask(SESSION, b"{}")
            yield server
        finally:
            process.kill()


def to_adk(parts: list[Any], session: str = "s") -> dict[str, Any]:
    names = {"appName": "agent", "userId": "default", "sessionId": session}
    return names | {"newMessage": {"parts": parts}}


def with_state(state: dict[str, Any]) -> tuple[str, Any]:
    return "/runs", {"message": "go", "state": state}


def bodies() -> None:
    for name, (path, body) in {
        "1,000,000 parts": ("/runs", {"message": ["a"] * 1_000_000}),
        "240,000 parts, to ADK's route": ("/run", to_adk([{"text": "a"}] * 240_000)),
        "250,000 user: keys": with_state({f"user:{n}": 0 for n in range(250_000)}),
        "300,000 keys": with_state({f"{n}": 0 for n in range(300_000)}),
        "1,300,000 lists in a user: key": with_state({"user:a": [[]] * 1_300_000}),
        "10,000 parts": ("/runs", {"message": ["a"] * 10_000}),
        "10,000 user: keys": with_state({f"user:{n}": 0 for n in range(10_000)}),
        "50,000 keys": with_state({f"{n}": 0 for n in range(50_000)}),
        "490,000 numbers in a key": with_state({"a": [0.5] * 490_000}),
        "130,000 lists in a user: key": with_state({"user:a": [[]] * 130_000}),
    }.items():
        with serving() as server:
            data, before, longest = encoded(body), server.cpu(), 0.0
            statuses: list[int] = []
            asking = threading.Thread(
                target=lambda into, *args: into.append(server.ask(*args)),
                args=(statuses, path, data),
            )
            asking.start()
            while asking.is_alive():
                began = time.monotonic()
                server.ask("/health")
                longest = max(longest, time.monotonic() - began)
                asking.join(0.02)
            cpu = server.cpu() - before
            print(f"{name}: {statuses[0]}, {cpu:.2f} s of CPU, /health waited {longest:.2f} s")


def readers() -> None:
    numbers = range(READERS)
    requests: dict[str, list[tuple[str, Any]]] = {
        **{
            f"GET {path}": [(path, None)] * READERS
            for path in ("/runs/r/events", "/runs/r/tree", "/sessions/s", SESSION)
        },
        "POST /runs": [("/runs", {"message": "big"})] * READERS,
        **{
            f"POST {path}": [(path, to_adk([{"text": "big"}], f"s{n}")) for n in numbers]
            for path in ("/run_sse", "/run")
        },
    }
    for name, each in requests.items():
        with serving() as server, contextlib.ExitStack() as clients:
            server.ask("/runs", {"message": "big", "run_id": "r", "session": "s"})
            for n in numbers:
                server.ask(f"{SESSION}{n}", b"{}")
            before = server.megabytes("VmRSS")
            for path, body in each:
                clients.enter_context(server.stall(path, body))
            server.wait_until_idle()
            held, peak = (server.megabytes(field) - before for field in ("VmRSS", "VmHWM"))
            print(f"{READERS} stalled readers of {name}: {held} MB more, and {peak} MB at the peak")


def sockets() -> None:
    with serving() as server:
        server.ask("/runs", {"message": "wait", "run_id": "r", "stream": False})
        before = server.sockets()
        for path, reset in (
            ("/runs/r/events", True),
            ("/runs/r/events", False),
            ("/health", False),
        ):
            for _ in range(READERS):
                with server.stall(path) as client:
                    client.recv(4096)
                    client.setsockopt(
                        socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0)
                    )
            time.sleep(1)
            left, before = server.sockets() - before, server.sockets()
            how = "reset" if reset else "close"
            print(f"{READERS} clients of {path} that {how}: {max(left, 0)} sockets after 1 s")


if __name__ == "__main__":
    for group in (bodies, readers, sockets):
        if group.__name__ in sys.argv[1:] or not sys.argv[1:]:
            group()
