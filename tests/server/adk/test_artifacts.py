"""ADK's artifact routes, and the `artifactDelta` of what tools and callbacks save."""

import pytest
import trio
from google.adk import agents as adk
from google.adk.artifacts import FileArtifactService, InMemoryArtifactService
from google.adk.events import Event, EventActions
from google.adk.tools import AgentTool as AdkAgentTool
from google.adk.tools import FunctionTool
from google.adk.tools.load_artifacts_tool import load_artifacts_tool
from google.genai import types

from tests.bridge.adk.test_import import call as adk_call
from tests.bridge.adk.test_import import llm
from tests.server.adk.script import SESSIONS, answer_to, said
from tests.server.serving import serving
from tests.support.basics import scripted
from trioagent import Actions, AgentTool, Runner, Sequential, ToolContext, ToolResult
from trioagent.testing import audit, call
from trioagent_bridge.adk import from_adk

pytestmark = [
    pytest.mark.filterwarnings(r"ignore:\[EXPERIMENTAL\]"),
    pytest.mark.filterwarnings("ignore:.*Agent is deprecated"),
]

FILES = f"{SESSIONS}/s/artifacts"
NOTE = {"filename": "a.txt", "artifact": {"text": "hello"}}
ROUTES = [
    ("POST", ""),
    *(("GET", rest) for rest in ("", "/a.txt", "/a.txt/versions", "/a.txt/versions/metadata")),
    *(("GET", rest) for rest in ("/a.txt/versions/0", "/a.txt/versions/0/metadata")),
    ("DELETE", "/a.txt"),
]


async def save(file: str, tool_context) -> dict:
    return {"version": await tool_context.save_artifact(file, types.Part(text=file))}


def saving(name, answer=None):
    async def callback(callback_context, **rest):
        await save(name, callback_context)
        return answer and types.ModelContent(answer)

    return callback


def desk(agent=None, service=None, **options):
    service = InMemoryArtifactService() if service is None else service
    return Runner(from_adk(agent or llm("clerk"), artifact_service=service), app="desk", **options)


async def run(client, *parts):
    await client.post(f"{SESSIONS}/s")
    response = await client.post("/run", json=said("s", *parts or ["hi"]))
    assert response.status_code == 200, response.text
    return response.json()


def deltas(events):
    return [delta for event in events if (delta := event["actions"]["artifactDelta"])]


async def test_each_saved_version_is_in_one_event_and_is_stored(store, loop_kind):
    seen = []

    def look(tool_context):
        seen.extend(e.actions.artifact_delta for e in tool_context.session.events)

    clerk = llm(
        "clerk",
        [adk_call("save", file="a"), adk_call("save", file="b")],
        adk_call("look"),
        tools=[save, look],
        before_agent_callback=saving("before"),
        after_model_callback=saving("model"),
        after_agent_callback=saving("after"),
    )
    skipped = llm("skipped", before_agent_callback=saving("instead", answer="No."))
    agent = adk.SequentialAgent(name="all", sub_agents=[clerk, skipped, llm("last")])
    async with serving(desk(agent, store=store)) as client:
        events = await run(client)
        assert (await client.get(f"{FILES}/a")).json() == {"text": "a"}
    assert deltas(events) == [
        *({"before": 0}, {"model": 0}, {"a": 0, "b": 0}, {"model": 1}, {"model": 2, "after": 0}),
        {"instead": 0},
    ]
    assert [each for each in seen if each and "before" not in each] == deltas(events)[1:4]
    async with serving(desk(store=store)) as client:
        assert deltas((await client.get(f"{SESSIONS}/s")).json()["events"]) == deltas(events)
    assert await audit(store) == []


async def test_what_a_custom_agent_saves_is_in_an_event():
    class Custom(adk.BaseAgent):
        async def _run_async_impl(self, ctx):
            actions = EventActions(artifact_delta={"a": 3})
            yield Event(author=self.name, content=types.ModelContent("Done."), actions=actions)

    async with serving(desk(Custom(name="custom"))) as client:
        assert deltas(await run(client)) == [{"a": 3}]
        assert (await client.get(FILES)).json() == []


async def test_the_agent_of_an_agent_tool_has_its_callers_artifacts_after_a_wait_too():
    async def copy(tool_context):
        await tool_context.save_artifact("copy", await tool_context.load_artifact("a.txt"))
        return await tool_context.list_artifacts()

    inner = llm("inner", adk_call("copy"), tools=[FunctionTool(copy, require_confirmation=True)])
    middle = llm("middle", adk_call("inner", request="x"), tools=[AdkAgentTool(inner)])
    outer = llm("outer", adk_call("middle", request="x"), tools=[AdkAgentTool(middle)])
    async with serving(desk(outer)) as client:
        await client.post(FILES, json=NOTE)
        events = await run(client, answer_to(await run(client), {"confirmed": True}))
        assert deltas(events) == [{"copy": 0}]
        assert (await client.get(f"{FILES}/copy")).json() == {"text": "hello"}


