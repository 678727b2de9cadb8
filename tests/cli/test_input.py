"""Arguments, apps and stores, good and bad. These need no process of their own."""

import contextlib
import json
import re
import signal
import sqlite3
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import trio

from tests.support.servers.openai_chat import fails, serve_in_thread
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
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write("agent = made")
    return tmp_path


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
    for command in (
        "run",
        "resume",
        "answer",
        "stop",
        "runs",
        "show",
        "undos",
        "try-undos",
        "import-adk",
        "demo",
        "work",
    ):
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
        (["resume", "app.py", "r", "--answer", "yes"], "--answer takes ID=VALUE"),
        (["resume", "app.py", "r", "--answer=c=yes", "--answer=c=no"], "names c twice"),
        (["resume", "app.py", "r", "--answer=c=yes", "--decline=c=no"], "names c twice"),
        (["resume", "app.py", "r", "--wait=-1"], "no length of time"),
        (["answer", "r"], "give an ID=VALUE"),
        (["answer", "r", "yes"], "takes ID=VALUE"),
        (["answer", "r", "--decline==why"], "takes ID=WHY"),
        (["stop", "r", "--abort", "--effects=keep"], "goes with --rollback"),
        (["work", "app.py", "--concurrency=0"], "1 or more"),
        (["work", "app.py", "--store=:memory:"], "in memory"),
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
        ("some/folder", "", ["names no Python file, module or folder"]),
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


@pytest.mark.parametrize(
    "url",
    ["postgresql://ann:hush@[::1]:1/d", "postgres://a:hu'sh\\@h", "postgres://h:1?password=hush"],
)
@pytest.mark.parametrize("words", ["{}", "runs {}", "run {} hi", "show {}", "runs --stor={}"])
def test_a_url_in_the_wrong_place_is_quoted_without_its_password(cli, words, url):
    cli("run", "app.py", "hi")
    code, out, err = cli(*words.format(url).split(), "--json")
    assert code
    assert "..." in err
    assert not re.search(r"hu\W*sh", out + err)


@pytest.mark.parametrize(
    "store",
    [
        '"postgresql://ann:hush@h/d"',
        " postgres://ann:hush@h/d",
        "jdbc:postgresql://h/d",
        "postgresql:/ann:hush@h/d",
        "user=ann password=hush",
    ],
)
def test_a_store_that_is_meant_for_postgresql_does_not_become_a_file(refused, folder, store):
    refused(["run", "app.py", "hi", "--store", store], 2, "UsageError", "begins with postgresql://")
    with pytest.raises(ValueError, match="meant for PostgreSQL"):
        Runner(None, store=Path(store))
    assert [path.name for path in folder.iterdir()] == ["app.py"]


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


ASKING = """
from trioagent.testing import call
@tool(confirm=True)
async def refund(cents: int): return "refunded"
async def render(): return Deferred({"job": 7})
calls = [call("refund", cents=5), call("render")]
shop = Agent("shop", model=ScriptedModel([calls, "Done."]), tools=[refund, render])
delegate = [call("shop", request="go"), "All done."]
agent = Agent("front", model=ScriptedModel(delegate), tools=[AgentTool(shop)])
in_memory = Runner(shop, store=MemoryStore())
"""


def waiting(cli, app: str) -> list[str]:
    """Start the run "r", and return the call ids of its confirmation and its deferred call."""
    write(ASKING)
    code, out, _ = cli("run", app, "go", "--run-id=r", "--json")
    *events, record = map(json.loads, out.splitlines())
    assert (code, record["status"]) == (10, "waiting")
    assert [event["type"] for event in events].count("Question") == 2
    return [q["call_id"] for q in sorted(record["questions"], key=lambda q: q["kind"])]


def test_a_script_is_given_the_questions_and_answers_some_at_a_time(cli, refused):
    refund, render = waiting(cli, "app.py")
    code, out, err = cli("resume", "app.py", "r")
    assert (code, out) == (10, "")
    assert f"  {refund}: shop asks to run refund(cents=5)\n" in err
    assert f"--answer {refund}=yes" in err.splitlines()[-1]
    assert f"--answer {render}=VALUE" in err.splitlines()[-1]
    shown = cli("show", "r")[1]
    assert "      render(): deferred, open\n" in shown
    assert f'\n  question {render}: shop needs the result of render(): {{"job": 7}}\n' in shown
    root, child = json.loads(cli("runs", "--status=waiting", "--json")[1])
    assert f"app.py {root['id']} --store" in cli("resume", "app.py", child["id"])[2]

    answer = ["resume", "app.py", "r", f"--answer={render}=1"]
    refused([*answer, "--answer=other=yes"], 8, "BadAnswer", "no open question 'other'")
    refused([*answer, f"--answer={refund}=1"], 8, "BadAnswer", "yes or no")
    code, _, err = cli(*answer)
    assert (code, refund in err, render in err) == (10, True, False)
    refused(answer, 8, "BadAnswer", "already answered")
    assert cli("resume", "app.py", "r", "--answer", f"{refund}=true")[:2] == (0, "All done.\n")
    assert 'refund(cents=5): completed -> "refunded"\n        answered: true' in cli("show", "r")[1]


@pytest.mark.parametrize(
    ("word", "text", "value"),
    [
        ("YES", '{"a": [1, null]}', {"a": [1, None]}),
        ("no", "yes", "yes"),
        ("false", "a=b c", "a=b c"),
        ("no", '"1"', "1"),
        ("no", "NaN", "NaN"),
        ("no", "", ""),
    ],
)
def test_how_answers_are_read(cli, word, text, value):
    refund, render = waiting(cli, "app.py:shop")
    flags = f"--answer={refund}={word}", f"--answer={render}={text}"
    code, out, _ = cli("resume", "app.py:shop", "r", *flags, "--json")
    events = [json.loads(line) for line in out.splitlines()]
    answers = {e["call_id"]: e["value"] for e in events if e["type"] == "Answer"}
    assert (code, answers) == (0, {refund: word == "YES", render: value})


