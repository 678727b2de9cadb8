"""An `AdkRunner`'s sessions, its arguments, and the loops and threads that it is used from."""

import asyncio
import concurrent.futures
import contextlib
import gc
import sqlite3
import threading

import pytest
from google.adk.agents import LlmAgent
from google.adk.agents.invocation_context import LlmCallsLimitExceededError
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.apps import App
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.models import BaseLlm, LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai import types

from trioagent import RunConflict, StoreError
from trioagent_bridge.adk import AdkRunner

from .test_runner import HERE, KEY, counter, on_asyncio, set_state, turn
from .test_runner_stops import said
from .twins import ADKS_WARNINGS, Seen, use

pytestmark = ADKS_WARNINGS


class Counting(BaseLlm):
    """Says how many messages it has been shown."""

    model: str = "counting"

    async def generate_content_async(self, llm_request, stream=False):
        content = types.ModelContent(str(len(llm_request.contents)))
        if stream:
            yield LlmResponse(content=content, partial=True)
        yield LlmResponse(content=content)


def counting(**options):
    return AdkRunner(agent=LlmAgent(name="root", model=Counting()), app_name="app", **options)


@pytest.mark.parametrize("has_a_file", [False, True])
@on_asyncio
async def test_the_session_service(has_a_file, tmp_path):
    async with counting(store=tmp_path / "runs.db" if has_a_file else None) as runner:
        service = runner.session_service
        assert await service.get_session(**KEY) is None
        with pytest.raises(SessionNotFoundError):
            await turn(runner, "hi")
        state = {"a": 1, "user:b": 2, "app:c": 3}
        session = await service.create_session(**KEY, state={**state, "temp:d": 4})
        assert (session.state, session.events) == (state, [])
        with pytest.raises(AlreadyExistsError):
            await service.create_session(**KEY)
        other = await service.create_session(app_name="app", user_id="v")

        await service.append_event(session, Event(author="user", content=types.UserContent("psst")))
        assert said(await turn(runner, "hi")) == "2"
        recent = await service.get_session(**KEY, config=GetSessionConfig(num_recent_events=1))
        assert [event.author for event in recent.events] == ["root"]
        assert await service.get_user_state(app_name="app", user_id="u") == {"b": 2}
        listed = (await service.list_sessions(app_name="app")).sessions
        assert [(each.id, each.state) for each in listed] == [
            (other.id, {"app:c": 3}),
            ("s", state),
        ]

        await service.delete_session(**KEY)
        assert (await service.list_sessions(app_name="app", user_id="u")).sessions == []
        with pytest.raises(SessionNotFoundError):
            await service.append_event(session, Event(author="user"))


@on_asyncio
async def test_the_apps_own_service_is_kept_in_step(tmp_path):
    async def start():
        service = InMemorySessionService()
        await service.create_session(**KEY, state={"n": 0})
        return service, counting(session_service=service, store=tmp_path / "runs.db")

    service, runner = await start()
    await set_state(service, n=1)
    async for event in runner.run_async(**HERE, new_message=types.UserContent("hi")):
        assert (await service.get_session(**KEY)).events[-1] == event
    await runner.close()

    service, runner = await start()
    assert said(await turn(runner, "after a restart")) == "3"
    session = await service.get_session(**KEY)
    assert (len(session.events), session.state) == (5, {"n": 1})
    await service.delete_session(**KEY)
    await service.create_session(**KEY)
    assert said(await turn(runner, "afresh")) == "1"
    await runner.close()


@on_asyncio
async def test_a_session_that_is_deleted_in_the_store_stays_deleted():
    async with counting(auto_create_session=True) as runner:
        await turn(runner, "hi")
        await runner.trioagent.delete_session("s", user="u")
        assert await runner.session_service.get_session(**KEY) is None


