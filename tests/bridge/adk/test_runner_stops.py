"""Stopping and resuming the invocations of an `AdkRunner`."""

import asyncio
import contextlib
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from google.adk.agents import LlmAgent
from google.adk.agents.run_config import RunConfig, ToolThreadPoolConfig
from google.adk.apps import App
from google.adk.plugins import BasePlugin
from google.adk.sessions import InMemorySessionService
from google.adk.tools import LongRunningFunctionTool
from google.adk.workflow import START, Workflow
from google.genai import types

from trioagent import Abort, Detach, RunIncompatible, RunOver, current_stop_reason
from trioagent_bridge import AsyncioRunner
from trioagent_bridge.adk import AdkRunner, from_adk

from .runner_app import Shop
from .test_runner import HERE, KEY, asked_in, confirming, on_asyncio, respond, set_state, turn
from .twins import ADKS_WARNINGS, Seen, use

pytestmark = ADKS_WARNINGS

PROGRAM = [sys.executable, Path(__file__).with_name("runner_app.py")]
ONCE = ["model", "charge", "model", "ship", "model"]
BUY = {"new_message": types.UserContent("buy"), "invocation_id": "one", **HERE}
ABORTED = {
    "error": "Invocation was aborted by client. "
    "The tool had started, so the call may have taken effect."
}


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


async def stop(task, reason):
    task.cancel(reason)
    with pytest.raises(asyncio.CancelledError):
        await task


async def stop_in_ship(shop, runner, reason, **options):
    task = asyncio.create_task(turn(runner, "buy", invocation_id="one", **options))
    await shop.shipping.wait()
    await stop(task, reason)
    shop.let_ship()


async def status(runner):
    return (await runner.trioagent.get("one")).status


async def last_responses(service):
    last = (await service.get_session(**KEY)).events[-1]
    return [(each.name, each.response) for each in last.get_function_responses()]


def said(events):
    return events[-1].content.parts[0].text


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["flat", "nested", "nested_with_a_store", "nested_with_a_named_session"]
)
def test_another_process_resumes_a_detached_invocation(shop, kind):
    async def begin():
        async with shop.runner(kind) as runner:
            await stop_in_ship(shop, runner, Detach(), state_delta={"sum": 5})
            assert await status(runner) == "detached"

    asyncio.run(begin())
    done = subprocess.run(
        [*PROGRAM, shop.folder, kind], capture_output=True, text=True, timeout=100
    )
    if kind == "flat":
        assert (done.stdout, shop.log) == ("charged5 shipped5\n", ONCE), done.stderr
    else:
        expected = "5:charged shipped\n", ["model", *ONCE, "model"]
        assert (done.stdout, shop.log) == expected, done.stderr


@pytest.mark.parametrize("message", [None, "buy"])
@on_asyncio
async def test_a_resume_yields_the_rest_and_then_nothing(shop, message):
    async with shop.runner(store=None) as runner:
        await stop_in_ship(shop, runner, None)
        rest = await turn(runner, message, invocation_id="one")
        assert (len(rest), said(rest)) == (2, "charged shipped")
        assert await turn(runner, message, invocation_id="one") == []
        assert len((await runner.session_service.get_session(**KEY)).events) == 6
    assert shop.log == ONCE


@pytest.mark.parametrize("kind", ["flat", "nested"])
@on_asyncio
async def test_an_abort_seals_it_and_what_is_nested(shop, kind):
    service = InMemorySessionService()
    async with shop.runner(kind, session_service=service) as runner:
        await stop_in_ship(shop, runner, Abort())
        assert await last_responses(service) == [
            ("ship" if kind == "flat" else "delegate", ABORTED)
        ]
        assert {run.status for run, _ in await runner.trioagent.tree("one")} == {"aborted"}
        assert await turn(runner, invocation_id="one") == []
    assert "ship" not in shop.log


