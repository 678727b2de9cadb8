"""ADK's routes for what ADK runs by itself, which give ADK's own events."""

import asyncio
import shutil

import pytest
import trio

from tests.server.adk.script import answer_to, body_of, plain
from tests.server.adk.test_compared import adk_server
from tests.server.serving import serving
from tests.support.graph_apps import APPS, load, module_of, until_shipping
from trioagent import Abort, Detach, Hooks, Runner

pytestmark = pytest.mark.slow


class Talk:
    """One session of an app, as ADK's clients use it."""

    def __init__(self, client, session="s", app="shop"):
        self._client, self._path = client, f"/apps/{app}/users/ann/sessions/{session}"
        self._place = {"appName": app, "userId": "ann", "sessionId": session}

    async def send(self, part, path="/run", **more):
        await self._client.post(self._path)
        if part is not None:
            parts = [{"text": part} if isinstance(part, str) else part]
            more["newMessage"] = {"role": "user", "parts": parts}
        response = await self._client.post(path, json=self._place | more)
        assert response.status_code == 200, response.text
        return body_of(response)

    async def session(self):
        return (await self._client.get(self._path)).json()


def parts_in(events, kind):
    parts = [part for event in events for part in event.get("content", {}).get("parts", ())]
    return [part[kind] for part in parts if kind in part]


async def converse(client):
    got = {}
    for route, response in (
        ("order", None),
        ("ask", {"result": "red"}),
        ("refund", {"confirmed": True}),
        ("refund", {"response": '{"confirmed": false}'}),
    ):
        for path in ("/run", "/run_sse"):
            talk, name = Talk(client, f"s{len(got)}"), f"{route} {response} {path}"
            got[name] = events = await talk.send(route, path, stateDelta={"plan": "gold"})
            if response is not None:
                got[f"{name} answer"] = await talk.send(answer_to(events, response), path)
            if "response" not in (response or {}):  # The session has the answer unwrapped.
                got[f"{name} session"] = await talk.session()
    got["streaming"] = await Talk(client, "t").send("order", "/run_sse", streaming=True)
    return got


def paths_in(answer):
    events = answer["events"] if isinstance(answer, dict) else answer
    return [event["nodeInfo"] for event in events if not event.get("partial")]


async def test_a_graph_gives_the_events_that_adks_server_does(tmp_path):
    async with adk_server(shutil.copytree(APPS, tmp_path / "apps")) as client:
        real = await converse(client)
    async with serving(Runner(load("shop"), app="shop")) as client:
        ours = await converse(client)

    def whole(answer):
        return answer if isinstance(answer, dict) else [e for e in answer if not e.get("partial")]

    for name, answer in real.items():
        if name.startswith("refund") and name.endswith("session"):
            # We have a confirmation's events in the order of the stream.
            answer["events"].insert(3, answer["events"].pop(4))
        assert plain(whole(ours[name])) == plain(whole(answer)), name
        assert paths_in(ours[name]) == paths_in(answer), name
    texts = ["Got ", "[{'paid': 5}].", "Got [{'paid': 5}].", "All ", "done.", "All done."]
    assert parts_in(ours["streaming"], "text") == parts_in(real["streaming"], "text") == texts


async def test_a_last_output_is_not_streamed_as_text():
    async with serving(Runner(load("shop"), app="shop")) as client:
        answer = answer_to(await Talk(client).send("ask"), {"result": "red"})
        [event] = await Talk(client).send(answer, "/run_sse", streaming=True)
    assert event["output"] == {"wrapped": "red"}


async def test_a_graph_that_is_a_tool_asks_and_goes_on():
    async with serving(Runner(load("clerk"), app="clerk")) as client:
        talk = Talk(client, app="clerk")
        events = await talk.send("hi")
        assert [c["name"] for c in parts_in(events, "functionCall")] == [
            "paint",
            "adk_request_input",
        ]
        later = await talk.send(answer_to(events, {"result": "red"}))
        assert parts_in(later, "text") == ["Got {'painted': 'red'}."]
        stored = (await talk.session())["events"]
    assert [each for each in stored if each["author"] != "user"] == events + later


async def test_a_sign_in_is_answered_and_never_shown():
    async with serving(Runner(load("shop"), app="shop")) as client:
        events = await Talk(client).send("key")
        [event] = await Talk(client).send(answer_to(events, {"result": "sesame"}))
        shown = str(await Talk(client).session())
    assert event["output"] == "The key has 6 letters."
    assert "sesame" not in shown
    assert "sealed" not in shown


