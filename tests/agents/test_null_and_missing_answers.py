"""Typed answers that are `null`, and those that a hook's `end_turn` leaves unfit or missing."""

import pytest

from tests.support.basics import finish, results, scripted, stop_in
from trioagent import (
    AgentTool,
    Correction,
    Detach,
    Hooks,
    InvalidOutput,
    Loop,
    Parallel,
    Runner,
    Sequential,
    Workflow,
    exit_loop,
)
from trioagent.testing import call


async def look():
    return "seen"


def says_null(name="null", **options):
    return scripted("null", name=name, output_type=int | None, **options)


def in_a_workflow(agent, seen):
    async def flow(ctx):
        seen.append((await ctx.run(agent)).output)

    return Workflow("flow", flow, [agent])


ENDING_WITH = {
    "itself": lambda agent: agent,
    "sequential": lambda agent: Sequential("all", [agent]),
    "loop": lambda agent: Loop("all", [agent], max_iterations=2),
    "workflow": lambda agent: in_a_workflow(agent, seen=[]),
}


@pytest.mark.parametrize("shape", ENDING_WITH)
async def test_null_is_none_in_the_record_and_the_state(store, shape):
    async with Runner(ENDING_WITH[shape](says_null(output_key="found")), store=store) as runner:
        record = await runner.run("go", session="s", state={"found": 1})
        assert (record.status, record.text, record.output) == ("completed", "null", None)
    async with Runner(None, store=store, app=record.app) as runner:
        assert [await runner.get(record.id)] == await runner.runs() == [record]
        assert (await runner.session("s")).state == {"found": None}


async def test_a_parallel_tells_null_from_the_word_and_from_other_empty_values(store):
    agents = [
        says_null(),
        Sequential("steps", [scripted("first", name="first"), says_null("last")]),
        Parallel("inner", [says_null("deep")]),
        scripted("null", name="word", output_key="word"),
        scripted('"null"', name="string", output_type=str | None),
        scripted('""', name="empty", output_type=str | None),
        scripted("0", name="zero", output_type=int),
    ]
    async with Runner(Parallel("all", agents), store=store) as runner:
        record = await runner.run("go", session="s")
        assert (await runner.session("s")).state == {"word": "null"}
    assert record.output == {
        "null": None,
        "steps": None,
        "inner": {"deep": None},
        "word": "null",
        "string": "null",
        "empty": "",
        "zero": 0,
    }
    async with Runner(None, store=store) as runner:
        assert await runner.get(record.id) == record


@pytest.mark.parametrize("hook", ["before_agent", "before_model", "after_model", "after_agent"])
async def test_a_null_that_a_hook_gives_is_none(hook):
    hooks = Hooks(**{hook: lambda *_: "null"})
    agent = scripted("1", output_type=int | None, output_key="found", hooks=hooks)
    async with Runner(Parallel("all", [agent])) as runner:
        assert (await runner.run("go", session="s")).output == {"agent": None}
        assert (await runner.session("s")).state == {"found": None}


@pytest.mark.parametrize("shape", ENDING_WITH)
async def test_null_is_the_result_of_an_agent_tool(shape):
    child = AgentTool(ENDING_WITH[shape](says_null(output_key="found")), name="child")
    async with Runner(scripted(call("child", request="go"), "done", tools=[child])) as runner:
        (result,) = await results(runner, (await runner.run("go")).id)
    assert (result.value, result.error_code, result.state_delta) == (None, None, {"found": None})


async def test_null_is_none_for_a_workflow_before_and_after_a_resume(store, gate, agent):
    async def flow(ctx):
        outputs = [(await ctx.run(step)).output for step in steps]
        seen.append((outputs, ctx.state["found"]))
        await ctx.run(agent)
        await ctx.run(says_null("last"))

    steps, seen = [says_null(output_key="found"), Parallel("both", [says_null("branch")])], []
    async with Runner(Workflow("flow", flow), store=store) as runner:
        stopped = await stop_in(runner, gate, Detach())
        gate.open()
        record = await finish(runner, stopped.id)
    assert seen == [([None, {"branch": None}], None)] * 2
    assert (record.status, record.output) == ("completed", None)
    assert len(steps[0].model.requests) == 1


async def test_null_from_a_branch_that_ended_before_a_resume(store, gate):
    waits = Sequential(
        "slow", [says_null("early"), scripted(call("gate"), "ok", tools=[gate.tool])]
    )
    root = Sequential("all", [Parallel("both", [says_null(), waits])])
    async with Runner(root, store=store) as runner:
        stopped = await stop_in(runner, gate, Detach())
        gate.open()
        assert (await finish(runner, stopped.id)).output == {"null": None, "slow": "ok"}


def end_turn(ctx, *args):
    ctx.end_turn()


