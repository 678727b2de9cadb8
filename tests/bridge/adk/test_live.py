"""`AdkRunner.run_live`, on a live connection whose part each test plays."""

import asyncio
import base64
import contextlib
import itertools
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
from google.adk import Agent, Event, Workflow
from google.adk.agents import LiveRequestQueue, RunConfig, SequentialAgent
from google.adk.agents.live_request_queue import LiveRequest
from google.adk.agents.run_config import ToolThreadPoolConfig
from google.adk.artifacts import InMemoryArtifactService
from google.adk.runners import InMemoryRunner
from google.adk.tools import AgentTool, FunctionTool, LongRunningFunctionTool, ToolContext
from google.genai import types

from tests.bridge.adk.live_kit import AUDIO, SOUND, Client, LiveModel, gist, on_asyncio
from tests.bridge.adk.twins import Seen, use
from trioagent import (
    Abort,
    Detach,
    Hooks,
    ModelMessage,
    Note,
    OverBudget,
    Refused,
    RunOver,
    ToolResult,
    UserMessage,
    current_stop_reason,
)
from trioagent_bridge.adk import AdkRunner

pytestmark = pytest.mark.filterwarnings(r"ignore:\[EXPERIMENTAL\]")

OUTCOMES = "_adk_long_running_tool_cancellations"
RUNNING = {"status": "The function is running asynchronously and the results are pending."}
MAY_HAVE = "The tool had started, so the call may have taken effect."


class Desk:
    """An app whose tools note how they have ended, and the runner for it."""

    def __init__(self, *more_tools, sub_agents=(), agent=None, **options):
        self.model, self.ends, self.paid = LiveModel(), {}, []
        self.is_holding, self.may_unwind = asyncio.Event(), asyncio.Event()
        self.may_unwind.set()
        tools = [self.pay, self.hold, self.watch, self.stop_streaming, *more_tools]
        self.agent = Agent(
            name="desk", model=self.model, tools=tools, sub_agents=list(sub_agents), **agent or {}
        )
        self.runner = AdkRunner(
            agent=self.agent, app_name="app", auto_create_session=True, **options
        )

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc):
        self.may_unwind.set()
        await self.runner.close()

    async def pay(self, amount: int, tool_context: ToolContext):
        self.paid.append(amount)
        tool_context.state["paid"] = amount
        return {"paid": amount}

    async def hold(self):
        try:
            self.is_holding.set()
            await asyncio.Event().wait()
        finally:
            self.ends["hold"] = current_stop_reason()

    async def watch(self):
        try:
            yield "price 1"
            await asyncio.Event().wait()
        finally:
            await self.may_unwind.wait()
            self.ends["watch"] = current_stop_reason()

    def stop_streaming(self, function_name: str):
        raise AssertionError("ADK never enters this")

    async def connect(self, **options):
        client = Client(self.runner, **options)
        return client, await self.model.line()

    async def watching(self, **options):
        client, line = await self.connect(**options)
        line.call("watch")
        assert [await line.response(), await line.response()] == [RUNNING, {"result": "price 1"}]
        return client, line

    async def session(self):
        sessions = self.runner.session_service
        return await sessions.get_session(app_name="app", user_id="u", session_id="s")

    async def stored(self, run):
        return [event async for event in self.runner.trioagent.events(run.id, follow=False)]

    async def next_history(self, model=None):
        client = Client(self.runner)
        line = await (model or self.model).line()
        line.speak("again")
        await client.turn()
        assert (await client.hang_up()).status == "completed"
        return gist(line.history)


def receipts(run):
    return {receipt.call_id: receipt.status for receipt in run.receipts}


def usage(read, written):
    return types.GenerateContentResponseUsageMetadata(
        prompt_token_count=read, candidates_token_count=written
    )


async def converse(client, line):
    client.queue.send_content(types.UserContent("hello"))
    client.queue.send_realtime(AUDIO)
    assert [gist([await line.sent.get()]), await line.sent.get()] == [["hello"], AUDIO]
    line.hear("pay five")
    line.call("pay", amount=5)
    assert await line.response() == {"paid": 5}
    line.speak("It is |paid.")
    await client.turn()
    client.queue.close()
    await client.task


