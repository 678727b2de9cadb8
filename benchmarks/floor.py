"""The same rounds in bare Trio: the least that any runtime on it could cost.

A round asks a model, stores its call, runs the tool in a task, and stores its result. There are
no schemas, leases, receipts or readers.
"""

import contextlib
import json
import sqlite3

import trio


async def model(history, rounds):
    await trio.lowlevel.checkpoint()
    step = len(history) // 2
    return {"call": {"n": step}} if step < rounds else {"text": "done"}


async def echo(n: int):
    await trio.lowlevel.checkpoint()
    return n


async def run(rounds, commit):
    history = [{"text": "go"}]

    async def call(args):
        history.append({"result": await echo(**args)})
        await commit(history[-1])

    await commit(history[-1])
    while True:
        history.append(await model(history, rounds))
        await commit(history[-1])
        if "call" not in history[-1]:
            return len(history) // 2 - 1
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call, history[-1]["call"])


@contextlib.asynccontextmanager
async def open_log(path):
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
