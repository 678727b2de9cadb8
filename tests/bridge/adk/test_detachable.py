"""ADK's own runners, two deep in a bridged tool, under a `detachable` session service."""

import asyncio
import contextlib
import inspect
import logging
import os
import random
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import trio
from google import adk
from google.adk.apps import App, ResumabilityConfig
from google.adk.events import Event
from google.adk.models import BaseLlm, LlmResponse
from google.adk.sessions import BaseSessionService, InMemorySessionService
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai import types

from tests.bridge.adk.sqlite_service import sqlite_sessions
from tests.support.basics import finish, receipts, results, scripted
from trioagent import Abort, Detach, Handover, Runner, StopScope, cleanup
from trioagent.testing import call
from trioagent_bridge import asyncio_tool, call_asyncio, hold_asyncio, stream_asyncio
from trioagent_bridge.adk import detachable

pytestmark = pytest.mark.filterwarnings(r"ignore:\[EXPERIMENTAL\]")

ABORTED = "INVOCATION_ABORTED"
OPEN = {"outer": ["open"], "inner": ["open"]}
SEALED = {"outer": ["sealed"], "inner": ["sealed"]}
DONE = {"outer": ["found"], "inner": ["found"]}
GO = types.UserContent("go")

BufferedSessionService = getattr(adk.sessions, "BufferedSessionService", None)
buffers = pytest.mark.skipif(not BufferedSessionService, reason="ADK 2.14 has no buffered service")


class Relay(BaseLlm):
    """Calls the tool that it is named after, and repeats the result."""

    async def generate_content_async(self, llm_request, stream=False):
        await asyncio.sleep(0.001)
        if result := llm_request.contents[-1].parts[0].function_response:
            part = types.Part(text=result.response["result"])
        else:
            part = types.Part.from_function_call(name=self.model, args={})
        yield LlmResponse(content=types.ModelContent([part]))


class Layers:
    """A trioagent tool that runs the ADK agent `outer`, whose tool runs `inner`, which searches.

    `moments` maps a moment's name to an asyncio function, which is awaited there.
    """

    def __init__(self, path, service=None, *, closing=True, **options):
        self.path = path
        self.sessions = detachable(service or sqlite_sessions(path))
        self.moments = {}
        self.closing = closing
        self.agent = scripted(call("work"), "done", tools=[asyncio_tool(self.work, **options)])

    def hang_at(self, moment):
        """Stop there once, until cancelled. Returns a Trio event that is set on arrival."""
        arrived, token = trio.Event(), trio.lowlevel.current_trio_token()

        async def hang():
            del self.moments[moment]
            token.run_sync_soon(arrived.set)
            await asyncio.Event().wait()

        self.moments[moment] = hang
        return arrived

    async def at(self, moment):
        await self.moments.get(moment, lambda: asyncio.sleep(0.001))()

    def events(self, name, tool):
        agent = adk.Agent(name=name, model=Relay(model=tool.__name__), tools=[tool])
        resumable = ResumabilityConfig(is_resumable=True)
        app = App(name=name, root_agent=agent, resumability_config=resumable)
        runner = adk.Runner(app=app, session_service=self.sessions, auto_create_session=True)
        return runner.run_async(user_id="u", session_id="s", invocation_id=name, new_message=GO)

    async def ask(self, name, tool):
        if await self.answers(name):
            pass  # ADK would ask the model again.
        elif self.closing:
            async with contextlib.aclosing(self.events(name, tool)) as events:
                async for event in events:
                    await self.saw(name, event)
        else:
            async for event in self.events(name, tool):
                await self.saw(name, event)
        [answer] = await self.answers(name)
        return answer

    async def answers(self, name):
        session = await self.sessions.get_session(app_name=name, user_id="u", session_id="s")
        said = [e for e in session.events if e.author == name and e.content] if session else []
        return [event.content.parts[0].text for event in said if event.is_final_response()]

    async def saw(self, name, event):
        kind = "call" if event.get_function_calls() else "other"
        await self.at(f"{name} {'result' if event.get_function_responses() else kind}")

    async def search(self) -> str:
        await self.at("search")
        return "found"

    async def research(self) -> str:
        return await self.ask("inner", self.search)

    async def work(self) -> str:
        await self.at("start")
        try:
            return await self.ask("outer", self.research)
        finally:
            await self.at("end")

    def stored(self):
        """Read the file directly, so that nothing gets a turn to finish late."""
        if not self.path.exists():
            return []
        with contextlib.closing(sqlite3.connect(self.path)) as db:
            return [Event.model_validate_json(data) for (data,) in db.execute(STORED)]

    def calls(self):
        return fates(self.stored())


