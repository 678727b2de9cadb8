"""Whatever a stop, a hook or another model leaves in a history, OpenAI takes the next request."""

import itertools
import json
import sys

import attrs
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.openai.scripted import user
from tests.models.responses.scripted import kinds, result, said, scripted
from tests.support.servers import openai_chat
from tests.support.servers.openai_chat import HANG, Reply, fails, serve
from tests.support.servers.openai_responses import (
    Strict,
    calls,
    events,
    refuses,
    responds,
    says,
    searches,
    thinks,
)
from trioagent import (
    Abort,
    Agent,
    Detach,
    OpenAIChat,
    Reasoning,
    Runner,
    Text,
    TextDelta,
    ToolCall,
)
from trioagent.openai import OpenAIResponses

OK = responds("ok")


async def work() -> str:
    """Work."""
    return "worked"


def connect(server, name="m"):
    return OpenAIResponses(name, base_url=server.url, api_key="", max_retries=0)


async def test_reasoning_goes_back_beside_parallel_calls():
    strict = Strict()
    output = thinks("Hm."), says("Wait.", phase="commentary"), calls("work"), calls("work")
    async with serve(strict.responds(*output), OK) as server:
        async with Runner(Agent("a", model=connect(server), tools=[work])) as runner:
            record = await runner.run("go")
        await server.requests[1].client_closed.wait()
    assert (record.text, record.usage.tokens) == ("ok", 18)
    strict.check(request := server.requests[1])
    assert [each.get("id") for each in request.json["input"][1:5]] == [e["id"] for e in output]
    assert [each["call_id"] for each in request.json["input"][5:]] == [
        each["call_id"] for each in output[2:]
    ]


async def test_an_abort_in_the_text_after_reasoning():
    begun = list(events(thinks("Hm."), says("Half")))[:-1]
    async with serve(Reply(*begun, HANG), OK) as server:
        async with Runner(Agent("a", model=connect(server))) as runner:
            async with runner.start("go", session="s") as run:
                async for event in run:
                    if isinstance(event, TextDelta):
                        run.stop(Abort())
            await server.requests[0].client_closed.wait()
            await runner.run("again", session="s")
    assert (run.record.reasoning, run.record.text) == ("Hm.", "Half")
    assert kinds(server.requests[1]) == ["user", "assistant", "user"]


async def test_a_turn_moves_between_the_two_wires():
    strict = Strict()
    first = strict.responds(thinks("Hm."), calls("work"))
    chat_calls = openai_chat.calls(("work", {}))
    async with serve(first, fails(500), chat_calls, OK) as server:
        fallback = OpenAIChat("m", base_url=server.url, api_key="")
        agent = Agent("a", model=connect(server), fallback=fallback, tools=[work])
        async with Runner(agent) as runner:
            assert (await runner.run("go")).text == "ok"
    assert "sealed" not in json.dumps(server.requests[2].json)
    strict.check(server.requests[3])
    assert kinds(server.requests[3]) == [
        *("user", "reasoning*", "function_call*", "function_call_output"),
        *("function_call", "function_call_output"),
    ]


@pytest.mark.parametrize(
    "refusal",
    [
        refuses("The encrypted content gAAA could not be verified."),
        refuses("Items are not persisted when `store` is set to false.", status=404),
        refuses("Container is expired."),
        refuses("Unknown parameter.", param="input[2].action"),
    ],
)
async def test_items_that_the_server_no_longer_takes_do_not_end_a_session(refusal):
    async with scripted() as api:
        old = await api.ask(responds(thinks(), searches(), "Old."))
        history = [user("a"), said(*old.parts), user("b")]
        new = await api.ask(refusal, responds(thinks(), "New."), messages=history)
        assert [len(each.json["input"]) for each in api.requests] == [5, 3]
        await api.ask(OK, messages=[*history, said(*new.parts), user("c")])
        [request] = api.requests
        assert kinds(request) == ["user", "assistant", "user", "reasoning*", "assistant*", "user"]


async def test_reasoning_that_the_server_could_not_read_back_is_not_sent():
    async with scripted() as api:
        reply = await api.ask(responds(thinks("Hm.", encrypted_content=None), "A"))
        await api.ask(OK, messages=[user("a"), said(*reply.parts), user("b")])
    assert said(*reply.parts).reasoning == "Hm."
    assert kinds(api.requests[0]) == ["user", "assistant", "user"]


