"""The processes of `network.py`. Each answers when it is ready, and waits for a line to go on."""

import json
import time

AT_ONCE = 100
LEASE = 10


def answer(value):
    print(json.dumps(value), flush=True)


def clocks(since=(0.0, 0.0)):
    """Return the seconds that have gone by, and the CPU seconds of all this process's threads."""
    return time.monotonic() - since[0], time.process_time() - since[1]