@pytest.mark.parametrize("shape", ENDING_WITH)
@pytest.mark.parametrize("hook", ["before_model", "after_model"])
async def test_a_misfit_whose_turn_a_hook_ends_fails_and_a_resume_asks_again(store, shape, hook):
    hooks = Hooks(**{hook: end_turn})
    agent = scripted("many", "", "3", output_type=int, output_key="total", hooks=hooks)
    async with Runner(ENDING_WITH[shape](agent), store=store) as runner:
        for requests in (1, 2):
            with pytest.raises(InvalidOutput, match="before a hook called end_turn"):
                await runner.run("go", run_id="r", session="s")
            record = await runner.get("r")
            assert (record.status, record.output) == ("failed", None)
            assert (await runner.session("s")).state == {}
            assert len(agent.model.requests) == requests
        assert (await finish(runner, "r")).output == 3
        assert (await runner.session("s")).state == {"total": 3}
    assert isinstance(agent.model.requests[1].messages[-1], Correction)


async def test_an_answer_that_fits_is_kept_when_a_hook_ends_the_turn():
    async with Runner(scripted("3", output_type=int, hooks=Hooks(after_model=end_turn))) as runner:
        assert (await runner.run("go")).output == 3


def never_answers(hook, **more_hooks):
    """A typed agent whose turn `hook` ends before its model has done more than call a tool."""
    hooks = Hooks(**{hook: end_turn}, **more_hooks)
    return scripted(call("look"), tools=[look], output_type=int, output_key="total", hooks=hooks)


ENDING_HOOKS = ["before_agent", "before_model", "after_model"]


@pytest.mark.parametrize("shape", ENDING_WITH)
@pytest.mark.parametrize("hook", ENDING_HOOKS)
async def test_a_run_does_not_complete_without_its_typed_answer(shape, hook):
    async with Runner(ENDING_WITH[shape](never_answers(hook))) as runner:
        for _ in range(2):
            with pytest.raises(InvalidOutput, match="left agent with no answer"):
                await runner.run("go", run_id="r")
            record = await runner.get("r")
            assert (record.status, record.output) == ("failed", None)


@pytest.mark.parametrize("hook", ENDING_HOOKS)
async def test_a_missing_answer_is_none_in_a_step_that_is_not_the_last(hook):
    agent, seen = never_answers(hook), []
    root = Sequential("all", [in_a_workflow(agent, seen), scripted("done", name="last")])
    async with Runner(root) as runner:
        assert (await runner.run("go", session="s", state={"total": 1})).output == "done"
        assert (await runner.session("s")).state == {"total": 1}
    assert seen == [None]
    async with Runner(Parallel("all", [agent])) as runner:
        assert (await runner.run("go")).output == {"agent": None}


@pytest.mark.parametrize("hook", ENDING_HOOKS)
async def test_a_missing_answer_is_an_error_for_the_caller_of_an_agent_tool(hook):
    tools = [AgentTool(never_answers(hook))]
    boss = scripted(call("agent", request="go"), "done", name="boss", tools=tools)
    async with Runner(boss) as runner:
        (result,) = await results(runner, (await runner.run("go")).id)
    assert result.error_code == "TOOL_ERROR"
    assert "with no answer" in result.value


@pytest.mark.parametrize(("shape", "named"), [("itself", "agent"), ("sequential", "all")])
async def test_the_hook_that_the_error_names_can_give_the_missing_answer(store, shape, named):
    root = ENDING_WITH[shape](never_answers("after_model"))
    async with Runner(root, store=store) as runner:
        with pytest.raises(InvalidOutput, match=f"the after_agent hook of {named} "):
            await runner.run("go", run_id="r")
    hooks = Hooks(after_agent=lambda ctx, text: 3 if ctx.agent == named else None)
    async with Runner(root, store=store, hooks=hooks) as runner:
        assert (await finish(runner, "r")).output == 3


async def test_a_tool_that_ends_the_step_and_returns_nothing_gives_no_answer():
    typed = scripted(call("exit_loop"), tools=[exit_loop], output_type=int)
    async with Runner(typed) as runner:
        with pytest.raises(InvalidOutput, match="left agent with no answer"):
            await runner.run("go")
    async with Runner(Loop("all", [scripted("3", name="first", output_type=int), typed])) as runner:
        assert (await runner.run("go")).output == 3


@pytest.mark.parametrize("hook", ["before_agent", "after_agent"])
@pytest.mark.parametrize("answer", ["many", "", [3]])
async def test_an_answer_from_a_hook_must_fit_too(hook, answer):
    agent = scripted("3", output_type=int, hooks=Hooks(**{hook: lambda *_: answer}))
    async with Runner(agent) as runner:
        with pytest.raises(InvalidOutput, match="does not fit its output_type"):
            await runner.run("go", run_id="r")
        assert (await runner.get("r")).status == "failed"
