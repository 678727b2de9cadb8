"""What one call into asyncio costs, beside trio-asyncio's own `aio_as_trio`.

Each is measured in a fresh process, as importing trio-asyncio changes asyncio.
"""

import statistics
import subprocess
import sys
import time

import trio

CALLS = 3000
REPEATS = 7


async def double(number):
    return 2 * number


async def microseconds_a_call(call, calls):
    await call(0)
    began = time.perf_counter()
    for number in range(calls):
        assert await call(number) == 2 * number
    return (time.perf_counter() - began) / calls * 1e6


async def measure(way, calls=CALLS):
    if way == "aio_as_trio":
        import trio_asyncio

        async with trio_asyncio.open_loop():
            return await microseconds_a_call(trio_asyncio.aio_as_trio(double), calls)

    from trioagent_bridge import call_asyncio, choose_loop

    choose_loop(way)
    return await microseconds_a_call(lambda number: call_asyncio(double, number), calls)


def main():
    if sys.version_info >= (3, 14):
        sys.exit("trio-asyncio, which this compares with, needs Python 3.13 or older")
    times = {"aio_as_trio": [], "trio-asyncio": [], "thread": []}
    for _ in range(REPEATS):
        for way, found in times.items():
            found.append(float(subprocess.check_output([sys.executable, __file__, way])))
    floor = statistics.median(times["aio_as_trio"])
    print("| Way | µs a call | Ratio |\n|---|--:|--:|")
    for way, found in times.items():
        median = statistics.median(found)
        name = f"`{way}`" if way == "aio_as_trio" else f"`call_asyncio`, {way}"
        spread = f"{min(found):.0f} to {max(found):.0f}"
        print(f"| {name} | {median:.0f} ({spread}) | {median / floor:.2f} |")


if __name__ == "__main__":
    print(trio.run(measure, sys.argv[1])) if sys.argv[1:] else main()
