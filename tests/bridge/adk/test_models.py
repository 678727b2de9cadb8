"""ADK's own models, on loopback servers that speak each provider's format."""

import gc
import json
import traceback

import pytest
import trio

from tests.bridge.adk import provider_servers
from tests.bridge.adk.provider_servers import KEY, SIGNATURE
from tests.support.basics import finish, stop_in, until
from tests.support.servers.openai_chat import CUT, HANG, Reply, fails, serve, serve_in_thread
from trioagent import (
    Abort,
    Agent,
    Detach,
    File,
    Image,
    ModelError,
    ModelMessage,
    ModelRequest,
    ReasoningDelta,
    Runner,
    Text,
    TextDelta,
    UserMessage,
)
from trioagent_bridge.adk import from_adk

pytestmark = provider_servers.THEIR_WARNINGS

PATIENCE = 120  # For a first import on a busy machine.
SLOW = ["Anthropic", "LiteLlm", "LiteLlmToAnthropic"]
HELLO = ModelRequest(messages=[UserMessage(run_id="r", author="user", parts=(Text("hello"),))])


@pytest.fixture(params=["Gemini", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def provider(request):
    return getattr(provider_servers, request.param)()


@pytest.fixture
def model_on(provider, monkeypatch):
    return lambda server: from_adk(provider.llm(server, monkeypatch))


@pytest.fixture
def no_collector():
    """The garbage collector would close the sockets that we fail to."""
    gc.disable()
    yield
    gc.enable()


async def closed(request):
    with trio.fail_after(5):
        await request.client_closed.wait()


async def failure_of(model, tools=()):
    async with Runner(Agent("agent", model=model, tools=tools)) as runner:
        with pytest.raises(ModelError) as caught:
            await runner.run("go")
    return caught.value


async def test_a_reply_streams_with_its_usage(provider, model_on, loop_kind, no_collector):
    seen = trio.Event()
    *first, second = provider.begins("Hel", "lo")
    async with serve(Reply(*first, seen, second, *provider.ends("stop"))) as server:
        agent = Agent("agent", model=model_on(server), instruction="Be {brief}.")
        async with Runner(agent) as runner, runner.start("go") as run:
            assert (await until(run, TextDelta)).text == "Hel"
            seen.set()
            record = await run.wait()
        await closed(server.requests[0])
    assert (record.text, record.usage.input_tokens, record.usage.output_tokens) == ("Hello", 11, 7)
    assert "Be {brief}." in json.dumps(server.requests[0].json)


async def test_a_signature_survives_a_resume(provider, model_on, loop_kind, gate, tmp_path):
    async with serve(provider.thinks_and_calls("gate", {}), provider.says("Done.")) as server:

        def new_runner():
            agent = Agent("agent", model=model_on(server), tools=[gate.tool])
            return Runner(agent, store=tmp_path / "runs.db")

        async with new_runner() as runner, runner.start("go") as run:
            assert (await until(run, ReasoningDelta)).text.startswith("Let me ")
            await until(run, ModelMessage)
            await gate.entered()
            run.stop(Detach())
        gate.open()
        async with new_runner() as runner:
            record = await finish(runner, run.id)
    body = server.requests[1].json
    assert record.text == "Done."
    assert provider.signature(body) == SIGNATURE
    assert provider.ids(body) == (None if "contents" in body else "srv_1",) * 2
    assert "through" in json.dumps(body)


@pytest.mark.parametrize("moment", ["no headers", "no body", "mid-stream", "flood"])
async def test_a_stop_closes_the_socket(provider, model_on, loop_kind, moment, no_collector):
    sent = trio.Event()

    async def note():
        sent.set()

    reply = {
        "no headers": Reply(note, HANG, status=None),
        "no body": Reply(note, HANG),
        "mid-stream": Reply(*provider.begins("a"), HANG),
        "flood": Reply(*provider.begins(*"a" * 200), HANG),
    }[moment]
    async with serve(reply) as server, Runner(Agent("agent", model=model_on(server))) as runner:
        async with runner.start("go") as run:
            with trio.fail_after(PATIENCE):
                await (sent.wait() if moment.startswith("no") else until(run, TextDelta))
            run.stop(Abort())
        await closed(server.requests[0])
    assert run.record.status == "aborted"
    assert run.record.text[:1] == ("" if moment.startswith("no") else "a")


async def test_an_error_from_emit_closes_the_socket(provider, model_on, loop_kind, no_collector):
    def emit(piece):
        raise LookupError("enough")

    async with serve(Reply(*provider.begins("a", "b"), HANG)) as server:
        model = model_on(server)
        with pytest.raises(LookupError, match="enough"):
            await model.generate(HELLO, emit)
        await closed(server.requests[0])
        await model.aclose()


def test_a_model_serves_one_trio_run_after_another(provider, model_on, loop_kind):
    async def ask(model):
        async with Runner(Agent("agent", model=model)) as runner:
            return (await runner.run("go")).text

    with serve_in_thread(provider.says("one"), provider.says("two")) as server:
        model = model_on(server)
        assert [trio.run(ask, model), trio.run(ask, model)] == ["one", "two"]


async def test_closing_a_model_spares_another_on_the_same_llm(provider, monkeypatch):
    go_on = trio.Event()
    slow = Reply(*provider.begins("slow"), go_on, *provider.ends("stop"))
    async with serve(slow, provider.says("quick")) as server:
        llm = provider.llm(server, monkeypatch)
        async with Runner(Agent("a", model=from_adk(llm))) as first, first.start("go") as run:
            await until(run, TextDelta)
            async with Runner(Agent("b", model=from_adk(llm))) as second:
                await second.run("go")
            go_on.set()
            assert (await run.wait()).text == "slow"
            async with Runner(Agent("b", model=from_adk(llm))) as second:
                await second.run("go")
            assert (await first.run("again")).text == "quick"


async def test_the_history_after_aborts_takes_turns(provider, model_on, gate):
    replies = provider.thinks_and_calls("gate", {}), Reply(HANG), provider.says("Done.")
    async with serve(*replies) as server:
        async with Runner(Agent("agent", model=model_on(server), tools=[gate.tool])) as runner:
            with trio.fail_after(PATIENCE):
                await stop_in(runner, gate, Abort(), session="s")
                async with runner.start("second", session="s") as run:
                    await server.request(1)
                    run.stop(Abort())
            await runner.run("third", session="s")
    body = server.requests[2].json
    assert provider.roles(body) == ["user", "model", "user", "model", "user"]
    for words in ("Invocation was aborted by client.", "second", "third"):
        assert words in json.dumps(body)


async def test_images_and_text_files_are_sent(provider, model_on):
    message = [Image(b"picture!!"), File(b"a,b", "text/csv", name="table.csv")]
    async with serve(provider.says("Seen.")) as server:
        async with Runner(Agent("agent", model=model_on(server))) as runner:
            await runner.run(message)
    assert "cGljdHVyZSEh" in json.dumps(server.requests[0].json)
    assert r"table.csv:\na,b" in json.dumps(server.requests[0].json)


async def test_an_error_has_the_servers_words_but_not_the_key(provider, model_on):
    async with serve(fails(401, f"We do not know {KEY}")) as server:
        error = await failure_of(model_on(server))
    assert "We do not know ***" in str(error)
    assert "check its API key" in str(error)
    assert KEY not in "".join(traceback.format_exception(error))
    assert error.__context__ is None


async def test_a_blocked_reply_fails(provider, model_on):
    async with serve(provider.says("Well", ending="blocked")) as server:
        assert "SAFETY" in str(await failure_of(model_on(server)))


async def test_a_broken_connection_fails(provider, model_on):
    async with serve(Reply(*provider.begins("Well"), CUT)) as server:
        assert "failed" in str(await failure_of(model_on(server)))


# LiteLLM makes up an end for such a stream, so nothing after it can tell.
@pytest.mark.parametrize(
    "provider", ["Gemini", pytest.param("Anthropic", marks=pytest.mark.slow)], indirect=True
)
async def test_a_stream_without_its_end_fails(provider, model_on):
    async with serve(Reply(*provider.begins("Well"))) as server:
        assert "cut off" in str(await failure_of(model_on(server)))


async def test_text_up_to_the_token_limit_is_the_answer(provider, model_on):
    async with serve(provider.says("So far", ending="length")) as server:
        async with Runner(Agent("agent", model=model_on(server))) as runner:
            assert (await runner.run("go")).text == "So far"


async def test_a_call_cut_by_the_token_limit_never_runs(provider, model_on):
    asked = []

    async def weather(city: str = ""):
        asked.append(city)

    async with serve(provider.cuts_a_call("weather"), fails(400, "asked again")) as server:
        error = await failure_of(model_on(server), [weather])
    assert not asked
    if len(server.requests) == 1:
        assert "max_output_tokens" in str(error)
    else:
        assert "cut off" in json.dumps(server.requests[1].json)
