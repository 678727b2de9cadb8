"""Importing the files that ADK's own runners have written."""

import asyncio
import contextlib
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
from google import adk
from google.adk.agents import LlmAgent, ParallelAgent
from google.adk.apps import App
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.auth.auth_credential import AuthCredential
from google.adk.events import Event, EventActions
from google.adk.models import Gemini, LlmResponse
from google.adk.tools import FunctionTool, LongRunningFunctionTool, ToolContext
from google.genai import types

from tests.bridge.adk.sqlite_service import sqlite_sessions
from tests.support.basics import gist, receipts, scripted
from trioagent import (
    Agent,
    Citation,
    File,
    Image,
    MemoryStore,
    Rollback,
    Runner,
    StoreError,
    Summary,
)
from trioagent.testing import audit
from trioagent_bridge.adk import ImportReport, from_adk, import_adk

pytestmark = pytest.mark.filterwarnings(r"ignore:\[EXPERIMENTAL\]")

SEALED = "INVOCATION_ABORTED"


class Script(Gemini):
    """Gives its replies in turn, and then "ok"."""

    replies: list = []  # noqa: RUF012
    requests: list = []  # noqa: RUF012

    async def generate_content_async(self, llm_request, stream=False):
        self.requests.append(llm_request.contents)
        reply = self.replies.pop(0) if self.replies else "ok"
        counts = types.GenerateContentResponseUsageMetadata(prompt_token_count=7)
        content = types.Content(role="model", parts=types.ModelContent(reply).parts)
        yield LlmResponse(content=content, usage_metadata=counts)


def llm(name, *replies, **options):
    return LlmAgent(name=name, model=Script(replies=list(replies)), **options)


def call(name, signature=None, **args):
    made = types.FunctionCall(name=name, args=args)
    return types.Part(function_call=made, thought_signature=signature)


def respond(to, **response):
    return types.Part(
        function_response=types.FunctionResponse(id=to.id, name=to.name, response=response)
    )


class Desk:
    """An ADK runner on one session. Each method runs on an asyncio loop of its own."""

    def __init__(self, path, agent, *, id="s", app="shop", state=None, service=None, **options):
        self._service = service or (lambda: sqlite_sessions(path))
        self._app = App(name=app, root_agent=agent, **options)
        self._key = {"user_id": "ann", "session_id": id}
        self.do(lambda r: r.session_service.create_session(app_name=app, state=state, **self._key))

    def do(self, function):
        async def main():
            service = self._service()
            try:
                return await function(adk.Runner(app=self._app, session_service=service))
            finally:
                if engine := getattr(service, "db_engine", None):
                    await engine.dispose()

        with ThreadPoolExecutor() as pool:
            return pool.submit(asyncio.run, main()).result()

    def say(self, *parts):
        async def say(runner):
            message = types.Content(role="user", parts=types.UserContent(list(parts)).parts)
            events = runner.run_async(**self._key, new_message=message)
            return [event async for event in events]

        return self.do(say)

    def rewind(self, events):
        target = events[0].invocation_id
        self.do(lambda r: r.rewind_async(**self._key, rewind_before_invocation_id=target))

    def session(self):
        return self.do(
            lambda r: r.session_service.get_session(app_name=self._app.name, **self._key)
        )

    def append(self, **fields):
        session, event = self.session(), Event(invocation_id="by hand", **fields)
        self.do(lambda runner: runner.session_service.append_event(session, event))


@pytest.fixture
def source(tmp_path):
    (tmp_path / "from ADK #1").mkdir()
    return tmp_path / "from ADK #1" / "session.db"


@contextlib.asynccontextmanager
async def imported(source, agent=None):
    """Give a runner on the imported sessions, and the notes as one text."""
    store = MemoryStore()
    report = await import_adk(source, store)
    assert isinstance(report, ImportReport)
    assert report.skipped == 0, report.notes
    async with Runner(agent or scripted("ok"), store=store, app="shop") as runner:
        yield runner, "\n".join(report.notes)
    assert await audit(store) == []


async def next_turn(runner):
    await runner.run("next", session="s", user="ann")
    return runner.agent.model.requests[-1].messages[:-1]


