"""Arguments, apps and stores, good and bad. These need no process of their own."""

import contextlib
import json
import signal
import sqlite3
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import trio
from openai_server import fails, serve_in_thread

from trioagent import Agent, Image, Runner
from trioagent.cli import main
from trioagent.testing import ScriptedModel

HEAD = """\
from trioagent import *
from trioagent.testing import ScriptedModel
made = Agent("a", model=ScriptedModel(["Hello."]))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write("agent = made")
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]


def write(code: str, path: str = "app.py") -> None:
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(HEAD + code)


@pytest.fixture
def cli(capfd):
    return lambda *words: (main(words), *capfd.readouterr())


@pytest.fixture
def refused(cli):
    """Check that a command gives one line, and the same error as JSON."""

    def check(words: list[str], code: int, kind: str, *phrases: str) -> None:
        actual, out, err = cli(*words)
        assert (actual, out, err.count("\n")) == (code, "", 1), err
        for phrase in phrases:
            assert phrase in err
        actual, out, _ = cli(*words, "--json")
        error = json.loads(out)
        assert (actual, error["type"], error["code"]) == (code, "Error", kind)

    return check


def test_help_and_version_leave_the_signals_as_they_were(cli):
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    assert cli("--version") == (0, f"trioagent {version('trioagent')}\n", "")
    for command in ("run", "resume", "stop", "runs", "show", "demo"):
        code, out, _ = cli(command, "--help")
        assert code == 0
        assert out.startswith(f"usage: trioagent {command}")
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ([], "name a command"),
        (["walk"], "invalid choice"),
        (["run"], "APP"),
        (["run", "app.py", "two", "words"], "unrecognized"),
        (["run", "app.py", " "], "MESSAGE is empty"),
        (["run", "app.py", "--run-id=r"], "give a MESSAGE"),
        (["run", "app.py", "hi", "--session="], "session must be"),
        (["run", "app.py", "hi", "--store="], "cannot name a store"),
        (["runs", "--limit=-1"], "whole number"),
        (["runs", "--status=done", "--store=:memory:"], "choose from"),
        (["demo", "--store=:memory:"], "two processes"),
    ],
)
def test_bad_arguments(refused, words, phrase):
    refused(words, 2, "UsageError", phrase)
    assert not Path(".trioagent").exists()


@pytest.mark.parametrize(
    ("app", "path", "code"),
    [
        ("a b/my app.py", "a b/my app.py", "root_agent = made"),
        ("app.py", "app.py", "import os as agent; root_agent = made"),
        ("a:b/json.py:made", "a:b/json.py", "import json; json.dumps"),
        ("sub/first.py", "sub/first.py", "import first; agent = first.made"),
        ("sub.second:runner", "sub/second.py", "runner = Runner(made)"),
        ("app", "app.py", "import os; os.chdir('..'); agent = made"),
    ],
)
def test_the_forms_of_app(cli, folder, app, path, code):
    write(code, path)
    assert cli("run", app, "hi") == (0, "Hello.\n", "")
    assert (folder / ".trioagent/runs.db").exists()


@pytest.mark.parametrize(
    ("app", "code", "phrases"),
    [
        ("gone.py", "", ["there is no file", "gone.py"]),
        ("gone.module:x", "", ["there is no module gone.module"]),
        ("some/folder", "", ["names no Python file or module"]),
        ("app", "import gone", ["does not import", "No module named 'gone'", "app.py:4"]),
        ("app.py", "import json; json.loads('')", ["JSONDecodeError", "app.py:4"]),
        ("app.py", "def (", ["SyntaxError", "app.py:4"]),
        ("app.py", "raise ValueError('a\\nb\\x1b')", [r"a\nb\x1b"]),
        ("app.py", "raise SystemExit(0)", ["exited as it was imported", "__main__"]),
        ("app.py", "", ["nothing named agent or root_agent", "end APP with :made"]),
        ("app.py:other", "del made", ["nothing named other", "define `agent"]),
        ("app.py", "agent = 1", ["of type int"]),
        ("app.py", "agent = Runner(None)", ["a Runner with no agent"]),
        ("app.py", "def f(): ...\nAgent('b', model=made.model, tools=[f, f])", ["app.py:5"]),
    ],
)
def test_bad_apps(refused, app, code, phrases):
    write(code)
    refused(["run", app, "hi"], 2, "AppError", *phrases)
    assert not Path(".trioagent").exists()


def test_a_runner_keeps_its_options_and_its_store_unless_one_is_given(cli):
    write("agent = Runner(made, store='own.db', app='mine')")
    assert cli("run", "app.py", "hi")[0] == 0
    assert cli("--store", "given.db", "run", "app.py", "hi")[0] == 0
    for store in ("own.db", "sqlite:///given.db"):
        assert [run["app"] for run in json.loads(cli("runs", "--json", "--store", store)[1])] == [
            "mine"
        ]
    assert not Path(".trioagent").exists()


TOOLSET = """
class Broken(Toolset):
    async def __aenter__(self): {}
    async def get_tools(self, ctx): return []
    async def aclose(self): raise OSError("no close")
