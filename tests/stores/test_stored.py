"""Stores that earlier versions wrote. Every later format must pass these tests as they are."""

import collections
import contextlib
import json
import re
import shutil
import sqlite3
import typing
from pathlib import Path

import attrs
import pytest

import trioagent
from tests.stored import detail_scenes, effect_agents, graph_scenes, media_scenes, upkeep_scenes
from tests.stored.agents import AWKWARD, Ticket, World
from tests.stored.reading import as_known, read
from tests.support import graph_apps
from tests.support.servers import postgres
from trioagent import (
    Abort,
    BadAnswer,
    Citation,
    EffectNotice,
    EffectRecord,
    Event,
    Handover,
    ModelMessage,
    Question,
    Receipt,
    Rollback,
    Runner,
    RunRecord,
    StopReason,
    Usage,
    UserMessage,
)
from trioagent.records import _codec, _events
from trioagent.records._effects import EffectRow
from trioagent.records._rows import RunRow
from trioagent.testing import audit

STORED = Path(__file__).parents[1] / "stored"
FOLDERS = sorted(path.parent for path in STORED.glob("*/sqlite.json"))
OVER = ("completed", "aborted", "rolled_back")
NEVER_STORED = {
    *("Event", "StateEvent", "StopReason"),
    *("TextDelta", "ReasoningDelta", "ArgumentsDelta", "ToolUpdate"),
}
ANSWERS = {"pay": True, "order": "shipped", "ask": "blue"}
RESUMED = "note(a) note(b) hold(try 2 sees a)"
CRASHED = "note(a) hold(try 2 sees a) once(CALL_INTERRUPTED)"

# For each unfinished root run: the tools that must still be entered, and what it then answers.
ENDINGS = {
    "detached": ("hold", "note(a) note(b) hold(try 2 sees a+user:seen)"),
    "handed_over": ("hold", f"child({RESUMED})"),
    "desk": ("hold", RESUMED),
    "composed": ("hold hold", f"note(q) {RESUMED} hold(try 1 sees a+b+q)"),
    "workflow": (
        "hold",
        {"urgent": True, "said": "note(user:pages) hold(try 2 sees topic+user:pages)"},
    ),
    "pending": ("block", "block(try 2)"),
    "over_budget": ("hold note", "note(a) note(b) hold(try 1 sees a)"),
    "partial": ("", "A whole answer."),
    "failed": ("", "Back again."),
    "deferred": ("ask hold", "order(shipped) ask(blue) hold(try 1 sees ordered)"),
    "asks_below": ("pay", "cashier(note(a) pay(4 paid))"),
    "confirm": ("pay", "pay(1 paid) pay(DECLINED) pay(3 paid)"),
    "crashed": ("hold", CRASHED),
    "queued": ("hold note once", f"{CRASHED} note(a) hold(try 1 sees a) once(try 1 sees a)"),
    "nested": ("delegate hold", "delegate(note(a) note(a) note(a) note(b) hold(try 2 sees a+m+z))"),
    "background": ("watch", "watch(try 2)"),
    "handling": ("", "aborted"),
    "stopping": ("", "aborted"),
}

# For each root run with something left to do: the effects, checks and undos that must still be
# entered, in order, and what it then answers.
EFFECT_ENDINGS = {
    "undo_due": ("undo stubborn", "do(TOOL_ERROR)"),
    "aborted_elsewhere": ("undo b, undo a", "aborted"),
    "cut_off": ("check lost, buy lost, buy b", "do(a@2030 lost@2030 b@2030)"),
    "held_back": ("undo slow, undo a", "do(TOOL_ERROR)"),
    "sleeping": ("buy b", "child(do(a@2030 b@2030))"),
    "hibernating": ("undo a", "aborted"),
    "asking": ("buy b", "do(a@2030 Decline(why='not yet') blue b@2030)"),
    "answered": ("", "child(do(a@2030 True) pay(1 EUR))"),
    "declined": ("", "do(Decline(why='too dear')) pay(DECLINED)"),
    "expiring": ("undo ordered", "do(expired) pay(EXPIRED) order(EXPIRED)"),
    "withdrawn": ("check lost, undo lost", "do(blue)"),
    "workflow": ("", ["own", "ModelError", "blue"]),
    "crashed": ("check landed, buy b", "do(a@2030 landed@2030 b@2030)"),
    "undoing": ("undo slow, undo a", "aborted"),
    "step_undoing": ("undo slow", ["own", "ModelError", "blue"]),
}
# What a worker leaves unfinished, because it needs an answer, a resume, or most of a century.
NOT_FOR_A_WORKER = {
    *("asking", "withdrawn", "workflow", "step_undoing"),
    *("cut_off", "held_back", "hibernating"),
}

