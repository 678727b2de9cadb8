"""An `AdkRunner` under ADK's A2A server and its evaluation, and remote agents under our runners."""

import asyncio
import contextlib
import socket

import httpx
import pytest
import uvicorn
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import LlmAgent, SequentialAgent
from google.adk.agents.remote_a2a_agent import RemoteA2aAgent
from google.adk.evaluation.eval_case import Invocation, SessionInput
from google.adk.evaluation.evaluation_generator import EvaluationGenerator
from google.adk.evaluation.simulation.static_user_simulator import StaticUserSimulator
from google.genai import types

from trioagent import Detach
from trioagent_bridge import AsyncioRunner
from trioagent_bridge.adk import AdkRunner, from_adk

from .test_runner import counter, on_asyncio, turn
from .test_runner_sessions import Counting, counting
from .test_runner_stops import said, stop
from .twins import ADKS_WARNINGS, Seen

pytestmark = ADKS_WARNINGS


@contextlib.asynccontextmanager
async def remote_agent():
    """Serve an `AdkRunner` by A2A. Give the agent that calls it, and the runner."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        async with counting() as runner, httpx.AsyncClient(trust_env=False) as client:
            app = to_a2a(runner.agent, host="127.0.0.1", port=port, runner=runner)
            server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
            serving = asyncio.create_task(server.serve([listener]))
            card = f"http://127.0.0.1:{port}/.well-known/agent-card.json"
            try:
                yield RemoteA2aAgent(name="remote", agent_card=card, httpx_client=client), runner
            finally:
                server.should_exit = True
                await serving


@contextlib.asynccontextmanager
async def asking(kind, agent):
    """Give a function that begins or resumes a run of one session, and returns its answer."""
    if kind == "AdkRunner":
        async with AdkRunner(agent=agent, app_name="app", auto_create_session=True) as runner:

            async def ask_adks_way(run_id):
                events = await turn(runner, "hi", invocation_id=run_id)
                assert not [event.error_message for event in events if event.error_message]
                return said([event for event in events if event.content])

            yield ask_adks_way
        return
    async with AsyncioRunner(from_adk(agent)) as ours:

        async def ask(run_id):
            return (await ours.run("hi", session="s", run_id=run_id)).text

        yield ask


async def served(runner):
    """Return how many requests each remote context has had."""
    runs = [run for run in await runner.trioagent.runs() if run.agent == "root"]
    return [sum(run.session_id == name for run in runs) for name in {r.session_id for r in runs}]


@pytest.mark.parametrize("kind", ["AdkRunner", "from_adk"])
@on_asyncio
async def test_a_second_turn_keeps_the_remote_context(kind):
    async with remote_agent() as (remote, runner), asking(kind, remote) as ask:
        assert [await ask("one"), await ask("two")] == ["1", "3"]
        assert await served(runner) == [2]


@pytest.mark.parametrize("kind", ["AdkRunner", "from_adk"])
@on_asyncio
async def test_a_resume_does_not_send_a_finished_request_again(kind):
    entered = asyncio.Event()

    async def hang_once(callback_context):
        if not entered.is_set():
            entered.set()
            await asyncio.Event().wait()

    async with remote_agent() as (remote, runner):
        last = LlmAgent(name="last", model=Counting(), before_agent_callback=hang_once)
        async with asking(kind, SequentialAgent(name="both", sub_agents=[remote, last])) as ask:
            task = asyncio.create_task(ask("one"))
            await entered.wait()
            await stop(task, Detach())
            assert await ask("one") == "2"
            assert await served(runner) == [1]
            await ask("two")
            assert await served(runner) == [2]


@on_asyncio
async def test_adks_evaluation_runs_an_app_on_it():
    async def evaluate(agent):
        turns = [Invocation(user_content=types.UserContent(text)) for text in ("hi", "more")]
        # `AgentEvaluator` calls this, and needs packages for its metrics that are not installed.
        results = await EvaluationGenerator._generate_inferences_from_root_agent(
            root_agent=agent,
            user_simulator=StaticUserSimulator(static_conversation=turns),
            initial_session=SessionInput(app_name="eval", user_id="u", state={"n": 5}),
        )
        return [
            (
                each.user_content.parts[0].text,
                each.final_response.parts[0].text,
                [
                    part.function_response.response
                    for event in each.intermediate_data.invocation_events
                    for part in (event.content.parts if event.content else ())
                    if part.function_response
                ],
            )
            for each in results
        ]

    expected = [("hi", "one", [{"result": 6}]), ("more", "two", [{"result": 7}])]
    assert await evaluate(counter(Seen())) == expected
    async with AdkRunner(agent=counter(Seen()), app_name="app") as runner:
        assert await evaluate(runner.as_agent()) == expected
        runs = await runner.trioagent.runs(status="completed")
    assert [run.text for run in runs if run.agent == "root"] == ["one", "two"]
