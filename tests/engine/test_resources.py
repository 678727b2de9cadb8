"""Toolsets and models are opened once, and closed to the end."""

import gc
import weakref

import pytest
import trio

from tests.support.basics import Gate, scripted
from trioagent import Abort, AgentTool, Runner, StopScope, Toolset, cleanup, current_stop_reason
from trioagent.testing import call


class Slow(Toolset):
    def __init__(self, *tools, takes=2, error=None):
        self.tools, self.takes, self.error = tools, takes, error
        self.log = []

    async def __aenter__(self):
        self.log.append("opened")
        return self

    async def get_tools(self, ctx):
        return self.tools

    async def aclose(self):
        self.heard = current_stop_reason()
        await trio.sleep(self.takes)
        if self.error:
            raise self.error
        self.log.append("closed")


async def test_a_close_runs_to_its_end_though_the_caller_is_cancelled_in_it(autojump_clock):
    toolset = Slow(takes=5)
    with trio.move_on_after(2) as outer, trio.move_on_after(1):
        async with Runner(scripted("done", tools=[toolset])) as runner:
            await runner.run("go")
        pytest.fail("the cancel was swallowed")
    assert (toolset.log, trio.current_time()) == (["opened", "closed"], 5)
    assert outer.cancelled_caught


async def test_a_close_hears_the_reason(autojump_clock):
    toolset = Slow()
    with StopScope() as scope:
        async with Runner(scripted(tools=[toolset])):
            scope.stop(Abort("bye"))
    assert (toolset.heard, toolset.log) == (Abort("bye"), ["opened", "closed"])


async def test_closes_run_side_by_side_within_grace(autojump_clock, caplog):
    fine, broken, stuck = Slow(takes=3), Slow(error=OSError("oops")), Slow(takes=1000)
    child = scripted(name="child", tools=[fine])
    agent = scripted(tools=[broken, stuck, AgentTool(child)])
    agent.model.aclose = (model := Slow(takes=3)).aclose
    async with Runner(agent, grace=4):
        pass
    assert trio.current_time() == 4
    assert (fine.log, model.log, stuck.log) == (["opened", "closed"], ["closed"], ["opened"])
    assert "oops" in caplog.text
    assert "took over 4 s to close" in caplog.text


async def test_runs_are_drained_before_their_toolsets_close(autojump_clock):
    gate = Gate()
    toolset = Slow(gate.tool)

    async def run():
        toolset.log.append((await runner.run("go")).status)

    async with trio.open_nursery() as nursery:
        async with Runner(scripted(call("gate"), tools=[toolset])) as runner:
            nursery.start_soon(run)
            await gate.entered()
    assert toolset.log == ["opened", "detached", "closed"]


async def test_a_shared_toolset_stays_open_for_its_last_user(autojump_clock):
    toolset = Slow()

    async def use(start, seconds):
        await trio.sleep(start)
        async with Runner(scripted(tools=[toolset])):
            await trio.sleep(seconds)
        toolset.log.append(trio.current_time())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(use, 0, 5)
        nursery.start_soon(use, 1, 9)
        nursery.start_soon(use, 11, 1)  # Comes while it is closing.
    assert [e for e in toolset.log if isinstance(e, str)] == ["opened", "closed"] * 2
    assert toolset.log[:3] == ["opened", 5, "closed"]


class Ticking(Toolset):
    opened = 0

    async def __aenter__(self):
        self.opened += 1
        self._manager = trio.open_nursery()
        self.nursery = await self._manager.__aenter__()
        self.nursery.start_soon(trio.sleep_forever)
        return self

    async def __aexit__(self, *exc_info):
        self.nursery.cancel_scope.cancel()
        return await self._manager.__aexit__(*exc_info)

    async def get_tools(self, ctx):
        return []

    async def aclose(self): ...


async def test_a_toolset_may_hold_a_nursery_and_is_reopened_after_a_crash(caplog):
    async def crash():
        raise OSError("connection lost")

    toolset = Ticking()
    async with Runner(scripted("done", tools=[toolset])) as runner:
        toolset.nursery.start_soon(crash)
        await trio.testing.wait_all_tasks_blocked()
        assert (await runner.run("go")).status == "completed"
    assert (toolset.opened, toolset.nursery.child_tasks) == (2, frozenset())
    assert "connection lost" in caplog.text


@pytest.mark.parametrize("hangs", [False, True])
async def test_a_toolset_that_does_not_open_leaves_nothing_open(autojump_clock, hangs):
    class Unreachable(Slow):
        async def __aenter__(self):
            if hangs:
                await trio.sleep_forever()
            raise ConnectionError

    first = Slow()
    with pytest.raises(trio.TooSlowError if hangs else ConnectionError), trio.fail_after(60):
        async with Runner(scripted(tools=[first, Unreachable()])):
            pytest.fail("entered")
    assert first.log == ["opened", "closed"]


async def test_a_live_run_reopens_a_toolset_that_has_crashed():
    async def crash():
        raise OSError("connection lost")

    async def break_it():
        toolset.nursery.start_soon(crash)
        await trio.testing.wait_all_tasks_blocked()

    toolset = Ticking()
    async with Runner(scripted(call("break_it"), "done", tools=[toolset, break_it])) as runner:
        await runner.run("go")
        assert toolset.opened == 2


async def test_the_parts_of_an_agent_made_at_run_time_close_with_its_call(autojump_clock):
    inner = Slow()
    outer = Slow(AgentTool(scripted("hi", name="child", tools=[inner])))
    async with Runner(scripted(call("child", request="go"), "done", tools=[outer])) as runner:
        await runner.run("go")
        assert inner.log == ["opened", "closed"]


async def test_a_runner_keeps_nothing_of_its_finished_runs():
    class Deps: ...

    async def schedule():
        if len(alive) < 20:
            nursery.start_soon(run)

    async def run():
        alive.append(weakref.ref(deps := Deps()))
        await runner.run("go", deps=deps)

    alive = []
    async with Runner(scripted(call("schedule"), "done", tools=[schedule])) as runner:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run)
        gc.collect()
        assert [ref() for ref in alive] == [None] * 20


async def test_a_toolset_that_opens_as_its_runner_is_cancelled_is_closed_to_its_end(autojump_clock):
    class Slow(Toolset):
        closed = False

        async def __aenter__(self):
            with cleanup(5):
                await trio.sleep(2)

        async def get_tools(self, ctx):
            return []

        async def aclose(self):
            await trio.sleep(1)
            self.closed = True

    with trio.move_on_after(1):
        await Runner(scripted("done", tools=[toolset := Slow()])).__aenter__()
    assert toolset.closed
