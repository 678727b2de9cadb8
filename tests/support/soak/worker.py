"""The soak's agents and worker processes, and the ledger in which they note what they do."""

import contextlib
import itertools
import json
import logging
import multiprocessing
import os
import random
import subprocess
import time
from typing import NamedTuple

import trio

from trioagent import (
    Agent,
    AgentTool,
    Handover,
    Hooks,
    Runner,
    StoreError,
    ToolContext,
    ToolResult,
    current_stop_reason,
    drain_on_sigterm,
    tool,
)
from trioagent.testing import ScriptedModel, call


class Pace(NamedTuple):
    lease: float
    # For how long a transaction outwaits a store that is away.
    timeout: float
    # The longest that a tool takes.
    tool_seconds: float
    runs_at_once: int


# Kills come in quick succession, and a busy machine may let such a lease lapse by itself.
UNDER_KILLS = Pace(lease=0.3, timeout=10, tool_seconds=0.12, runs_at_once=1)
# Here no lease may lapse by itself, and an owner needs up to a second to reconnect.
UNDER_TROUBLES = Pace(lease=6, timeout=0.5, tool_seconds=1.5, runs_at_once=3)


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

    @contextlib.contextmanager
    def through_a_pipe(self):
        """Give a ledger that leads to this one, and that works even for a process with no room."""
        os.mkfifo(pipe := self.path.with_suffix(".pipe"))
        with (
            open(self.path, "ab") as file,
            subprocess.Popen(["cat", pipe], stdout=file),
            open(pipe, "wb"),  # The copying ends when this last writer closes.
        ):
            yield Ledger(pipe)

    def saw(self, events):
        for event in events:
            if isinstance(event, ToolResult):
                self.note("saw", call=event.call_id, result=content(event))

    def read(self, start=0):
        """Return the lines from number `start` on, without one that is still being copied."""
        with open(self.path, "rb") as file:
            file.seek(start * self.LINE)
            return [json.loads(line) for line in file if len(line) == self.LINE]


def content(result):
    return [result.seq, result.error_code, result.value]


def make_agent(ledger, tool_seconds):
    async def act(name, ctx):
        who = {"run": ctx.run_id, "call": ctx.call_id, "attempt": ctx.attempt, "owner": ctx.deps}
        ledger.note("enter", tool=name, **who)
        try:
            await trio.sleep(random.uniform(0, tool_seconds))
            ledger.note("paid", **who)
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

    def note(kind, ctx, request):
        ledger.note(kind, run=ctx.run_id, call=f"{ctx.run_id}/{request.step}", owner=ctx.deps)

    async def before_model(ctx, request):
        note("ask", ctx, request)

    async def after_model(ctx, request, reply):
        if current_stop_reason() is None:
            note("replied", ctx, request)

    hooks = [Hooks(before_model=before_model, after_model=after_model)]
    both = [call("fetch"), call("charge")]
    clerk = Agent(
        "clerk", model=model(both, call("fetch"), "filed"), tools=[fetch, charge], hooks=hooks
    )
    return Agent(
        "shop",
        model=model([*both, call("clerk", request="file it")], both, "done"),
        tools=[fetch, charge, AgentTool(clerk)],
        hooks=hooks,
    )


class Worker:
    """A runner whose deps name each claim on a run, so that the ledger can tell owners apart."""

    def __init__(self, store, ledger, name, pace):
        self.ledger, self._pace = ledger, pace
        self.runner = Runner(
            make_agent(ledger, pace.tool_seconds),
            store=store,
            lease=pace.lease,
            plain_cancel=Handover,
            make_deps=self._name_owner,
        )
        self._owners = (f"{name}.{number}" for number in itertools.count())

    async def _name_owner(self, record):
        self.ledger.note("claim", run=record.id, owner=(owner := next(self._owners)))
        return owner

    async def serve(self):
        async with self.runner, drain_on_sigterm(self.runner), trio.open_nursery() as nursery:
            self.ledger.note("ready")
            for _ in range(self._pace.runs_at_once):
                nursery.start_soon(self._start_runs)
            while multiprocessing.parent_process().is_alive():
                nursery.start_soon(self._recover)
                await trio.sleep(min(self._pace.lease / 3, 0.25))
            nursery.cancel_scope.cancel()

    async def _recover(self):
        with self._noting_store_errors():
            await self.runner.recover()

    async def _start_runs(self):
        while True:
            with self._noting_store_errors():
                async with self.runner.start("buy") as run:
                    self.ledger.note("begin", run=run.id)
                    async for event in run:
                        self.ledger.saw([event])
                    self.ledger.note("end", run=run.id)
                continue
            await trio.sleep(0.25)

    @contextlib.contextmanager
    def _noting_store_errors(self):
        try:
            yield
        except* StoreError as group:
            self.ledger.note("store error", text=str(group.exceptions[0])[:300])


def work(make_store, wall_clock, ledger, name, pace, seed):
    """Be a worker process. Its wall clock is ahead by the shared value `wall_clock`."""
    random.seed(seed)
    true_time = time.time
    time.time = lambda: true_time() + wall_clock.value
    with noting_logs(ledger):
        trio.run(Worker(make_store(timeout=pace.timeout), ledger, name, pace).serve)


@contextlib.contextmanager
def noting_logs(ledger):
    logger, handler = logging.getLogger("trioagent"), _Complaints(ledger)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _Complaints(logging.Handler):
    def __init__(self, ledger):
        super().__init__(logging.WARNING)
        self._ledger = ledger

    def emit(self, record):
        self._ledger.note("warning", text=record.getMessage()[:300])
