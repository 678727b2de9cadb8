"""The soak's agents and worker processes, and the ledger in which they note what they do."""

import itertools
import json
import logging
import os
import random

import trio

from trioagent import (
    Agent,
    AgentTool,
    Handover,
    Runner,
    ToolContext,
    ToolResult,
    drain_on_sigterm,
    tool,
)
from trioagent.testing import ScriptedModel, call

LEASE = 0.3


class Ledger:
    """A file that all processes append to, so its order is the order in which things happened."""

    # A kill can cut a write short only between pages, and no line of this size spans two.
    LINE = 512

    def __init__(self, path):
        self.path = path

    def note(self, kind, **fields):
        line = json.dumps({"kind": kind, "pid": os.getpid(), **fields})
        assert len(line) < self.LINE, line
        fd = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        try:
            os.write(fd, f"{line:<{self.LINE - 1}}\n".encode())
        finally:
            os.close(fd)

    def saw(self, events):
        for event in events:
            if isinstance(event, ToolResult):
                self.note("saw", call=event.call_id, result=content(event))

    def read(self):
        with open(self.path) as file:
            return [json.loads(line) for line in file]


def content(result):
    return [result.seq, result.error_code, result.value]


def make_agent(ledger):
    async def act(name, ctx):
        ledger.note("enter", tool=name, call=ctx.call_id, attempt=ctx.attempt, owner=ctx.deps)
        try:
            await trio.sleep(random.uniform(0, 0.12))
        finally:
            ledger.note("leave", call=ctx.call_id, attempt=ctx.attempt)
        ctx.state[ctx.call_id] = made_by = {"attempt": ctx.attempt, "owner": ctx.deps}
        return made_by

    async def fetch(ctx: ToolContext):
        return await act("fetch", ctx)

    @tool(replay=False)
    async def charge(ctx: ToolContext):
        return await act("charge", ctx)

    def model(*replies):
        # The model is the one reader that recovered and nested runs have too.
        def reply(request):
            ledger.saw(request.messages)
            return replies[request.step]

        return ScriptedModel(reply)

    both = [call("fetch"), call("charge")]
    clerk = Agent("clerk", model=model(both, call("fetch"), "filed"), tools=[fetch, charge])
    return Agent(
        "shop",
        model=model([*both, call("clerk", request="file it")], both, "done"),
        tools=[fetch, charge, AgentTool(clerk)],
    )


class Worker:
    """A runner whose deps name each claim on a run, so that the ledger can tell owners apart."""

    def __init__(self, agent, path, ledger, name):
        self.ledger = ledger
        self.runner = Runner(
            agent, store=path, lease=LEASE, plain_cancel=Handover, make_deps=self._name_owner
        )
        self._owners = (f"{name}.{number}" for number in itertools.count())

    async def _name_owner(self, record):
        self.ledger.note("claim", run=record.id, owner=(owner := next(self._owners)))
        return owner

    def main(self, seed, parent):
        random.seed(seed)
        logging.getLogger("trioagent").addHandler(_Complaints(self.ledger))
        trio.run(self._serve, parent)

    async def _serve(self, parent):
        async with self.runner, drain_on_sigterm(self.runner), trio.open_nursery() as nursery:
            self.ledger.note("ready")
            nursery.start_soon(self._start_runs)
            while os.getppid() == parent:
                nursery.start_soon(self.runner.recover)
                await trio.sleep(LEASE / 3)
            nursery.cancel_scope.cancel()

    async def _start_runs(self):
        while True:
            async with self.runner.start("buy") as run:
                self.ledger.note("begin", run=run.id)
                async for event in run:
                    self.ledger.saw([event])
                self.ledger.note("end", run=run.id)


class _Complaints(logging.Handler):
    def __init__(self, ledger):
        super().__init__(logging.WARNING)
        self._ledger = ledger

    def emit(self, record):
        self._ledger.note("warning", text=record.getMessage()[:300])
