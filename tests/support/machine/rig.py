"""Three runners on one store, in a Trio loop that stands still between the steps of a test."""

import collections
import contextlib
import functools
import math
import queue
import threading

import attrs
import trio
import trio.testing

from tests.support.basics import last_error
from trioagent import (
    Agent,
    MemoryStore,
    PostgresStore,
    Runner,
    SQLiteStore,
    StoreError,
    ToolContext,
    TrioAgentError,
    UserMessage,
    tool,
)
from trioagent.testing import ScriptedModel, call

# So long that Trio's clock, which moves only to make the runners poll, never reaches a renewal.
LEASE = 1e6
LONGEST_POLL = 1.0


class _Faulty:
    """All that the rig does behind the public API: it sets the leases' clock, and cuts the power.

    It also counts transactions, as Trio cannot tell that a task waits for a store's thread.
    """

    def __init__(self, rig, *args):
        super().__init__(*args)
        self.rig = rig
        self.dead = False

    async def _transact(self, job, *, write):
        if self.dead:
            raise last_error("this process is dead")
        self.rig.writes += write
        with self.rig.in_flight():
            return await super()._transact(lambda tx: job(_At(tx, self.rig.now)), write=write)


class _At:
    """When this clock moves, it stands for time in which every owner was really silent."""

    def __init__(self, tx, now):
        self._tx = tx
        self.now = lambda: now
        self.is_own = lambda owner: False
        self.steady_for = lambda at_least: math.inf

    def __getattr__(self, name):
        return getattr(self._tx, name)


class _Memory(_Faulty, MemoryStore):
    pass


class _SQLite(_Faulty, SQLiteStore):
    pass


class _Postgres(_Faulty, PostgresStore):
    async def _open(self, watcher):
        # Notices would come at any moment, also between steps. The rig's polls stand in for them.
        self._listener = lambda news: None
        await super()._open(watcher)


@attrs.define
class Outcome:
    """What has become of an operation that was begun in the background."""

    done: bool = False
    value: object = None
    error: type | None = None


class Rig:
    """Runners that share a store object stand for one process, and crash together.

    In memory all three do. Elsewhere the third has its own, and learns of the others by polling.
    """

    def __init__(self, place):
        """`place` is None for memory, a `Path` for SQLite, or the URL of a PostgreSQL database."""
        kind = _Postgres if isinstance(place, str) else _SQLite
        first = _Memory(self) if place is None else kind(self, place)
        self.stores = [first, first, first if place is None else kind(self, place)]
        self.runners = {}
        self.now = 2e9
        self.writes = 0
        # By (run id, step, attempt): how often each was entered, and the gates of those still in.
        self.entries = collections.Counter()
        self.gates = {}
        self.handles = {}
        self._processes = {}
        self._flying = 0
        self._landed = trio.lowlevel.ParkingLot()
        self._clock = trio.testing.MockClock()
        self._agent = Agent(
            "agent",
            model=ScriptedModel(_reply),
            tools=[tool(self._gate, name="again"), tool(self._gate, name="once", replay=False)],
        )
        self._answers = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._loop, daemon=True)
        self._thread.start()
        self._answer()

    # For the test's thread.

    def do(self, function, *args):
        """Await `function` in the loop, and return its value."""
        self._token.run_sync_soon(self._send.send_nowait, functools.partial(function, *args))
        return self._answer()

    def close(self):
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._send.close)
            self._answer()
        self._thread.join()

    def _answer(self):
        value, error = self._answers.get(timeout=60)
        if error is not None:
            raise error
        return value

    def _loop(self):
        try:
            self._answers.put((trio.run(self._serve, clock=self._clock), None))
        except BaseException as error:
            self._answers.put((None, error))

    async def _serve(self):
        self._token = trio.lowlevel.current_trio_token()
        self._send, requests = trio.open_memory_channel(1)
        async with trio.open_nursery() as self._nursery:
            for store in dict.fromkeys(self.stores):
                await self._nursery.start(self._process, store)
            self._answers.put((None, None))
            async for request in requests:
                self._answers.put((await request(), None))
            self._nursery.cancel_scope.cancel()

    # For the loop.

    def sharing(self, store):
        return [index for index, other in enumerate(self.stores) if other is store]

    async def begin(self, index, operation):
        """Begin `operation(runner)` in that runner's process, and let all come to rest."""
        outcome, store = Outcome(), self.stores[index]

        async def perform():
            try:
                outcome.value = await operation(self.runners[index])
            except TrioAgentError as error:
                outcome.error = type(error)
            outcome.done = not store.dead

        self._processes[store][0].start_soon(perform)
        await self.settle()
        return outcome

    async def hold(self, owner, block):
        async with block as run:
            self.handles[owner] = run
            return await run.wait()

    async def then_settle(self, function, *args):
        function(*args)
        await self.settle()

    async def crash(self, store):
        nursery, gone = self._processes[store]
        store.dead = True
        nursery.cancel_scope.cancel()
        await gone.wait()
        store.dead = False
        await self._nursery.start(self._process, store)
        await self.settle()

    async def settle(self):
        """Return once nothing moves, and a poll by every runner has led to no write."""
        await self._rest()
        for _ in range(20):
            before = self.writes, len(self.gates)
            self._clock.jump(LONGEST_POLL)
            await self._rest()
            if (self.writes, len(self.gates)) == before:
                return
        raise AssertionError("the runners never stop writing")

    @contextlib.contextmanager
    def in_flight(self):
        self._flying += 1
        try:
            yield
        finally:
            self._flying -= 1
            self._landed.unpark_all()

    async def _rest(self):
        await trio.testing.wait_all_tasks_blocked()
        while self._flying:
            await self._landed.park()
            await trio.testing.wait_all_tasks_blocked()

    async def _process(self, store, task_status):
        gone = trio.Event()
        try:
            async with contextlib.AsyncExitStack() as stack:
                for index in self.sharing(store):
                    runner = Runner(self._agent, store=store, lease=LEASE)
                    self.runners[index] = await stack.enter_async_context(runner)
                async with trio.open_nursery() as nursery:
                    self._processes[store] = nursery, gone
                    task_status.started()
                    await trio.sleep_forever()
        except* StoreError:
            if not store.dead:
                raise
        gone.set()

    async def _gate(self, step: int, ctx: ToolContext):
        key = ctx.run_id, step, ctx.attempt
        self.entries[key] += 1
        # Set first, so that a change which is stored without its result shows.
        ctx.state.update({"last": ctx.run_id, f"{ctx.run_id}.{step}": ctx.attempt})
        gate = self.gates[key] = trio.Event()
        try:
            await gate.wait()
        finally:
            self.gates.pop(key, None)
        return ctx.attempt


def _reply(request):
    asked = [message for message in request.messages if isinstance(message, UserMessage)]
    plan = asked[-1].text.split()[1:]
    return call(plan[request.step], step=request.step) if request.step < len(plan) else "done"
