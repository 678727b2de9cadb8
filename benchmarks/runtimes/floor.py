"""The same work in bare Trio, with no schemas, leases, receipts or readers.

A round asks the model, stores its call, runs the tool in a task, and stores its result.
"""

import contextlib
import json
import sqlite3
import urllib.parse

import trio

from ._by_hand import answer, reply_of, schemas_of
from ._script import ANSWER, PROMPT


@contextlib.asynccontextmanager
async def open_agent(script, path):
    async def run(name):
        async def call(n):
            nonlocal last
            last = await script.echo(n)
            await commit({"run": name, "result": last})

        last = PROMPT
        await commit({"run": name, "text": last})
        while (n := await script.next_call(last)) is not None:
            await commit({"run": name, "call": {"n": n}})
            async with trio.open_nursery() as nursery:
                nursery.start_soon(call, n)
        await commit({"run": name, "text": ANSWER})
        return ANSWER

    with _open_log(path) as commit:
        yield run


@contextlib.contextmanager
def _open_log(path):
    """Give a `commit` function: to a list, or with grouped, synced commits to SQLite."""
    waiting = []

    async def to_list(event):
        waiting.append(json.dumps(event))
        await trio.lowlevel.checkpoint()

    if path is None:
        yield to_list
        return

    def write(rows):
        with db:
            db.executemany("INSERT INTO events VALUES (?)", rows)

    async def to_file(event):
        nonlocal waiting
        (group := waiting).append([json.dumps(event)])
        async with turn:
            if group is waiting:
                waiting = []
                await trio.to_thread.run_sync(write, group)

    turn = trio.StrictFIFOLock()
    with contextlib.closing(sqlite3.connect(path, check_same_thread=False)) as db:
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE events (data)"
        )
        yield to_file


@contextlib.asynccontextmanager
async def open_client(script, url):
    async def ask(messages):
        request = {"model": "bench", "messages": messages, "tools": schemas, "stream": True}
        body = json.dumps(request).encode()
        head = f"POST {address.path}/chat/completions HTTP/1.1\r\nContent-Length: {len(body)}"
        await connection.send_all(f"{head}\r\n\r\n".encode() + body)
        pieces, calls, rest = [], [], b""
        # This server never splits an event or a call, so HTTP's framing can be skipped.
        while not rest.endswith(b"0\r\n\r\n"):
            received = await connection.receive_some()
            assert received, f"the server hung up after {rest!r}"
            *events, rest = (rest + received).split(b"\n\n")
            for event in events:
                if (data := event.partition(b"data: ")[2]) != b"[DONE]":
                    for choice in json.loads(data)["choices"]:
                        pieces.append(choice["delta"].get("content", ""))
                        calls += choice["delta"].get("tool_calls", ())
        return pieces, calls

    async def stream(prompt):
        messages, seen = [{"role": "user", "content": prompt}], []
        while True:
            pieces, calls = await ask(messages)
            seen += pieces
            if not calls:
                return seen
            messages.append(reply_of(pieces, calls))
            messages += [await answer(call, script.echo) for call in calls]

    address, schemas = urllib.parse.urlsplit(url), schemas_of(script.tools)
    async with await trio.open_tcp_stream(address.hostname, address.port) as connection:
        yield stream