@on_asyncio
async def test_runners_that_share_a_service_share_its_sessions(tmp_path):
    async with counting(store=tmp_path / "runs.db") as first:
        for service in (InMemorySessionService(), first.session_service):
            await service.create_session(**KEY)
            answers = [said(await turn(counting(session_service=service), "hi")) for _ in "ab"]
            assert answers == ["1", "3"]


def test_a_service_with_a_database_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(TypeError, match=r"SqliteSessionService.*import_adk.*store="):
        counting(session_service=SqliteSessionService(str(tmp_path / "adk.db")))


@on_asyncio
async def test_bad_requests_store_nothing(tmp_path):
    async with counting(auto_create_session=True) as runner:
        await turn(runner, "hi", invocation_id="one")
        with pytest.raises(ValueError, match="support_cfc"):
            await turn(runner, "hi", run_config=RunConfig(support_cfc=True))
        with pytest.raises(ValueError, match="new_message, or the invocation_id"):
            await turn(runner)
        with pytest.raises(ValueError, match="no invocation 'two'"):
            await turn(runner, invocation_id="two")
        with pytest.raises(RunConflict, match="another session"):
            await anext(runner.run_async(user_id="v", session_id="s", invocation_id="one"))
        assert said(await turn(runner, "hi")) == "3"
    with pytest.raises(StoreError):
        await turn(counting(store=tmp_path), "hi")


@on_asyncio
async def test_run_config_is_honoured():
    async with counting(auto_create_session=True) as runner:
        events = await turn(runner, "hi", run_config=RunConfig(streaming_mode=StreamingMode.SSE))
        assert [bool(event.partial) for event in events] == [True, False]
        recent = RunConfig(get_session_config=GetSessionConfig(num_recent_events=1))
        assert said(await turn(runner, "hi", run_config=recent)) == "2"
        assert said(await turn(runner, "hi")) == "5"
    async with AdkRunner(agent=counter(Seen()), app_name="app", auto_create_session=True) as runner:
        with pytest.raises(LlmCallsLimitExceededError):
            await turn(runner, "hi", run_config=RunConfig(max_llm_calls=1))


@on_asyncio
async def test_sync_tools_run_on_the_loop():
    database = sqlite3.connect(":memory:")

    def look():
        return database.execute("select 7").fetchone()[0]

    agent = LlmAgent(name="root", model=Seen().model(root=[use("look"), "ok"]), tools=[look])
    async with AdkRunner(agent=agent, app_name="app", auto_create_session=True) as runner:
        events = await turn(runner, "hi")
    database.close()
    assert events[1].get_function_responses()[0].response == {"result": 7}


def test_one_runner_serves_many_loops_and_closes_its_plugins_once():
    closes = []

    class Plugin(BasePlugin):
        async def close(self):
            closes.append(True)

    agent = LlmAgent(name="root", model=Counting())
    app = App(name="app", root_agent=agent, plugins=[Plugin("plugin")])
    runner = AdkRunner(app=app, auto_create_session=True)

    def ask(session):
        return said(
            [*runner.run(user_id="u", session_id=session, new_message=types.UserContent("?"))]
        )

    async def from_a_loop():
        return said(await turn(runner, "hi")), ask("s")

    assert asyncio.run(from_a_loop()) == ("1", "3")
    assert said(asyncio.run(runner.run_debug("hi", **HERE, quiet=True))) == "5"
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, "abcd")) == ["1"] * 4
    assert not closes
    asyncio.run(runner.close())
    assert closes == [True]


def test_a_runner_that_is_dropped_leaves_no_thread(tmp_path):
    runner = counting(store=tmp_path / "runs.db", auto_create_session=True)
    asyncio.run(turn(runner, "hi"))
    [*_, thread] = [each for each in threading.enumerate() if each.name == "trio"]
    del runner
    for _ in range(50):  # Trio's thread lets go of its last task only after the caller has woken.
        gc.collect()
        thread.join(0.2)
        if not thread.is_alive():
            break
    assert not thread.is_alive()