def look(item: str, tool_context: ToolContext):
    tool_context.state.update({"seen": item, "user:last": item, "app:hits": 1, "temp:x": 1})
    return {"price": 3} if item == "tea" else "none left"


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("database", marks=pytest.mark.slow)])
async def test_the_model_is_asked_what_adk_would_ask_it_next(source, kind):
    service = None
    if kind == "database":
        pytest.importorskip("sqlalchemy")
        service = lambda: adk.sessions.DatabaseSessionService(f"sqlite+aiosqlite:///{source}")  # noqa: E731
    calls = [call("look", b"\xff\xfe", item="tea"), call("look", item="jam")]
    agent = llm("clerk", calls, types.Part(text="Three.", thought_signature=b"\0"), tools=[look])
    desk = Desk(source, agent, state={"first": [1]}, service=service)
    desk.say("Tea, é?", types.Part.from_bytes(data=b"\xfb\xff", mime_type="image/png"))
    desk.say("Thanks.")
    theirs = desk.session()

    ours = Agent("clerk", model=from_adk(model := Script()), tools=[from_adk(FunctionTool(look))])
    async with imported(source, ours) as (runner, notes):
        assert notes == ""
        session = await runner.session("s", user="ann")
        assert session.state == theirs.state
        assert {e.timestamp for e in session.events} == {e.timestamp for e in theirs.events}
        first, _ = await runner.runs()
        assert (first.agent, first.status, first.text) == ("clerk", "completed", "Three.")
        assert (first.usage.input_tokens, first.usage.model_calls) == (14, 2)
        assert receipts(first) == [("look", "completed")] * 2
        await runner.run("And?", session="s", user="ann")
    desk.say("And?")
    assert model.requests[-1] == agent.model.requests[-1]


async def test_the_conversation_stays_with_the_agent_that_it_was_transferred_to(source):
    def transfer(to):
        return call("transfer_to_agent", agent_name=to)

    once = llm("once", "Done.", disallow_transfer_to_parent=True)
    expert = llm("expert", "Here.", transfer("once"), sub_agents=[once])
    desk = Desk(source, llm("front", transfer("expert"), sub_agents=[expert]))
    ours = scripted("front", name="front", sub_agents=[scripted("expert", name="expert")])
    desk.say("Help.")
    async with imported(source, ours) as (runner, _):
        assert [(r.agent, r.status, r.text) for r in await runner.runs()] == [
            ("front", "completed", "Here.")
        ]
        assert (await runner.run("More.", session="s", user="ann")).text == "expert"
    desk.say("Pass it on.")
    assert desk.say("Who is there?")[-1].author == "expert"
    async with imported(source, ours) as (runner, _):
        assert (await runner.run("More.", session="s", user="ann")).text == "expert"


async def test_what_was_rewound_is_left_out(source):
    desk = Desk(source, llm("clerk", "1", call("look", item="tea"), "2", "3", tools=[look]))
    desk.say("one")
    desk.rewind(desk.say("two"))
    desk.say("three")
    async with imported(source) as (runner, notes):
        assert "rewound (1 session)" in notes
        assert (await runner.session("s", user="ann")).state == desk.session().state
        assert [text for _, text in gist(await next_turn(runner))] == ["one", "1", "three", "3"]


async def test_compactions_become_one_summary(source):
    summarizer = LlmEventSummarizer(Script(replies=["First.", "Second."]))
    config = EventsCompactionConfig(compaction_interval=2, overlap_size=1, summarizer=summarizer)
    agent = llm("clerk", call("look", item="tea"), tools=[look])
    desk = Desk(source, agent, events_compaction_config=config)
    for text in "abcde":
        desk.say(text)
    async with imported(source) as (runner, notes):
        assert len(await runner.runs()) == 5
        summary, *rest = await next_turn(runner)
    assert (type(summary), summary.text, notes) == (Summary, "First.\n\nSecond.", "")
    assert gist(rest) == [("user", "e"), ("model", "ok")]