STORED = "SELECT event_data FROM events ORDER BY rowid"


def fates(events):
    """What became of each call, by invocation id."""
    answers, found = {}, {}
    for event in events:
        for response in event.get_function_responses():
            assert response.id not in answers, "a call was answered twice"
            sealed = event.error_code == ABORTED
            answers[response.id] = "sealed" if sealed else response.response["result"]
    for event in events:
        for made in event.get_function_calls():
            found.setdefault(event.invocation_id, []).append(answers.get(made.id, "open"))
    return found


@pytest.fixture(
    params=["trio-asyncio", pytest.param("thread", marks=pytest.mark.slow)]
    if sys.version_info < (3, 14)
    else ["thread"]
)
def loop_kind(request, monkeypatch):
    """As the common fixture, with only the default loop among the quick tests."""
    monkeypatch.setenv("TRIOAGENT_ASYNCIO_LOOP", request.param)


@pytest.fixture
def layers(tmp_path, loop_kind):
    return Layers(tmp_path / "adk.db")


@pytest.fixture(autouse=True)
def _nothing_is_logged_as_an_error(caplog):
    yield
    records = caplog.get_records("call")
    assert [r.getMessage() for r in records if r.levelno >= logging.ERROR] == []


async def stop_at(runner, layers, moment, reason):
    arrived = layers.hang_at(moment)
    async with runner.start("go") as run:
        await arrived.wait()
        run.stop(reason)
    return run.record


@pytest.mark.parametrize(
    "reason", [Detach(), pytest.param(Handover(), marks=pytest.mark.slow)], ids=repr
)
async def test_a_detach_leaves_both_layers_open_and_they_resume(layers, reason):
    async with Runner(layers.agent) as runner:
        record = await stop_at(runner, layers, "search", reason)
        assert layers.calls() == OPEN
        assert not any(event.error_code for event in layers.stored())
        await finish(runner, record.id)
        assert [result.value for result in await results(runner, record.id)] == ["found"]
    assert layers.calls() == DONE


@pytest.mark.parametrize(
    "closing", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["closed", "dropped"]
)
@pytest.mark.parametrize(
    ("moment", "expected"),
    [("search", SEALED), ("inner call", SEALED), ("outer call", {"outer": ["sealed"]})],
)
async def test_an_abort_seals_even_a_runner_parked_at_a_yield(layers, moment, expected, closing):
    layers.closing = closing
    async with Runner(layers.agent) as runner:
        record = await stop_at(runner, layers, moment, Abort())
        assert layers.calls() == expected
    assert receipts(record) == [("work", "cancelled")]


@pytest.mark.slow
async def test_our_seals_are_like_adks_own(tmp_path):
    seals = []
    for moment in ("search", "inner call"):
        layers = Layers(tmp_path / f"{moment}.db")
        async with Runner(layers.agent) as runner:
            await stop_at(runner, layers, moment, Abort())
        [seal] = [e for e in layers.stored() if e.error_code and e.author == "inner"]
        seal.content.parts[0].function_response.id = None
        seals.append(seal.model_dump(exclude={"id", "timestamp"}))
    assert seals[0] == seals[1]


@pytest.mark.slow
async def test_an_abort_between_calls_marks_the_invocation_once(layers):
    async with Runner(layers.agent) as runner:
        await stop_at(runner, layers, "outer result", Abort())
    await call_asyncio(lambda: layers.sessions.seal(app_name="outer", user_id="u", session_id="s"))
    assert layers.calls() == DONE
    assert [(e.author, e.content) for e in layers.stored() if e.error_code] == [("outer", None)]