agent = Agent("a", model=made.model, tools=[Broken()])
"""


def test_a_toolset_that_does_not_open(refused):
    write(TOOLSET.format("raise OSError('no server')"))
    refused(["run", "app.py", "hi"], 1, "AppCrash", "OSError: no server", "app.py:6")


def test_a_logged_exception_is_one_line(cli):
    write(TOOLSET.format("return self"))
    code, out, err = cli("run", "app.py", "hi")
    assert (code, out, err.count("\n")) == (0, "Hello.\n", 1)
    assert err.startswith("trioagent: error: Broken failed: OSError: no close (at ")


@pytest.mark.parametrize(("url", "phrase"), [("{}", "OPENAI_API_KEY"), ("none", "is malformed")])
def test_a_missing_key_and_a_malformed_url(cli, url, phrase):
    with serve_in_thread(fails(401)) as server:
        model = f"OpenAIChat('m', base_url={url.format(server.url)!r}, api_key='')"
        write(f"agent = Agent('a', model={model})")
        code, out, err = cli("run", "app.py", "hi", "--json")
    assert (code, err.count("\n")) == (1, 1)
    assert phrase in err
    record = json.loads(out.splitlines()[-1])
    assert record["status"] == "failed"
    assert phrase in cli("show", record["id"])[1]


READERS = [["runs"], ["show", "r"], ["stop", "r"], ["resume", "app.py", "r"]]


@pytest.mark.parametrize("words", READERS)
def test_only_run_creates_a_store(refused, folder, words):
    Path("empty.db").touch()
    refused(words, 9, "StoreError", "there is no store at", "--store")
    refused([*words, "--store=empty.db"], 9, "StoreError", "there is no store at")
    assert {path.name for path in folder.iterdir()} == {"app.py", "empty.db"}
    assert Path("empty.db").read_bytes() == b""


def test_bad_stores(cli, refused):
    for name in ("newer.db", "damaged.db"):
        cli("run", "app.py", "hi", "--store", name)
    for name, sql in (("newer.db", "PRAGMA user_version = 999"), ("other.db", "CREATE TABLE t(x)")):
        with contextlib.closing(sqlite3.connect(name)) as db:
            db.execute(sql)
    data = Path("damaged.db").read_bytes()
    Path("damaged.db").write_bytes(data[:100] + b"\xff" * (len(data) - 100))
    for store, phrase in {
        "newer.db": "upgrade trioagent",
        "damaged.db": "is damaged",
        "other.db": "not a trioagent store",
        "app.py": "not a trioagent store",
        ".": "cannot be opened",
        "nosuch:///runs": "names no store",
    }.items():
        for words in (["run", "app.py", "hi"], ["runs"], ["demo"]):
            refused([*words, "--store", store], 9, "StoreError", phrase)


def test_a_locked_store(cli, refused):
    write("agent = Runner(made, store=SQLiteStore('runs.db', timeout=0))")
    cli("run", "app.py", "hi")
    with contextlib.closing(sqlite3.connect("runs.db")) as db:
        db.execute("BEGIN IMMEDIATE")
        refused(["run", "app.py", "hi"], 9, "StoreError", "is locked")


def test_unknown_and_mismatched_runs(cli, refused):
    cli("run", "app.py", "hi", "--run-id=known")
    for words in READERS[1:]:
        refused(words, 6, "RunNotFound", "no run r", "`trioagent runs`")
    refused(["run", "app.py", "other", "--run-id=known"], 8, "RunConflict", "another message")
    assert cli("stop", "known", "--abort") == (
        0,
        "Run known is completed.\n",
        "It had already ended, so nothing has changed.\n",
    )


def test_runs_lists_the_latest_that_match(cli):
    for run_id, user in (("r1", "ann"), ("r2", "bob"), ("r3", "ann")):
        cli("run", "app.py", "hi", "--run-id", run_id, "--user", user, "--session", f"s\n{run_id}")

    def ids(*flags: str) -> list[str]:
        return [run["id"] for run in json.loads(cli("runs", "--json", *flags)[1])]

    assert ids() == ids("--limit=0") == ids("--status=completed") == ["r1", "r2", "r3"]
    assert ids("--user=ann") == ["r1", "r3"]
    assert ids("--session=s\nr2") == ["r2"]
    assert cli("runs", "--status=failed") == (0, "", "No runs found.\n")
    _, out, err = cli("runs", "--limit=2")
    assert [line.split()[:2] for line in out.splitlines()] == [
        ["RUN", "STATUS"],
        ["r2", "completed"],
        ["r3", "completed"],
    ]
    assert "--limit 0" in err


def test_bytes_are_base64(cli):
    async def store_a_picture() -> None:
        async with Runner(Agent("a", model=ScriptedModel(["Nice."])), store="runs.db") as runner:
            await runner.run([Image(b"\xff\x00")], run_id="r")

    trio.run(store_a_picture)
    tree = json.loads(cli("show", "r", "--json", "--store=runs.db")[1])
    assert tree["events"][0]["parts"][0]["data"] == "/wA="
