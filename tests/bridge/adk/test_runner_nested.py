"""An `AdkRunner` that is used in a node, a custom agent, a callback or a task left behind."""

import asyncio
import contextvars

import pytest
from google.adk.agents import BaseAgent, LlmAgent
from google.adk.events import Event
from google.adk.workflow import START, Workflow
from google.genai import types

from trioagent import Abort, Detach, Hooks, Refused, RunOver

from .runner_app import Shop
from .test_runner import asked_in, confirming, on_asyncio, respond, turn
from .test_runner_loops import runner_of
from .test_runner_sessions import Counting, counting
from .test_runner_stops import ONCE, said, stop, stop_in_ship
from .twins import ADKS_WARNINGS, Seen, use

pytestmark = ADKS_WARNINGS


def around(kind, ask):
    """Return a root that says what `ask` returns."""

    async def node():
        yield Event(message=await ask())

    class Custom(BaseAgent):
        async def _run_async_impl(self, ctx):
            yield Event(author=self.name, message=await ask())

    return Workflow(name="root", edges=[(START, node)]) if kind == "node" else Custom(name="root")


@pytest.mark.parametrize("has_a_store", [False, True])
@pytest.mark.parametrize("kind", ["node", "custom agent"])
@on_asyncio
async def test_a_resume_repeats_neither_a_finished_invocation_nor_the_work_of_an_open_one(
    kind, has_a_store, tmp_path
):
    shop, store = Shop(tmp_path), tmp_path / "inner.db" if has_a_store else None

    class Greeter(Counting):
        async def generate_content_async(self, llm_request, stream=False):
            shop.note("greet")
            async for response in super().generate_content_async(llm_request):
                yield response

    async def ask():
        greeter = runner_of(LlmAgent(name="greeter", model=Greeter()), store=store)
        async with greeter, runner_of(shop.flat(), store=store) as buyer:
            return await talk(greeter, buyer)

    async def talk(greeter, buyer):
        hall, till = [
            await each.session_service.create_session(app_name="app", user_id="x")
            for each in (greeter, buyer)
        ]
        answers = []
        for runner, session in [(greeter, hall), (buyer, till), (greeter, hall)]:
            request = {"session_id": session.id, "new_message": types.UserContent("go")}
            answers.append(said([e async for e in runner.run_async(user_id="x", **request)]))
        return " ".join(answers)

    async with runner_of(around(kind, ask), store=shop.store) as runner:
        await stop_in_ship(shop, runner, Detach())
    async with runner_of(around(kind, ask), store=shop.store) as runner:
        assert said(await turn(runner, invocation_id="one")) == "1 charged shipped 3"
    assert shop.log == ["greet", *ONCE, "greet"]


@pytest.mark.parametrize("reasons", [[Abort], [Detach, Abort]])
@on_asyncio
async def test_an_abort_seals_the_invocation_in_a_node(reasons, tmp_path):
    shop = Shop(tmp_path)

    async def ask():
        return said(await turn(runner_of(shop.flat()), "buy"))

    async with runner_of(around("node", ask)) as runner:
        await stop_in_ship(shop, runner, reasons[0]())
        for reason in reasons[1:]:
            await runner.trioagent.stop("one", reason())
        statuses = {run.agent: run.status for run, _ in await runner.trioagent.tree("one")}
    assert statuses == {"root": "aborted", "shop": "aborted"}


@on_asyncio
async def test_a_custom_agent_that_passes_the_events_on_yields_each_once(tmp_path):
    shop = Shop(tmp_path)

    class Front(BaseAgent):
        async def _run_async_impl(self, ctx):
            request = {"user_id": "x", "session_id": "y", "new_message": ctx.user_content}
            async for event in runner_of(shop.flat()).run_async(**request):
                yield event

    async with runner_of(Front(name="front")) as runner:
        await stop_in_ship(shop, runner, Detach())
        rest = await turn(runner, invocation_id="one")
    assert (len(rest), said(rest), shop.log) == (2, "charged shipped", ONCE)


@on_asyncio
async def test_the_question_of_a_runner_in_a_node_is_answered_at_the_top():
    seen = Seen()

    async def ask():
        return said(await turn(runner_of(confirming(seen)), "pay"))

    async with runner_of(around("node", ask)) as runner:
        [call] = asked_in(await turn(runner, "go"))
        assert said(await turn(runner, respond(call, confirmed=True))) == "done"
    assert seen.log == [3]


@on_asyncio
async def test_a_node_gets_the_error_of_its_runner_and_of_a_hook_that_refuses_it():
    error = ConnectionError("down")

    async def ask():
        await turn(runner_of(LlmAgent(name="inner", model=Seen().model(inner=[error]))), "hi")

    async def refuse(ctx, call):
        raise Refused("not today")

    async with runner_of(around("node", ask)) as runner:
        with pytest.raises(ConnectionError) as raised:
            await turn(runner, "go")
        assert raised.value is error
    async with runner_of(around("node", ask), hooks=[Hooks(before_tool=refuse)]) as runner:
        with pytest.raises(Exception, match=r"app app was not made.*not today"):
            await turn(runner, "go")


@on_asyncio
async def test_an_abort_reaches_the_runner_of_a_callback(tmp_path):
    shop = Shop(tmp_path)

    async def ask(callback_context):
        await turn(inner, "buy", invocation_id="inner")

    agent = LlmAgent(name="root", model=Counting(), before_agent_callback=ask)
    async with shop.runner() as inner, runner_of(agent) as runner:
        task = asyncio.create_task(turn(runner, "go"))
        await shop.shipping.wait()
        await stop(task, Abort())
        assert (await inner.trioagent.get("inner")).status == "aborted"


@pytest.mark.parametrize("where", ["a callback", "a tool, with a new context", "a tool"])
@on_asyncio
async def test_an_invocation_in_a_task_that_is_left_behind(where):
    tasks, began, may_end = [], asyncio.Event(), asyncio.Event()

    async def hold(callback_context):
        began.set()
        await may_end.wait()

    async def begin(**_):
        context = contextvars.Context() if "context" in where else None
        tasks.append(asyncio.create_task(turn(inner, "later"), context=context))
        await began.wait()

    if where == "a callback":
        agent = LlmAgent(name="root", model=Counting(), after_agent_callback=begin)
    else:
        agent = LlmAgent(name="root", model=Seen().model(root=[use("begin"), "ok"]), tools=[begin])
    async with counting(auto_create_session=True) as inner, runner_of(agent) as runner:
        inner.agent.before_agent_callback = hold
        await turn(runner, "go")
        may_end.set()
        if where == "a tool":
            with pytest.raises(RunOver, match=r"contextvars\.Context"):
                await tasks[0]
        else:
            assert said(await tasks[0]) == "1"
