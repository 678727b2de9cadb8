"""`linger`: a run stops only once nobody has followed it for a while."""

import contextlib

import pytest

from tests.server.serving import client_of, serving
from trioagent import Runner

LINGER = 60
GO = {"message": "go", "run_id": "r", "linger": LINGER}


@pytest.fixture
def clock(mock_clock):
    mock_clock.rate = 1
    return mock_clock


@contextlib.asynccontextmanager
async def patient(agent, **options):
    """Gives the runner, and a client that jumps of the clock do not time out."""
    runner = Runner(agent)
    async with serving(runner, **options) as first:
        async with client_of(first.base_url, headers={"connection": "close"}) as client:
            client.timeout = None
            yield runner, client


async def status_after(seconds, clock, client):
    """The list is read, as that does not count as following."""
    clock.jump(seconds)
    await client.get("/health")
    return (await client.get("/runs")).json()["runs"][0]["status"]


async def ending(runner):
    [record] = await runner.runs()
    return [event async for event in runner.events(record.id)][-1].status


@pytest.mark.parametrize(("policy", "status"), [(None, "detached"), ("abort", "aborted")])
async def test_a_stream_and_then_a_follower_keep_a_run_going(clock, agent, policy, status):
    async with patient(agent) as (runner, client):
        async with client.stream("POST", "/runs", json=GO | {"on_disconnect": policy}):
            assert await status_after(2 * LINGER, clock, client) == "running"
        assert await status_after(LINGER / 2, clock, client) == "running"
        async with client.stream("GET", "/runs/r/events"):
            async with client.stream("GET", "/runs/r/events"):
                pass
            assert await status_after(2 * LINGER, clock, client) == "running"
        await status_after(0, clock, client)
        clock.jump(LINGER)
        assert await ending(runner) == status


async def test_polling_keeps_a_run_going_but_not_that_of_another_user(clock, agent):
    def user(request):
        return request.headers.get("x-user", "ann")

    async with patient(agent, user=user) as (runner, client):
        started = await client.post("/runs", json=GO | {"stream": False})
        for path in ("/runs/r", "/runs/r/tree", "/runs/r/events?follow=false", "/runs/r"):
            assert await status_after(0.6 * LINGER, clock, client) == "running"
            await client.get(path)
        clock.jump(0.6 * LINGER)
        await client.get(f"/runs/{started.json()['id']}", headers={"x-user": "bob"})
        assert await status_after(0.5 * LINGER, clock, client) != "running"
        assert await ending(runner) == "detached"


async def test_each_resume_has_its_own_linger(clock, agent):
    async with patient(agent) as (runner, client):
        await client.post("/runs", json=GO | {"stream": False})
        await client.post("/runs/r/stop", json={"reason": "detach"})
        await client.post("/runs/r/resume", json={"stream": False})
        assert await status_after(2 * LINGER, clock, client) == "running"
        await client.post("/runs/r/stop", json={"reason": "detach"})
        await client.post("/runs/r/resume", json={"stream": False, "linger": LINGER})
        clock.jump(LINGER)
        assert await ending(runner) == "detached"
