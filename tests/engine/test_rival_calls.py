"""Calls and branches that run side by side, and change one key or each ask for a transfer."""

import pytest
import trio

from tests.support.basics import Gate, finish, results, scripted, stop_in
from trioagent import Detach, Hooks, Parallel, Refused, Runner, ToolContext, tool
from trioagent.testing import Scenario, audit, call, explore


async def add(ctx: ToolContext, key: str, item: str = "private", delay: int = 0):
    await trio.sleep(delay)
    ctx.state.setdefault(key, []).append(item)


async def final_state(agent):
    async with Runner(agent) as runner:
        await runner.run("go", session="s")
        return (await runner.session("s")).state


@pytest.mark.parametrize("key", ["cart", "user:cart", "temp:cart"])
async def test_a_lost_write_is_logged(key, caplog, autojump_clock):
    calls = [call("slow", key=key, delay=1), call("add", key=key)]
    await final_state(scripted(calls, "done", tools=[tool(add, name="slow"), add]))
    [text] = caplog.messages
    assert text.index("the tool slow") < text.index(f"state[{key!r}]") < text.index("the tool add")
    assert "private" not in text


async def test_a_write_that_a_background_call_replaces_is_logged(caplog, autojump_clock):
    tools = [tool(add, name="slow", background=True), add]
    replies = call("slow", key="cart", item="a", delay=1), call("add", key="cart"), "done"
    assert await final_state(scripted(*replies, tools=tools)) == {"cart": ["a"]}
    [text] = caplog.messages
    assert "state['cart'] is lost, because the tool slow" in text


async def test_a_write_that_a_branch_replaces_is_logged(caplog):
    agents = [scripted(call("add", key="k", item=n), "done", name=n, tools=[add]) for n in "ab"]
    assert await final_state(Parallel("both", agents)) == {"k": ["b"]}
    [text] = caplog.messages
    assert "the branch of a made to state['k'] is lost, because the branch of b" in text


async def test_writes_that_lose_nothing_are_not_logged(caplog):
    async def mark(ctx: ToolContext):
        ctx.state["seen"] = True

    first = [call("add", key="a"), call("add", key="b"), call("mark"), call("mark")]
    state = await final_state(scripted(first, call("add", key="a"), "done", tools=[add, mark]))
    assert (len(state["a"]), caplog.messages) == (2, [])


def to(name):
    return call("transfer_to_agent", agent_name=name)


async def escalate(ctx: ToolContext):
    ctx.transfer("sales")
    return "escalated"


async def refuse_billing(ctx, call):
    if call.args == {"agent_name": "billing"}:
        raise Refused("Closed.")


def desk(calls, **options):
    agents = [scripted(name, name=name) for name in ("help", "sales", "billing")]
    return scripted(calls, sub_agents=agents, hooks=[Hooks(before_tool=refuse_billing)], **options)


NOT_MADE = "This transfer was not made, because a later call of the message transferred to sales."


@pytest.mark.parametrize("most", [None, 1])
@pytest.mark.parametrize(
    ("calls", "said"),
    [
        ([to("help"), to("help"), to("sales")], [NOT_MADE, NOT_MADE, {"transferred_to": "sales"}]),
        ([to("help"), call("escalate")], [NOT_MADE, "escalated"]),
        ([to("sales"), to("billing")], [{"transferred_to": "sales"}, "Closed."]),
    ],
)
async def test_only_the_transfer_that_counts_says_so(calls, said, most):
    async with Runner(desk(calls, tools=[escalate]), max_parallel_calls=most) as runner:
        record = await runner.run("go")
        values = {each.call_id: each.value for each in await results(runner, record.id)}
    assert (record.text, [values[each.call_id] for each in record.receipts]) == ("sales", said)


@pytest.mark.parametrize("earlier", [[], [call("add", key="k", delay=1)]])
@pytest.mark.parametrize("later", [call("unknown"), call("job", key="j"), to("billing")])
async def test_a_transfer_is_made_if_later_calls_have_ended_first(earlier, later, autojump_clock):
    tools = [add, tool(add, name="job", background=True)]
    with trio.fail_after(60):
        async with Runner(desk([*earlier, to("help"), later], tools=tools)) as runner:
            assert (await runner.run("go")).text == "help"


async def test_a_held_back_transfer_sees_the_state_as_of_its_message(autojump_clock):
    seen = {}

    async def look(ctx, call):
        seen[call.name] = ctx.state.get("temp:k")

    calls, agents = [to("help"), call("add", key="temp:k", delay=1)], [scripted("hi", name="help")]
    await final_state(
        scripted(calls, tools=[add], sub_agents=agents, hooks=Hooks(before_tool=look))
    )
    assert seen == {"add": None, "transfer_to_agent": None}


async def test_a_transfer_that_is_held_back_over_a_resume_sees_the_same_state():
    seen = {}

    async def look(ctx, call):
        seen[call.name] = ctx.state.get("temp:k")

    calls, agents = [to("help"), call("add", key="temp:k")], [scripted("hi", name="help")]
    tools, hooks = [tool(add, confirm=True)], Hooks(before_tool=look)
    async with Runner(scripted(calls, tools=tools, sub_agents=agents, hooks=hooks)) as runner:
        waiting = await runner.run("go")
        async with runner.resume(waiting.id, answers={waiting.questions[0].id: True}) as run:
            assert (await run.wait()).text == "hi"
    assert seen == {"add": None, "transfer_to_agent": None}


async def ask_first(ctx: ToolContext):
    if await ctx.ask("Escalate?"):
        await escalate(ctx)


@pytest.mark.parametrize("later", [tool(escalate, confirm=True), tool(ask_first, name="escalate")])
@pytest.mark.parametrize(
    ("yes", "agent", "said"),
    [(True, "sales", NOT_MADE), (False, "help", {"transferred_to": "help"})],
)
async def test_a_transfer_waits_for_a_later_call_that_asks(later, yes, agent, said, store):
    async with Runner(desk([to("help"), call("escalate")], tools=[later]), store=store) as runner:
        record = await runner.run("go")
        await runner.answer(record.id, {record.questions[0].id: yes})
        assert (await finish(runner, record.id)).text == agent
        assert (await results(runner, record.id))[-1].value == said
    assert await audit(store) == []


async def test_a_resume_knows_which_transfer_counts(store):
    gate = Gate()
    agent = desk([to("help"), to("sales"), call("gate")], tools=[gate.tool])
    async with Runner(agent, store=store) as runner:
        record = await stop_in(runner, gate, Detach())
        gate.open()
        assert (await finish(runner, record.id)).text == "sales"
        values = [each.value for each in await results(runner, record.id)]
    assert values == ["through", {"transferred_to": "sales"}, NOT_MADE]
    assert await audit(store) == []


@pytest.mark.slow
def test_a_transfer_that_waits_keeps_the_promises_under_faults():
    def build():
        return Scenario(desk([to("help"), to("sales"), call("add", key="k")], tools=[add]), "go")

    assert explore(build, budget=100).schedules == 100