@on_asyncio
async def test_the_abort_signal_yields_the_seals(shop):
    async with shop.runner() as runner:
        signal = asyncio.Event()
        task = asyncio.create_task(turn(runner, "buy", invocation_id="one", abort_signal=signal))
        await shop.shipping.wait()
        signal.set()
        last = (await task)[-1]
        assert last.error_code == "INVOCATION_ABORTED"
        assert last == (await runner.session_service.get_session(**KEY)).events[-1]
        assert await last_responses(runner.session_service) == [("ship", ABORTED)]


@pytest.mark.parametrize("events_before", [0, 1, 2])
@on_asyncio
async def test_a_signal_that_the_loop_sets_lets_nothing_more_begin(shop, events_before):
    async with shop.runner() as runner:
        signal, events = asyncio.Event(), []
        shop.note("begun")
        if not events_before:
            signal.set()
        async for event in runner.run_async(**BUY, abort_signal=signal):
            events.append(event)
            if len(events) == events_before:
                signal.set()
        assert [event.error_code for event in events[events_before:]] == ["INVOCATION_ABORTED"]
        assert await status(runner) == "aborted"
    assert shop.log[1:] == ONCE[:events_before]


@pytest.mark.parametrize("where", ["in the loop", "in a closing loop", "after the loop"])
@pytest.mark.parametrize(("reason", "ending"), [(Abort, "aborted"), (Detach, "detached")])
@on_asyncio
async def test_a_cancel_reaches_it_while_the_caller_does_something_else(
    shop, where, reason, ending
):
    parked = asyncio.Event()

    async def park():
        parked.set()
        await asyncio.Event().wait()

    async def read():
        if where == "in the loop":
            async for _ in runner.run_async(**BUY):
                await park()
        async with contextlib.aclosing(runner.run_async(**BUY)) as events:
            async for _ in events:
                if where == "after the loop":
                    break
                await park()
        await park()

    async with shop.runner() as runner:
        task = asyncio.create_task(read())
        await parked.wait()
        await stop(task, reason())
        sealed = await last_responses(runner.session_service)
        assert (await status(runner), bool(sealed)) == (ending, reason is Abort)
    assert shop.log == ["model"]


@on_asyncio
async def test_leaving_early_detaches_and_leaving_at_the_answer_completes(shop):
    shop.let_ship()
    async with shop.runner() as runner:
        forgotten = runner.run_async(**BUY)
        await anext(forgotten)
        async for event in runner.run_async(**BUY):
            if event.is_final_response():
                break
        await runner.session_service.get_session(**KEY)
        assert (await status(runner), shop.log) == ("completed", ONCE)
        await forgotten.aclose()


@on_asyncio
async def test_a_drain_is_not_taken_for_the_end(shop):
    async with shop.runner() as runner:
        task = asyncio.create_task(turn(runner, "buy", invocation_id="one"))
        await shop.shipping.wait()
        await runner.trioagent.drain()
        with pytest.raises(RunOver, match="resume it"):
            await task
    shop.let_ship()
    async with shop.runner() as runner:
        assert [run.text for run in await runner.trioagent.recover()] == ["charged shipped"]
    assert shop.log == ONCE


@on_asyncio
async def test_a_new_message_goes_on_after_a_detach(shop):
    async with shop.runner() as runner:
        await stop_in_ship(shop, runner, Detach())
        assert said(await turn(runner, "well?")) == f"charged {ABORTED['error']}"
        assert await status(runner) == "aborted"


@on_asyncio
async def test_a_new_message_waits_for_a_live_invocation(shop):
    shop.let_ship()
    async with shop.runner() as runner:
        first = runner.run_async(**BUY)
        await anext(first)
        second = asyncio.create_task(turn(runner, "well?"))
        assert len([event async for event in first]) == 4
        assert (said(await second), await status(runner)) == ("charged shipped", "completed")


@on_asyncio
async def test_adks_error_is_raised_and_a_resume_tries_again():
    seen, error = Seen(), ConnectionError("down")
    agent = LlmAgent(name="root", model=seen.model(root=[error, "back", error, "next"]))
    async with AdkRunner(agent=agent, app_name="app", auto_create_session=True) as runner:
        with pytest.raises(ConnectionError) as raised:
            await turn(runner, "hi", invocation_id="one")
        assert raised.value is error
        assert said(await turn(runner, invocation_id="one")) == "back"
        with pytest.raises(ConnectionError):
            await turn(runner, "again")
        assert said(await turn(runner, "never mind")) == "next"