# For each unfinished run of a graph: its answer, what must still be entered, and what it then says.
GRAPH_ENDINGS = {
    "ask": ("red", ["wrap"], '{"wrapped": "red"}'),
    "refund": (True, ["refund", "model"], "Got [{'refunded': 5}]."),
    "key": (None, [], "The key has 6 letters."),
    "as_a_tool": ("red", [], "Got {'painted': 'red'}."),
    "killed": (None, ["ship", "model"], "Got [{'paid': 5}, {'shipped': True}]."),
}


def made_in(name):
    """Give a test only the stores of one folder, because it knows their runs."""
    return pytest.mark.parametrize("folder", [STORED / name], ids=[name])


@pytest.fixture(scope="module")
def cluster():
    yield from postgres.cluster_for_tests()


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def kind(request):
    return request.param


@pytest.fixture
def store(folder, kind, request, tmp_path):
    if kind == "sqlite":
        return shutil.copyfile(folder / "runs.sqlite3", tmp_path / "runs.db")
    url = request.getfixturevalue("cluster").emptied_database()
    postgres.sql(url, (folder / "postgres.sql").read_text())
    return url


@pytest.fixture
def known(folder, kind):
    return json.loads((folder / f"{kind}.json").read_text())["read"]


def assert_same(found, known):
    assert len(found) == len(known)
    for new, old in zip(found, known, strict=True):
        # As text, or True would pass for 1.
        assert json.dumps(as_known(new, old), sort_keys=True) == json.dumps(old, sort_keys=True)


async def assert_sound(store, known):
    """What was stored is still there, no run was begun anew, and the promises hold."""
    found = await read(store)
    events = {(each["run_id"], each["seq"]): each for each in found if "seq" in each}
    old = [each for each in known if "seq" in each]
    assert_same([events[each["run_id"], each["seq"]] for each in old], old)
    records = [each for each in found if each["@"] == "RunRecord"]
    assert {each["id"] for each in records} == {each["run_id"] for each in old}
    assert all(each["status"] in OVER for each in records)
    assert await audit(store) == []


async def unfinished(runner):
    records = await runner.runs(limit=None)
    return {each.id: each for each in records if not each.parent_id and each.status not in OVER}


async def test_it_reads_as_it_did(store, known):
    assert_same(await read(store), known)
    assert await audit(store) == []


@made_in("format-1")
async def test_every_run_goes_on_to_its_end(store, known):
    world, recovered = World(), []
    async with Runner(None, store=store) as reader:
        waiting = await unfinished(reader)
        for app in dict.fromkeys(record.app for record in waiting.values()):
            async with world.runner(app, reader.store) as runner:
                recovered += [record.id for record in await runner.recover()]
        for record in (await unfinished(reader)).values():
            answers = {each.call_id: ANSWERS[each.tool] for each in record.questions}
            async with world.runner(record.app, reader.store) as runner:
                async with runner.resume(record.id, answers=answers) as run:
                    await run.wait()

        for run_id in waiting:
            family = [await reader.get(run_id), *await reader.runs(parent=run_id)]
            tools = {each.call_id: each.tool for record in family for each in record.receipts}
            entered = sorted(tools[call_id] for call_id in world.entered if call_id in tools)
            ending = family[0].output if family[0].status == "completed" else family[0].status
            assert (" ".join(entered), ending) == ENDINGS[run_id]

    stopping = [each.id for each in waiting.values() if each.status == "stopping"]
    left = [each.id for each in waiting.values() if isinstance(each.reason, Handover)]
    assert sorted(recovered) == sorted(stopping + left)
    assert sorted(world.handled) == sorted(stopping)
    receipts = [receipt for each in known for receipt in each.get("receipts", ())]
    finished = {each["call_id"] for each in receipts if each["status"] == "completed"}
    assert finished.isdisjoint(world.entered)
    await assert_sound(store, known)


