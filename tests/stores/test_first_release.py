"""This code and the first release on one store, as during a deploy."""

import functools
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tests.stored import effect_agents, either_release
from tests.stores import test_postgres_replicas
from tests.support import graph_apps
from tests.support.basics import results, scripted
from trioagent import Image, Runner, tool
from trioagent.testing import audit, call

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
release = test_postgres_replicas.release


@pytest.fixture(scope="module")
def old_process(release):
    with subprocess.Popen(
        [sys.executable, "-P", either_release.__file__],
        env=os.environ | {"PYTHONPATH": f"{release}{os.pathsep}{ROOT}"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert Path(process.stdout.readline().strip()).is_relative_to(release)
            yield process
        finally:
            process.kill()


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    is_sqlite = request.param == "sqlite"
    return str(tmp_path / "runs.db") if is_sqlite else request.getfixturevalue("url")


@pytest.fixture
def old(old_process, store):
    def exchange(command):
        print(json.dumps([store, *command]), file=old_process.stdin, flush=True)
        return json.loads(old_process.stdout.readline())

    return lambda *command: trio.to_thread.run_sync(exchange, command)


@pytest.fixture
def new(store):
    return functools.partial(either_release.obey, store)


@pytest.fixture(params=["old first", "new first"])
def in_turns(request, old, new):
    return (old, new) if request.param == "old first" else (new, old)


@pytest.mark.parametrize(("app", "text"), [("asker", "{}"), ("top", "middle(asker({}))")])
async def test_each_answers_what_the_other_has_asked(store, in_turns, app, text):
    one, other = in_turns
    assert await one("start", app) == ["waiting", "", ["ask", "order", "pay"]]
    assert await other("answer", app, {"pay": True}) == ["waiting", "", ["ask", "order"]]
    assert await one("answer", app, {"ask": "blue"}) == ["waiting", "", ["order"]]
    text = text.format("note(a) pay(1 paid) order(shipped) ask(blue)")
    assert await other("answer", app, {"order": "shipped"}) == ["completed", text, []]
    assert set(await one("list", app)) == {"completed"}
    assert await audit(store) == []


async def test_each_aborts_the_others_run_and_goes_on_in_its_session(store, in_turns):
    one, other = in_turns
    await one("start", "top")
    assert await other("abort", "top") == ["aborted", "", []]
    assert await one("list", "top") == ["aborted"] * 3
    for turn, each in enumerate([one, other, one]):
        text = f"{2 * turn + 1} messages"
        assert await each("start", "chat", f"turn {turn}") == ["completed", text, []]
    assert await audit(store) == []


@pytest.mark.parametrize("app", ["cashier", "manager"])
async def test_a_question_of_the_release_keeps_its_answer(store, old, app):
    await old("start", app)
    async with Runner(either_release.agents("JPY")[app], store=store) as runner:
        [question] = (await runner.get(app)).questions
        assert (question.id, question.full_args) == (question.call_id, None)
        await runner.answer(app, {question.id: True})
        [record] = await runner.recover()
    assert record.status == "completed"
    assert "refund(900 JPY)" in record.text


@pytest.mark.parametrize("app", ["cashier", "manager"])
async def test_the_release_answers_a_confirmation_that_was_asked_again(store, old, new, app):
    await new("start", app)
    assert await new("answer", app, {"refund": True}, "JPY") == ["waiting", "", ["refund"]]
    status, text, _ = await old("answer", app, {"refund": True}, "JPY")
    assert status == "completed"
    assert "refund(900 JPY)" in text
    assert await audit(store) == []


async def test_the_release_passes_over_effects_and_asks_for_an_upgrade_at_a_sleep(
    store, old, caplog
):
    # The undo's error has a lone surrogate, and pytest-xdist cannot send a log with one.
    caplog.set_level(logging.CRITICAL, "trioagent")
    world = effect_agents.World(making=True)
    async with world.runner("undo_due", store) as runner:
        await runner.run("go")
    assert await old("start", "chat") == ["completed", "1 messages", []]
    assert await old("list", "chat") == ["completed"] * 2
    async with world.runner("hibernating", store) as runner:
        await runner.run("go")
    refusal = await old("list", "chat")
    assert refusal.startswith("StoreError")
    assert "upgrade trioagent" in refusal


async def test_the_release_lists_and_aborts_a_graph_and_asks_for_an_upgrade_to_go_on(store, old):
    async with Runner(graph_apps.load("shop"), store=store, app="chat") as runner:
        await runner.run("order", session="chat")
        await runner.run("refund", run_id="cashier", session="cashier")
        assert await old("list", "chat") == ["completed", "waiting"]
        refusal = await old("start", "chat", "turn")
        assert refusal.startswith("StoreError")
        assert "upgrade trioagent" in refusal
        assert (await old("abort", "cashier"))[0] == "aborted"
        for session, last in (
            ("chat", "shop All done."),
            ("cashier", "returns adk_request_confirmation: error"),
        ):
            assert (await runner.run("recall", session=session)).output[-1] == last


async def test_the_first_release_is_told_of_media_in_words_and_leaves_it_whole(old, store):
    shot = tool(lambda: ["The page:", Image(b"pixels")], name="shot")
    looker = scripted(call("shot"), "Seen.", name="looker", tools=[shot])
    async with Runner(looker, store=store) as runner:
        await runner.run("go", run_id="new", session="looker")
        assert await old("start", "looker") == [
            "completed",
            "['The page:', '[Image: image/png, 6 bytes]']",
            [],
        ]
        assert (await results(runner, "new"))[0].parts == (Image(b"pixels"),)