@pytest.mark.parametrize("part", [save, load_artifacts_tool])
async def test_the_service_of_one_tool_or_toolset_deep_in_our_agents_is_served(part):
    service = InMemoryArtifactService()
    inner = scripted("ok", name="inner", tools=[from_adk(part, artifact_service=service)])
    agent = Sequential("all", [scripted("ok", tools=[from_adk(save), AgentTool(inner)])])
    async with serving(Runner(agent, app="desk")) as client:
        assert (await client.post(FILES, json=NOTE)).json()["version"] == 0
    assert len(service.artifacts) == 1


async def test_our_own_tool_notes_an_artifact(store):
    async def draw(ctx: ToolContext):
        ctx.note_artifact("a.png", 0)
        ctx.end_turn()
        ctx.note_artifact("a.png", 1)
        with pytest.raises(TypeError, match="a name and a whole number"):
            ctx.note_artifact("b.png", "latest")

    async with Runner(scripted(call("draw"), tools=[draw]), store=store) as runner:
        await runner.run("hi", session="s")
        events = (await runner.session("s")).events
    [noted] = [each for each in events if each.actions.artifacts]
    assert isinstance(noted, ToolResult)
    assert {noted.actions} == {Actions(ends_turn=True, artifacts={"a.png": 1})}


@pytest.mark.parametrize("agent", [scripted("ok"), from_adk(llm("clerk"))], ids=["ours", "adks"])
async def test_an_agent_with_no_service_says_so_on_every_route(agent):
    async with serving(Runner(agent, app="desk")) as client:
        for method, rest in ROUTES:
            response = await client.request(method, FILES + rest)
            assert response.status_code == 501
            assert "give from_adk an artifact_service" in response.json()["detail"]


async def test_the_token_the_user_and_the_app_are_checked_on_every_route():
    options = {"token": "secret", "user": lambda request: request.headers["x-user"]}
    async with serving(desk(), **options) as client:
        for method, rest in ROUTES:

            async def status(user, token="secret", path=FILES + rest, method=method):
                headers = {"authorization": f"Bearer {token}", "x-user": user}
                body = NOTE if method == "POST" else None
                return (await client.request(method, path, json=body, headers=headers)).status_code

            assert await status("ann", token="wrong") == 401
            assert await status("bob") == 403
            assert await status("ann", path=FILES.replace("desk", "other") + rest) == 404
            assert await status("ann") == 200


class Trusting(InMemoryArtifactService):
    """A service that checks nothing, and fails whenever it is reached."""

    async def fail(self, **given):
        raise ValueError("the bucket's key is hunter2")

    save_artifact = load_artifact = delete_artifact = list_artifact_keys = fail


async def test_what_could_be_a_path_elsewhere_never_reaches_the_service():
    names = ["../x", "a/../../x", "user:../x", "user: /x", "/x", "a\\..\\x", "C:x", "a/.. /x"]
    names += ["", ".", "user:", "a//b", "a\0", "a\tb", "é" * 128, "a/" * 600 + "a"]
    async with serving(desk(service=Trusting())) as client:
        for name in names:
            path = FILES + "/" + "".join(f"%{byte:02X}" for byte in name.encode())
            for response in (
                await client.post(FILES, json=NOTE | {"filename": name}),
                await client.get(path),
                await client.delete(path),
            ):
                assert response.status_code == 400, name
                assert "must be a relative path" in response.json()["detail"]
        lone = b'{"filename": "\\ud800", "artifact": {"text": "x"}}'
        assert (await client.post(FILES, content=lone)).status_code == 400
        for odd in ("%2E%2E", "a%5Cb", "%00"):
            for path in (FILES.replace("/ann/", f"/{odd}/"), FILES.replace("/s/", f"/{odd}/")):
                assert (await client.get(path)).status_code == 400, path
        for user in ("bob", "ann/../bob"):
            link = {"file_uri": f"artifact://apps/desk/users/{user}/artifacts/user:a/versions/0"}
            response = await client.post(FILES, json=NOTE | {"artifact": {"file_data": link}})
            assert (response.status_code, "a link" in response.text) == (400, True)


async def test_a_text_that_no_file_can_hold_is_the_clients_fault(tmp_path):
    async with serving(desk(service=FileArtifactService(tmp_path))) as client:
        lone = b'{"filename": "a.txt", "artifact": {"text": "\\ud800"}}'
        response = await client.post(FILES, content=lone)
        assert (response.status_code, "lone surrogate" in response.text) == (400, True)
        assert (await client.get(FILES + "/a.txt")).status_code == 404


async def test_a_failure_of_the_service_goes_only_to_the_log(caplog):
    async with serving(desk(service=Trusting())) as client:
        response = await client.post(FILES, json=NOTE)
    assert (response.status_code, "hunter2" in response.text) == (500, False)
    assert "the artifact service failed" in caplog.text


async def test_an_upload_has_the_limit_of_a_body_and_large_files_load_side_by_side():
    text = "x" * 1_000_000
    async with serving(desk(), max_body_size=1_100_000) as client:
        response = await client.post(FILES, json=NOTE | {"artifact": {"text": text * 2}})
        assert response.status_code == 413
        await client.post(FILES, json=NOTE | {"artifact": {"text": text}})

        async def load():
            assert (await client.get(f"{FILES}/a.txt?version=0")).json() == {"text": text}

        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(load)
