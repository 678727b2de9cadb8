"""Importing from ADK's session services, as objects and by their URIs."""

import contextlib
import gc
import socket
import sqlite3
import subprocess
import sys
import weakref

import pytest
import trio
from google.adk.events import Event
from google.adk.sessions import BaseSessionService, InMemorySessionService, Session
from google.adk.sessions.base_session_service import ListSessionsResponse
from google.adk.sessions.database_session_service import DatabaseSessionService
from google.genai import types

from tests.bridge.adk.sqlite_service import sqlite_sessions
from tests.bridge.adk.test_import import Desk, call, execute, files_beside, llm, look
from tests.support.basics import receipts
from tests.support.servers import postgres
from trioagent import MemoryStore, Runner, StoreError
from trioagent.testing import audit
from trioagent_bridge import call_asyncio
from trioagent_bridge.adk import import_adk

pytestmark = pytest.mark.filterwarnings(r"ignore:\[EXPERIMENTAL\]")


@pytest.fixture(scope="module")
def cluster():
    yield from postgres.cluster_for_tests()


def for_sqlalchemy(url):
    return url.replace("postgresql://", "postgresql+psycopg://")


def fill(service):
    """Have ADK's runner write two sessions of the app "shop", and one of another app."""
    agent = llm("clerk", call("look", item="tea"), "Three.", tools=[look])
    Desk(None, agent, state={"first": [1]}, service=service).say("Tea?")
    Desk(None, llm("clerk"), id="empty", service=service)
    Desk(None, llm("clerk"), app="other", service=service).say("Hello.")


async def check_import(source):
    store = MemoryStore()
    report = await import_adk(source, store, app="shop")
    assert (report.sessions, report.runs, report.skipped) == (1, 1, 1)
    assert report.notes == ("Skipped, as empty (1 session)",)
    again = await import_adk(source, store, app="shop")
    assert (again.sessions, again.skipped) == (0, 2)
    assert "Skipped, as already in the store (1 session)" in again.notes
    async with Runner(None, store=store, app="shop") as runner:
        [record] = await runner.runs()
        state = (await runner.session("s", user="ann")).state
    assert (record.app, record.text) == ("shop", "Three.")
    assert receipts(record) == [("look", "completed")]
    assert state == {"first": [1], "seen": "tea", "user:last": "tea", "app:hits": 1}
    assert await audit(store) == []


@contextlib.asynccontextmanager
async def database(url):
    service = DatabaseSessionService(url)
    try:
        yield service
    finally:
        await call_asyncio(service.close)


async def test_a_service_in_memory_is_imported_and_not_changed(loop_kind):
    service = InMemorySessionService()
    fill(lambda: service)
    before = repr(vars(service))
    await check_import(service)
    assert repr(vars(service)) == before


async def test_a_sqlite_service_is_imported_and_not_changed(tmp_path):
    path = tmp_path / "adk.db"
    fill(lambda: sqlite_sessions(path))
    before = files_beside(path)
    await check_import(sqlite_sessions(path))
    assert files_beside(path) == before


async def test_a_database_service_is_imported_without_gaining_an_index(tmp_path, loop_kind):
    path = tmp_path / "adk.db"
    url = f"sqlite+aiosqlite:///{path}"
    fill(lambda: DatabaseSessionService(url))
    with contextlib.closing(sqlite3.connect(path)) as db:
        indexes = db.execute("SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE INDEX%'")
        [name, *_] = indexes.fetchone()
    execute(path, f"DROP INDEX {name}")
    before = files_beside(path)
    async with database(url) as service:
        await check_import(service)
    assert files_beside(path) == before


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("CREATE TABLE other (x)", "no tables of ADK's sessions"),
        ("CREATE TABLE sessions (id); CREATE TABLE events (actions)", "pickle.*adk migrate"),
    ],
)
async def test_a_foreign_or_pickled_database_is_refused_and_gets_no_tables(
    tmp_path, script, message
):
    execute(path := tmp_path / "adk.db", script)
    before = files_beside(path)
    async with database(f"sqlite+aiosqlite:///{path}") as service:
        with pytest.raises(StoreError, match=message):
            await import_adk(service, tmp_path / "runs.db", app="shop")
    assert files_beside(path) == before


@pytest.mark.slow
async def test_postgresql_is_imported_by_its_uri_with_no_right_to_write(cluster, loop_kind):
    url = cluster.new_database()
    fill(lambda: DatabaseSessionService(for_sqlalchemy(url)))
    options = "options=-c%20default_transaction_read_only%3Don"
    read_only = f"{for_sqlalchemy(url)}?{options}"
    await check_import(read_only)

    postgres.sql(url, "UPDATE sessions SET state = '[]' WHERE id = 'empty'")
    postgres.sql(url, """INSERT INTO user_states VALUES ('shop', 'bob', '{"k": 1}', now())""")
    report = await import_adk(read_only, store := MemoryStore(), app="shop")
    assert report.sessions == 1
    assert report.notes == (
        "Skipped session 'empty' of the user 'ann' in 'shop': the state is not a JSON object",
    )
    async with Runner(None, store=store, app="shop") as runner:
        assert (await runner.session("new", user="bob")).state == {"user:k": 1, "app:hits": 1}


