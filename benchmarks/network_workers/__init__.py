"""The processes of `network.py`. Each answers when it is ready, and waits for a line to go on."""

import json

AT_ONCE = 100
LEASE = 10


def answer(value):
    print(json.dumps(value), flush=True)
