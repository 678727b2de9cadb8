"""One replica holds many streaming clients: their memory, and how soon a stop ends the billing."""

import contextlib
import json
import random
import resource
import statistics
import time

import trio
from fleet import fleet

from tests.support.servers.openai_chat import HANG, Reply, delta, serve
from tests.support.servers.postgres import Cluster

CLIENTS = 1000
STOPS = 200


async def listen(url, run_id):
    """Start a run, and return its connection once the model's first word has come."""
    host, port = url.removeprefix("http://").rstrip("/").split(":")
    body = json.dumps({"message": run_id, "run_id": run_id})
    head = f"Host: {host}:{port}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    stream, received = await trio.open_tcp_stream(host, int(port)), b""
    await stream.send_all(f"POST /runs HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    while b"TextDelta" not in received:
        more = await stream.receive_some()
        assert more, received
        received += more
    return stream


async def main(store):
    async with (
        serve(Reply(delta("Hello"), HANG)) as model,
        fleet("talking", store, OPENAI_BASE_URL=model.url, OPENAI_API_KEY="") as (start, client),
        contextlib.AsyncExitStack() as streams,
    ):
        owner, other = await start(), await start()
        await streams.enter_async_context(await listen(owner.url, "warm"))
        before, waiting = owner.kibibytes, []

        async def add_client():
            run_id = f"run{len(model.requests)}"
            stream = await streams.enter_async_context(await listen(owner.url, run_id))
            waiting.append((run_id, stream, model.requests[-1].client_closed))

        for _ in range(CLIENTS):
            await add_client()
        print(f"{(owner.kibibytes - before) / CLIENTS:.0f} KiB for each of {CLIENTS:,} clients")

        async def milliseconds(replica):
            run_id, stream, closed = waiting.pop(0)
            await trio.sleep(random.uniform(0, 0.05))
            assert not closed.is_set()
            async with trio.open_nursery() as nursery:
                began = time.perf_counter()
                if replica is None:
                    await stream.aclose()
                else:
                    nursery.start_soon(stop, replica, run_id)
                await closed.wait()
                took = time.perf_counter() - began
            await add_client()
            return took * 1000

        async def stop(replica, run_id):
            reply = await client.post(f"{replica.url}/runs/{run_id}/stop", json={"reason": "abort"})
            assert reply.json()["status"] == "aborted"

        print("| Until the model's socket closes | Median, ms | 99th percentile |\n|---|--:|--:|")
        for name, replica in (
            ("A stop on the same replica", owner),
            ("A stop on another replica", other),
            ("The client disconnects", None),
        ):
            times = [await milliseconds(replica) for _ in range(STOPS)]
            slowest = statistics.quantiles(times, n=100, method="inclusive")[98]
            print(f"| {name} | {statistics.median(times):.1f} | {slowest:.1f} |")


if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8 * CLIENTS), most))
    with Cluster() as cluster:
        trio.run(main, cluster.new_database())