@on_asyncio
async def test_the_caller_and_the_session_get_what_they_do_under_adk():
    def plain(events):
        hidden = {"id", "timestamp", "invocation_id"}
        return [event.model_dump(exclude=hidden, exclude_none=True) for event in events]

    async with Desk() as desk:
        theirs = InMemoryRunner(desk.agent, app_name="app")
        await theirs.session_service.create_session(app_name="app", user_id="u", session_id="s")
        seen = []
        for runner in (theirs, desk.runner):
            await converse(client := Client(runner), line := await desk.model.line())
            assert line.history == []
            sessions = runner.session_service
            session = await sessions.get_session(app_name="app", user_id="u", session_id="s")
            seen.append((plain(client.events), plain(session.events), session.state))
        assert seen[1] == seen[0]
        assert any(event.content and event.content.parts[0].inline_data for event in client.events)


@on_asyncio
async def test_transcripts_calls_and_results_are_stored_for_readers_and_the_next_session():
    async with Desk() as desk:
        await converse(client := Client(desk.runner), await desk.model.line())
        run = await client.record()
        assert (run.status, run.text, receipts(run)) == (
            "completed",
            "It is paid.",
            {"pay": "completed"},
        )
        messages = [e for e in await desk.stored(run) if isinstance(e, UserMessage | ModelMessage)]
        assert [(type(each), each.author, each.text) for each in messages[1:] if each.text] == [
            (UserMessage, "user", "hello"),
            (UserMessage, "user", "pay five"),
            (ModelMessage, "desk", "It is paid."),
        ]
        assert await desk.next_history() == ["hello", "pay five", "pay", {"paid": 5}, "It is paid."]


@pytest.mark.parametrize("in_a_graph", [False, True])
@on_asyncio
async def test_no_audio_or_video_is_stored(tmp_path, in_a_graph):
    film = types.Blob(mime_type="video/mp4", data=SOUND)

    def play():
        return {"clip": types.Part(inline_data=AUDIO), "title": "a clip"}

    async def record():
        yield Event(content=types.ModelContent([types.Part(inline_data=AUDIO)]))
        yield {"take": film}

    model, artifacts = LiveModel(), InMemoryArtifactService()
    agent = Agent(
        name="desk", model=model, tools=[play, record], mode="task" if in_a_graph else None
    )
    root = (
        {"node": Workflow(name="graph", edges=[("START", agent)])}
        if in_a_graph
        else {"agent": agent}
    )
    runner = AdkRunner(
        **root,
        app_name="app",
        auto_create_session=True,
        store=tmp_path / "runs.db",
        artifact_service=artifacts,
    )
    async with runner:
        client = Client(runner, run_config=RunConfig(save_live_blob=True))
        line = await model.line()
        client.queue.send_realtime(AUDIO)
        client.queue.send_content(types.UserContent(["look", types.Part(inline_data=film)]))
        line.call("play")
        await line.response()
        line.call("record")
        await line.response()
        await line.response()
        line.speak("Done.")
        await client.turn()
        run = await client.hang_up()
        assert receipts(run) == {"play": "completed", "record": "completed"}
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("runs.db*") if path.is_file())
    assert all(text in stored for text in (b"look", b"a clip", b"Done."))
    assert not any(f(SOUND) in stored for f in (bytes, base64.b64encode, base64.urlsafe_b64encode))
    assert await artifacts.list_artifact_keys(app_name="app", user_id="u", session_id="s")


@pytest.mark.parametrize("reason", [Detach("deploy"), Abort("the user left")])
@on_asyncio
async def test_a_stop_closes_the_connection_and_reaches_the_tools(reason):
    async with Desk() as desk:
        client, line = await desk.watching()
        line.call("pay", amount=5)
        await line.response()
        line.speak("Watching.")
        await client.turn()
        line.call("hold")
        await desk.is_holding.wait()
        assert receipts(await client.record()) == {
            "watch": "running",
            "pay": "completed",
            "hold": "running",
        }
        run = await client.stop(reason)
        assert line.is_closed
        assert desk.ends == {"watch": reason, "hold": reason}
        assert run.status == ("aborted" if isinstance(reason, Abort) else "detached")
        assert receipts(run) == {"watch": "cancelled", "pay": "completed", "hold": "cancelled"}

        watch, watched, *middle, hold, held = await desk.next_history()
        assert [watch, *middle, hold] == ["watch", "pay", {"paid": 5}, "Watching.", "hold"]
        assert MAY_HAVE in watched["error"]
        assert MAY_HAVE in held["error"]
        assert desk.paid == [5]
        ended = await client.record()
        assert ended.status == ("aborted" if isinstance(reason, Abort) else "completed")


