"""The stand-in for an outside service, in plain tests."""

import math

import pytest
import trio
import trio.testing

from trioagent.testing import FakeService


async def test_it_creates_finds_and_cancels(autojump_clock):
    bank = FakeService("bank")
    first, second = await bank.create(900, key="k"), await bank.create(900, key="k")
    keyless = await bank.create(5)
    assert len({first, second, keyless}) == 3
    assert (await bank.find("k"), await bank.find("other")) == (first, None)
    await bank.cancel(keyless)
    assert bank.standing == [900, 900]
    await bank.cancel("k")
    await bank.cancel("k")
    assert (bank.standing, bank.created, await bank.find("k")) == ([], [900, 900, 5], None)


async def test_a_request_or_its_reply_is_lost(autojump_clock):
    bank = FakeService()
    bank.lose_request()
    bank.lose_reply()
    for cents in (1, 2):
        with pytest.raises(ConnectionError):
            await bank.create(cents)
    await bank.create(3)
    assert bank.standing == [2, 3]


async def test_a_fault_can_wait_for_one_kind_of_request(autojump_clock):
    bank = FakeService()
    bank.lose_request("cancel")
    reference = await bank.create(900)
    with pytest.raises(ConnectionError, match="cancel"):
        await bank.cancel(reference)
    assert bank.standing == [900]


@pytest.mark.parametrize(("honours_keys", "left"), [(False, [900]), (True, [])])
async def test_a_late_request_lands_after_its_cancel(honours_keys, left, autojump_clock):
    bank = FakeService(honours_keys=honours_keys)
    bank.delay_request(seconds=60)
    with pytest.raises(TimeoutError):
        await bank.create(900, key="k")
    assert await bank.find("k") is None
    await bank.cancel("k")
    await trio.sleep(59)
    assert bank.standing == []
    await trio.sleep(1)
    assert bank.standing == left


async def test_a_service_that_honours_keys_creates_once(autojump_clock):
    bank = FakeService(honours_keys=True)
    assert await bank.create(900, key="k") == await bank.create(900, key="k")
    await bank.cancel("k")
    with pytest.raises(ValueError, match="it was cancelled"):
        await bank.create(900, key="k")
    assert bank.created == [900]


async def test_a_request_lands_though_its_caller_is_cancelled(autojump_clock):
    bank = FakeService(latency=1)
    with trio.move_on_after(0):
        await bank.create("never sent")
    with trio.move_on_after(0.5):
        await bank.create("sent")
    assert bank.standing == []
    await trio.sleep(0.5)
    assert bank.standing == ["sent"]


async def test_a_test_sees_what_lands_after_its_trio_run(autojump_clock):
    async def send():
        with trio.move_on_after(1):
            await bank.create(900)

    bank, clock = FakeService(latency=1e9), trio.testing.MockClock(autojump_threshold=0)
    await trio.to_thread.run_sync(lambda: trio.run(send, clock=clock))
    assert bank.standing == [900]


async def test_bad_input():
    with pytest.raises(ValueError, match="latency must be a finite number"):
        FakeService(latency=math.nan)
    with pytest.raises(ValueError, match="seconds must be"):
        FakeService().delay_request(seconds=-1)
    with pytest.raises(ValueError, match="choose from create, find, cancel"):
        FakeService().lose_reply("charge")
    with pytest.raises(TypeError, match=r"not None: pass ctx\.key"):
        await FakeService().cancel(None)
    with pytest.raises(RuntimeError, match="is for Trio code"):
        await trio.to_thread.run_sync(FakeService().find("k").send, None)