class Made(BaseSessionService):
    """A service that makes up each session as it is asked for it, and cannot be written to."""

    create_session = delete_session = append_event = None

    def __init__(self, *names):
        self.names = names
        self.given = []
        self.alive_at_the_last = None

    async def list_sessions(self, *, app_name, user_id=None):
        names = self.names if app_name == "shop" else ()
        return ListSessionsResponse(
            sessions=[Session(id=name, app_name=app_name, user_id="ann") for name in names]
        )

    async def get_session(self, *, app_name, user_id, session_id, config=None):
        if session_id == "broken":
            raise OSError("no answer from redis://ann:hunter2@cache\nwhose text was hunter2")
        if session_id == "invalid":
            Event.model_validate({"author": "user", "content": "hunter2", "timestamp": "hunter2"})
        if session_id == "gone":
            return None
        event = Event(author="user", content=types.UserContent(session_id))
        self.given.append(weakref.ref(event))
        if session_id == self.names[-1]:
            gc.collect()
            self.alive_at_the_last = sum(ref() is not None for ref in self.given)
        state = {"k": object() if session_id == "odd" else 1, "temp:k": object()}
        return Session(
            id=session_id, app_name=app_name, user_id=user_id, events=[event], state=state
        )


async def test_an_unreadable_session_is_noted_and_the_rest_are_imported():
    service = Made("a", "broken", "invalid", "gone", "odd", "z")
    report = await import_adk(service, MemoryStore(), app="shop")
    assert (report.sessions, report.runs, report.skipped) == (2, 2, 4)
    broken, invalid, gone, odd = report.notes
    assert broken.endswith(
        "'broken' of the user 'ann' in 'shop': OSError: no answer from redis://...@cache"
    )
    assert "cannot read one of its events" in invalid
    assert "no longer has it" in gone
    assert "'odd'" in odd
    assert "hunter2" not in str(report)


@pytest.mark.slow
async def test_sessions_are_not_all_held_at_once():
    service = Made(*map(str, range(200)))
    assert (await import_adk(service, MemoryStore(), app="shop")).sessions == 200
    assert service.alive_at_the_last <= 3


class OneUserAtATime(Made):
    async def list_sessions(self, *, app_name, user_id):
        raise ValueError("user_id is needed")


@pytest.mark.parametrize(
    ("source", "app", "message"),
    [
        (Made("a"), None, "a Made cannot list its apps: name the one to import, with app="),
        (Made("a"), "shoe", "the Made has no sessions of the app 'shoe'"),
        (OneUserAtATime(), "shop", r"cannot list the sessions of 'shop' \(ValueError: user_id is"),
        ("memory://", "shop", "has no sessions of the app 'shop'"),
        ("sqlite://", "shop", "has no sessions of the app 'shop'"),
        ("nonsense://ann:hunter2@127.0.0.1/adk", "shop", "nonsense:// URL cannot be opened"),
        ("postgresql+psycopg://ann:hunter2/adk", "shop", "cannot be opened"),
        ("postgresql+psycopg://ann:a@hunter2@127.0.0.1/adk", "shop", "write that as %40"),
        ("mysql+asyncmy://ann:hunter2@127.0.0.1/adk", "shop", "needs the package asyncmy"),
    ],
)
async def test_a_source_that_cannot_be_used_makes_no_store(tmp_path, source, app, message):
    with pytest.raises(StoreError, match=message) as caught:
        await import_adk(source, tmp_path / "runs.db", app=app)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__cause__ is None
    assert list(tmp_path.iterdir()) == []


async def test_what_is_no_source_is_refused():
    with pytest.raises(TypeError, match="a path, a URI or one of ADK's session services"):
        await import_adk(InMemorySessionService, MemoryStore(), app="shop")


@pytest.mark.slow
async def test_the_command_takes_a_uri_and_never_prints_its_password(cluster, tmp_path):
    async def command(source):
        words = ["import-adk", source, "--app=shop", f"--store={tmp_path / 'runs.db'}"]
        done = await trio.run_process(
            [sys.executable, "-m", "trioagent", *words],
            capture_stdout=True,
            stderr=subprocess.STDOUT,
            check=False,
        )
        assert b"hunter2" not in done.stdout
        return done.returncode, done.stdout.decode()

    url = for_sqlalchemy(cluster.new_database())
    fill(lambda: DatabaseSessionService(url))
    code, said = await command(url)
    assert (code, "sessions: 1, runs: 1, skipped: 1" in said) == (0, True)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        code, said = await command(f"postgresql+psycopg://ann:hunter2@127.0.0.1:{port}/adk")
    assert (code, "the postgresql database cannot be read" in said) == (9, True)