@on_asyncio
async def test_what_was_said_after_a_call_that_was_cut_off_stays_in_the_history():
    async with Desk() as desk:
        client, line = await desk.watching()
        line.speak("Watching.")
        await client.turn()
        await client.stop(Abort())
        assert (await desk.next_history())[2:] == ["Watching."]


@on_asyncio
async def test_a_stream_that_outlasts_the_grace_is_pending():
    async with Desk(grace=0.05) as desk:
        client, _ = await desk.watching()
        desk.may_unwind.clear()
        assert receipts(await client.stop(Abort())) == {"watch": "pending"}


@pytest.mark.parametrize("how", ["recover", "invocation_id", "message"])
@on_asyncio
async def test_a_run_that_is_taken_up_with_no_client_ends_and_connects_to_nothing(how):
    async with Desk() as desk:
        client, _ = await desk.watching()
        if how == "recover":
            other = AdkRunner(
                agent=desk.agent, app_name="app", session_service=desk.runner.session_service
            )
            await desk.runner.trioagent.drain()
            with pytest.raises(RunOver):
                await client.task
            await desk.runner.close()
            desk.runner = client.runner = other
            assert len(await other.trioagent.recover()) == 1
        else:
            run = await client.stop(Detach())
            request = (
                {"invocation_id": run.id}
                if how == "invocation_id"
                else {"new_message": types.UserContent("hi")}
            )
            async for _ in desk.runner.run_async(user_id="u", session_id="s", **request):
                pass
        assert desk.model.is_unused == (how != "message")
        run = await client.record()
        assert (run.status, receipts(run)) == ("completed", {"watch": "cancelled"})


KILLED = """
import asyncio, os, sys
from tests.bridge.adk.test_live import Desk

async def main():
    desk = Desk(store=sys.argv[1])
    client, line = await desk.watching()
    line.call("pay", amount=5)
    await line.response()
    line.call("hold")
    await desk.is_holding.wait()
    os.kill(os.getpid(), 9)

asyncio.run(main())
"""


@pytest.mark.slow
@on_asyncio
async def test_a_session_goes_on_after_a_kill(tmp_path):
    command = [sys.executable, "-c", KILLED, tmp_path / "runs.db"]
    killed = await asyncio.to_thread(subprocess.run, command, cwd=Path(__file__).parents[3])
    assert killed.returncode == -9
    async with Desk(store=tmp_path / "runs.db") as desk:
        watch, watched, pay, paid, hold, held = await desk.next_history()
        assert (watch, pay, paid, hold) == ("watch", "pay", {"paid": 5}, "hold")
        assert MAY_HAVE in watched["error"]
        assert MAY_HAVE in held["error"]
        assert (desk.paid, (await desk.session()).state) == ([], {"paid": 5})


@pytest.mark.parametrize("status", ["cancelled", "pending", "not_found"])
@on_asyncio
async def test_the_outcome_of_stop_streaming_is_stored_with_its_result(status):
    async with Desk(max_parallel_calls=1) as desk:
        client, line = await desk.watching()
        name = "other" if status == "not_found" else "watch"
        if status == "pending":
            desk.may_unwind.clear()
        line.call("stop_streaming", function_name=name)
        assert await line.response() == {"status": status}
        told = await client.until(lambda event: OUTCOMES in event.actions.state_delta)
        assert told.actions.state_delta == {OUTCOMES: {name: status}}

        stored = await desk.stored(run := await client.record())
        (result,) = [e for e in stored if isinstance(e, ToolResult) and e.name == "stop_streaming"]
        note = stored[stored.index(result) + 1]
        assert isinstance(note, Note)
        # The events of one transaction have one time.
        assert (note.timestamp, note.state_delta) == (result.timestamp, {OUTCOMES: {name: status}})
        assert receipts(run)["watch"] == ("cancelled" if status == "cancelled" else "running")

        desk.may_unwind.set()
        assert receipts(await client.hang_up())["watch"] == "cancelled"
        assert isinstance(desk.ends["watch"], Abort)
        final = "cancelled" if status == "pending" else status
        assert (await desk.session()).state == {OUTCOMES: {name: final}}


