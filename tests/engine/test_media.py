"""Pictures and files in tools' results: what is stored, what a model gets, and what it does not."""

import collections
import dataclasses
import types
from typing import Annotated, Any

import pydantic
import pytest

from tests.support.basics import Gate, finish, results, scripted, stop_in
from trioagent import (
    Abort,
    Agent,
    BadAnswer,
    Compaction,
    ContextOverflow,
    Deferred,
    Detach,
    EffectContext,
    File,
    Hooks,
    Image,
    MediaRefused,
    MemoryStore,
    ModelError,
    Runner,
    Sequential,
    Text,
    ToolContext,
    ToolReport,
    Workflow,
    effect,
    tool,
)
from trioagent.testing import Scenario, ScriptedModel, call, explore

SHOT, PDF, BAD = Image(b"pixels"), File(b"%PDF", name="a.pdf"), Image(b"bad", "image/tiff")
LABEL = "[Image: image/png, 6 bytes]"


@dataclasses.dataclass
class Page:
    title: str
    shot: Image


class Report(pydantic.BaseModel):
    shots: list[Image]
    scan: Image = pydantic.Field(BAD, exclude=True)


@dataclasses.dataclass
class Card:
    shot: Image
    pin: Annotated[str, pydantic.Field(exclude=True)] = "1234"


class Screenshot(Image):
    pass


def giving(*values):
    left = list(values)

    async def look():
        return left.pop(0)

    return tool(look)


def media(request):
    return [p for each in request.transcript() for p in each.parts if isinstance(p, Image | File)]


def words(request):
    return " ".join(p.text for each in request.transcript() for p in each.parts if type(p) is Text)


def picky(error, is_refused, looks):
    """A model that looks so many times in each turn. It keeps the requests that it has taken."""

    def reply(request):
        if is_refused(media(request)):
            model.refusals += 1
            return error("no")
        model.taken.append(request)
        return call("look") if request.step < looks else "Seen."

    model = ScriptedModel(reply)
    model.taken, model.refusals = [], 0
    return model


@pytest.mark.parametrize(
    ("given", "value", "parts"),
    [
        (SHOT, LABEL, [SHOT]),
        (Screenshot(b"pixels"), LABEL, [SHOT]),
        (Image(url="data:image/png;base64,cGl4ZWxz"), LABEL, [SHOT]),
        (Image(url="https://a.example"), "[Image at https://a.example]", None),
        (
            ("a", Text("b"), SHOT, {"n": 1}, PDF),
            ["a", "b", LABEL, {"n": 1}, "[File a.pdf: application/pdf, 4 bytes]"],
            [SHOT, PDF],
        ),
        ({"pages": [Page("a", SHOT)]}, {"pages": [{"title": "a", "shot": LABEL}]}, [SHOT]),
        (Report(shots=[SHOT]), {"shots": [LABEL]}, [SHOT]),
        (Card(SHOT), {"shot": LABEL}, [SHOT]),
        (types.MappingProxyType({"a": collections.deque([{SHOT}])}), {"a": [[LABEL]]}, [SHOT]),
    ],
)
async def test_media_is_stored_beside_a_value_that_names_it(store, given, value, parts):
    agent = scripted(call("look"), "Seen.", tools=[giving(given)])
    async with Runner(agent, store=store) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert (result.value, list(result.parts)) == (value, parts or [given])
    assert media(agent.model.requests[-1]) == list(result.parts)


async def test_a_message_may_hold_a_subclass_of_a_part(store):
    class Screenshot(Image):
        pass

    async with Runner(Agent("a", model=ScriptedModel(["seen"])), store=store) as runner:
        for _ in range(2):  # The second is a retry, which has to equal what is stored.
            await runner.run([Screenshot(b"png")], run_id="r", session="s")
        assert (await runner.session("s")).events[0].parts == (Image(b"png"),)


async def test_plain_bytes_are_kept_and_named_and_never_sent(caplog):
    agent = scripted(call("look"), "Seen.", tools=[giving(b"\x89PNG")])
    async with Runner(agent) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert result.parts == (File(b"\x89PNG", "application/octet-stream", name="bytes"),)
    assert media(agent.model.requests[-1]) == []
    assert "its type is unknown" in words(agent.model.requests[-1])
    assert "return Image(data, media_type)" in caplog.text


async def test_what_is_over_the_limit_is_named_and_the_rest_is_kept(caplog):
    agent = scripted(call("look"), "Seen.", tools=[giving([Image(bytes(33 << 20)), SHOT])])
    async with Runner(agent) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert (result.error_code, result.parts) == (None, (SHOT,))
    assert "34,603,008 bytes go over the limit of 32 MiB" in result.value[0]
    assert "over 32 MiB" in caplog.text