@on_asyncio
async def test_a_waiting_invocation_takes_state_and_survives_a_wrong_response(tmp_path):
    seen = Seen()
    options = {"app_name": "app", "auto_create_session": True, "store": tmp_path / "runs.db"}
    agent = confirming(seen)
    agent.instruction = "Limit: {limit?}"
    async with AdkRunner(agent=agent, **options) as runner:
        [call] = asked_in(await turn(runner, "pay", invocation_id="one"))
        await set_state(runner.session_service, limit=9)
        with pytest.raises(ValueError, match="Function call not found"):
            await turn(runner, respond(types.FunctionCall(id="nope", name="pay")))
    async with AdkRunner(agent=agent, **options) as runner:
        assert said(await turn(runner, respond(call, confirmed=True))) == "done"
        session = await runner.session_service.get_session(**KEY)
        assert (await status(runner), seen.log, session.state) == ("completed", [3], {"limit": 9})
    assert [event.author for event in session.events].count("system") == 1
    assert "Limit: 9" in seen.requests["root"][-1]["instruction"]


@on_asyncio
async def test_the_question_of_a_nested_runner_is_answered_at_the_top():
    seen = Seen()

    async def delegate():
        inner = AdkRunner(agent=confirming(seen), app_name="inner", auto_create_session=True)
        return said(await turn(inner, "pay"))

    model = seen.model(front=[use("delegate"), "all done"])
    agent = LlmAgent(name="front", model=model, tools=[delegate])
    async with AdkRunner(agent=agent, app_name="app", auto_create_session=True) as runner:
        [call] = asked_in(await turn(runner, "go"))
        assert call.args["originalFunctionCall"]["args"] == {"amount": 3}
        events = await turn(runner, respond(call, confirmed=True))
    assert events[0].get_function_responses()[0].response == {"result": "done"}
    assert (said(events), seen.log) == ("all done", [3])


@on_asyncio
async def test_a_converted_app_resumes_it_and_shares_the_session(shop):
    async with shop.runner() as runner:
        await stop_in_ship(shop, runner, Detach())
        await set_state(runner.session_service, other=1)
    async with AsyncioRunner(from_adk(shop.flat()), app="app", store=shop.store) as converted:
        assert await converted.check() == []
        async with converted.resume("one") as run:
            assert (await run.wait()).text == "charged shipped"
        assert shop.log == ONCE
        assert (await converted.run("well?", session="s", user="u")).text == "charged shipped"
    async with shop.runner() as runner:
        assert said(await turn(runner, "and?")) == "charged shipped"


@on_asyncio
async def test_it_refuses_a_run_that_a_converted_app_has_begun(shop):
    async with AsyncioRunner(from_adk(shop.flat()), app="app", store=shop.store) as converted:
        task = asyncio.create_task(converted.run("buy", session="s", user="u", run_id="one"))
        await shop.shipping.wait()
        await stop(task, Detach())
        shop.let_ship()
        async with shop.runner() as runner:
            with pytest.raises(RunIncompatible, match=r"Runner\(from_adk"):
                await turn(runner, invocation_id="one")
        async with converted.resume("one") as run:
            await run.wait()
    assert shop.log == ONCE


@on_asyncio
async def test_a_resume_without_the_caller_has_the_whole_message():
    seen, entered = Seen(), asyncio.Event()

    async def hang_once(callback_context):
        if not entered.is_set():
            entered.set()
            await asyncio.Event().wait()

    agent = LlmAgent(name="root", model=seen.model(root=["ok"]), before_agent_callback=hang_once)
    video = types.Part.from_uri(file_uri="gs://bucket/film.mp4", mime_type="video/mp4")
    async with AdkRunner(agent=agent, app_name="app", auto_create_session=True) as runner:
        task = asyncio.create_task(turn(runner, [video], invocation_id="one"))
        await entered.wait()
        await stop(task, Detach())
        await turn(runner, invocation_id="one")
    [sent] = seen.requests["root"][0]["contents"]
    assert sent["parts"] == [video.model_dump(exclude_none=True)]