@made_in("format-1")
async def test_every_run_can_be_aborted(store, known):
    world = World()
    async with Runner(None, store=store) as reader:
        waiting = await unfinished(reader)
        for record in waiting.values():
            async with world.runner(record.app, reader.store) as runner:
                record = await runner.stop(record.id, Abort())
                assert record.status == "aborted"
                if record.id != "queued":  # It had done nothing, so it has nothing to undo.
                    assert record.abort_handler == "completed"
                    assert "undone" in (await runner.session(record.session_id)).state

    assert sorted(world.handled) == sorted(waiting.keys() - {"queued"})
    assert world.entered == []
    await assert_sound(store, known)


@made_in("format-1")
async def test_finished_sessions_go_on(store):
    world = World()
    async with world.runner("chat", store) as runner:
        assert (await runner.run("four", session="chat")).text == "Gist."
        assert (await runner.session("chat")).state == {"plan": "free", "user:name": "Ann"}
    async with world.runner("triage", store) as runner:
        retried = await runner.run("go", run_id="triage", session="triage")
        assert retried.output == Ticket(urgent=True, topic="outage")
    async with world.runner("odd", store) as runner:
        await runner.stop(AWKWARD, Rollback())
        session = await runner.session(AWKWARD, user=AWKWARD)
        assert (session.events, set(session.state)) == ((), {"app:plan", f"user:{AWKWARD}"})
    assert world.entered == []
    assert await audit(store) == []


async def effects_under(runner, run_id):
    return [effect for record, _ in await runner.tree(run_id) for effect in record.effects]


async def assert_keys_are_kept(reader, known):
    """An effect that had begun is found under its key, and is not made again under another."""
    before = {each["key"] for record in known for each in record.get("effects", ())}
    records = await reader.runs(limit=None)
    assert before <= {each.key for record in records for each in record.effects}
    for record in records:
        names = [(each.call_id, each.step, each.name, each.label) for each in record.effects]
        assert len(names) == len(set(names))


@made_in("format-1-effects")
async def test_effects_and_waits_go_on_to_their_ends(store, known):
    world = effect_agents.World()
    async with Runner(None, store=store) as reader:
        for question in (await reader.get("expiring")).questions:
            with pytest.raises(BadAnswer, match="expired"):
                await reader.answer("expiring", {question.id: True})
        for app in effect_agents.AGENTS:
            async with world.runner(app, reader.store) as runner:
                assert await runner.check() == []
                await runner.recover()
        left = await unfinished(reader)
        assert left.keys() == NOT_FOR_A_WORKER
        for record in left.values():
            async with world.runner(record.app, reader.store) as runner:
                answers = {question.id: "blue" for question in record.questions}
                async with runner.resume(record.id, answers=answers) as run:
                    await run.wait()
                if record.id == "hibernating":
                    assert (run.record.status, run.record.wakes_at) == ("waiting", record.wakes_at)
                    await runner.stop(record.id, Abort())

        endings = {}
        for run_id in EFFECT_ENDINGS:
            keys = {each.key for each in await effects_under(reader, run_id)}
            entered = [f"{role} {what}" for role, what, key in world.entered if key in keys]
            world.entered = [each for each in world.entered if each[-1] not in keys]
            record = await reader.get(run_id)
            ending = record.output if record.status == "completed" else record.status
            endings[run_id] = ", ".join(entered), ending
        assert (endings, world.entered) == (EFFECT_ENDINGS, [])
        assert await reader.runs(undo_due=True) == []
        await assert_keys_are_kept(reader, known)
    await assert_sound(store, known)


@made_in("format-1-effects")
async def test_an_abort_undoes_the_stored_effects(store, known):
    world = effect_agents.World()
    async with Runner(None, store=store) as reader:
        for record in (await unfinished(reader)).values():
            effects = await effects_under(reader, record.id)
            standing = [each.key for each in effects if each.status != "undone"]
            world.entered = []
            async with world.runner(record.app, reader.store) as runner:
                assert (await runner.stop(record.id, Abort())).status == "aborted"
            assert [key for role, _, key in world.entered if role != "check"] == standing[::-1]
            assert all(each.status == "undone" for each in await effects_under(reader, record.id))
    await assert_sound(store, known)


