"""What ADK's code reads back from its session: events, stored state, tasks and caches."""

import copy
import json
import sys
from pathlib import Path

import pytest
import trio
from google.adk.agents import LlmAgent, ParallelAgent, SequentialAgent
from google.adk.agents.context_cache_config import ContextCacheConfig
from google.adk.apps import App
from google.adk.models import LlmResponse
from google.adk.tools import FunctionTool, ToolContext
from google.genai import types

from tests.bridge.adk import provider_servers
from tests.bridge.adk.twins import ADKS_WARNINGS, Seen, same, use
from tests.support.servers.openai_chat import Reply, serve, whole
from trioagent import Runner
from trioagent_bridge.adk import from_adk

pytestmark = [*ADKS_WARNINGS, provider_servers.THEIR_WARNINGS]


async def test_sources_and_state_changes_are_in_the_sessions_events():
    web = types.GroundingChunk(web=types.GroundingChunkWeb(uri="https://a.example", title="A"))
    support = types.GroundingSupport(segment={"text": "Tea."}, grounding_chunk_indices=[0])
    sources = types.GroundingMetadata(grounding_chunks=[web], grounding_supports=[support])

    def make(seen):
        def collect(callback_context):
            events = callback_context.session.events
            seen.log.append([e.grounding_metadata for e in events if e.grounding_metadata])

        def note(tool_context: ToolContext):
            tool_context.state["noted"] = True
            events = tool_context.session.events
            seen.log.append([e.actions.state_delta for e in events if e.actions.state_delta])
            collect(tool_context)

        found = LlmResponse(content=types.ModelContent("Tea."), grounding_metadata=sources)
        model = seen.model(search=[found, "Jam."], write=[use("note"), "Done."] * 2)
        search = LlmAgent(name="search", model=model, output_key="a", after_agent_callback=collect)
        write = LlmAgent(name="write", model=model, tools=[note])
        return SequentialAgent(name="both", sub_agents=[search, write])

    log = (await same(make, "go", "again")).log
    assert log[0] == log[-1] == [sources]
    assert log[-2] == [{"a": "Tea."}, {"noted": True}, {"a": "Jam."}]


@pytest.mark.parametrize("kind", [SequentialAgent, ParallelAgent])
async def test_the_changes_of_agent_callbacks_are_in_the_sessions_events(kind):
    def make(seen):
        def before(callback_context):
            callback_context.state["turn"] = callback_context.state.get("turn", 0) + 1

        async def after(callback_context):
            await callback_context.save_artifact("a.txt", types.Part(text="Tea."))

        def count(callback_context):
            callback_context.state["done"] = callback_context.state["turn"]

        def look(callback_context):
            seen.log.append(
                [
                    (e.author, e.branch, bool(e.content), e.actions.state_delta, artifacts)
                    for e in callback_context.session.events
                    for artifacts in [e.actions.artifact_delta]
                ]
            )

        model = seen.model(a=["Tea.", "Jam."], b=["Done."] * 2)
        a = LlmAgent(
            name="a", model=model, before_agent_callback=before, after_agent_callback=after
        )
        inner = kind(name="inner", sub_agents=[a], after_agent_callback=count)
        b = LlmAgent(name="b", model=model, before_agent_callback=look)
        return SequentialAgent(name="all", sub_agents=[inner, b])

    log = (await same(make, "go", "again")).log
    assert [each[3] or each[4] for each in log[-1] if not each[2]] == [
        *({"turn": 1}, {"a.txt": 0}, {"done": 1}),
        *({"turn": 2}, {"a.txt": 1}, {"done": 2}),
    ]


async def test_a_callback_reads_its_stored_session_from_the_service():
    def make(seen):
        async def look(callback_context, **_):
            callback_context.state[f"k{len(seen.log)}"] = 1
            ours = callback_context.session
            stored = await callback_context._invocation_context.session_service.get_session(
                app_name=ours.app_name, user_id=ours.user_id, session_id=ours.id
            )
            seen.log.append((sorted(stored.state), stored.events[0].content.parts[0].text))

        names = "before_agent", "before_model", "after_model", "after_agent"
        callbacks = {f"{name}_callback": look for name in names}
        return LlmAgent(name="a", model=seen.model(a=["Hi."]), **callbacks)

    log = (await same(make)).log
    assert [keys for keys, _ in log] == [[], ["k0"], ["k0"], ["k0", "k1", "k2"]]


async def test_a_result_has_the_scheduling_of_its_tool():
    def look():
        return "Rome"

    def make(seen):
        (tool := FunctionTool(look)).response_scheduling = types.FunctionResponseScheduling.SILENT
        return LlmAgent(name="a", model=seen.model(a=[use("look"), "Done."]), tools=[tool])

    assert "SILENT" in str((await same(make)).requests["a"][1]["contents"])


TASK = {
    "desk": [use("booker", request="A table."), "Booked."],
    "booker": ["For how many?", use("finish_task", result="A table for two.")],
}


def with_a_task(seen, replies=TASK):
    model = seen.model(**copy.deepcopy(replies))
    booker = LlmAgent(name="booker", model=model, mode="task")
    return LlmAgent(name="desk", model=model, sub_agents=[booker])


async def second_turn(store):
    seen = Seen()
    agent = from_adk(with_a_task(seen, {name: each[1:] for name, each in TASK.items()}))
    async with Runner(agent, store=store, app="app") as runner:
        text = (await runner.run("Two.", session="s")).text
    print(json.dumps([text, {name: each[0]["contents"] for name, each in seen.requests.items()}]))


async def test_a_task_spans_the_users_turns():
    assert (await same(with_a_task, "Book.", "Two.")).answers == ["For how many?", "Booked."]


@pytest.mark.slow
async def test_a_task_goes_on_in_a_new_process(tmp_path):
    async with Runner(from_adk(with_a_task(Seen())), store=tmp_path / "db", app="app") as runner:
        await runner.run("Book.", session="s")
    command = [sys.executable, "-m", __name__, str(tmp_path / "db")]
    done = await trio.run_process(command, cwd=Path(__file__).parents[3], capture_stdout=True)
    text, contents = json.loads(done.stdout)
    expected = (await same(with_a_task, "Book.", "Two.")).requests
    assert (text, contents) == ("Booked.", {k: v[1]["contents"] for k, v in expected.items()})


async def test_a_context_cache_is_used_again_in_the_next_turn(tmp_path, monkeypatch):
    gemini, name = provider_servers.Gemini(), "cachedContents/one"

    def answer(request):
        if request.target.endswith("cachedContents"):
            return whole({"name": name})
        usage = {"promptTokenCount": 9000, "candidatesTokenCount": 1, "totalTokenCount": 9001}
        said = provider_servers.parts({"text": "Yes."}, finish="STOP") | {"usageMetadata": usage}
        return Reply(said) if "stream" in request.target else whole(said)

    async with serve(answer) as server:
        for turn in range(3):
            agent = LlmAgent(
                name="a", model=gemini.llm(server, monkeypatch), instruction="Be " * 9000
            )
            app = App(name="app", root_agent=agent, context_cache_config=ContextCacheConfig())
            async with Runner(from_adk(app), store=tmp_path / "db") as runner:
                assert (await runner.run(f"Turn {turn}.", session="s")).text == "Yes."
    first, create, second, third = server.requests
    assert create.target.endswith("cachedContents")
    assert [each.json.get("cachedContent") for each in (first, second, third)] == [None, name, name]
    assert "systemInstruction" not in third.json


if __name__ == "__main__":
    trio.run(second_turn, sys.argv[1])
