"""This module runs one of ADK's agents as a unit, or gives back what it said in an earlier try."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any

from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.invocation_context import InvocationContext
from google.adk.agents.llm_agent import LlmAgent
from google.adk.events.event import Event
from google.adk.events.event_actions import EventActions
from google.genai import types

from trioagent import current_stop_reason

from .._content import text_of
from .._refusals import adk_classes
from .._running import keeping_sync_result
from ..context._notes import event_from_json, event_to_json
from ._actions import asked_by_hooks
from ._recorder import Recorder
from ._units import Unit

Events = AsyncGenerator[Event, None]


async def run_agent(
    recorder: Recorder, parent: Unit, agent: BaseAgent, around: InvocationContext, events: Events
) -> Events:
    """Yield what `events` does, which is ADK's run of the agent, unless the agent has finished."""
    # One agent may run in several branches at once.
    name = f"{agent.name}@{around.branch}" if around.branch else agent.name
    with recorder.unit(parent, name.replace("/", "."), agent.name) as unit:
        unit.runs_own_code = not isinstance(agent, LlmAgent)
        if stored := recorder.stored_end(unit):
            given = _give_back(recorder, unit, stored.data)
        elif recorder.services.agent is not None and agent.name == recorder.services.agent.name:
            # The runner's hooks have already been called for this agent's step.
            given = _run(recorder, unit, agent, events)
        else:
            given = _run(recorder, unit, agent, _between_hooks(recorder, unit, around, events))
        async with contextlib.aclosing(events), contextlib.aclosing(given):
            async for event in given:
                yield event
    if stored and parent.runs_own_code:
        await recorder.catch_up(parent)


async def _give_back(recorder: Recorder, unit: Unit, data: Mapping[str, Any]) -> Events:
    async with recorder.giving(unit, data):
        for each in data["events"]:
            is_id = isinstance(each, str)
            if event := recorder.stored_event(each) if is_id else event_from_json(each):
                recorder.give_back_inside(unit, before=event.id)
                yield event
        recorder.give_back_inside(unit)


async def _run(recorder: Recorder, unit: Unit, agent: BaseAgent, events: Events) -> Events:
    yielded: list[Event] = []

    async def store_end() -> int:
        # The code around it may have kept an event to itself, which is then not in the session.
        said = [each.id if recorder.is_stored(each) else event_to_json(each) for each in yielded]
        return await recorder.store_end(unit, {}, events=said)

    await recorder.may_begin(unit)
    async with contextlib.aclosing(events):
        while (event := await recorder.next_of(unit, events)) is not None:
            if not event.partial:
                yielded.append(event)
            try:
                yield event
            except GeneratorExit:
                if await _has_had_its_answer(recorder, unit, agent, events):
                    recorder.turns.drop(await store_end())
                raise
            if unit.runs_own_code:
                await recorder.catch_up(unit)
    # The agent's end is not stored if its last event is an error, or if its code has swallowed a
    # stop. A resume then runs it again.
    if current_stop_reason() is None and not (yielded and yielded[-1].error_code):
        await recorder.turns.take(unit, await store_end())


async def _has_had_its_answer(
    recorder: Recorder, unit: Unit, agent: BaseAgent, events: Events
) -> bool:
    """Return whether a stop has come just as a remote agent was yielding its last event."""
    if current_stop_reason() is not None and "RemoteA2aAgent" in adk_classes(agent):
        with contextlib.suppress(Exception):
            async with asyncio.timeout(0):
                return await recorder.next_of(unit, events) is None
    return False


async def call_back_before(
    recorder: Recorder,
    agent: Unit,
    invocation: InvocationContext,
    call: Callable[[], Awaitable[Event | None]],
) -> Event | None:
    """Run an agent's `before_agent_callback`s by way of `call`, and return their event.

    If they have run in an earlier try, return the event that is stored.
    """
    with recorder.unit(agent, "before") as unit:
        if stored := recorder.stored_end(unit):
            async with recorder.giving(unit, stored.data):
                invocation.end_invocation |= stored.data["ends_invocation"]
                return next(map(event_from_json, stored.data["events"]), None)
        with keeping_sync_result():
            event = await call()
        delta = event.actions.state_delta if event else {}
        # A resume has no `temp:` keys, so callbacks that set any have to run again.
        if not any(key.startswith("temp:") for key in delta):
            events = [event_to_json(event)] if event else []
            turn = await recorder.store_end(
                unit, delta, events=events, ends_invocation=invocation.end_invocation
            )
            await recorder.turns.take(unit, turn)
        return event


async def _between_hooks(
    recorder: Recorder, unit: Unit, around: InvocationContext, events: Events
) -> Events:
    """Yield an agent's events, and one for what the runner's hooks do before and after them."""

    async def call(name: str, *args: str) -> Event | None:
        if not recorder.guest.has_hooks(name):
            return None
        text, asked = await recorder.guest.call_hooks(unit.lane, name, *args)
        asked_by_hooks(asked, actions := EventActions())
        if text is None and actions == EventActions():
            return None
        return Event(
            invocation_id=around.invocation_id,
            author=unit.author,
            branch=around.branch,
            content=None
            if text is None
            else types.Content(role="model", parts=[types.Part(text=text)]),
            actions=actions,
        )

    if before := await call("before_agent"):
        yield before
        if before.content or before.actions.skip_summarization or before.actions.transfer_to_agent:
            return
    text = ""
    async for event in events:
        text = text if event.partial else text_of(event.content) or text
        yield event
    if after := await call("after_agent", text):
        yield after