@made_in("format-1-effects")
async def test_finished_sessions_keep_their_effects(store):
    world = effect_agents.World()
    async with world.runner("booked", store) as runner:
        due = await runner.runs(undo_due=True)
        apps = {"undo_due", "aborted_elsewhere", "held_back", "undoing", "step_undoing"}
        assert {record.app for record in due} == apps
        record = await runner.stop("booked", Rollback(), effects="undo")
        assert [each.status for each in record.effects] == ["done", "undone", "done", "uncertain"]
        assert [each[:2] for each in world.entered] == [("undo", "a")]
    async with world.runner("told", store) as runner:
        for session in ("told", "yet to be told"):
            async with runner.start("And now?", session=session) as run:
                [notice] = [event async for event in run if isinstance(event, EffectNotice)]
            assert "were undone: buy" in notice.text
    assert await audit(store) == []


@pytest.mark.slow
@made_in("format-1-graphs")
async def test_graphs_go_on_to_their_ends(store, known, monkeypatch):
    monkeypatch.setenv("TRIOAGENT_SECRET_KEY", graph_scenes.SECRET_KEY)
    async with Runner(None, store=store) as reader:
        left = await unfinished(reader)
    assert left.keys() == GRAPH_ENDINGS.keys()
    for record in left.values():
        answer, *ending = GRAPH_ENDINGS[record.id]
        answers = {question.id: answer for question in record.questions}
        async with Runner(graph_apps.load(record.app), store=store) as runner:
            async with runner.resume(record.id, answers=answers) as run:
                ended = await run.wait()
        assert [graph_apps.work(), ended.text] == ending
        assert [r.call_id for r in ended.receipts] == [r.call_id for r in record.receipts]
    await assert_sound(store, known)


@pytest.mark.slow
@made_in("format-1-graphs")
async def test_graphs_can_be_aborted_and_their_sessions_go_on(store, known):
    async with Runner(graph_apps.load("shop"), store=store) as runner:
        for run_id in await unfinished(runner):
            await runner.stop(run_id, Abort())
        await assert_sound(store, known)
        for session, last in (
            ("order", "shop All done."),
            ("ask", "shop adk_request_input: error"),
            ("aborted", "packer pay: {'paid': 5} ship: error"),
            ("killed", "packer pay: {'paid': 5} ship: error"),
        ):
            assert (await runner.run("recall", session=session)).output[-1] == last


@made_in("format-1-media")
async def test_media_and_what_was_left_out_go_on_as_they_were(store, known):
    model, rendered = media_scenes.Picky(), []
    agent = media_scenes.agent(model)
    async with Runner(agent, store=store, effects=[media_scenes.render]) as runner:
        [question] = (await runner.get("drawn")).questions
        async with runner.resume("drawn", answers={question.id: True}, deps=rendered) as run:
            await run.wait()
        # The effect's picture comes back, and is not made again.
        assert (rendered, model.sent.pop()) == ([], [media_scenes.SHOT])
        async with runner.resume("killed") as run:
            record = await run.wait()
        await assert_sound(store, known)
        # No request is refused, because what the model has not taken is still left out.
        assert model.sent == [[media_scenes.SHOT, media_scenes.REPORT, media_scenes.LINK] * 2]
        assert record.text == "Seen."
        assert (await runner.get("elsewhere")).total_usage.cache_read_tokens == 3 * 4


@made_in("format-1-upkeep")
async def test_what_the_runtime_kept_for_itself_still_holds(store, known):
    entered = []
    async with upkeep_scenes.runner_of(store, entered) as runner:
        kept = await runner.get("kept")
        assert kept.linger == trioagent.Linger(3600)
        assert kept.total_usage.input_tokens - kept.usage.input_tokens == 10
        assert (await runner.stop("kept", Abort())).effects[-1].kept
        await runner.stop("failed", Abort())
        await runner.recover()
        async with runner.resume("left_behind") as run:
            await run.wait()
        assert sorted(entered) == ["handler"] * 3 + ["slow"]
        await assert_sound(store, known)

        async with runner.start("", session="kept") as run:
            [notice] = [event.text async for event in run if isinstance(event, EffectNotice)]
        assert notice.endswith("Effects that stand: buy {}.")  # The note is left out.
        # A turn that begins from the checkpoint is shown as much as the turns before it.
        before = (await runner.get(f"turn {upkeep_scenes.TURNS - 2}")).text
        assert (await runner.run("dump", session="long")).text == before
        assert (await runner.session("long")).state == {"dumps": upkeep_scenes.TURNS + 1}


