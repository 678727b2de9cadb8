"""The kinds of work that are measured, and the figure that is shown for each."""

from typing import NamedTuple

from . import CLIENT_JOBS

# How many of each unit make a second, a byte or a round a second.
SCALES = {"s": 1, "ms": 1e3, "µs": 1e6, "KiB": 1 / 1024, "rounds/s": 1}
FIRST_RUN = ("first_run",)


class Row(NamedTuple):
    """`job` is a function of `_measures.py` and its arguments. Rows with one job share samples."""

    title: str
    unit: str
    job: tuple
    figure: str = "seconds"

    @property
    def uses_client(self):
        return self.job[0] in CLIENT_JOBS


ROWS = {
    "round": Row("CPU for a round", "ms", ("client_rounds", 60), "cpu"),
    "history": Row("CPU for a round with 5 MB of history", "ms", ("long_history", 250, 8), "cpu"),
    "chunk": Row("CPU for a chunk that comes alone", "µs", ("chunks", 400, 0.002), "cpu"),
    "memory": Row("A round in memory", "ms", ("rounds", "memory", 1, 100)),
    "sqlite": Row("A round on SQLite", "ms", ("rounds", "sqlite", 1, 100)),
    "side-by-side": Row("100 runs on one file", "rounds/s", ("rounds", "sqlite", 100, 10), "rate"),
    "disk": Row("Disk for a round", "KiB", ("rounds", "sqlite", 1, 100), "bytes"),
    "parked": Row("Memory for a parked run", "KiB", ("parked", 1000), "bytes"),
    "import": Row("Import and a first run", "s", FIRST_RUN),
}
