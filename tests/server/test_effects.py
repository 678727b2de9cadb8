"""Effects, undos and waits over HTTP, on our own routes and on ADK's."""

import pytest
import trio

from tests.server.adk.script import SESSIONS, answer_to, said
from tests.server.serving import client_of, events_in, events_of, serving
from tests.server.test_guards import refusal
from tests.support.basics import scripted
from tests.support.shop import Shop
from trioagent import Abort, AgentTool, Decline, MemoryStore, Rollback, Runner, ToolContext, tool
from trioagent.testing import call

GO = {"message": "go", "run_id": "r"}


async def choose(ctx: ToolContext, seconds: float | None = None):
    return repr(await ctx.ask("Which seat?", timeout=seconds))


async def nap(ctx: ToolContext):
    await ctx.sleep(86400)


@tool(confirm=True)
async def pay(cents: int, currency: str = "JPY"):
    return "paid"


def results_in(events):
    return {event["name"]: event["value"] for event in events if event["type"] == "ToolResult"}


async def test_answers_are_stored_and_the_server_wakes_the_run():
    agent = scripted([call("choose"), call("pay", cents=9)], "done", tools=[choose, pay])
    async with serving(Runner(agent)) as client:
        *events, end = events_in((await client.post("/runs", json=GO)).text)
        ids = {event["tool"]: event["id"] for event in events if event["type"] == "Question"}
        for bad, kind in (
            ({}, "BadRequest"),
            ({"declines": {ids["pay"]: 1}}, "BadRequest"),
            ({"answers": {ids["pay"]: True}, "declines": {ids["pay"]: ""}}, "BadRequest"),
            ({"answers": {ids["choose"]: 1, ids["pay"]: "yes"}}, "BadAnswer"),
        ):
            assert refusal(await client.post("/runs/r/answer", json=bad)) == (400, kind)
        given = {"answers": {ids["choose"]: [12]}, "declines": {ids["pay"]: "not in yen"}}
        record = (await client.post("/runs/r/answer", json=given)).json()
        assert (record["status"], record["questions"]) == ("waiting", [])

        # The stream stays for the waking, whether or not it begins with the last rest.
        events = events_in((await client.get(f"/runs/r/events?after={end['seq'] - 1}")).text)
        assert events[-1]["status"] == "completed"
        assert {event["id"] for event in events if event["type"] == "Answer"} == {*ids.values()}
        results = results_in(events)
        assert (results["choose"], "not in yen" in results["pay"]) == ("[12]", True)
        assert refusal(await client.post("/runs/r/answer", json=given)) == (400, "BadAnswer")


async def test_a_live_run_takes_an_answer(gate):
    agent = scripted([call("choose"), call("gate")], "done", tools=[choose, gate.tool])
    async with (
        serving(Runner(agent)) as client,
        client.stream("POST", "/runs", json=GO) as response,
        events_of(response) as events,
    ):
        while (event := await anext(events))["type"] != "Question":
            pass
        given = {"declines": {event["id"]: "none"}}
        busy = await client.post("/runs/r/resume", json=given)
        assert (*refusal(busy), "/answer" in busy.text) == (409, "RunBusy", True)
        assert (await client.post("/runs/r/answer", json=given)).json()["status"] == "running"
        while (event := await anext(events))["type"] != "ToolResult":
            pass
        assert event["value"] == repr(Decline("none"))


async def test_the_server_ends_a_wait_on_time_and_refuses_a_late_answer():
    agent = scripted(call("choose", seconds=0.05), call("nap"), tools=[choose, nap])
    async with serving(Runner(agent)) as client:
        events = events_in((await client.post("/runs", json=GO)).text)
        [question] = (event for event in events if event["type"] == "Question")
        await trio.sleep(0.06)
        late = await client.post("/runs/r/answer", json={"answers": {question["id"]: 1}})
        assert (*refusal(late), "expired" in late.text) == (400, "BadAnswer", True)
        events = events_in((await client.get("/runs/r/events")).text)
        assert {"TimeUp", "Sleep", "Resting"} <= {event["type"] for event in events}
        [record] = (await client.get("/runs")).json()["runs"]
        assert (record["status"], record["questions"]) == ("waiting", [])
        assert record["wakes_at"] > record["updated_at"]


