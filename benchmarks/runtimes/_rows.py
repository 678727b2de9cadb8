"""The rows of the table, and their targets."""

from typing import NamedTuple

from . import FLOOR, OURS, RUNTIMES

# How many of each unit make a second, a byte or a round a second.
SCALES = {"s": 1, "ms": 1e3, "µs": 1e6, "KiB": 1 / 1024, "rounds/s": 1}
FIRST_RUN = ("first_run",)


class Row(NamedTuple):
    """`job` is a function of `_measures.py` and its arguments. Rows with one job share samples.

    `target` is how many times better than the best peer trioagent means to be.
    """

    title: str
    unit: str
    job: tuple
    figure: str = "seconds"
    target: float | None = None
    runtimes: tuple[str, ...] = tuple(RUNTIMES)


ROWS = {
    "memory-100": Row("A round in memory, of 100", "ms", ("rounds", "memory", 1, 100), target=15),
    "memory-400": Row("A round in memory, of 400", "ms", ("rounds", "memory", 1, 400), target=15),
    "memory-4000": Row(
        "A round in memory, of 4,000", "ms", ("rounds", "memory", 1, 4000), runtimes=(OURS, FLOOR)
    ),
    "sqlite": Row("A round on SQLite, of 100", "ms", ("rounds", "sqlite", 1, 100), target=5),
    "side-by-side": Row(
        "100 runs of 10 rounds on one file", "rounds/s", ("rounds", "sqlite", 100, 10), "rate", 15
    ),
    "parked": Row("Memory for each of 1,000 parked runs", "KiB", ("parked", 1000), "bytes", 2.5),
    "import": Row("Import through a first run", "s", FIRST_RUN, target=4),
    "abort": Row("Abort to sealed on disk", "ms", ("abort", 20), target=2),
    "stream": Row("CPU for a chunk, sent at full speed", "µs", ("chunks", 2000, 0), "cpu", 3),
    "stream-paced": Row("CPU for a chunk, sent 2 ms apart", "µs", ("chunks", 500, 0.002), "cpu", 3),
    "no-store": Row(
        "A round of 100, LangGraph with no checkpointer",
        "ms",
        ("rounds", "none", 1, 100),
        runtimes=(OURS, "langgraph_stock", "langgraph_tuned", FLOOR),
    ),
    "disk": Row("Disk for a round", "KiB", ("rounds", "sqlite", 1, 100), "bytes"),
    "cancel": Row("A cancel of a run reaches its tool", "µs", ("cancel", 20)),
    "bare-cancel": Row("A bare cancel, on its loop alone", "µs", ("bare_cancel", 20)),
}

# The longest run is flat if its rounds cost at most this many times those of the shortest.
FLAT = ("memory-4000", "memory-100", 1.25)