async def test_a_hooks_question_in_a_graph_is_asked_and_answered():
    async def before_tool(ctx, call):
        return None if await ctx.ask("Sure?") == "yes" else "refused"

    runner = Runner(load("shop"), app="shop", hooks=[Hooks(before_tool=before_tool)])
    async with serving(runner) as client:
        events = await Talk(client).send("order")
        assert parts_in(events, "functionCall")[-1]["args"]["message"] == "Sure?"
        assert "branch" not in events[-1]
        later = await Talk(client).send(answer_to(events, {"result": "yes"}))
    assert parts_in(later, "text") == ["Got [{'paid': 5}].", "All done."]


async def stop_while_shipping(runner, talk, reason):
    async def stop():
        await runner.stop((await until_shipping(runner)).id, reason)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(stop)
        return await talk.send("ship", "/run_sse")


async def test_an_abort_seals_the_open_calls_and_keeps_a_real_result(monkeypatch):
    monkeypatch.setenv("SHOP_IS_SHUT", "1")
    async with serving(runner := Runner(load("shop"), app="shop")) as client:
        *events, end = await stop_while_shipping(runner, Talk(client), Abort())
        assert (await Talk(client).session())["events"][1:] == events
    paid, shipped = parts_in(events, "functionResponse")
    assert (paid["response"], list(shipped["response"])) == ({"paid": 5}, ["error"])
    assert events[-1]["errorCode"] == end["errorCode"] == "INVOCATION_ABORTED"


async def test_a_resume_sends_no_event_twice(monkeypatch):
    monkeypatch.setenv("SHOP_IS_SHUT", "1")
    async with serving(runner := Runner(load("shop"), app="shop")) as client:
        *events, end = await stop_while_shipping(runner, Talk(client), Detach())
        monkeypatch.delenv("SHOP_IS_SHUT")
        later = await Talk(client).send(None, invocationId=end["invocationId"])
        assert (await Talk(client).session())["events"][1:] == events + later
    assert parts_in(later, "text") == ["Got [{'paid': 5}, {'shipped': True}]."]


async def test_an_answer_that_does_not_fit_is_asked_for_again_and_is_not_kept():
    from google.adk import Workflow
    from google.adk.apps import App
    from google.adk.events import RequestInput

    from trioagent_bridge.adk import from_adk

    def count():
        return RequestInput(message="How many?", response_schema=int)

    def double(node_input):
        return 2 * node_input

    graph = Workflow(name="shop", edges=[("START", count, double)])
    agent = from_adk(App(name="shop", root_agent=graph))
    async with serving(Runner(agent, app="shop")) as client:
        events = await Talk(client).send("go")
        assert await Talk(client).send(answer_to(events, {"result": "many"})) == events
        [event] = await Talk(client).send(answer_to(events, {"result": 2}))
        stored = (await Talk(client).session())["events"]
    assert event["output"] == 4
    assert [each["response"] for each in parts_in(stored, "functionResponse")] == [{"result": 2}]


async def test_a_session_of_an_adk_runner_has_the_events_that_it_has_there(tmp_path):
    from google.adk.events import Event
    from google.genai import types

    from trioagent_bridge.adk import AdkRunner

    store, place = tmp_path / "runs.db", {"user_id": "ann", "session_id": "s"}

    async def converse():
        async with AdkRunner(
            node=module_of("shop").root_agent, app_name="shop", store=store
        ) as adk:
            sessions = adk.session_service
            session = await sessions.create_session(app_name="shop", **place)
            await sessions.append_event(
                session, Event(author="bell", message="Ding.", state={"n": 1})
            )
            async for _ in adk.run_async(**place, new_message=types.UserContent("ask")):
                pass
            return await sessions.get_session(app_name="shop", **place)

    theirs = await trio.to_thread.run_sync(asyncio.run, converse())
    async with serving(Runner(load("shop"), app="shop", store=store)) as client:
        events = (await Talk(client).session())["events"]
        assert [each["id"] for each in events] == [each.id for each in theirs.events]
        [event] = await Talk(client).send(answer_to(events, {"result": "red"}))
    assert event["output"] == {"wrapped": "red"}