async def test_a_hook_is_given_the_media_and_what_it_replaces_is_not_stored():
    hooks = Hooks(after_tool=lambda ctx, call, value: PDF if value is SHOT else None)
    agent = scripted(call("look"), "Seen.", tools=[giving(SHOT)], hooks=hooks)
    async with Runner(agent) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert (result.parts, result.from_hook) == ((PDF,), True)


async def test_a_background_tool_may_emit_media_and_end_with_it():
    @tool(background=True)
    async def watch(ctx: ToolContext):
        ctx.emit(["frame", SHOT])
        return PDF

    agent = scripted(call("watch"), "Seen.", tools=[watch])
    async with Runner(agent) as runner:
        await runner.run("go")
    last = agent.model.requests[-1]
    reports = [each for each in last.messages if isinstance(each, ToolReport)]
    assert [update for each in reports for update in each.updates] == [["frame", LABEL]]
    assert media(last) == [SHOT, PDF]


async def test_the_next_agent_sees_it_and_a_summary_names_it():
    first = scripted(call("look"), "Seen.", name="first", tools=[giving(SHOT)])
    second = scripted("Me too.", name="second")
    third = scripted("Gist.", name="third", compaction=Compaction(after_messages=2, keep=1))
    async with Runner(Sequential("all", [first, second, third])) as runner:
        await runner.run("go")
    summary, after = third.model.requests
    assert [media(each) for each in (*second.model.requests, summary, after)] == [[SHOT], [], []]
    assert LABEL in words(summary)


async def test_a_cap_shortens_the_text_and_keeps_the_picture():
    look = tool(lambda: ["x" * 1000, SHOT], name="look", max_result_chars=200)
    agent = scripted(call("look"), "Seen.", tools=[look])
    async with Runner(agent) as runner:
        await runner.run("go")
    result = agent.model.requests[-1].messages[-1]
    assert len(result.value) <= 200
    assert result.parts == (SHOT,)


async def test_a_refused_picture_costs_neither_the_run_nor_other_pictures(store):
    model, mine = picky(MediaRefused, lambda sent: BAD in sent, looks=3), Image(b"mine")
    agent = Agent("a", model=model, tools=[giving(SHOT, BAD, PDF, "", "", "")])
    async with Runner(agent, store=store) as runner:
        record = await runner.run(["See.", mine], session="s")
        assert [each.parts for each in await results(runner, record.id)][1] == (BAD,)
    async with Runner(agent, store=store) as runner:
        await runner.run("And now?", session="s")
    assert (record.text, model.refusals) == ("Seen.", 2)
    assert media(model.taken[-1]) == [mine, SHOT, PDF]
    assert "your server did not take it: an image (image/tiff)" in words(model.taken[-1])


@pytest.mark.parametrize("error", [MediaRefused, ContextOverflow])
async def test_with_too_many_pictures_the_oldest_go(error):
    shots = [Image(bytes([n]) * 5000) for n in range(12)]
    model = picky(error, lambda sent: len(sent) > 5, looks=12)
    async with Runner(Agent("a", model=model, tools=[giving(*shots)])) as runner:
        assert (await runner.run("go")).text == "Seen."
    assert [media(request)[-1] for request in model.taken[1:]] == shots
    assert model.refusals <= 3


async def test_one_picture_that_dwarfs_the_rest_goes_alone():
    huge = Image(bytes(100_000))
    model = picky(ContextOverflow, lambda sent: huge in sent, looks=2)
    async with Runner(Agent("a", model=model, tools=[giving(SHOT, huge)])) as runner:
        await runner.run("go")
    assert (media(model.taken[-1]), model.refusals) == ([SHOT], 1)


async def test_a_refusal_with_another_cause_costs_the_history_nothing():
    is_down = True
    model = picky(MediaRefused, lambda sent: is_down and len(model.taken) == 2, looks=2)
    async with Runner(Agent("a", model=model, tools=[giving(SHOT, PDF)])) as runner:
        with pytest.raises(MediaRefused, match="did not help"):
            await runner.run("go", run_id="r")
        is_down = False
        await finish(runner, "r")
    assert media(model.taken[-1]) == [SHOT, PDF]


@pytest.mark.parametrize("error", [MediaRefused, ContextOverflow])
async def test_in_an_outage_the_fallback_goes_without_and_the_history_keeps_it(error):
    back = picky(error, lambda sent: False, looks=0)
    spare = picky(error, lambda sent: BAD in sent, looks=2)
    down = ScriptedModel(lambda _: ModelError("down"))
    agent = Agent("a", model=down, fallback=spare, tools=[giving(SHOT, BAD)])
    async with Runner(agent, store=(store := MemoryStore())) as runner:
        assert (await runner.run("go", session="s")).text == "Seen."
    async with Runner(Agent("a", model=back), store=store) as runner:
        await runner.run("And now?", session="s")
    assert (media(spare.taken[-1]), media(back.taken[-1])) == ([SHOT], [SHOT, BAD])
    assert "did not take it: an image (image/tiff)" in words(spare.taken[-1])


