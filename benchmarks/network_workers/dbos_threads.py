"""What `rounds.py` does, as DBOS workflows in threads. The model and the tool are a step each."""

import sys

from dbos import DBOS

from . import answer, clocks

URL, AT_ONCE, ROUNDS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
DBOS(config={"name": "adder", "system_database_url": URL, "log_level": "ERROR"})


@DBOS.step()
def model():
    return {"a": 1, "b": 2}


@DBOS.step()
def add(a, b):
    return a + b


@DBOS.workflow()
def run():
    return sum(add(**model()) for _ in range(ROUNDS))


DBOS.launch()
run()
answer("ready")
input()
began = clocks()
handles = [DBOS.start_workflow(run) for _ in range(AT_ONCE)]
assert [handle.get_result() for handle in handles] == [3 * ROUNDS] * AT_ONCE
answer(clocks(since=began))
