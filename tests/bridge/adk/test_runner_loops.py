"""The ways in which apps read an `AdkRunner`'s events, and leave off reading them."""

import asyncio
import contextlib

import pytest
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.plugins import BasePlugin
from google.genai import types

from trioagent import Abort, RunOver, SessionBusy
from trioagent_bridge.adk import AdkRunner

from .runner_app import Shop
from .test_runner import KEY, counter, on_asyncio, set_state, steps, turn
from .test_runner_stops import BUY, ONCE, said, status, stop
from .twins import ADKS_WARNINGS, Seen, use

pytestmark = ADKS_WARNINGS


def runner_of(agent, **options):
    return AdkRunner(agent=agent, app_name="app", auto_create_session=True, **options)


async def first_answer(runner, **request):
    async for event in runner.run_async(**{**BUY, **request}):
        if event.is_final_response():
            return said([event])
    return None


@pytest.mark.parametrize("how", ["at once", "a little later", "the sync run"])
def test_a_program_that_ends_with_the_answer_completes_the_invocation(how):
    began, ends = asyncio.Event(), []

    class Saver(BasePlugin):
        async def after_run_callback(self, *, invocation_context):
            began.set()
            await asyncio.sleep(0.01)
            ends.append("saved")

    async def main():
        answer = await first_answer(runner)
        if how == "a little later":
            await began.wait()
        return answer

    app = App(name="app", root_agent=counter(Seen()), plugins=[Saver("saver")])
    runner = AdkRunner(app=app, auto_create_session=True)
    if how == "the sync run":
        events = runner.run(user_id="u", session_id="s", new_message=types.UserContent("hi"))
        with contextlib.closing(events):
            answer = said([next(event for event in events if event.is_final_response())])
    else:
        answer = asyncio.run(main())
    runs = asyncio.run(runner.trioagent.runs())
    assert (answer, ends, {run.status for run in runs}) == ("one", ["saved"], {"completed"})
    asyncio.run(runner.close())


@on_asyncio
async def test_a_tool_that_returns_with_the_answer_completes_the_nested_invocation():
    async def delegate():
        return await first_answer(runner_of(counter(Seen())), invocation_id=None)

    model = Seen().model(front=[use("delegate"), "done"])
    async with runner_of(LlmAgent(name="front", model=model, tools=[delegate])) as runner:
        events = await turn(runner, "hi", invocation_id="one")
        statuses = [run.status for run, _ in await runner.trioagent.tree("one")]
    assert events[1].get_function_responses()[0].response == {"result": "one"}
    assert set(statuses) == {"completed"}


@on_asyncio
async def test_each_event_may_be_read_in_a_task_of_its_own(tmp_path):
    (shop := Shop(tmp_path)).let_ship()
    async with shop.runner() as runner:
        events = runner.run_async(**BUY)
        while await asyncio.ensure_future(anext(events, None)):
            await runner.session_service.get_session(**KEY)
        assert (await status(runner), shop.log) == ("completed", ONCE)


@on_asyncio
async def test_an_abort_of_the_task_that_was_handed_the_events_seals_it(tmp_path):
    parked = asyncio.Event()

    async def read_the_rest():
        async for _ in events:
            parked.set()
            await asyncio.Event().wait()

    async with Shop(tmp_path).runner() as runner:
        events = runner.run_async(**BUY)
        await anext(events)
        task = asyncio.create_task(read_the_rest())
        await parked.wait()
        await stop(task, Abort())
        await runner.session_service.get_session(**KEY)
        assert await status(runner) == "aborted"
        await events.aclose()


@on_asyncio
async def test_a_loop_whose_task_has_sent_another_message_raises_and_is_not_cancelled():
    async with runner_of(steps(Seen())) as runner:
        events = runner.run_async(**BUY)
        await anext(events)
        assert said(await turn(runner, "another")) == "b1"
        with pytest.raises(RunOver, match="one was stopped"):
            await anext(events)


@on_asyncio
async def test_the_loop_appends_an_event_when_it_has_the_answer(tmp_path):
    def sign_off(callback_context):
        callback_context.state["signed"] = True

    agent, seen = counter(Seen()), []
    agent.after_agent_callback = sign_off
    async with runner_of(agent, store=tmp_path / "runs.db") as runner:
        async for event in runner.run_async(**BUY):
            seen.append(event)
            if event.is_final_response() and event.content:
                await set_state(runner.session_service, rating=5)
        state = (await runner.session_service.get_session(**KEY)).state
        assert (state["rating"], state["signed"], await status(runner)) == (5, True, "completed")
    assert seen[-1].actions.state_delta == {"signed": True}


@on_asyncio
async def test_the_abort_signal_ends_the_wait_for_a_busy_session(tmp_path):
    async with (shop := Shop(tmp_path)).runner() as runner:
        first = asyncio.create_task(turn(runner, "buy", invocation_id="one"))
        await shop.shipping.wait()
        (signal := asyncio.Event()).set()
        [mark] = await turn(runner, "well?", abort_signal=signal)
        assert (mark.error_code, await status(runner)) == ("INVOCATION_ABORTED", "running")
        await stop(first, Abort())


@on_asyncio
async def test_a_callback_that_runs_a_turn_in_its_own_session_is_told_why_it_cannot():
    async def ask_again(callback_context):
        await turn(runner, "again")

    agent = LlmAgent(name="root", model=Seen().model(), before_agent_callback=ask_again)
    async with runner_of(agent) as runner:
        with pytest.raises(SessionBusy, match="a session of its own"):
            await turn(runner, "hi")
