"""`AdkRunner` beside ADK's own `Runner`: the same app gives the same events and sessions."""

import asyncio
import contextlib
import functools
import json
import re

import pytest
from google.adk.agents import BaseAgent, LlmAgent, SequentialAgent
from google.adk.agents.run_config import RunConfig
from google.adk.apps import App
from google.adk.events import Event, EventActions, RequestInput
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.adk.tools import FunctionTool, LongRunningFunctionTool
from google.adk.workflow import START, Workflow
from google.genai import types

from trioagent_bridge.adk import AdkRunner

from .twins import ADKS_WARNINGS, Seen, use

pytestmark = ADKS_WARNINGS

HERE = {"user_id": "u", "session_id": "s"}
KEY = {"app_name": "app", **HERE}


def on_asyncio(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        async def bounded():
            async with asyncio.timeout(60):
                await test(*args, **kwargs)

        asyncio.run(bounded())

    return run


async def turn(runner, message=None, **options):
    message = types.UserContent(message) if message else None
    return [e async for e in runner.run_async(**HERE, new_message=message, **options)]


def respond(call, **response):
    fields = {"id": call.id, "name": call.name, "response": response}
    return types.Part(function_response=types.FunctionResponse(**fields))


def asked_in(events):
    return [
        c for e in events for c in e.get_function_calls() if c.id in (e.long_running_tool_ids or ())
    ]


def plain(value):
    """Return data with its random ids numbered, and without its times."""
    ids = {}
    text = json.dumps(value, default=lambda v: v.model_dump(mode="json", exclude_none=True))
    random = r"run_[0-9a-f]{20}(-\d+)?|(e-|adk-)?[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"
    text = re.sub(random, lambda found: f"id{ids.setdefault(found[0], len(ids))}", text)
    return json.loads(re.sub(r'"timestamp": [\d.]+', '"timestamp": 0', text))


def counter(seen):
    def count(tool_context):
        seen.log.append("count")
        tool_context.state["n"] = tool_context.state.get("n", 0) + 1
        tool_context.state["user:last"] = tool_context.state["n"]
        return tool_context.state["n"]

    model = seen.model(root=[use("count"), "one", use("count"), "two", "three"])
    return LlmAgent(name="root", model=model, tools=[count], output_key="said")


def team(seen):
    model = seen.model(root=[use("transfer_to_agent", agent_name="b")], b=["hello", "again"])
    return LlmAgent(name="root", model=model, sub_agents=[LlmAgent(name="b")])


def steps(seen):
    model = seen.model(a=["a1", "a2"], b=["b1", "b2"])
    return SequentialAgent(name="root", sub_agents=[LlmAgent(name=n, model=model) for n in "ab"])


def graph(seen):
    def first(node_input):
        seen.log.append("first")
        return Event(output=1, state={"began": True})

    def second(node_input):
        return node_input + 1

    return Workflow(name="root", edges=[(START, first, second)])


class Custom(BaseAgent):
    async def _run_async_impl(self, ctx):
        content = types.ModelContent(f"{len(ctx.session.events)} so far")
        yield Event(author=self.name, invocation_id=ctx.invocation_id, content=content)


def confirming(seen):
    def pay(amount: int):
        seen.log.append(amount)
        return "paid"

    model = seen.model(root=[use("pay", amount=3), "done", "more"])
    return LlmAgent(name="root", model=model, tools=[FunctionTool(pay, require_confirmation=True)])


def ordering(seen):
    def order():
        return {"status": "pending"}

    model = seen.model(root=[use("order"), "ordered", "chat", "it came", "and again"])
    return LlmAgent(name="root", model=model, tools=[LongRunningFunctionTool(order)])


def asking_graph(seen):
    def ask():
        seen.log.append("ask")
        yield RequestInput(interrupt_id="why", message="Why?")

    def tell(node_input):
        yield Event(message=f"because {node_input}")

    return Workflow(name="root", edges=[(START, ask, tell)])


def with_a_task(seen):
    model = seen.model(
        root=[use("clerk", request="book"), "booked"],
        clerk=["where to?", use("finish_task", result="Oslo")],
    )
    return LlmAgent(name="root", model=model, sub_agents=[LlmAgent(name="clerk", mode="task")])


async def two_turns(runner):
    return [await turn(runner, "hi"), await turn(runner, "more")]


async def with_options(runner):
    config = RunConfig(custom_metadata={"trace": "t"})
    options = {"state_delta": {"n": 5}, "run_config": config, "yield_user_message": True}
    return [await turn(runner, "hi", **options), await turn(runner, "more")]


async def with_a_video(runner):
    video = types.Part.from_uri(file_uri="gs://bucket/film.mp4", mime_type="video/mp4")
    return [await turn(runner, [types.Part(text="see"), video]), await turn(runner, "more")]


async def with_an_appended_event(runner):
    first = await turn(runner, "hi")
    await set_state(runner.session_service, n=40)
    return [first, await turn(runner, "more")]


async def with_a_rewind(runner):
    first, second = await two_turns(runner)
    await runner.rewind_async(**HERE, rewind_before_invocation_id=second[0].invocation_id)
    return [first, second, await turn(runner, "instead")]


async def leaving_at_the_answer(runner):
    seen = []
    for text in ("hi", "more"):
        async with contextlib.aclosing(
            runner.run_async(**HERE, new_message=types.UserContent(text))
        ) as events:
            async for event in events:
                seen.append(event)
                if event.is_final_response():
                    break
    return seen


async def with_a_yes(runner):
    first = await turn(runner, "hi")
    second = await turn(runner, respond(asked_in(first)[0], confirmed=True))
    return [first, second, await turn(runner, "thanks")]


async def with_an_input(runner):
    first = await turn(runner, "hi")
    return [first, await turn(runner, respond(asked_in(first)[0], result="so"))]


async def with_late_responses(runner):
    first, second = await two_turns(runner)
    call = asked_in(first)[0]
    return [first, second, *[await turn(runner, respond(call, status=s)) for s in ("here", "paid")]]


async def set_state(service, **delta):
    event = Event(author="system", invocation_id="x", actions=EventActions(state_delta=delta))
    await service.append_event(await service.get_session(**KEY), event)


@pytest.mark.parametrize("sessions", ["in the store", "in the app's service"])
@pytest.mark.parametrize(
    ("make", "talk"),
    [
        (counter, two_turns),
        (team, two_turns),
        (steps, two_turns),
        (graph, two_turns),
        (lambda seen: Custom(name="root"), two_turns),
        (counter, with_options),
        (counter, with_a_video),
        (counter, with_an_appended_event),
        (counter, with_a_rewind),
        (counter, leaving_at_the_answer),
        (confirming, with_a_yes),
        (asking_graph, with_an_input),
        (with_a_task, two_turns),
        (steps, leaving_at_the_answer),
        (ordering, with_late_responses),
    ],
)
@on_asyncio
async def test_it_does_what_adks_runner_does(make, talk, sessions, tmp_path):
    async def outcome(kind, service, **options):
        seen = Seen()
        app = App(name="app", root_agent=make(seen))
        async with kind(app=app, session_service=service, **options) as runner:
            service = service or runner.session_service
            await service.create_session(**KEY, state={"from": "start"})
            events = await talk(runner)
            session = await service.get_session(**KEY)
        return plain([events, session.events, session.state, seen.requests, seen.log])

    own = InMemorySessionService() if sessions == "in the app's service" else None
    ours = await outcome(AdkRunner, own, store=tmp_path / "runs.db")
    theirs = await outcome(Runner, InMemorySessionService())
    for one, other in zip(ours, theirs, strict=True):
        assert one == other
