"""OpenAIChat under a real Runner."""

import json

import pytest
import trio
import trio.testing

from tests.support.servers.openai_chat import (
    DONE,
    HANG,
    Reply,
    calls,
    delta,
    fails,
    fragment,
    says,
    serve,
)
from trioagent import (
    Abort,
    Agent,
    Detach,
    ModelError,
    ModelMessage,
    OpenAIChat,
    ReasoningDelta,
    Runner,
    TextDelta,
    Usage,
    tool,
)


def agent_on(server, *tools, api_key=""):
    return Agent("a", model=OpenAIChat("m", base_url=server.url, api_key=api_key), tools=tools)


def stuck_tool():
    entered = trio.Event()

    async def work() -> str:
        """Never end the first time, and end at once after that."""
        if not entered.is_set():
            entered.set()
            await trio.sleep_forever()
        return "worked"

    return work, entered


async def until(run, kind):
    async for event in run:
        if isinstance(event, kind):
            return
    pytest.fail(f"the run ended with no {kind.__name__}")


def roles(request):
    return [message["role"] for message in request.json["messages"]]


async def test_a_tool_round():
    async def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}
    replies = calls(("add", {"a": 1, "b": 2})), Reply(delta("3"), usage, DONE)
    async with serve(*replies) as server:
        async with Runner(agent_on(server, add)) as runner:
            record = await runner.run("1 + 2?")
        await server.requests[1].client_closed.wait()
    assert (record.status, record.text) == ("completed", "3")
    assert record.usage == Usage(input_tokens=7, output_tokens=2, model_calls=2)
    result = {"role": "tool", "tool_call_id": "srv_add_0", "content": "3"}
    assert server.requests[1].json["messages"][-1] == result


async def test_a_call_with_cut_arguments_is_not_run():
    work, entered = stuck_tool()
    cut = Reply(fragment("work", '{"broken', id="x"), delta(finish="tool_calls"))
    async with serve(cut, "sorry") as server, Runner(agent_on(server, work)) as runner:
        await runner.run("go")
    messages = server.requests[1].json["messages"]
    assert not entered.is_set()
    assert json.loads(messages[-1]["content"])["error_code"] == "INVALID_ARGUMENTS"
    assert "broken" not in json.dumps(messages)


async def test_a_signature_survives_a_detach_and_a_resume(tmp_path):
    work, entered = stuck_tool()
    signature = {"google": {"thought_signature": "c2ln+/=="}}
    signed = Reply(
        delta(reasoning_content="hm"), fragment("work", "{}", id="x", extra_content=signature), DONE
    )
    async with serve(signed, "done") as server:
        async with (
            Runner(agent_on(server, work), store=tmp_path / "runs.db") as runner,
            runner.start("go") as run,
        ):
            await entered.wait()
            run.stop(Detach())
        assert run.record.status == "detached"
        async with (
            Runner(agent_on(server, work), store=tmp_path / "runs.db") as runner,
            runner.resume(run.id) as run,
        ):
            assert (await run.wait()).text == "done"
    _, message, result = server.requests[1].json["messages"]
    assert message["reasoning_content"] == "hm"
    assert [(c["id"], c["extra_content"]) for c in message["tool_calls"]] == [("x", signature)]
    assert result == {"role": "tool", "tool_call_id": "x", "content": "worked"}


async def test_the_history_after_an_abort_in_a_tool_is_repaired():
    work, entered = stuck_tool()
    async with serve(calls(("work", {})), "ok") as server, Runner(agent_on(server, work)) as runner:
        async with runner.start("go", session="s") as run:
            await entered.wait()
            run.stop(Abort())
        await runner.run("again", session="s")
        session = await runner.session("s")
    assert roles(server.requests[1]) == ["user", "assistant", "tool", "assistant", "user"]
    assert "INVOCATION_ABORTED" in server.requests[1].json["messages"][2]["content"]
    assert [e.text for e in session.events if isinstance(e, ModelMessage)] == ["", "ok"]


async def test_the_history_after_an_abort_in_a_thought_is_repaired():
    thinking = Reply(delta(reasoning_content="hm"), HANG)
    async with serve(thinking, "ok") as server, Runner(agent_on(server)) as runner:
        async with runner.start("go", session="s") as run:
            await until(run, ReasoningDelta)
            run.stop(Abort())
        assert run.record.reasoning == "hm"
        await runner.run("again", session="s")
    assert server.requests[1].json["messages"] == [{"role": "user", "content": "go\n\nagain"}]


async def test_a_reader_leaves_mid_stream(tmp_path):
    work, entered = stuck_tool()
    go_on = trio.Event()
    script = Reply(fragment("work", "{}", id="x"), delta("Let me"), go_on, delta(" see"), DONE)
    async with serve(script) as server:
        async with Runner(agent_on(server, work), store=tmp_path / "runs.db") as runner:
            async with runner.start("go", session="s") as run:
                await until(run, TextDelta)
            await server.requests[0].client_closed.wait()
            go_on.set()
            await trio.testing.wait_all_tasks_blocked()
        async with Runner(agent_on(server, work), store=tmp_path / "runs.db") as runner:
            record = await runner.get(run.id)
            [message] = [e async for e in runner.events(run.id) if isinstance(e, ModelMessage)]
    assert not entered.is_set()
    assert len(server.requests) == 1
    assert (record.status, record.text, record.receipts) == ("detached", "Let me", ())
    assert (message.text, message.interrupted, message.calls) == ("Let me", True, ())


async def test_a_failure_is_stored_without_the_key(tmp_path):
    key = "sk-0123456789"
    async with (
        serve(fails(401, f"{key} is wrong")) as server,
        Runner(agent_on(server, api_key=key), store=tmp_path / "runs.db") as runner,
    ):
        with pytest.raises(ModelError):
            await runner.run("go", run_id="r")
        record = await runner.get("r")
    assert record.status == "failed"
    assert "401 (*** is wrong)" in record.error


async def test_a_background_tools_report_goes_out_as_a_user_message():
    @tool(background=True)
    async def build() -> str:
        await started.wait()
        return "built"

    started = trio.Event()
    async with serve(calls(("build", {})), says("Begun."), says("Built.")) as server:
        async with Runner(agent_on(server, build)) as runner, runner.start("go") as run:
            await until(run, TextDelta)
            started.set()
            assert (await run.wait()).text == "Built."
    assert roles(server.requests[2]) == ["user", "assistant", "tool", "assistant", "user"]
    assert server.requests[2].json["messages"][-1]["content"].endswith('{"result": "built"}')