@pytest.mark.parametrize("has_a_file", [False, True])
@on_asyncio
async def test_a_tool_uses_other_sessions_through_its_context(has_a_file, tmp_path):
    other = {**KEY, "session_id": "other"}

    async def note(tool_context):
        service = tool_context._invocation_context.session_service
        session = await service.get_session(**other)
        await service.append_event(session, Event(author="root", message="noted"))
        return session.state["n"]

    agent = LlmAgent(name="root", model=Seen().model(root=[use("note"), "ok"]), tools=[note])
    store = tmp_path / "runs.db" if has_a_file else None
    async with AdkRunner(agent=agent, app_name="app", store=store) as runner:
        await runner.session_service.create_session(**KEY)
        await runner.session_service.create_session(**other, state={"n": 4})
        events = await turn(runner, "hi")
        assert events[1].get_function_responses()[0].response == {"result": 4}
        assert said((await runner.session_service.get_session(**other)).events) == "noted"
        assert len((await runner.session_service.get_session(**KEY)).events) == 4


@on_asyncio
async def test_a_services_old_copy_of_a_shared_key_does_not_overwrite_the_stores(tmp_path):
    def add(tool_context):
        tool_context.state["user:n"] = tool_context.state.get("user:n", 0) + 1
        return tool_context.state["user:n"]

    def process():
        agent = LlmAgent(name="root", model=Seen().model(root=[use("add"), "ok"] * 4), tools=[add])
        runner = AdkRunner(
            agent=agent,
            app_name="app",
            session_service=(service := InMemorySessionService()),
            store=tmp_path / "runs.db",
        )
        services[runner] = service
        return runner

    services, counts = {}, []
    async with process() as one, process() as other:
        for runner, name in zip([one, one, other, one, other, one], "abcacd", strict=True):
            key = {"user_id": "u", "session_id": name}
            with contextlib.suppress(AlreadyExistsError):
                await services[runner].create_session(app_name="app", **key)
            events = [e async for e in runner.run_async(**key, new_message=types.UserContent("+"))]
            counts.append(events[1].get_function_responses()[0].response["result"])
    assert counts == [1, 2, 3, 4, 5, 6]


@on_asyncio
async def test_a_turn_in_a_tool_stays_in_a_session_that_is_also_used_outside_it():
    async def delegate():
        return said(await turn(inner, "in a tool"))

    agent = LlmAgent(name="top", model=Seen().model(top=[use("delegate"), "ok"]), tools=[delegate])
    async with (
        counting(auto_create_session=True) as inner,
        AdkRunner(agent=agent, app_name="outer", auto_create_session=True) as outer,
    ):
        await turn(inner, "before")
        await turn(outer, "go")
        assert said(await turn(inner, "after")) == "5"


@on_asyncio
async def test_a_new_message_under_the_id_of_a_finished_invocation_is_not_lost_in_silence():
    async with counting(auto_create_session=True) as runner:
        await turn(runner, "hi", invocation_id="one")
        assert await turn(runner, "hi", invocation_id="one") == []
        with pytest.raises(RunConflict, match="leave out invocation_id"):
            await turn(runner, "something else", invocation_id="one")


@pytest.mark.parametrize("name", ["agent", "session_service", "memory_service"])
def test_what_the_runner_was_made_with_cannot_be_replaced(name):
    with pytest.raises(AttributeError, match=f"{name} cannot be replaced"):
        setattr(counting(), name, object())


@on_asyncio
async def test_an_event_that_the_app_appends_while_its_service_is_copied_is_kept(tmp_path):
    service = InMemorySessionService()
    session = await service.create_session(**KEY)
    async with counting(session_service=service, store=tmp_path / "runs.db") as runner:
        await runner.session_service.get_session(**KEY)
        reading = asyncio.create_task(runner.session_service.get_session(**KEY))
        for _ in range(40):
            await service.append_event(session, Event(author="system"))
            await asyncio.wait([reading], timeout=0.001)
        await reading
        assert len((await runner.session_service.get_session(**KEY)).events) == 40