def booking(shop, store=None, app=None, child_app=None):
    """A runner whose nested run makes two effects."""
    tools = shop.effects or [shop.effect("hold"), shop.effect("charge")]
    child = scripted(call("hold"), call("charge"), "booked", name="child", tools=tools)

    async def book():
        async with Runner(child, app=child_app) as runner:
            await runner.run("go")

    agent = scripted(call("book"), "done", tools=[book])
    return Runner(agent, effects=tools, store=store, app=app)


async def test_a_rollback_chooses_and_due_undos_are_listed_tried_and_dismissed():
    shop, store = Shop(), MemoryStore()
    shop.fail_in("undo hold", times=1000)
    shop.fail_in("undo charge", times=1000)
    async with booking(shop, store, app="foreign") as foreign:
        for _ in range(3):
            record = await foreign.run("go")
            await foreign.stop(record.id, Rollback(), effects="undo")
    async with serving(booking(shop, store, child_app="inner")) as client:
        await client.post("/runs", json=GO)
        for body, refused in (
            ({"reason": "rollback"}, (409, "RunConflict")),
            ({"reason": "rollback", "effects": "some"}, (400, "BadRequest")),
            ({"reason": "abort", "effects": "keep"}, (400, "BadRequest")),
        ):
            assert refusal(await client.post("/runs/r/stop", json=body)) == refused
        await client.post("/runs/r/stop", json={"reason": "rollback", "effects": "undo"})
        page = (await client.get("/runs?undo_due=true&limit=1")).json()
        [child] = page["runs"]
        assert (child["parent_id"], page["next"]) == ("r", None)
        hold, _ = child["effects"]
        assert (hold["status"], hold["undo_error"]) == ("undo_due", "ConnectionError: lost")

        [still] = (await client.post("/runs/r/try-undos")).json()["runs"]
        assert still["effects"][0]["undo_tries"] > hold["undo_tries"]
        for body, status in (({}, 400), ({"key": "k" * 600}, 400), ({"key": "other"}, 409)):
            assert (await client.post("/runs/r/dismiss-undo", json=body)).status_code == status
        await client.post("/runs/r/dismiss-undo", json={"key": hold["key"]})
        shop.troubles.clear()
        assert (await client.post("/runs/r/try-undos")).json() == {"runs": []}
        effects = (await client.get(f"/runs/{child['id']}")).json()["effects"]
    assert [(e["status"], e["dismissed"]) for e in effects] == [("done", True), ("undone", False)]


async def test_the_server_does_the_undos_that_another_process_has_left_due():
    shop, store = Shop(), MemoryStore()
    agent = scripted(call("hold"), call("nap"), tools=[shop.effect("hold"), nap])
    async with serving(Runner(agent, store=store)) as client, Runner(None, store=store) as bare:
        await client.post("/runs", json=GO)
        await bare.stop("r", Abort())
        with trio.fail_after(30):
            while (await client.get("/runs?undo_due=1")).json()["runs"]:  # noqa: ASYNC110
                await trio.sleep(0.05)
    assert shop.log == ["hold", "undo hold"]


async def test_a_user_sees_and_tries_only_their_own_undos_and_dismisses_none():
    shop = Shop()
    shop.fail_in("undo hold", times=1000)
    async with (
        serving(booking(shop), user=lambda request: request.headers.get("x-user")) as nobody,
        client_of(nobody.base_url, headers={"x-user": "ann"}) as ann,
        client_of(nobody.base_url, headers={"x-user": "bob"}) as bob,
    ):
        await ann.post("/runs", json=GO)
        await ann.post("/runs/r/stop", json={"reason": "rollback", "effects": "undo"})
        assert (await bob.get("/runs?undo_due=true")).json()["runs"] == []
        [child] = (await ann.get("/runs?undo_due=true")).json()["runs"]
        body = {"key": child["effects"][0]["key"]}
        assert refusal(await ann.post("/runs/r/dismiss-undo", json=body)) == (403, "Forbidden")
        assert len((await ann.post("/runs/r/try-undos")).json()["runs"]) == 1
        for action in ("answer", "try-undos", "dismiss-undo"):
            assert (await nobody.post(f"/runs/r/{action}", json=body)).status_code == 401