@pytest.mark.parametrize(
    ("confirmed", "outcome", "receipt"),
    [
        (True, "paid", "completed"),
        (False, "DECLINED", "not_started"),
        (None, SEALED, "not_started"),
    ],
)
async def test_a_confirmation(source, confirmed, outcome, receipt):
    def pay():
        return "paid"

    tools = [FunctionTool(pay, require_confirmation=True)]
    desk = Desk(source, llm("clerk", call("pay"), tools=tools))
    asked = [each for event in desk.say("Pay.") for each in event.get_function_calls()][-1]
    if confirmed is not None:
        desk.say(respond(asked, confirmed=confirmed))
    async with imported(source) as (runner, notes):
        [record] = await runner.runs()
        assert (receipts(record), "Sealed" in notes) == ([("pay", receipt)], confirmed is None)
        assert gist(await next_turn(runner))[1:3] == [("model", "", "pay"), ("pay", outcome)]


async def test_a_late_result_goes_with_its_call_and_an_open_call_is_sealed(source):
    def order():
        return None

    replies = call("order"), "Not yet.", "It came.", call("order")
    desk = Desk(source, llm("clerk", *replies, tools=[LongRunningFunctionTool(order)]))
    [made] = desk.say("Order.")[0].get_function_calls()
    desk.say("Well?")
    desk.say(respond(made, status="here"))
    desk.say("Again.")
    async with imported(source) as (runner, _):
        assert gist(await next_turn(runner)) == [
            *[("user", "Order."), ("model", "", "order"), ("order", {"status": "here"})],
            *[("user", "Well?"), ("model", "Not yet."), ("model", "It came.")],
            *[("user", "Again."), ("model", "", "order"), ("order", SEALED)],
        ]


async def test_parallel_branches_are_joined(source):
    branches = [llm(name, call("look", item=name), name, tools=[look]) for name in ("tea", "jam")]
    with pytest.warns(DeprecationWarning, match="ParallelAgent"):
        both = ParallelAgent(name="both", sub_agents=branches)
    Desk(source, both).say("Go.")
    async with imported(source) as (runner, notes):
        assert "Joined branches" in notes
        assert receipts(*await runner.runs()) == [("look", "completed")] * 2


async def test_media_and_what_cannot_be_carried(source):
    picture = types.Part.from_bytes(data=b"\x89", mime_type="image/png")
    desk = Desk(source, llm("clerk", [types.Part(text="See:"), picture]))
    desk.append(author="clerk", content=types.ModelContent("Welcome."))
    desk.say(
        types.Part.from_bytes(data=b"%PDF", mime_type="application/pdf"),
        types.Part.from_uri(file_uri="gs://b/a.png", mime_type="image/png"),
        types.Part.from_uri(file_uri="gs://b/a.mp4", mime_type="video/mp4"),
    )
    desk.append(author="clerk", actions=EventActions(artifact_delta={"a.txt": 0}))
    desk.append(author="clerk", error_code="SAFETY")
    async with imported(source) as (runner, notes):
        assert (await runner.runs())[-1].reason.message == "ADK ended it with SAFETY"
        welcome, asked, said = await next_turn(runner)
    assert (welcome.text, said.text) == ("Welcome.", "See:[Not imported: image/png]")
    assert asked.parts[:2] == (File(b"%PDF"), Image(url="gs://b/a.png"))
    assert "gs://b/a.mp4" in asked.text
    assert all(word in notes for word in ("user's message", "model's reply", "artifacts"))


async def test_a_results_media_is_carried(source):
    def look():
        return types.Part.from_bytes(data=b"\x89", mime_type="image/png")

    Desk(source, llm("clerk", [call("look")], tools=[look])).say("Look.")
    async with imported(source) as (runner, _):
        assert (await next_turn(runner))[2].parts == (Image(b"\x89"),)


async def test_thoughts_that_are_among_the_candidates_tokens_count_once(source):
    desk = Desk(source, llm("clerk"))
    counts = types.GenerateContentResponseUsageMetadata(
        prompt_token_count=7, candidates_token_count=5, thoughts_token_count=3, total_token_count=12
    )
    desk.append(author="user", content=types.UserContent("Tea?"))
    desk.append(author="clerk", content=types.ModelContent("Three."), usage_metadata=counts)
    async with imported(source) as (runner, _):
        [record] = await runner.runs()
    assert (record.usage.input_tokens, record.usage.output_tokens) == (7, 5)