@made_in("format-1-details")
async def test_the_rarer_fields_keep_their_meaning(store, known):
    model = detail_scenes.OnePicture()
    async with detail_scenes.runner_of(store, model) as runner:
        assert (await runner.get("survivor")).linger == detail_scenes.LINGER
        await runner.recover()
        await runner.stop("behind", Abort())
        assert (await runner.get("survivor")).status == "completed"
        await assert_sound(store, known)
        # The turn begins from the checkpoint, which says what the model has not taken.
        model.pictures.clear()
        await runner.run("", session="long")
        assert model.pictures == [[detail_scenes.SECOND]]


def stored_json(folder, kind):
    """Yield the rows, events and effects of a store, each as the JSON object that it is."""
    if kind == "postgres":
        dump = (folder / "postgres.sql").read_text()
    else:
        uri = f"{(folder / 'runs.sqlite3').as_uri()}?immutable=1"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as db:
            dump = "\n".join(db.iterdump())
    for text in re.findall(r"""(?m), ?'(\{"(?:type|id|run_id)":.*\})'\);$""", dump):
        yield json.loads(text.replace("''", "'"))


def stored_fields(kind):
    """Return, by the name of a class, the fields that some stored object of that class has."""
    found = collections.defaultdict(set)
    for data in (each for folder in FOLDERS for each in stored_json(folder, kind)):
        if "type" not in data:
            found["RunRow" if "id" in data else "EffectRow"].update(data)
            found["checkpoint"].update(data.get("checkpoint", ()))
        for each in objects_in(data, tag="type"):
            found[str(each["type"])].update(each)
    return found


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_the_stores_hold_every_class_and_field(kind):
    """Whatever the codec can write needs a store that has it. A default is never written."""
    found = stored_fields(kind)
    wanted = {
        # The row's `unknown` holds the fields of later releases, and is not stored by that name.
        *(("RunRow", name) for name in RunRow._fields if name != "unknown"),
        *(("EffectRow", name) for name in EffectRow._fields),
        ("checkpoint", "notes"),
        ("checkpoint", "stand_ins"),
    }
    for name, cls in _codec._CLASSES.items():
        wanted.add((name, "type"))
        for field in attrs.fields(cls):
            # An inherited field may be stored in any of the classes that have it.
            base = next(
                c for c in cls.__mro__[::-1] if field.name in c.__dict__.get("__slots__", ())
            )
            wanted.add((base.__name__, field.alias))
            found[base.__name__] |= found[name] & {field.alias}
    assert {(name, field) for name, field in wanted if field not in found[name]} == set()


def test_every_kind_of_event_is_in_the_codec_or_is_never_stored():
    kinds = {
        cls for cls in vars(_events).values() if isinstance(cls, type) and issubclass(cls, Event)
    }
    assert {cls.__name__ for cls in kinds} - _codec._CLASSES.keys() == NEVER_STORED - {"StopReason"}


def objects_in(data, tag="@"):
    if isinstance(data, dict):
        yield from [data] * (tag in data)
        data = list(data.values())
    for item in data if isinstance(data, list) else ():
        yield from objects_in(item, tag)


def choices(cls, field):
    return set(typing.get_args(attrs.fields_dict(cls)[field].type))


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_the_stores_hold_some_of_everything(kind):
    """A new status or kind needs a new folder of stores, beside the old ones."""
    files = [json.loads((folder / f"{kind}.json").read_text()) for folder in FOLDERS]
    objects = list(objects_in(files))
    statuses = [(cls, "status") for cls in (RunRecord, Receipt, EffectRecord)]
    for cls, field in [*statuses, (Question, "kind")]:
        assert {each[field] for each in objects if each["@"] == cls.__name__} == choices(cls, field)

    exports = [getattr(trioagent, name) for name in trioagent.__all__]
    kinds = [
        cls for cls in exports if isinstance(cls, type) and issubclass(cls, Event | StopReason)
    ]
    for message in (UserMessage, ModelMessage):
        kinds += typing.get_args(typing.get_args(attrs.fields(message).parts.type)[0])
    kinds += [Citation, Usage]
    assert {cls.__name__ for cls in kinds} - NEVER_STORED - {each["@"] for each in objects} == set()
