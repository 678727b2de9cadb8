"""Edits and regenerates that are repeated, cut off, overtaken or sent by a stale tab."""

import pytest

from tests.server.chat.bench import served
from tests.server.chat.test_ai_sdk import REGENERATE, body, post, refusal, said, text_in, texts
from trioagent import Runner, StoreError

CONFLICT = 409, "RunConflict"


async def talk(bench, *words, **more):
    """Send the messages m1, m2 and so on, and return the ids of their answers."""
    turns = [await post(bench, said(text, f"m{at}"), **more) for at, text in enumerate(words, 1)]
    return [chunks[0]["messageId"] for chunks in turns]


@pytest.fixture
def before_rollback(monkeypatch):
    """Holds, by the id of a run, what is to happen once just before that run is stopped."""
    due, stop = {}, Runner.stop

    async def stop_later(self, run_id, *args, **options):
        if run_id in due:
            await due.pop(run_id)()
        return await stop(self, run_id, *args, **options)

    monkeypatch.setattr(Runner, "stop", stop_later)
    return due


async def lose_the_store():
    raise StoreError("it is down")


async def test_a_regenerate_that_may_be_a_retry_calls_no_tool_again():
    async with served() as bench:
        [answer] = await talk(bench, "look")
        assert await refusal(bench, said("look"), **REGENERATE) == CONFLICT
        unseen = await post(bench, said("look"), **REGENERATE, replaces="")
        assert (unseen[0]["messageId"], bench.made) == (answer, ["look"])
        for _ in range(2):
            await post(bench, said("look"), **REGENERATE, replaces=answer)
        assert bench.made == ["look", "look"]


async def test_a_stale_tab_takes_back_nothing_that_it_has_not_seen():
    async with served() as bench:
        first, _ = await talk(bench, "One", "Two")
        assert await refusal(bench, said("One"), **REGENERATE) == CONFLICT
        await post(bench, said("Un"), messageId="m1")
        assert await refusal(bench, said("One"), **REGENERATE, messageId=first) == CONFLICT
        assert await texts(bench) == ["Un", "Answer 3."]


async def test_a_message_that_was_taken_back_does_not_run_again_and_its_effect_is_told():
    async with served() as bench:
        _, charged, _ = await talk(bench, "One", "charge", "Three")
        await post(bench, said("Un"), messageId="m1", effects="keep")
        assert "charge" in bench.requests[-1].messages[0].text
        assert [each.status for each in (await bench.runner.get(charged)).effects] == ["done"]
        assert await refusal(bench, said("charge", "m2")) == CONFLICT
        assert await refusal(bench, said("charge", "m2"), **REGENERATE) == CONFLICT
    assert bench.made == ["charge"]


async def test_an_edit_that_is_cut_off_says_so_and_is_finished_by_a_repeat(before_rollback):
    async with served() as bench:
        first, _ = await talk(bench, "One", "charge")
        before_rollback[first] = lose_the_store
        edit = {"messageId": "m1", "effects": "undo"}
        error = (await bench.client.post("/ai-sdk", json=body(said("Un"), **edit))).json()["error"]
        fork = (await post(bench, said("Un"), **edit))[0]["messageMetadata"]["fork"]
        assert fork in error["message"]
        assert (await texts(bench, fork))[:3] == ["One", "Answer 1.", "charge"]
        assert await texts(bench) == ["Un", "Answer 4."]
    assert bench.made == ["charge", "refund"]


async def test_a_regenerate_whose_run_could_not_start_keeps_its_state(monkeypatch):
    async with served() as bench:
        [answer] = await talk(bench, "Hi", state={"plan": "gold"})
        with monkeypatch.context() as patch:
            patch.setattr(
                "trioagent.server._service.Service.start", lambda *_, **__: lose_the_store()
            )
            assert (await refusal(bench, said("Hi"), **REGENERATE, messageId=answer))[0] == 503
        await post(bench, said("Hi"), **REGENERATE, messageId=answer)
        assert (await bench.runner.session("c")).state == {"plan": "gold"}


async def test_a_turn_that_overtakes_an_edit_is_in_the_next_fork(before_rollback):
    async with served() as bench:
        first, _ = await talk(bench, "One", "Two")
        before_rollback[first] = lambda: post(bench, said("Three", "m3"))
        assert await refusal(bench, said("Un"), messageId="m1") == CONFLICT
        fork = (await post(bench, said("Un"), messageId="m1"))[0]["messageMetadata"]["fork"]
        assert (await texts(bench, fork))[::2] == ["One", "Three"]


async def test_an_edit_that_its_repeat_overtakes_gets_the_same_answer(before_rollback):
    async with served() as bench:
        first, _ = await talk(bench, "One", "Two")
        before_rollback[first] = lambda: post(bench, said("look"), messageId="m1")
        assert text_in(await post(bench, said("look"), messageId="m1")) == "One moment.Got sunny."
    assert bench.made == ["look"]


async def test_the_fork_of_a_chat_with_the_longest_id_can_be_opened():
    async with served() as bench:
        await talk(bench, "One", "Two", id="c" * 400)
        chunks = await post(bench, said("Un"), messageId="m1", id="c" * 400)
        assert (await texts(bench, chunks[0]["messageMetadata"]["fork"]))[::2] == ["One", "Two"]