@pytest.mark.slow
def test_a_killed_invocation_is_resumed_with_its_nested_one(shop):
    async def resume():
        async with shop.runner("nested") as runner:
            return said(await turn(runner, invocation_id="one"))

    with subprocess.Popen([*PROGRAM, shop.folder, "nested"], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"shipping\n"
        finally:
            process.kill()
    shop.let_ship()
    assert (asyncio.run(resume()), shop.log) == ("5:charged shipped", ["model", *ONCE, "model"])


@on_asyncio
async def test_a_response_may_come_after_other_messages():
    def order():
        return None

    seen = Seen()
    model = seen.model(root=[use("order"), "chat", "it came"])
    agent = LlmAgent(name="root", model=model, tools=[LongRunningFunctionTool(order)])
    async with AdkRunner(agent=agent, app_name="app", auto_create_session=True) as runner:
        [call] = asked_in(await turn(runner, "order"))
        assert said(await turn(runner, "how are you?")) == "chat"
        assert said(await turn(runner, respond(call, status="here"))) == "it came"
    [last] = seen.requests["root"][-1]["contents"][-1]["parts"]
    assert last["function_response"]["response"] == {"status": "here"}


@on_asyncio
async def test_a_confirmation_may_come_after_other_messages():
    seen = Seen()
    async with AdkRunner(
        agent=confirming(seen), app_name="app", auto_create_session=True
    ) as runner:
        [call] = asked_in(await turn(runner, "pay"))
        await turn(runner, "wait")
        assert seen.log == []
        await turn(runner, respond(call, confirmed=True))
    assert seen.log == [3]


@on_asyncio
async def test_a_plugin_reads_the_session_after_the_caller_has_left():
    counts = []

    class Reader(BasePlugin):
        async def after_run_callback(self, *, invocation_context):
            counts.append(len((await runner.session_service.get_session(**KEY)).events))

    agent = LlmAgent(name="root", model=Seen().model(root=["hello"]))
    app = App(name="app", root_agent=agent, plugins=[Reader("reader")])
    async with AdkRunner(app=app, auto_create_session=True) as runner:
        async for _ in runner.run_async(**BUY):
            break
    assert counts == [2]


@pytest.mark.parametrize("is_a_node", [False, True])
@on_asyncio
async def test_what_runs_in_the_configs_thread_pool_keeps_its_result(is_a_node):
    entered, paid = threading.Event(), []

    def pay():
        entered.set()
        while current_stop_reason() is None and not paid:
            time.sleep(0.001)
        paid.append(threading.current_thread())
        return "paid"

    agent = LlmAgent(name="root", model=Seen().model(root=[use("pay"), "ok"]), tools=[pay])
    root = Workflow(name="root", edges=[(START, pay)]) if is_a_node else agent
    config = RunConfig(tool_thread_pool_config=ToolThreadPoolConfig(max_workers=1))

    async def read(**arguments):
        return [event async for event in runner.run_async(run_config=config, **arguments)]

    async with AdkRunner(app=App(name="app", root_agent=root), auto_create_session=True) as runner:
        task = asyncio.create_task(read(**BUY))
        await asyncio.to_thread(entered.wait, 30)
        task.cancel(Detach())
        await asyncio.wait([task])
        await read(invocation_id="one", **HERE)
        assert (await runner.trioagent.get("one")).status == "completed"
    assert len(paid) == 1
    assert paid[0] is not threading.current_thread()


@on_asyncio
async def test_a_tools_context_tells_of_an_abort():
    signal, seen = asyncio.Event(), []

    async def work(tool_context):
        try:
            seen.append(tool_context.is_aborted)
            signal.set()
            await asyncio.Event().wait()
        finally:
            seen.append(tool_context.is_aborted)

    agent = LlmAgent(name="root", model=Seen().model(root=[use("work")]), tools=[work])
    async with AdkRunner(app_name="app", agent=agent, auto_create_session=True) as runner:
        async for _ in runner.run_async(abort_signal=signal, **BUY):
            pass
    assert seen == [False, True]