async def test_the_user_of_a_nested_run_cannot_answer_for_the_user_of_its_root():
    async def for_bob():
        async with Runner(scripted(call("pay", cents=9), "ok", name="c", tools=[pay])) as runner:
            await runner.run("go", user="bob")

    agent = scripted(call("for_bob"), "done", tools=[for_bob])
    async with serving(Runner(agent), user=lambda request: request.headers["x-user"]) as client:
        ann, bob = {"x-user": "ann"}, {"x-user": "bob"}
        await client.post("/runs", json=GO, headers=ann)
        [child] = (await client.get("/runs", headers=bob)).json()["runs"]
        given = {"answers": {child["questions"][0]["id"]: True}}
        response = await client.post(f"/runs/{child['id']}/answer", json=given, headers=bob)
        assert refusal(response) == (403, "Forbidden")
        assert (await client.post("/runs/r/answer", json=given, headers=ann)).status_code == 200


async def test_a_run_with_the_id_of_its_parent_in_another_store_is_not_climbed_for_ever():
    store = MemoryStore()

    async def nest():
        async with Runner(scripted("ok", name="other"), store=store) as runner:
            await runner.run("go", run_id="r")

    async with Runner(scripted(call("nest"), "done", tools=[nest])) as runner:
        await runner.run("go", run_id="r")
    async with serving(Runner(scripted("hi"), store=store, app="another")) as client:
        assert (await client.get("/runs/r")).status_code == 404


async def adk_run(client, *parts):
    response = await client.post("/run", json=said("s", *parts))
    assert response.status_code == 200, response.text
    return response.json()


def parts_in(events, kind):
    parts = (part for event in events for part in event.get("content", {}).get("parts", ()))
    return [part[kind] for part in parts if kind in part]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("response", "value"),
    [
        ({"result": 12}, 12),
        ({"confirmed": False, "reason": "none"}, Decline("none")),
        ({"confirmed": False}, Decline()),
    ],
)
async def test_adk_clients_answer_an_ask_as_a_request_for_input(nested, response, value):
    inner = agent = scripted(call("choose"), "done", name="inner", tools=[choose])
    if nested:
        agent = scripted(call("inner", request="x"), "done", tools=[AgentTool(inner)])
    async with serving(Runner(agent, app="desk")) as client:
        await client.post(f"{SESSIONS}/s")
        events = await adk_run(client, "go")
        _, asked = parts_in(events, "functionCall")
        assert asked["name"] == "adk_request_input"
        assert asked["args"] == {"interruptId": asked["id"], "message": "Which seat?"}
        answer = answer_to(events, response)
        assert parts_in(await adk_run(client, answer), "text") == ["done"]
        history = (await client.get(f"{SESSIONS}/s")).json()["events"]
        assert parts_in(history, "functionResponse")[0] == answer["functionResponse"]
        assert (await client.post("/run", json=said("s", answer))).status_code == 400
    assert inner.model.requests[-1].messages[-1].value == repr(value)


async def test_adk_clients_see_defaults_decline_and_answer_a_live_run(gate):
    calls = [call("choose"), call("gate")]
    agent = scripted(call("pay", cents=9), calls, "done", tools=[pay, choose, gate.tool])
    async with serving(Runner(agent, app="desk")) as client:
        await client.post(f"{SESSIONS}/s")
        events = await adk_run(client, "go")
        assert "JPY" in parts_in(events, "functionCall")[1]["args"]["toolConfirmation"]["hint"]
        body = said("s", answer_to(events, {"confirmed": False, "reason": "not in yen"}))
        async with client.stream("POST", "/run_sse", json=body) as sent, events_of(sent) as stream:
            while not (event := await anext(stream)).get("longRunningToolIds"):
                pass
            assert await adk_run(client, answer_to([event], {"result": 12})) == []
            gate.open()
            assert parts_in([event async for event in stream], "text") == ["done"]
    told = [str(getattr(message, "value", "")) for message in agent.model.requests[-1].messages]
    assert ("not in yen" in told[2], told[4]) == (True, "12")


async def test_adk_clients_are_told_of_effects_and_a_message_does_not_abort_a_sleep():
    shop = Shop()
    agent = scripted(call("hold"), call("nap"), tools=[shop.effect("hold"), nap])
    async with serving(Runner(agent, app="desk")) as client:
        await client.post(f"{SESSIONS}/s")
        _, response, _, end = await adk_run(client, "go")
        [effect] = response["customMetadata"]["trioagent"]["effects"]
        assert (effect["name"], effect["status"], effect["result"]) == ("hold", "done", "hold-it")
        assert end["customMetadata"]["trioagent"]["wakesAt"] > end["timestamp"] + 86000
        assert (await client.post("/run", json=said("s", "Hello?"))).status_code == 409
    assert shop.log == ["hold"]
