"""Each client shows a call's arguments while the server is still sending them."""

import pytest
import trio

from tests.support.servers import anthropic_messages as claude
from tests.support.servers import openai_responses as responses
from tests.support.servers.openai_chat import CUT, DONE, Reply, delta, fragment, serve
from tests.support.streams import Reading, check_deltas
from trioagent import Agent, ArgumentsDelta, ModelMessage, OpenAIChat, Runner


def weather(city: str):
    return "rain"


async def stream_of(model, start, go_on):
    """Return the call that a reader was shown as far as `start`, before the server could go on."""
    async with Runner(Agent("agent", model=model, tools=[weather])) as runner:
        async with runner.start("go") as run:
            reading = Reading(run.events(arguments=True))
            await reading.has(start, ArgumentsDelta)
            shown = reading.seen[-1]
            go_on.set()
            message = await reading.until(lambda event: isinstance(event, ModelMessage))
    check_deltas(reading.seen, arguments=True)
    [made] = message.calls
    assert (shown.name, made.args) == ("weather", {"city": "Oslo"})
    return shown.call_id, made.id


def chat(*steps):
    return Reply(fragment("weather", index=0, id="x"), *steps, delta(finish="tool_calls"), DONE)


async def test_openai_chat():
    go_on = trio.Event()
    reply = chat(fragment(None, '{"city":"O', index=0), go_on, fragment(None, 'slo"}', index=0))
    async with serve(reply) as server:
        shown, stored = await stream_of(OpenAIChat("m", base_url=server.url), '{"city":"O', go_on)
    assert shown == stored


@pytest.mark.parametrize("is_retried", [False, True])
async def test_what_a_server_takes_back_is_void(is_retried):
    go_on, whole = trio.Event(), fragment(None, '{"city": "Oslo"}', index=0)
    first = chat(fragment(None, "{}", index=0), go_on, CUT if is_retried else whole)
    async with serve(first, chat(whole)) as server:
        shown, stored = await stream_of(OpenAIChat("m", base_url=server.url), "{}", go_on)
    assert shown != stored


@pytest.mark.slow
async def test_claude():
    from trioagent.anthropic import Claude

    go_on, [whole] = trio.Event(), claude.says(claude.use("weather", city="Oslo")).steps
    cut = whole.rindex(b"event: content_block_delta")
    async with serve(Reply(whole[:cut], go_on, whole[cut:])) as server:
        shown, stored = await stream_of(Claude("m", base_url=server.url, api_key="k"), '{"', go_on)
    assert shown == stored


@pytest.mark.slow
async def test_openai_responses():
    from trioagent.openai import OpenAIResponses

    go_on, steps = trio.Event(), responses.responds(responses.calls("weather", city="Oslo")).steps
    async with serve(Reply(*steps[:4], go_on, *steps[4:])) as server:
        model = OpenAIResponses("m", base_url=server.url, api_key="k")
        shown, stored = await stream_of(model, '{"city":', go_on)
    assert shown == stored
