"""A program that races with its copies to take numbers from a store, in several ways.

If the writes are serialisable, each number is taken once. It runs on the released version too. It
says which trioagent it has, begins when its input ends, and prints the numbers that it took.
"""

import collections
import json
import secrets
import sys

import trio

import trioagent
from trioagent.stores._store import Change, Query, RunRow  # Both versions have these there.
from trioagent.testing import ScriptedModel, call

URL, NAME = sys.argv[1:]
store = trioagent.PostgresStore(URL)
taken = collections.defaultdict(list)


def row(run_id, session="rows", **fields):
    return RunRow(run_id, "app", "ann", session, "agent", 1.0, 2.0)._replace(**fields)


def from_one_row(tx, claim):
    number = (tx.run("one") or row("one")).last_seq + 1
    tx.put_run(row("one", last_seq=number, owner=claim))
    return number


def from_the_rows_of_all(tx, claim):
    number = max((tx.run(name) or row(name)).last_seq for name in "abc") + 1
    tx.put_run(row(NAME, last_seq=number, owner=claim))
    return number


def from_a_search(tx, claim):
    number = len(list(tx.runs(Query(session_id="searched")))) + 1
    tx.put_run(row(secrets.token_hex(), "searched"))
    return number


def from_shared_keys(tx, claim):
    number = max(tx.shared("app", "ann").values(), default=0) + 1
    tx.change_shared("app", "ann", Change({f"user:{NAME}": number}))
    tx.put_run(row(f"keeps the keys of {NAME} cached", owner=claim))
    return number


async def take(way):
    claim = store._new_claim()
    for _ in range(40):
        taken[way.__name__].append(await store._transact(lambda tx: way(tx, claim), write=True))


async def take_turns(runner):
    for _ in range(8):
        record = await runner.run("go", session="turns", busy="queue")
        assert record.status == "completed"
        session = await runner.session("turns")
        taken["turns"].append(session.state[record.id])


async def count(ctx: trioagent.ToolContext):
    ctx.state["turns"] = ctx.state[ctx.run_id] = ctx.state.get("turns", 0) + 1


async def main():
    agent = trioagent.Agent("a", model=ScriptedModel([call("count"), "done"]), tools=[count])
    async with trioagent.Runner(agent, store=store) as runner:
        print(trioagent.__file__, flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)
        # One at a time, because a conflict in one way would hide a missed one in another.
        for way in from_one_row, from_the_rows_of_all, from_a_search, from_shared_keys:
            await take(way)
        await take_turns(runner)
    print(json.dumps(taken))


trio.run(main)
