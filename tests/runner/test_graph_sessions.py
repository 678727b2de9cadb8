"""What ADK's code sees of earlier turns, once their session was copied, cut or checkpointed."""

import asyncio

import attrs
import pytest
import trio

from tests.support.graph_apps import load, module_of, until_shipping
from trioagent import Abort, Rollback, Runner
from trioagent.records import _checkpoint
from trioagent.testing import audit

pytestmark = pytest.mark.slow

ASKED = ["user ask", "shop = ask", "shop We have two.", "shop adk_request_input()"]
ANSWERED = [*ASKED, "user adk_request_input: {'result': 'red'}", "shop = {'wrapped': 'red'}"]
CONFIRMED = [
    *("user refund", "shop = refund", "returns refund()", "returns adk_request_confirmation()"),
    *("returns refund: error", "user adk_request_confirmation: {'confirmed': True}"),
    *("returns refund: {'refunded': 5}", "returns Got [{'refunded': 5}]."),
]
SHIPPING = [
    "user ship",
    "shop = ship",
    "packer pay() ship()",
    "packer pay: {'paid': 5} ship: error",
]
HISTORY = [*ANSWERED, *CONFIRMED, *SHIPPING, *ASKED, "shop adk_request_input: error"]


async def answer(runner, message, value):
    record = await runner.run(message, session="s")
    async with runner.resume(record.id, answers={record.questions[0].id: value}) as run:
        return await run.wait()


async def recall(runner, session="s"):
    return (await runner.run("recall", session=session)).output


@pytest.fixture
async def runner(store, monkeypatch):
    """A runner whose session "s" has the turns of `HISTORY`, of which the last two are aborted."""
    monkeypatch.setenv("SHOP_IS_SHUT", "1")
    async with Runner(load("shop"), store=store) as runner:
        await answer(runner, "ask", "red")
        await answer(runner, "refund", True)
        async with runner.start("ship", session="s") as run:
            await until_shipping(runner)
            run.stop(Abort())
        await runner.stop((await runner.run("ask", session="s")).id, Abort())
        yield runner
        assert await audit(runner.store) == []


async def test_a_fork_has_the_history(runner):
    await runner.fork("s", new_id="all")
    await runner.fork("s", at=(await runner.runs())[0].id, new_id="first")
    assert await recall(runner) == await recall(runner, "all") == HISTORY
    assert await recall(runner, "first") == ANSWERED


async def test_an_imported_session_has_the_history(runner):
    session = await runner.session("s")
    async with Runner(runner.agent) as other:
        assert await other.import_session(session)
        assert (await other.session("s")).state == session.state == {"wish": "ask", "paid": 5}
        outcomes = [[(r.status, r.usage) for r in await each.runs()] for each in (runner, other)]
        assert outcomes[0] == outcomes[1]
        assert await recall(other) == HISTORY
        assert await audit(other.store) == []


async def test_a_waiting_graph_is_imported_as_aborted(runner):
    await runner.run("refund", session="w")
    async with Runner(runner.agent) as other:
        assert await other.import_session(attrs.evolve(await runner.session("w"), id="s"))
        assert await recall(other) == [*CONFIRMED[:5], "returns adk_request_confirmation: error"]
        assert await audit(other.store) == []


async def test_a_rollback_takes_a_turn_out_of_the_history(runner):
    await runner.stop((await runner.run("refund", session="s")).id, Rollback())
    assert await recall(runner) == HISTORY


async def test_a_checkpoint_has_the_history(runner, monkeypatch):
    restored, restore = [], _checkpoint._restore
    monkeypatch.setattr(_checkpoint, "_LEAST_SAVING", -1000)
    monkeypatch.setattr(_checkpoint, "_restore", lambda *args: restored.append(1) or restore(*args))
    await answer(runner, "ask", "red")
    async with Runner(runner.agent, store=runner.store) as other:
        assert await recall(other) == HISTORY + ANSWERED
    assert restored


@pytest.mark.parametrize(
    ("app", "message", "value", "receipts"),
    [
        ("shop", "refund", False, ["not_started"]),
        ("shop", "key", "sesame", []),
        ("clerk", "go", "red", ["completed"]),
    ],
)
async def test_any_answered_question_can_be_imported(app, message, value, receipts):
    async with Runner(load(app)) as runner, Runner(runner.agent) as other:
        ours = await answer(runner, message, value)
        assert await other.import_session(session := await runner.session("s"))
        assert await other.session("s") == session
        copy = await other.get(ours.id)
        assert (copy.status, copy.text) == ("completed", ours.text)
        assert [each.status for each in copy.receipts] == receipts
        assert await audit(other.store) == []


async def test_a_session_from_adk_keeps_what_its_nodes_said_and_gave(tmp_path):
    from google.adk.runners import InMemoryRunner
    from google.genai import types

    from trioagent_bridge.adk import import_adk

    adk = InMemoryRunner(node=module_of("shop").root_agent, app_name="shop")

    async def converse():
        await adk.session_service.create_session(app_name="shop", user_id="default", session_id="s")
        red = types.FunctionResponse(
            id="colour", name="adk_request_input", response={"result": "red"}
        )
        for part in (
            types.Part(text="ask"),
            types.Part(function_response=red),
            types.Part(text="order"),
        ):
            message = types.UserContent([part])
            async for _ in adk.run_async(user_id="default", session_id="s", new_message=message):
                pass

    await trio.to_thread.run_sync(asyncio.run, converse())
    report = await import_adk(adk.session_service, tmp_path / "runs.db", app="shop")
    assert not any("outputs" in note for note in report.notes)
    async with Runner(load("shop"), store=tmp_path / "runs.db") as runner:
        asked, ordered = await runner.runs()
        assert (asked.status, asked.output) == ("completed", {"wrapped": "red"})
        assert (ordered.status, ordered.text) == ("completed", "All done.")
        history = await recall(runner)
    assert history[:6] == [line.replace("user adk", "shop adk") for line in ANSWERED]
    assert {"shop = 3", "shop = {'cents': 5}", "cashier pay()", "shop All done."} < set(history)
    assert await audit(tmp_path / "runs.db") == []