ITEMS = {
    "thought": lambda: thinks("Hm."),
    "silent thought": thinks,
    "text": lambda: says("A"),
    "no text": lambda: says(""),
    "commentary": lambda: says("B", phase="commentary"),
    "call": lambda: calls("work"),
    "bad call": lambda: calls("no such.tool", '{"cut') | {"call_id": "the same"},
    "search": searches,
}
# Each takes the parts of a reply and a number, and returns what is left of them in the history.
FATES = {
    "whole": lambda parts, n: parts,
    "interrupted": lambda parts, n: [Reasoning("Hm."), Text("Half"[:n])],
    "cut short": lambda parts, n: parts[:n],
    "without one part": lambda parts, n: parts[:n] + parts[n + 1 :],
    "without calls": lambda parts, n: [p for p in parts if not isinstance(p, ToolCall)],
    "with a text added": lambda parts, n: [*parts[:n], Text("Note."), *parts[n:]],
    "reversed": lambda parts, n: parts[::-1],
    "twice": lambda parts, n: parts * 2,
    "from another model": lambda parts, n: [
        p if isinstance(p, Text) else attrs.evolve(p, extra={**p.extra, "origin": "another"})
        for p in parts
    ],
}
TURNS = st.tuples(
    st.lists(st.sampled_from(list(ITEMS)), max_size=5),
    st.sampled_from(list(FATES)),
    st.integers(0, 4),
    st.sampled_from(["the user speaks", "the model goes on", "the reply is repeated"]),
)


@pytest.mark.slow
async def test_every_history_is_accepted():
    ids = itertools.count()

    def stored(parts):
        parts = [attrs.evolve(p, id=str(next(ids))) if type(p) is ToolCall else p for p in parts]
        message = said(*parts)
        return [message, *map(result, message.calls)]

    async def play(turns):
        strict, history, before = Strict(), [user("go")], []
        for names, fate, number, then in [*turns, ([], "whole", 0, "")]:
            output = [ITEMS[name]() for name in names]
            reply = await api.ask(strict.responds(*output), messages=history)
            [request] = api.requests
            strict.check(request)
            # Only the last item may grow, so the server's cache of the prompt stays valid.
            sent = request.json["input"]
            assert sent[: len(before)] == before
            before = sent[:-1]
            messages = [each for each in history if hasattr(each, "calls")]
            made = [each for each in sent if each["type"] == "function_call"]
            assert len(made) == sum(len(message.calls) for message in messages)
            for text in ("Half", "Note."):
                count = sum(message.text.count(text) for message in messages)
                assert json.dumps(sent).count(text) == count

            parts = FATES[fate](list(reply.parts), number)
            history += stored(parts)
            if then == "the reply is repeated":
                history += stored(parts)
            elif then == "the user speaks":
                history.append(user("more"))

    @settings(max_examples=settings().max_examples // 3)
    @given(st.lists(TURNS, min_size=1, max_size=4))
    def check(turns):
        trio.from_thread.run(play, turns)

    async with scripted() as api:
        await trio.to_thread.run_sync(check)


RESUME = """
import sys, trio
from trioagent import Agent, Runner
from trioagent.openai import OpenAIResponses

async def work() -> str:
    '''Work.'''
    return "worked"

async def main(url, store, run_id):
    agent = Agent("a", model=OpenAIResponses("m", base_url=url), tools=[work])
    async with Runner(agent, store=store) as runner, runner.resume(run_id) as run:
        print((await run.wait()).text)

trio.run(main, *sys.argv[1:])
"""


@pytest.mark.slow
async def test_encrypted_reasoning_survives_a_resume_in_another_process(tmp_path):
    async def work() -> str:
        """Work."""
        run.stop(Detach())
        await trio.sleep_forever()

    strict = Strict()
    async with serve(strict.responds(thinks("Hm."), calls("work")), OK) as server:
        agent = Agent("a", model=connect(server), tools=[work])
        async with Runner(agent, store=tmp_path / "db") as runner, runner.start("go") as run:
            await run.wait()
        assert run.record.status == "detached"
        command = [sys.executable, "-Werror", "-c", RESUME, server.url, tmp_path / "db", run.id]
        done = await trio.run_process(command, capture_stdout=True, capture_stderr=True)
    assert (done.stdout, done.stderr) == (b"ok\n", b"")
    strict.check(request := server.requests[1])
    assert kinds(request) == ["user", "reasoning*", "function_call*", "function_call_output"]
