"""Kills a worker in each piece of work of each app, has another go on, and prints what was done.

It is given a folder. Workers are forked, so that ADK is imported only once.
"""

import asyncio
import itertools
import json
import os
import signal
import sys
import traceback
from pathlib import Path

import attrs
import trio

from trioagent import Runner
from trioagent.testing import audit

from . import graphs


@attrs.define
class Mortal(graphs.World):
    """Keeps what it has done in a file, and dies in the piece of work of some number."""

    log: Path = None
    dies_in: int = 0
    begun: int = 0

    async def at(self, name):
        self.begun += 1
        if self.begun == self.dies_in:
            await asyncio.sleep(0.02)
            self.write("calls", self.call_ids)
            os.kill(os.getpid(), signal.SIGKILL)

    def did(self, name):
        super().did(name)
        self.write("done", [name])

    def write(self, kind, items):
        with self.log.open("a") as file:
            file.writelines(json.dumps([kind, item]) + "\n" for item in items)


def read(log, kind):
    lines = map(json.loads, log.read_text().splitlines() if log.exists() else ())
    return [item for each, item in lines if each == kind]


async def work(app, log, dies_in):
    world, store = Mortal(done=read(log, "done"), log=log, dies_in=dies_in), log.with_suffix(".db")
    async with Runner(graphs.agent_of(app(world)), store=store) as runner:
        record = await runner.run("go", run_id="r")
        while record.questions:
            answers = {each.id: graphs.answer(each) for each in record.questions}
            async with runner.resume("r", answers=answers) as run:
                record = await run.wait()
    world.write("calls", world.call_ids)
    world.write("end", [[record.status, [each.text for each in await audit(store)]]])


def was_killed(app, log, dies_in):
    if not (child := os.fork()):
        try:
            trio.run(work, app, log, dies_in)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


def main(folder, name):
    app, plays = getattr(graphs, name), []
    # ADK imports much on first use. The thread loop leaves nothing behind that a fork would copy.
    trio.run(work, app, folder / "first.log", 0)
    for dies_in in itertools.count(1):
        killed = was_killed(app, log := folder / f"{dies_in}.log", dies_in)
        if killed:
            was_killed(app, log, 0)
        plays.append({kind: read(log, kind) for kind in ("done", "calls", "end")})
        if not killed:
            break
    return plays


if __name__ == "__main__":
    for each in sys.argv[2:]:
        (folder := Path(sys.argv[1], each)).mkdir()
        print(json.dumps([each, main(folder, each)]), flush=True)