@pytest.mark.slow
@pytest.mark.parametrize(("options", "expected"), [({}, OPEN), ({"plain_cancel": Abort}, SEALED)])
async def test_a_plain_cancel_means_what_the_runner_says(layers, options, expected):
    arrived = layers.hang_at("search")
    async with Runner(layers.agent, **options) as runner:
        with trio.CancelScope() as scope:
            async with runner.start("go") as run:
                await arrived.wait()
                scope.cancel()
                await run.wait()
        assert layers.calls() == expected


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["search", "inner call"])
def test_a_timeout_seals(tmp_path, loop_kind, moment):
    clock = trio.testing.MockClock(rate=1)

    async def main():
        layers = Layers(tmp_path / "adk.db", timeout=100)
        arrived = layers.hang_at(moment)
        async with Runner(layers.agent, lease=1000) as runner, runner.start("go") as run:
            await arrived.wait()
            clock.jump(100)
            assert (await run.wait()).status == "completed"
            assert [r.error_code for r in await results(runner, run.id)] == ["TOOL_TIMEOUT"]
            assert layers.calls() == SEALED

    trio.run(main, clock=clock)


async def test_an_abort_wins_after_both_runners_have_unwound_from_a_detach(layers):
    arrived, seen = layers.hang_at("search"), []
    async with Runner(layers.agent) as runner:
        async with runner.start("go") as run:

            async def abort():
                seen.append(layers.calls())
                run.stop(Abort())

            layers.moments["end"] = abort
            await arrived.wait()
            run.stop(Detach())
        assert (seen, layers.calls(), run.record.status) == ([OPEN], SEALED, "aborted")


@pytest.mark.slow
async def test_a_tool_that_returns_while_it_is_stopped_keeps_its_result(layers):
    async def stubborn() -> str:
        with contextlib.suppress(asyncio.CancelledError):
            await layers.work()
        return "so far"

    async with Runner(scripted(call("stubborn"), tools=[asyncio_tool(stubborn)])) as runner:
        record = await stop_at(runner, layers, "inner call", Abort())
        assert [result.value for result in await results(runner, record.id)] == ["so far"]
    assert layers.calls() == SEALED


@pytest.mark.slow
async def test_an_abort_of_a_detached_run_seals_only_through_a_handler(layers):
    async def seal():
        return [
            [made.name for made in await layers.sessions.seal(app_name=name, **where)]
            for name in ("outer", "inner", "none such")
        ]

    async def handler(state, ctx):
        sealed.append(layers.calls())
        sealed.extend([await call_asyncio(seal), await call_asyncio(seal)])

    sealed, where = [], {"user_id": "u", "session_id": "s"}
    async with Runner(layers.agent, on_abort=handler) as runner:
        record = await stop_at(runner, layers, "search", Detach())
        await runner.stop(record.id, Abort())
    assert sealed == [OPEN, *[[["research"], ["search"], []]] * 2]
    assert layers.calls() == SEALED


async def test_seal_touches_one_invocation():
    sessions, where = detachable(InMemorySessionService()), {"app_name": "a", "user_id": "u"}

    async def main():
        session = await sessions.create_session(**where, session_id="s")
        for name in ("first", "second", "third"):
            part = types.Part(function_call=types.FunctionCall(id=name, name="tool"))
            event = Event(invocation_id=name, author="a", content=types.ModelContent([part]))
            await sessions.append_event(session, event)
        await sessions.seal(**where, session_id="s")
        await sessions.seal(**where, session_id="s", invocation_id="first")
        return fates((await sessions.get_session(**where, session_id="s")).events)

    assert await call_asyncio(main) == {
        "first": ["sealed"],
        "second": ["open"],
        "third": ["sealed"],
    }


async def test_a_stop_waits_for_the_write_that_it_lands_in(tmp_path, loop_kind):
    class Slow(SqliteSessionService):
        async def append_event(self, session, event):
            if event.get_function_calls():
                run.stop(Detach())
                await asyncio.sleep(0.05)
            return await super().append_event(session, event)

    layers = Layers(tmp_path / "adk.db", Slow(str(tmp_path / "adk.db")))
    async with Runner(layers.agent) as runner, runner.start("go") as run:
        await run.wait()
        assert layers.calls() == {"outer": ["open"]}