def test_a_waiting_run_is_aborted_or_lost_with_its_memory(cli):
    waiting(cli, "app.py:shop")
    assert cli("stop", "r", "--abort")[0] == 0
    shown = cli("show", "r")[1]
    assert "refund(cents=5): not_started, sealed" in shown
    assert "question" not in shown
    code, _, err = cli("run", "app.py:in_memory", "go")
    assert (code, err.endswith("its store is not on disk.\n")) == (10, True)


COMPOSED = """
from trioagent.testing import call
async def look(): return "seen"
def says(name, *replies, **options):
    return Agent(name, model=ScriptedModel(replies), tools=[look], **options)
def long(name): return " ".join(name * 2 for _ in range(30))
inner = Sequential("pair", [Parallel("two", [says(n, long(n)) for n in "ab"]), says("c", "cc")])
both = Parallel("both", [says("d", call("look"), long("d") * 3), inner])
agent = Sequential("all", [says("first", "One."), both])
front = says("front", call("transfer_to_agent", agent_name="a"), sub_agents=[made])
async def finish(ctx: ToolContext):
    ctx.end_turn()
    return "From the tool."
ending = Agent("a", model=ScriptedModel([call("finish")]), tools=[finish])
"""


def test_each_speaker_is_named_and_branches_do_not_mix(cli):
    write(COMPOSED)
    code, out, err = cli("run", "app.py", "hi", "--run-id=r")
    a, b, d = (" ".join([name * 2] * 30) for name in "abd")
    lines = out.splitlines()
    assert (code, lines[0]) == (0, "[first] One.")
    assert sorted(lines[1:]) == [f"[a] {a}", f"[b] {b}", "[c] cc", f"[d] {d * 3}"]
    assert lines.index("[c] cc") > max(lines.index(f"[a] {a}"), lines.index(f"[b] {b}"))
    assert err == '[d] -> look()\n[d] <- look: "seen"\n'

    shown = [line.partition(" -> ")[0] for line in cli("show", "r")[1].splitlines()]
    assert shown[1:4] == ["  message: hi", "  [first] finished", "  [both] finished"]
    assert shown[shown.index("    [d] finished") + 1] == "      look(): completed"
    assert {"    [pair] finished", "        [a] finished", "      [c] finished"} < set(shown)
    assert cli("resume", "app.py", "r")[1] == f"[all] {d * 3}\n\ncc\n"


def test_a_transfer_and_an_answer_that_no_model_gave(cli):
    write(COMPOSED)
    assert cli("run", "app.py:front", "hi", "--run-id=r")[:2] == (0, "[a] Hello.\n")
    assert '\n  [a] finished -> "Hello."\n' in cli("show", "r")[1]
    assert cli("run", "app.py:ending", "hi")[:2] == (0, "From the tool.\n")


@pytest.mark.parametrize(
    "head",
    ["class Bill(pydantic.BaseModel)", "@attrs.frozen\nclass Bill", "@dataclass\nclass Bill"],
)
def test_a_typed_output_is_printed_as_it_is_stored(cli, head):
    write(
        "import attrs, datetime, pydantic; from dataclasses import dataclass\n"
        f"{head}:\n    due: datetime.date\n    tags: set[str]\n"
        """replies = ["soon", '{"due": "2026-01-02", "tags": ["a"]}']\n"""
        "agent = Agent('a', model=ScriptedModel(replies), output_type=Bill)"
    )
    for _ in ("fresh", "completed"):
        code, out, _ = cli("run", "app.py", "hi", "--run-id=r", "--json")
        record = json.loads(out.splitlines()[-1])
        assert (code, record["output"]) == (0, {"due": "2026-01-02", "tags": ["a"]})
    assert json.loads(cli("show", "r", "--json")[1])["output"] == record["output"]
    assert "  correction: Your answer does not fit" in cli("show", "r")[1]
    assert cli("run", "app.py", "hi")[2].startswith("!! Your answer does not fit")


def test_a_run_over_its_budget_says_what_to_raise(cli):
    write(
        "import trio\nasync def never(request): await trio.sleep_forever()\n"
        "agent = Runner(Agent('a', model=ScriptedModel(never)), max_seconds=0.01)"
    )
    code, _, err = cli("run", "app.py", "hi", "--run-id=r")
    assert code == 3
    assert "is detached (OverBudget: " in err
    assert "Raise that limit" in err
    assert "OverBudget" in cli("runs")[1]


def test_a_summary_is_shown(cli):
    write("agent = Agent('a', model=made.model, compaction=Compaction(after_messages=2, keep=1))")
    notes = [cli("run", "app.py", "hi", "--session=s", f"--run-id={n}")[2] for n in range(3)]
    assert "earlier messages are now a summary" in notes[-1]
    assert "  summary of " in cli("show", "2")[1]


@pytest.mark.parametrize("words", [["run", ".", "hi"], ["import-adk", "session.db"]])
def test_without_the_adk_extra(refused, monkeypatch, words):
    for name in [name for name in sys.modules if name.startswith("trioagent_bridge.adk")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "google", None)
    refused(words, 2, "MissingExtra", "pip install 'trioagent[adk]'")
    assert not Path(".trioagent").exists()