@on_asyncio
async def test_stop_streaming_stops_every_call_of_the_tool_and_keeps_other_outcomes():
    async with Desk() as desk:
        client, line = await desk.watching()
        line.call("watch", "second")
        assert [await line.response(), await line.response()] == [RUNNING, {"result": "price 1"}]
        line.call("stop_streaming", "a", function_name="watch")
        line.call("stop_streaming", "b", function_name="other")
        await line.response()
        await line.response()
        run = await client.record()
        assert (receipts(run)["watch"], receipts(run)["second"]) == ("cancelled", "cancelled")
        await client.stop(Detach())
        outcomes = (await desk.session()).state[OUTCOMES]
        assert outcomes == {"watch": "cancelled", "other": "not_found"}


@on_asyncio
async def test_a_stream_reads_its_input_speaks_to_the_caller_and_ends_by_itself():
    async def listen(input_stream: LiveRequestQueue, tool_context: ToolContext):
        yield Event(message="listening")
        while (request := await input_stream.get()).blob is None:
            pass
        tool_context.state["heard"] = len(request.blob.data)
        yield request.blob.mime_type

    async with Desk(listen) as desk:
        client, line = await desk.connect()
        line.call("listen")
        assert await line.response() == RUNNING
        await client.until(lambda event: event.content.parts[0].text == "listening")
        client.queue.send_realtime(AUDIO)
        assert await line.response() == {"result": AUDIO.mime_type}
        async for event in desk.runner.trioagent.events((await client.record()).id):
            if isinstance(event, ToolResult):
                break
        assert event.value == {"status": "finished", "last": AUDIO.mime_type}
        assert receipts(await client.stop(Detach())) == {"listen": "completed"}
        assert (await desk.session()).state == {"heard": len(SOUND)}


@on_asyncio
async def test_a_stream_that_fails_tells_the_model_and_the_session_goes_on():
    async def break_down():
        yield 1
        raise OSError("an inner detail")

    async with Desk(break_down) as desk:
        client, line = await desk.connect()
        line.call("break_down")
        responses = [await line.response() for _ in range(3)]
        assert responses[:2] == [RUNNING, {"result": 1}]
        assert "inner detail" not in responses[2]["error"]
        run = await client.hang_up()
        assert (run.status, receipts(run)) == ("completed", {"break_down": "completed"})


@pytest.mark.parametrize("pool", [None, ToolThreadPoolConfig()])
@on_asyncio
async def test_sys_exit_in_a_tool_is_an_error_that_a_callback_can_handle(pool):
    def leave():
        sys.exit("no config")

    def recover(error, **_):
        return {"error": str(error)}

    async with Desk(leave, agent={"on_tool_error_callback": recover}) as desk:
        client, line = await desk.connect(run_config=RunConfig(tool_thread_pool_config=pool))
        line.call("leave")
        assert await line.response() == {"error": "it called sys.exit('no config')"}
        assert (await client.hang_up()).status == "completed"


@on_asyncio
async def test_the_model_talks_on_while_a_non_blocking_tool_runs():
    may_end = asyncio.Event()

    async def slow():
        await may_end.wait()
        return "late"

    tool = FunctionTool(slow)
    tool.response_scheduling = types.FunctionResponseScheduling.WHEN_IDLE
    async with Desk(tool) as desk:
        client, line = await desk.connect()
        line.call("slow")
        line.speak("Meanwhile.")
        await client.turn()
        may_end.set()
        response = (await line.sent.get()).parts[0].function_response
        assert (response.response, response.scheduling) == ({"result": "late"}, "WHEN_IDLE")
        assert receipts(await client.hang_up()) == {"slow": "completed"}


@on_asyncio
async def test_the_runners_hooks_and_adks_callbacks_are_around_each_call():
    seen = []

    async def before_tool(ctx, call):
        if call.name == "watch":
            raise Refused("no watching")
        if call.name == "hold":
            await ctx.ask("may it?")

    async def after_tool(ctx, call, value):
        return {"paid": "hidden"}

    def after_callback(tool, args, tool_context, tool_response):
        seen.append(tool_response)

    hooks = [Hooks(before_tool=before_tool, after_tool=after_tool)]
    async with Desk(hooks=hooks, agent={"after_tool_callback": after_callback}) as desk:
        client, line = await desk.connect()
        line.call("watch")
        assert await line.response() == {"error": "no watching"}
        line.call("pay", amount=5)
        assert await line.response() == {"paid": "hidden"}
        line.call("hold")
        assert "waits" in (await line.response())["error"]
        run = await client.hang_up()
        assert (run.status, seen, desk.ends) == ("completed", [{"paid": 5}], {})