@pytest.mark.slow
@buffers
async def test_a_buffered_seal_is_stored_when_the_run_ends(tmp_path, loop_kind):
    path = tmp_path / "adk.db"
    layers = Layers(path, BufferedSessionService(sqlite_sessions(path)))
    async with Runner(layers.agent) as runner:
        await stop_at(runner, layers, "outer call", Abort())
        assert layers.calls() == {"outer": ["sealed"]}


@pytest.mark.slow
@pytest.mark.parametrize(("reason", "expected"), [(Detach(), OPEN), (Abort(), SEALED)], ids=str)
async def test_a_streamed_runner_follows_a_stop_scope(layers, reason, expected):
    async def stop():
        scope.stop(reason)
        await asyncio.Event().wait()

    layers.moments["search"] = stop
    with StopScope() as scope:
        async with stream_asyncio(layers.events, "outer", layers.research) as events:
            async for _ in events:
                pass
    assert layers.calls() == expected


async def test_a_stream_that_is_parked_at_a_yield_is_sealed_before_its_block_ends(layers):
    async def unclosed():
        async for event in kept:
            yield event

    kept = layers.events("outer", layers.research)
    with StopScope() as scope:
        async with stream_asyncio(unclosed) as events:
            async for event in events:
                if event.get_function_calls():
                    scope.stop(Abort())
    assert layers.calls() == {"outer": ["sealed"]}


async def test_a_held_runner_is_sealed_before_its_block_ends(layers):
    @contextlib.asynccontextmanager
    async def parked():
        while not (await anext(kept)).get_function_calls():
            pass
        yield

    kept = layers.events("outer", layers.research)
    with StopScope() as scope:
        async with hold_asyncio(parked):
            scope.stop(Abort())
    assert layers.calls() == {"outer": ["sealed"]}


async def test_a_stop_that_lands_after_the_function_does_not_cut_the_sealing(tmp_path, loop_kind):
    class Slow(SqliteSessionService):
        async def append_event(self, session, event):
            if event.error_code == ABORTED:
                outer.stop(Abort())
                await asyncio.sleep(0.05)
            return await super().append_event(session, event)

        async def append_events(self, session, events):
            return [await self.append_event(session, event) for event in events]

    async def leave_parked():
        while not (await anext(kept)).get_function_calls():
            pass
        return "left"

    layers = Layers(tmp_path / "adk.db", Slow(str(tmp_path / "adk.db")))
    kept = layers.events("outer", layers.research)
    with StopScope() as stopped, cleanup(60), StopScope() as outer:
        stopped.stop(Abort())
        found = await call_asyncio(leave_parked)
    assert outer.reason is not None
    assert (found, layers.calls()) == ("left", {"outer": ["sealed"]})


async def cancel_in_search(layers):
    async def cancel():
        task.cancel()
        await asyncio.Event().wait()

    layers.moments["search"] = cancel
    task = asyncio.create_task(layers.work())
    await asyncio.wait([task])
    assert task.cancelled()


@pytest.mark.slow
def test_under_plain_asyncio_a_cancel_seals_as_ever(tmp_path):
    layers = Layers(tmp_path / "adk.db")
    asyncio.run(cancel_in_search(layers))
    assert layers.calls() == SEALED


@pytest.mark.slow
async def test_a_cancel_that_is_no_stop_seals_as_ever(layers):
    await call_asyncio(cancel_in_search, layers)
    assert layers.calls() == SEALED


def test_no_method_is_left_to_adks_defaults():
    wrapper = type(detachable(InMemorySessionService()))
    methods = dict(inspect.getmembers(BaseSessionService, inspect.isfunction))
    assert {name for name in methods if not name.startswith("_")} <= vars(wrapper).keys()


