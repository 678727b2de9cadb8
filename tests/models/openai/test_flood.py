"""A server that sends faster than OpenAIChat reads."""

import gzip
import json
from contextlib import aclosing

import pytest
import trio

from tests.support.servers.openai_chat import DONE, HANG, Reply, delta, fragment, serve
from trioagent import ModelRequest, OpenAIChat, Text, UserMessage

REQUEST = ModelRequest(messages=[UserMessage(run_id="r", author="user", parts=(Text("hi"),))])


def events(*chunks):
    return "".join([f"data: {json.dumps(chunk)}\n\n" for chunk in chunks]).encode()


async def ask(server, emit=lambda part: None):
    async with aclosing(OpenAIChat("m", base_url=server.url, max_retries=0)) as model:
        return (await model.generate(REQUEST, emit)).parts


def flood(*then, compressed):
    body = events(delta("a")) * 5000 + events(delta(finish="stop"))
    if compressed:
        return Reply(gzip.compress(body), *then, headers={"content-encoding": "gzip"})
    return Reply(body, *then)


@pytest.mark.parametrize("compressed", [False, True])
async def test_other_tasks_get_their_turns(compressed):
    per_turn = [0]

    def emit(part):
        per_turn[-1] += 1

    async def take_turns():
        while True:
            await trio.lowlevel.checkpoint()
            if per_turn[-1]:
                per_turn.append(0)

    async with serve(flood(compressed=compressed)) as server, trio.open_nursery() as nursery:
        nursery.start_soon(take_turns)
        assert await ask(server, emit) == [Text("a" * 5000)]
        nursery.cancel_scope.cancel()
    # Trio may run a task last in one turn and first in the next.
    assert max(per_turn) < 600


@pytest.mark.parametrize("compressed", [False, True])
async def test_a_cancel_does_not_wait_for_what_has_been_received(compressed):
    shown = []

    def emit(part):
        shown.append(part)
        scope.cancel()

    async with serve(flood(HANG, compressed=compressed)) as server:
        with trio.CancelScope() as scope:
            await ask(server, emit)
        await server.requests[0].client_closed.wait()
    assert len(shown) < 300


async def test_long_arguments_that_come_as_whole_objects_are_one_call():
    rows = [fragment("f", piece) for piece in ('{"n": 1}', ", ")] * 10_000
    body = events(fragment("f", '{"rows": ['), *rows, fragment("f", "{}]}"))
    async with serve(Reply(body, DONE)) as server:
        [call] = await ask(server)
    assert call.args == {"rows": [{"n": 1}] * 10_000 + [{}]}