async def test_credentials_are_not_copied(source, tmp_path):
    def sign_in(tool_context: ToolContext):
        tool_context.state["user:key"] = AuthCredential(auth_type="apiKey", api_key="hunter2")
        tool_context.state["bigquery_token_cache"] = "hunter2"
        tool_context.state["kept"] = 1

    agent = llm("clerk", call("sign_in"), tools=[sign_in])
    desk = Desk(source, agent, state={"mine": {"refresh_token": "hunter2"}})
    desk.say("Sign in.")
    desk.append(
        author="clerk", content=types.ModelContent(call("adk_request_credential", k="hunter2"))
    )
    report = await import_adk(source, tmp_path / "runs.db")
    assert sum("holds a credential" in line for line in report.notes) == 3
    assert b"hunter2" in source.read_bytes()
    assert b"hunter2" not in (tmp_path / "runs.db").read_bytes() + repr(report).encode()
    async with Runner(None, store=tmp_path / "runs.db", app="shop") as runner:
        assert (await runner.session("s", user="ann")).state == {"kept": 1}


async def test_a_second_import_adds_only_what_is_new(source, store):
    Desk(source, llm("clerk", call("look", item="tea"), tools=[look])).say("Tea?")
    Desk(source, llm("clerk"), id="unused")
    other = Desk(source, llm("clerk"), app="other", state={"user:name": "Ann"})
    other.do(lambda r: r.session_service.delete_session(app_name="other", **other._key))

    report = await import_adk(f"sqlite:///{source}", store, app="shop")
    assert (report.sessions, report.runs, report.skipped) == (1, 1, 1)
    async with Runner(scripted("ok"), store=store, app="other") as runner:
        assert (await runner.session("s", user="ann")).state == {}
    async with Runner(scripted("ok"), store=store, app="shop") as runner:
        await runner.run("Jam.", session="ours", user="ann", state={"user:last": "jam"})
        Desk(source, llm("clerk"), id="later", state={"k": 1})
        report = await import_adk(source, store)
        assert (report.sessions, report.skipped) == (1, 2)
        assert report.notes == (
            "Skipped, as already in the store (1 session)",
            "Skipped, as empty (1 session)",
        )
        shared = {"user:last": "jam", "app:hits": 1}
        assert (await runner.session("later", user="ann")).state == {"k": 1, **shared}
        await runner.stop((await runner.runs(session="s"))[0].id, Rollback())
        assert (await runner.session("s", user="ann")).state == shared
    async with Runner(None, store=store, app="other") as runner:
        assert (await runner.session("s", user="ann")).state == {"user:name": "Ann"}
    with pytest.raises(StoreError, match="choose from 'other', 'shop'"):
        await import_adk(source, store, app="shoe")


# The file.


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("adk") / "session.db"
    for name in ("s", "t"):
        Desk(path, llm("clerk"), id=name).say("Hello. " * 2000)
    return path


def files_beside(path):
    return {each.name: each.read_bytes() for each in path.parent.iterdir()}


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


RENAME = """
    UPDATE sessions SET id = 'u' WHERE id = 't';
    UPDATE events SET session_id = 'u' WHERE session_id = 't';
"""