@pytest.mark.parametrize("run", [lambda f: asyncio.run(f()), lambda f: trio.run(call_asyncio, f)])
@pytest.mark.parametrize("buffered", [False, pytest.param(True, marks=buffers)])
def test_the_whole_interface_is_passed_on(tmp_path, run, buffered):
    plain, user = sqlite_sessions(tmp_path / "adk.db"), {"app_name": "a", "user_id": "u"}
    where = {**user, "session_id": "s"}
    service = BufferedSessionService(plain) if buffered else plain

    async def main():
        async with contextlib.AsyncExitStack() as stack:
            sessions = detachable(service)
            if buffered:
                assert await stack.enter_async_context(sessions) is sessions
                assert sessions.aclose == service.aclose
            else:
                assert sessions.close == service.close
            assert detachable(sessions) is sessions
            session = await sessions.create_session(**where, state={"user:k": 1})
            events = [Event(invocation_id="i", author=name) for name in "abc"]
            assert await sessions.append_events(session, events[:2]) == events[:2]
            await sessions.flush_session(**where)
            assert len((await plain.get_session(**where)).events) == 2
            assert await sessions.append_event(session=session, event=events[2]) == events[2]
            await sessions.flush()
            assert len((await plain.get_session(**where)).events) == 3
            last = await sessions.get_session(**where, config=GetSessionConfig(num_recent_events=1))
            assert [event.author for event in last.events] == ["c"]
            assert await sessions.get_user_state(**user) == {"k": 1}
            assert [s.id for s in (await sessions.list_sessions(app_name="a")).sessions] == ["s"]
            await sessions.delete_session(**where)
            assert await plain.get_session(**where) is None

    run(main)


def test_what_is_no_session_service_is_refused():
    with pytest.raises(TypeError, match=r"takes an ADK session service.*not a str"):
        detachable("adk.db")


async def stop_at_random(runner, layers, delay, reason):
    started, token = trio.Event(), trio.lowlevel.current_trio_token()

    async def start():
        token.run_sync_soon(started.set)

    layers.moments["start"] = start
    async with runner.start("go") as run:
        await started.wait()
        began = trio.current_time()
        with trio.move_on_after(delay):
            await run.wait()
        run.stop(reason)
    return run.record, trio.current_time() - began


@pytest.mark.long
@pytest.mark.parametrize("reason", [Abort(), Detach()], ids=repr)
async def test_stops_at_random_moments(tmp_path, loop_kind, reason):
    chance, seen, span = random.Random(5), [], 60
    for number in range(-3, 60):
        layers = Layers(tmp_path / f"{number}.db", closing=number % 2)
        await call_asyncio(lambda sessions=layers.sessions: sessions.list_sessions(app_name="a"))
        async with Runner(layers.agent) as runner:
            if number < 0:
                span = min(span, (await stop_at_random(runner, layers, 60, reason))[1])
                continue
            record, _ = await stop_at_random(runner, layers, chance.uniform(0, span), reason)
            seen.append(calls := layers.calls())
            assert "pending" not in dict(receipts(record)).values()
            if reason == Abort():
                assert ["open"] not in calls.values()
            else:
                assert not any(event.error_code for event in layers.stored())
                await finish(runner, record.id)
                assert [result.value for result in await results(runner, record.id)] == ["found"]
                assert layers.calls() == DONE
    assert len({str(calls) for calls in seen}) >= 3


@pytest.mark.slow
async def test_a_second_process_resumes_both_invocations(layers, tmp_path):
    async with Runner(layers.agent, store=tmp_path / "runs.db") as runner:
        record = await stop_at(runner, layers, "search", Detach())
        before = layers.stored()
        assert fates(before) == OPEN
        await trio.run_process([sys.executable, __file__, tmp_path, record.id])
        assert [result.value for result in await results(runner, record.id)] == ["found"]
    assert layers.stored()[: len(before)] == before
    assert layers.calls() == DONE


async def second_process(folder, run_id):
    async with Runner(Layers(folder / "adk.db").agent, store=folder / "runs.db") as runner:
        await finish(runner, run_id)


@pytest.mark.slow
def test_the_example(tmp_path):
    example = Path(__file__).parents[3] / "examples" / "adk_nested.py"
    printed = subprocess.check_output(
        [sys.executable, example],
        cwd=tmp_path,
        # ADK leaves open the connection with which it checks the schema of a file that exists.
        env={**os.environ, "PYTHONWARNINGS": "error,ignore:unclosed database"},
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert printed.splitlines() == [
        "first process: detached",
        "second process: completed, three papers, found at attempt 2",
    ]


if __name__ == "__main__":
    trio.run(second_process, Path(sys.argv[1]), sys.argv[2])
