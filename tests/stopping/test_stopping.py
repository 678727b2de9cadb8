"""Reasons and scopes, with no agent."""

import itertools
import math
import threading

import attrs
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trioagent import (
    Abort,
    Detach,
    Handover,
    LeaseLost,
    StopScope,
    cleanup,
    current_stop_reason,
    stop_after,
)


@attrs.frozen
class OverBudget(Abort):
    spent: int = 0


async def hear(heard):
    try:
        await trio.sleep_forever()
    finally:
        heard.append(current_stop_reason())


async def test_a_scope_absorbs_its_own_stop():
    heard = []
    with StopScope() as scope:
        assert current_stop_reason() is None
        scope.stop(OverBudget("too dear", spent=7))
        await hear(heard)
    assert heard == [OverBudget("too dear", 7)]
    assert scope.cancelled_caught
    assert scope.reason.spent == 7
    assert current_stop_reason() is None


async def test_an_outer_stop_passes_through():
    with StopScope() as outer, StopScope() as inner:
        outer.stop(Detach())
        await trio.sleep_forever()
    assert (outer.cancelled_caught, inner.cancelled_caught, inner.reason) == (True, False, None)


RANKED = [
    (0, Handover("a")),
    (0, LeaseLost("b")),
    (1, Detach("c")),
    (2, Abort()),
    (2, OverBudget()),
]


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(RANKED, 2)))
async def test_the_stronger_reason_wins_and_else_the_first(first, second):
    winner = second[1] if second[0] > first[0] else first[1]
    with StopScope() as scope:
        scope.stop(first[1])
        scope.stop(second[1])
        assert scope.reason is winner
    for order in (1, -1):
        with StopScope() as outer, StopScope() as inner:
            for each, (_, reason) in zip([outer, inner][::order], (first, second), strict=True):
                each.stop(reason)
            assert current_stop_reason() is winner


async def test_the_reason_follows_the_nursery_tree_not_the_spawner():
    outside, inside = [], []
    async with trio.open_nursery() as nursery:
        with StopScope() as scope:
            nursery.start_soon(hear, outside)
            async with trio.open_nursery() as inner:
                inner.start_soon(hear, inside)
                await wait_all_tasks_blocked()
                scope.stop(Abort())
                nursery.cancel_scope.cancel()
    assert (outside, inside) == ([None], [Abort()])


async def test_a_task_that_is_moved_by_nursery_start_hears_its_new_parents():
    heard = []

    async def service(task_status):
        with StopScope():
            task_status.started()
            await hear(heard)

    with StopScope() as home:
        async with trio.open_nursery() as nursery:
            with StopScope() as starter:
                await nursery.start(service)
                starter.stop(Abort())
                home.stop(Detach())
    assert heard == [Detach()]


async def test_a_plain_cancel_has_no_reason_and_hides_none(autojump_clock):
    heard = []
    with StopScope(deadline=1) as scope:
        await hear(heard)
    assert (scope.cancelled_caught, scope.reason) == (True, None)
    with StopScope() as scope, trio.CancelScope() as plain:
        plain.cancel("text")
        scope.stop(Abort())
        await hear(heard)
    assert heard == [None, Abort()]


async def test_stop_after(autojump_clock):
    heard = []
    scope = stop_after(30, Abort("too slow"))
    await trio.sleep(5)
    with scope:
        assert scope.deadline == 35
        scope.deadline += 1
        await hear(heard)
    assert (trio.current_time(), heard) == (36, [Abort("too slow")])

    with stop_after(30, Abort()) as scope:
        await trio.sleep(1)
    await trio.sleep(60)
    assert scope.reason is None


async def test_a_stop_before_entry_and_after_exit():
    scope = StopScope()
    scope.stop(Detach())
    with scope:
        await trio.sleep_forever()
    scope.stop(Abort())
    await trio.lowlevel.checkpoint()
    assert (scope.cancelled_caught, scope.reason) == (True, Abort())


async def test_a_stop_from_a_thread():
    heard = []
    with StopScope() as scope:
        thread = threading.Thread(target=scope.stop, args=(Abort("from afar"),))
        thread.start()
        await hear(heard)
    thread.join()
    assert heard == [Abort("from afar")]


def test_a_stop_after_trio_has_finished():
    async def main():
        with StopScope() as scope:
            return scope

    scope = trio.run(main)
    scope.stop(Abort())
    assert scope.reason == Abort()


async def test_a_thread_hears_the_reason_even_when_it_was_left_behind():
    started, go, heard = threading.Event(), threading.Event(), []
    done = threading.Event()

    def work():
        started.set()
        go.wait()
        heard.append(current_stop_reason())
        done.set()

    async def call():
        with StopScope():
            await trio.to_thread.run_sync(work, abandon_on_cancel=True)

    with StopScope() as scope:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call)
            await trio.to_thread.run_sync(started.wait)
            scope.stop(Detach("gone"))
    go.set()
    await trio.to_thread.run_sync(done.wait)
    assert heard == [Detach("gone")]


def test_there_is_no_reason_outside_trio():
    assert current_stop_reason() is None


async def test_cleanup_is_shielded_and_hears_the_reason(autojump_clock, caplog):
    with StopScope() as scope:
        scope.stop(Abort())
        with cleanup(5):
            await trio.sleep(4)
            heard = current_stop_reason()
        await trio.sleep_forever()
    assert (trio.current_time(), heard, caplog.text) == (4, Abort(), "")


async def test_an_overrun_of_cleanup_is_cut_and_logged(autojump_clock, caplog):
    with cleanup(5):
        await trio.sleep_forever()
    assert trio.current_time() == 5
    assert "test_stopping.py" in caplog.text
    assert "overran its 5 s" in caplog.text


@pytest.mark.parametrize("seconds", [-1, math.inf, math.nan])
def test_cleanup_needs_a_deadline(seconds):
    with pytest.raises(ValueError, match="finite"):
        cleanup(seconds)


@pytest.mark.parametrize("reason", [Abort, "stop", None])
def test_only_a_reason_stops(reason):
    with pytest.raises(TypeError, match="pass an instance"):
        StopScope().stop(reason)