@pytest.mark.parametrize(
    "how", ["plain", "writing", "hot journal", "wal closed", "wal open", "wal crashed", "wal alone"]
)
async def test_the_source_is_read_as_committed_and_never_changed(written, source, tmp_path, how):
    crashed = how in ("hot journal", "wal crashed", "wal alone")
    live = shutil.copy(written, tmp_path / "session.db" if crashed else source)
    with contextlib.closing(sqlite3.connect(live, isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = WAL;" * how.startswith("wal") + RENAME)
        if how == "hot journal":
            db.executescript("PRAGMA cache_size = 1; BEGIN; UPDATE events SET event_data = 'x'")
        elif how in ("writing", "wal open"):
            db.executescript("BEGIN; DELETE FROM sessions")
        for left in tmp_path.glob("session.db*"):
            if not (how == "wal alone" and left.name.endswith("-shm")):
                shutil.copy(left, source.parent)
        if how not in ("writing", "wal open"):
            db.close()
        for each in source.parent.iterdir():
            each.chmod(0o444)
        before = files_beside(source)
        async with imported(source) as (runner, _):
            assert [record.session_id for record in await runner.runs()] == ["s", "u"]
        after = files_beside(source)
        if how == "wal open":  # Where the readers of a live log mark their places.
            del before["session.db-shm"], after["session.db-shm"]
        assert after == before


@pytest.mark.parametrize("data", ["'{'", "'[]'", """'{"actions": {"state_delta": "hunter2"}}'"""])
async def test_a_session_that_cannot_be_read_is_skipped_by_name(written, source, data):
    shutil.copy(written, source)
    execute(source, f"UPDATE events SET event_data = {data} WHERE rowid = 1")
    report = await import_adk(source, MemoryStore())
    assert (report.sessions, report.skipped) == (1, 1)
    assert "session 's' of the user 'ann'" in report.notes[0]
    assert "hunter2" not in report.notes[0]


def damage(path):
    data = path.read_bytes()
    path.write_bytes(data[:8192] + b"\xff" * (len(data) - 8192))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "there is no file"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_text("just some text\n" * 99), "not a SQLite file"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "is damaged"),
        (damage, "is damaged"),
        ("DROP TABLE sessions", "not a file of ADK's sessions"),
        ("ALTER TABLE events RENAME event_data TO actions", "pickle.*adk migrate session"),
        (
            "CREATE TABLE adk_internal_metadata AS SELECT 'schema_version' key, '2' value",
            "schema '2'",
        ),
    ],
)
async def test_a_bad_source_is_refused_and_makes_no_store(written, source, spoil, message):
    shutil.copy(written, source)
    spoil(source) if callable(spoil) else execute(source, spoil)
    before = files_beside(source)
    with pytest.raises(StoreError, match=message):
        await import_adk(source, source.with_name("runs.db"))
    assert files_beside(source) == before


async def test_the_source_is_not_the_store_nor_a_server(written, source):
    source.hardlink_to(written)
    with pytest.raises(StoreError, match="both the source and the store"):
        await import_adk(source, written)
    with pytest.raises(StoreError, match="postgresql:// URL") as caught:
        await import_adk("postgresql://ann:hunter2@db.invalid/adk", MemoryStore())
    assert "hunter2" not in str(caught.value)


async def test_an_agent_finds_the_sources_of_an_imported_answer(source):
    web = types.GroundingChunk(web=types.GroundingChunkWeb(uri="https://a.example", title="A"))
    sources, found = types.GroundingMetadata(grounding_chunks=[web]), []
    desk = Desk(source, llm("clerk"))
    desk.append(author="user", content=types.UserContent("Tea?"))
    desk.append(author="clerk", content=types.ModelContent("Tea."), grounding_metadata=sources)

    def collect(callback_context):
        found.extend(event.grounding_metadata for event in callback_context.session.events)

    clerk = llm("clerk", before_agent_callback=collect)
    async with imported(source, from_adk(clerk)) as (runner, notes):
        await runner.run("next", session="s", user="ann")
    assert (found, notes) == ([None, sources, None], "")


async def test_a_reply_keeps_its_model_its_ending_its_sources_and_its_usage(source):
    class Cut(Gemini):
        async def generate_content_async(self, llm_request, stream=False):
            counts = {"prompt_token_count": 9, "cached_content_token_count": 4}
            yield LlmResponse(
                content=types.ModelContent("So far"),
                model_version="gemini-3-pro-001",
                finish_reason="MAX_TOKENS",
                citation_metadata={"citations": [{"uri": "https://a.example", "end_index": 2}]},
                usage_metadata=counts | {"candidates_token_count": 2, "thoughts_token_count": 3},
                cache_creation_token_count=5,
            )

    Desk(source, LlmAgent(name="clerk", model=Cut())).say("go")
    async with imported(source) as (runner, _):
        reply = (await runner.session("s", user="ann")).events[1]
        [record] = await runner.runs()
    assert (reply.model, reply.finish) == ("gemini-3-pro-001", "length")
    assert reply.citations == (Citation(url="https://a.example", start=0, end=2),)
    assert attrs.astuple(record.usage) == (9, 5, 1, 4, 5, 3)