LARGE, LINK = Image(bytes(1_100_000)), Image(url="https://a.example")


@pytest.mark.parametrize(
    ("kind", "made", "parts"),
    [
        (Image, LARGE, [LARGE]),
        (Any, {"a": [1, LINK]}, [LINK]),
        (dict, {"a": PDF}, [PDF]),
        (list[str | Image | File], [LABEL, SHOT, PDF], [SHOT, PDF]),
        (Page, Page("a", SHOT), [SHOT]),
        (Report | None, Report(shots=[SHOT]), [SHOT]),
        (Image | None, None, []),
    ],
)
async def test_an_effect_makes_its_picture_once_and_may_be_undone(tmp_path, kind, made, parts):
    gate, seen, store = Gate(), [], tmp_path / "runs.db"

    @effect
    async def draw(ctx: EffectContext) -> kind:
        seen.append("paid")
        return made

    @draw.undo
    async def erase(ctx, result):
        seen.append(result)

    @tool
    async def look(ctx: ToolContext):
        seen.append(await draw(ctx))
        await gate._run(ctx)

    agent = scripted(call("draw"), call("look"), "Seen.", tools=[tool(draw), look])
    async with Runner(agent, store=store, effects=[draw]) as runner:
        record = await stop_in(runner, gate, Detach())
    assert media(agent.model.requests[-1]) == parts
    assert len(repr([each.result for each in record.effects])) < 500
    gate = Gate()
    async with Runner(agent, store=store, effects=[draw]) as runner:
        async with runner.resume(record.id) as run:
            await gate.entered()
            run.stop(Abort())
    assert seen[:5] == ["paid", "paid", made, made, made]


async def test_an_effect_never_gives_a_mask_for_a_secret_beside_its_picture():
    @effect
    async def enrol(ctx: EffectContext) -> tuple[Image, pydantic.SecretStr]:
        return SHOT, pydantic.SecretStr("hunter2")

    async with Runner(scripted(call("enrol"), "Seen.", tools=[tool(enrol)])) as runner:
        [made] = (await runner.run("go")).effects
    assert (made.status, made.result) == ("uncertain", [LABEL, "**********"])
    assert "holds a secret" in made.error


def test_a_model_cannot_be_asked_for_a_picture_as_an_argument():
    def edit(shot: Image): ...

    with pytest.raises(TypeError, match="shot"):
        scripted(tools=[tool(edit)])


async def test_media_in_an_answer_is_never_dropped_in_silence(caplog):
    async with Runner(scripted(call("look"), "Seen.", tools=[giving(Deferred())])) as runner:
        record = await runner.run("go")
        [question] = record.questions
        with pytest.raises(BadAnswer, match=r"an image \(image/png\).*have a tool return"):
            await finish(runner, record.id, answers={question.id: [SHOT]})
        assert (await finish(runner, record.id, answers={question.id: [LINK]})).text == "Seen."
    assert "no model would see an image given by its URL" in caplog.text


async def test_a_picture_in_a_workflows_answer_is_not_lost_in_silence(caplog):
    async def draw(ctx):
        return {"chart": LINK}

    async with Runner(Workflow("draw", draw)) as runner:
        assert (await runner.run("go")).status == "completed"
    assert "the answer is JSON, so no model would see an image" in caplog.text


async def test_a_run_whose_effect_has_given_a_picture_is_compatible(store):
    made, gate = [], Gate()

    @effect
    async def render(ctx) -> Image:
        made.append(SHOT)
        return SHOT

    async def look(ctx: ToolContext):
        shot = await render(ctx)
        await gate.tool(ctx)
        return shot

    agent = scripted(call("look"), "Seen.", tools=[look])
    async with Runner(agent, store=store, effects=[render]) as runner:
        record = await stop_in(runner, gate, Detach())
        gate.open()
        assert (await finish(runner, record.id)).text == "Seen."
    assert made == media(agent.model.requests[-1]) == [SHOT]


async def test_another_worker_goes_on_with_the_picture(store):
    gate = Gate()
    agent = scripted(call("look"), call("gate"), "Seen.", tools=[giving(SHOT), gate.tool])
    async with Runner(agent, store=store) as runner:
        record = await stop_in(runner, gate, Detach())
    gate.open()
    async with Runner(agent, store=store) as runner:
        await finish(runner, record.id)
    assert media(agent.model.requests[-1]) == [SHOT]


@pytest.mark.slow
def test_the_promises_hold_for_a_refused_picture():
    async def look():
        return ["The page:", BAD]

    model = picky(MediaRefused, lambda sent: BAD in sent, looks=1)
    explore(lambda: Scenario(Agent("a", model=model, tools=[look]), "go"), budget=40)