@on_asyncio
async def test_a_call_that_needs_a_yes_is_not_made_and_a_long_running_one_is_left_to_the_client():
    def wipe():
        raise AssertionError("nobody has confirmed it")

    def order():
        return None

    tools = FunctionTool(wipe, require_confirmation=True), LongRunningFunctionTool(order)
    async with Desk(*tools) as desk:
        client, line = await desk.connect()
        line.call("order")
        line.call("wipe")
        assert "confirmation" in (await line.response())["error"]
        run = await client.hang_up()
        attempts = {each.tool: each.attempts for each in run.receipts}  # The two calls race.
        assert (run.status, attempts) == ("completed", {"order": 1, "wipe": 0})
        events = (await desk.session()).events
        assert [each.name for event in events for each in event.get_function_responses()] == [
            "wipe"
        ]


@on_asyncio
async def test_a_stop_waits_for_a_tool_in_adks_thread_pool():
    entered, may_end = threading.Event(), threading.Event()

    def block():
        entered.set()
        may_end.wait()
        return "done"

    async with Desk(block) as desk:
        config = RunConfig(tool_thread_pool_config=ToolThreadPoolConfig())
        client, line = await desk.connect(run_config=config)
        line.call("block")
        await asyncio.to_thread(entered.wait)
        stopping = asyncio.create_task(client.stop(Detach()))
        while not line.is_closed:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        may_end.set()
        assert receipts(await stopping) == {"block": "completed"}
        assert await desk.next_history() == ["block", {"result": "done"}]


@on_asyncio
async def test_a_transfer_stops_the_streams_and_the_next_session_is_with_the_new_agent():
    other = LiveModel()
    async with Desk(sub_agents=[Agent(name="billing", model=other)]) as desk:
        client, line = await desk.watching()
        line.call("transfer_to_agent", agent_name="billing")
        second = await other.line()
        assert line.is_closed
        assert isinstance(desk.ends["watch"], Abort)
        second.speak("Billing here.")
        await client.turn()
        run = await client.hang_up()
        assert receipts(run) == {"watch": "cancelled", "transfer_to_agent": "completed"}
        assert (await desk.next_history(other))[-1] == "Billing here."


@pytest.mark.filterwarnings("ignore:The `plugins` argument is deprecated")
@on_asyncio
async def test_an_agent_as_a_tool_answers_and_its_request_meets_the_hooks():
    asked = []

    async def before_model(ctx, request):
        asked.append(request.agent)

    helper = AgentTool(Agent(name="helper", model=LiveModel()))
    async with Desk(helper, hooks=[Hooks(before_model=before_model)]) as desk:
        client, line = await desk.connect()
        line.call("helper", request="help")
        assert await line.response() == {"result": "in writing"}
        assert (receipts(await client.hang_up()), asked) == ({"helper": "completed"}, ["helper"])


@pytest.mark.filterwarnings("ignore:The `plugins` argument is deprecated")
@on_asyncio
async def test_no_audio_of_an_agent_as_a_tool_is_stored(tmp_path):
    def play():
        return {"clip": types.Part(inline_data=AUDIO), "title": "a clip"}

    seen = Seen()
    model = seen.model(helper=[use("play"), [types.Part(inline_data=AUDIO), "Played."]])
    helper = AgentTool(Agent(name="helper", model=model, tools=[play]))
    async with Desk(helper, store=tmp_path / "runs.db") as desk:
        client, line = await desk.connect()
        line.call("helper", request="help")
        assert await line.response() == {"result": "Played."}
        await client.hang_up()
    assert base64.urlsafe_b64encode(SOUND).decode() in str(seen.requests["helper"][-1])
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("runs.db*") if path.is_file())
    assert b"a clip" in stored
    assert not any(f(SOUND) in stored for f in (bytes, base64.b64encode, base64.urlsafe_b64encode))


@pytest.mark.parametrize("budget", [{"max_tokens": 20}, {"max_seconds": 2}])
@on_asyncio
async def test_usage_is_counted_and_a_budget_stops_the_session(budget):
    async with Desk(**budget) as desk:
        client, line = await desk.watching()
        line.give(usage_metadata=usage(7, 3), model_version="text-01")
        line.give(
            content=types.ModelContent([types.Part(inline_data=AUDIO)]),
            usage_metadata=usage(8, 4),
            model_version="audio-01",
        )
        with contextlib.suppress(RunOver):
            await client.task
        run = await client.record()
        assert (run.usage.input_tokens, run.usage.output_tokens) == (15, 7)
        notes = [each for each in await desk.stored(run) if isinstance(each, Note) and each.usage]
        assert [each.model for each in notes] == ["text-01", "audio-01"]
        assert isinstance(run.reason, OverBudget)
        assert (line.is_closed, desk.ends) == (True, {"watch": run.reason})
        assert (await desk.next_history())[0] == "watch"


@on_asyncio
async def test_leaving_the_loop_hangs_up():
    async with Desk() as desk:
        queue = LiveRequestQueue()
        queue.send(LiveRequest(state_delta={"room": 7}))
        events = desk.runner.run_live(user_id="u", session_id="s", live_request_queue=queue)

        async def play():
            (line := await desk.model.line()).call("watch")
            await line.response()
            await line.response()
            line.speak("Bye.")
            return line

        playing = asyncio.create_task(play())
        async with contextlib.aclosing(events):
            async for event in events:
                if event.turn_complete:
                    break
        run = await desk.runner.trioagent.get(event.invocation_id)
        assert (run.status, receipts(run)) == ("completed", {"watch": "cancelled"})
        assert (await playing).is_closed
        assert (await desk.session()).state == {"room": 7}


@on_asyncio
async def test_a_broken_connection_fails_the_run_and_its_key_is_not_stored(monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", "a-dummy-key-0123456789")
    async with Desk() as desk:
        client, line = await desk.watching()
        line.fail(OSError("reset, with a-dummy-key-0123456789"))
        with pytest.raises(OSError, match="reset"):
            await client.task
        run = await client.record()
        assert (run.status, receipts(run)) == ("failed", {"watch": "cancelled"})
        assert "reset, with ***" in run.error
        assert (await desk.next_history())[0] == "watch"


@on_asyncio
async def test_bad_arguments_are_refused():
    async with Desk() as desk:
        with pytest.raises(ValueError, match="user_id and a session_id"):
            await anext(desk.runner.run_live(live_request_queue=LiveRequestQueue()))
        with pytest.raises(ValueError, match="live_request_queue"):
            await anext(desk.runner.run_live(user_id="u", session_id="s", live_request_queue=None))


@on_asyncio
async def test_live_agents_in_sequence_take_turns():
    first, second = LiveModel(), LiveModel()
    steps = [Agent(name="first", model=first), Agent(name="second", model=second)]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        agent = SequentialAgent(name="both", sub_agents=steps)
    async with AdkRunner(agent=agent, app_name="app", auto_create_session=True) as runner:
        client = Client(runner)
        (await first.line()).call("task_completed")
        (await second.line()).speak("Second here.")
        await client.turn()
        run = await client.hang_up()
        assert (run.text, receipts(run)) == ("Second here.", {"task_completed": "completed"})


@pytest.mark.slow
@pytest.mark.parametrize("reason", [Detach(), Abort()])
@on_asyncio
async def test_a_stop_after_any_stored_event_leaves_a_true_history(reason):
    for seq in itertools.count(3):
        async with Desk() as desk:
            client, line = await desk.connect()
            line.hear("go")
            run_id = (await client.until(lambda event: True)).invocation_id
            line.call("watch")
            line.call("pay", amount=5)
            line.call("stop_streaming", function_name="watch")
            line.call("hold")
            async for event in desk.runner.trioagent.events(run_id):
                is_the_last = isinstance(event, ModelMessage) and event.calls[0].id == "hold"
                if is_the_last or (event.seq or 0) >= seq:
                    break
            run = await client.stop(reason)
            assert line.is_closed
            assert not {"running", "pending"} & set(receipts(run).values())

            history = await desk.next_history()
            results = dict(zip(history[1::2], history[2::2], strict=True))
            assert receipts(run).keys() <= results.keys()
            assert RUNNING not in results.values()
            assert desk.paid == ([5] if results.get("pay") == {"paid": 5} else [])
            outcomes = (await desk.session()).state.get(OUTCOMES, {})
            assert outcomes.get("watch") == results.get("stop_streaming", {}).get("status")
        if is_the_last:
            break


@on_asyncio
async def test_a_second_client_waits_for_the_first_and_ends_what_that_leaves():
    async with Desk() as desk:
        first, line = await desk.watching()
        second = asyncio.create_task(desk.next_history())
        line.speak("Still here.")
        await first.turn()
        assert desk.model.is_unused
        await first.stop(Detach())
        assert (await second)[-1] == "Still here."
        assert (await first.record()).status == "completed"
