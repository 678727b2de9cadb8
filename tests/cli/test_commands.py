"""The commands in real processes, with real signals."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

from tests.support.servers.openai_chat import fails, serve_in_thread
from trioagent import RunRecord

BIN = Path(sys.executable).parent

APP = r"""
import logging, os, sys, threading
import trio
from trioagent import *
from trioagent.testing import ScriptedModel, call

NASTY = "\x1b[2J\x00\x9b\r\u202e\ud800 é"


def mark(text):
    os.write(2, f"{text}\n".encode())


async def lookup(number: int) -> str:
    print("a print from the tool")
    return f"invoice {number}"


async def wait(ctx: ToolContext, stubborn: bool = False) -> str:
    if ctx.attempt == 1:
        try:
            mark("waiting")
            await trio.sleep_forever()
        finally:
            with cleanup(60):
                while stubborn and not isinstance(current_stop_reason(), Abort):
                    await trio.sleep(0.01)
    return "waited"


async def freeze() -> None:
    mark("frozen")
    while True:
        threading.Event().wait(0.01)


async def odd() -> dict:
    logging.getLogger("tool").error("%s\nmore", NASTY, exc_info=ValueError("why"))
    return {"nan": float("nan"), "inf": float("inf"), NASTY: NASTY}


async def leave() -> None:
    sys.exit("enough")


@tool(background=True)
async def job(ctx: ToolContext) -> str:
    ctx.emit("half way")
    return "built"


SCRIPTS = {
    "lookup": [call("lookup", number=42), "It is paid."],
    "wait": [call("wait"), "Done waiting."],
    "stubborn": [call("wait", stubborn=True)],
    "freeze": [call("freeze")],
    "nested": [call("child", request="inner"), "Outer done."],
    "inner": [call("lookup", number=1), call("wait"), "Inner done."],
    "flood": [["x" * 300_000, call("wait")]],
    "odd": [call("odd"), NASTY + "\nsecond line"],
    "leave": [call("leave")],
    "job": [call("job"), "Begun.", "Begun."],
}


def reply(request):
    said = [event.text for event in request.messages if isinstance(event, UserMessage)]
    return SCRIPTS.get(said[-1], ["Heard " + "+".join(said)])[request.step]


child = Agent("child", model=ScriptedModel(reply), tools=[lookup, wait])
tools = [lookup, wait, freeze, odd, leave, job, AgentTool(child)]
agent = Agent("main", model=ScriptedModel(reply), tools=tools)
handled = Runner(agent, on_abort=lambda state, ctx: mark("refunded"))
in_memory = Runner(agent, store=MemoryStore())


@tool(confirm=True)
async def refund(cents: int, note: str = "") -> str:
    return f"refunded {cents}"


async def render():
    return Deferred({"job": 7})


def report(request):
    results = [str(e.value)[:13] for e in request.messages if isinstance(e, ToolResult)]
    calls = [call("refund", cents=1, note="x" * 200 + NASTY + "\u200b"), call("refund", cents=2)]
    return "|".join(results[-3:]) if request.step else [*calls, call("render")]


asking = Agent("shop", model=ScriptedModel(report), tools=[refund, render])
remote = Agent("remote", model=OpenAIChat("m"))


class Slow(Toolset):
    async def __aenter__(self):
        mark("opening")
        await trio.sleep_forever()

    async def get_tools(self, ctx):
        return []

    async def aclose(self):
        pass


slow = Agent("slow", model=ScriptedModel([]), tools=[Slow()])
"""


class Shell:
    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder = folder
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("OPENAI_", "UV_"))}
        self.env |= {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "PYTHONUTF8": "1"}
        self._stack = stack

    def start(self, *words: str, program=("trioagent",), **options) -> subprocess.Popen:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = pipes | {"cwd": self.folder, "env": self.env, "bufsize": 0} | options
        process = self._stack.enter_context(subprocess.Popen([*program, *words], **options))
        self._stack.callback(process.kill)
        return process

    def run(self, *words: str, input: bytes = b"", **options) -> tuple[int, str, str]:
        return finish(self.start(*words, **options), input)

    def json(self, *words: str):
        code, out, _ = self.run(*words, "--json")
        assert code == 0
        return strict(out)


@pytest.fixture
def shell(tmp_path):
    folder = tmp_path / "it's a folder"
    folder.mkdir()
    (folder / "app.py").write_text(APP, encoding="utf-8")
    with contextlib.ExitStack() as stack:
        yield Shell(folder, stack)


def finish(process: subprocess.Popen, input: bytes | None = None) -> tuple[int, str, str]:
    out, err = ((data or b"").decode() for data in process.communicate(input, timeout=60))
    assert "Traceback" not in out + err
    return process.returncode, out, err


def read_until(stream, text: str) -> str:
    seen = b""
    while not seen.endswith(text.encode()):
        byte = stream.read(1)
        assert byte, f"no {text!r} in {seen!r}"
        seen += byte
    return seen.decode()


def strict(line: str):
    value = json.loads(line)
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


@pytest.mark.slow
def test_run_puts_the_answer_on_stdout_and_the_rest_on_stderr(shell):
    code, out, err = shell.run("run", "app.py", "--run-id", "r1", "lookup")
    assert (code, out) == (0, "It is paid.\n")
    assert "-> lookup(number=42)\n" in err
    assert '<- lookup: "invoice 42"\n' in err
    assert "a print from the tool" in err
    assert (shell.folder / ".trioagent/runs.db").exists()

    again = shell.run(
        "run", "app:agent", "lookup", "--run-id=r1", program=(sys.executable, "-m", "trioagent")
    )
    assert again == (0, "It is paid.\n", "")


@pytest.mark.slow
def test_ctrl_c_detaches_a_tree_and_the_printed_command_resumes_it(shell):
    process = shell.start("run", "app.py", "nested", "--run-id=-r 1", "--store", "my\truns é.db")
    read_until(process.stderr, "waiting\n")
    process.send_signal(signal.SIGINT)
    code, _, err = finish(process)
    assert code == 3
    assert "is detached (Detach: Ctrl-C)" in err
    command = err.splitlines()[-1].strip()
    assert command.startswith("trioagent resume ")

    code, out, _ = shell.run("show", "--store", "my\truns é.db", "--", "-r 1")
    assert re.sub(r"run_\w+", "ID", out).splitlines()[:7] == [
        "main: detached (Detach: Ctrl-C)  -r 1",
        "  message: nested",
        '  child(request="inner"): cancelled, open',
        "    child: detached (Detach: Ctrl-C)  ID",
        "      message: inner",
        '      lookup(number=1): completed -> "invoice 1"',
        "      wait(): cancelled, open",
    ]

    code, out, err = shell.run("-c", command, program=["bash"], cwd=shell.folder.parent)
    assert (code, out) == (0, "Outer done.\n")
    assert "a print from the tool" not in err


def test_a_second_ctrl_c_aborts(shell):
    process = shell.start("run", "app.py", "stubborn", "--json")
    read_until(process.stderr, "waiting\n")
    process.send_signal(signal.SIGINT)
    read_until(process.stderr, "Ctrl-C again to abort it.\n")
    process.send_signal(signal.SIGINT)
    code, out, err = finish(process)
    *_, seal, ended, record = map(strict, out.splitlines())
    assert code == 4
    assert "resume" not in err
    assert seal["error_code"] == "INVOCATION_ABORTED"
    assert ended["type"] == "RunEnded"
    assert record["reason"] == {"type": "Abort", "message": "Ctrl-C twice"}


@pytest.mark.slow
def test_more_ctrl_cs_end_a_frozen_process(shell):
    process = shell.start("run", "app.py", "freeze")
    read_until(process.stderr, "frozen\n")
    while process.returncode is None:  # Signals that come together count as one.
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.05)
    assert finish(process)[0] == -signal.SIGINT


@pytest.mark.slow
def test_check_lists_the_runs_that_new_code_could_not_continue(shell):
    assert shell.run("check", "app.py")[0] == 9
    assert not (shell.folder / ".trioagent").exists()
    assert shell.run("run", "app.py:asking", "go", "--run-id=r\x1b")[0] == 10
    assert shell.run("check", "app.py:asking")[:2] == (0, "")
    (shell.folder / "new.py").write_text(APP.replace("tools=[refund, render]", "tools=[render]"))
    before = (shell.folder / ".trioagent/runs.db").read_bytes()
    code, out, _ = shell.run("check", "new.py:asking")
    assert (code, out.startswith("run r\\x1b has an open call to refund")) == (8, True)
    assert out.endswith("or abort it\n")
    code, out, _ = shell.run("check", "new.py:asking", "--json")
    assert (code, [each["run_id"] for each in strict(out)]) == (8, ["r\x1b"])
    assert (shell.folder / ".trioagent/runs.db").read_bytes() == before
    assert shell.run("check", "app.py:in_memory")[0] == 2


@pytest.mark.slow
def test_prune_deletes_only_old_and_finished_sessions(shell):
    assert shell.run("prune", "--older-than=0")[0] == 9
    assert shell.run("run", "app.py", "lookup")[0] == 0
    assert shell.run("run", "app.py:asking", "go", "--run-id=waiting")[0] == 10
    assert shell.run("prune", "--older-than=-1")[0] == shell.run("prune")[0] == 2
    assert shell.run("prune", "--older-than=30d")[:2] == (0, "Deleted 0 sessions.\n")
    assert shell.json("prune", "--older-than=0", "--app=shop")["sessions"] == 0
    assert shell.json("prune", "--older-than=0") == {"type": "Pruned", "sessions": 1}
    assert [record["id"] for record in shell.json("runs")] == ["waiting"]


@pytest.mark.slow
def test_sigterm_hands_over(shell):
    process = shell.start("run", "app.py", "wait", "--json", "--session=s")
    read_until(process.stderr, "waiting\n")
    process.terminate()
    code, out, err = finish(process)
    record = strict(out.splitlines()[-1])
    assert (code, record["status"], record["reason"]["type"]) == (5, "detached", "Handover")
    assert shlex.split(err.splitlines()[-1]) == [
        *("trioagent", "resume", str(shell.folder / "app.py"), record["id"]),
        *("--store", str(shell.folder / ".trioagent/runs.db")),
    ]
    code, _, err = shell.run("run", "app.py", "hello", "--session=s")
    assert code == 7
    assert "is busy" in err


@pytest.mark.slow
def test_another_process_shows_detaches_and_aborts_a_live_run(shell):
    process = shell.start("run", "app.py", "nested", "--run-id=r")
    read_until(process.stderr, "waiting\n")
    [child] = shell.json("show", "r")["children"]
    assert [receipt["status"] for receipt in child["receipts"]] == ["completed", "running"]
    code, _, err = shell.run("resume", "app.py", "r")
    assert code == 7
    assert "`trioagent stop`" in err

    assert shell.run("stop", "r") == (0, "Run r is detached (Detach: trioagent stop).\n", "")
    assert finish(process)[0] == 3
    assert shell.json("stop", "r", "--abort")["status"] == "aborted"
    assert [run["status"] for run in shell.json("runs")] == ["aborted", "aborted"]
    assert shell.run("resume", "app.py", "r")[0] == 4


@pytest.mark.slow
def test_a_run_in_memory_gets_no_command_that_could_not_work(shell):
    process = shell.start("run", "app.py:in_memory", "wait")
    read_until(process.stderr, "waiting\n")
    process.send_signal(signal.SIGINT)
    code, _, err = finish(process)
    assert code == 3
    assert err.endswith("but its store is not on disk.\n")


def test_a_piped_chat_is_one_session(shell):
    assert shell.run("run", "app.py", input=b"one\r\n\n two\n\xff") == (
        0,
        "Heard one\nHeard one+ two\nHeard one+ two+\\udcff\n",
        "",
    )


@pytest.mark.slow
def test_ctrl_c_at_the_prompt_prints_how_to_go_on(shell):
    ours, theirs = os.openpty()
    with open(ours, "r+b", buffering=0) as terminal:
        process = shell.start("run", "app.py", stdin=theirs, stdout=theirs, stderr=theirs)
        read_until(terminal, "> ")
        terminal.write(b"one\n")
        read_until(terminal, "Heard one\r\n> ")
        process.send_signal(signal.SIGINT)
        read_until(terminal, "Go on with this chat:\r\n")
        command = read_until(terminal, "\n")
        assert finish(process)[0] == 130
        os.close(theirs)
    assert shell.run(*shlex.split(command)[1:], input=b"two\n")[1] == "Heard one+two\n"


@contextlib.contextmanager
def at_a_terminal(shell, *words):
    """Start a command whose controlling terminal this is, so that Ctrl-C can be typed."""
    ours, theirs = os.openpty()
    login = "import os, sys; os.login_tty(os.dup(0)); os.execvp('trioagent', sys.argv[1:])"
    with open(ours, "r+b", buffering=0) as terminal, open(theirs, "rb"):
        program = (sys.executable, "-Sc", login, "trioagent")
        yield terminal, shell.start(*words, program=program, stdin=theirs)


def reply_to(terminal, prompt: str, typed: bytes) -> str:
    shown = read_until(terminal, prompt)
    terminal.write(typed)
    return shown


LATER = "Enter for later) "
VALUE = "Enter for later): "


@pytest.mark.slow
def test_a_chat_at_a_terminal_asks_each_question_and_goes_on(shell):
    with at_a_terminal(shell, "run", "app.py:asking") as (terminal, process):
        reply_to(terminal, "> ", b"go\n")
        shown = reply_to(terminal, LATER, b"maybe\n")
        note = "x" * 200 + r"\u001b[2J\u0000\x9b\r\u202e\ud800 é\u200b"
        assert f'? shop asks to run refund(cents=1, note="{note}")\r\n' in shown
        assert "cents=2" not in reply_to(terminal, LATER, b"Y\n")
        assert 'asks to run refund(cents=2, note="")' in reply_to(terminal, LATER, b"no\n")
        assert 'the result of render(): {"job": 7}' in reply_to(terminal, VALUE, b"[1,2]\n")
        shown = reply_to(terminal, "\n> ", b"\x04")
        assert shown.endswith("\nrefunded 1|The user decl|[1, 2]\r\n> ")
        assert finish(process)[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("typed", [b"\x03", b"\x04"], ids=["Ctrl-C", "Ctrl-D"])
def test_leaving_a_question_keeps_the_run_waiting_and_the_earlier_answers(shell, typed):
    with at_a_terminal(shell, "run", "app.py:asking", "go") as (terminal, process):
        reply_to(terminal, LATER, b"yes\n")
        reply_to(terminal, LATER, b"\n")
        reply_to(terminal, VALUE, typed)
        assert "cents=1" not in read_until(terminal, "JSON or text:\r\n")
        command = read_until(terminal, "\n").strip()
        assert finish(process)[0] == 10
    code, out, _ = shell.run("-c", command, program=["bash"], cwd=shell.folder.parent)
    assert (code, out) == (0, "refunded 1|refunded 2|VALUE\n")


@pytest.mark.slow
def test_a_question_that_is_settled_elsewhere_while_its_prompt_stands(shell):
    code, out, _ = shell.run("run", "app.py:asking", "go", "--run-id=r", "--json")
    first = strict(out.splitlines()[-1])["questions"][0]["call_id"]
    with at_a_terminal(shell, "resume", "app.py:asking", "r") as (terminal, process):
        read_until(terminal, LATER)
        assert shell.run("resume", "app.py:asking", "r", f"--answer={first}=yes")[0] == code == 10
        terminal.write(b"no\n")
        assert "settled elsewhere" in reply_to(terminal, LATER, b"yes\n")
        reply_to(terminal, VALUE, b"null\n")
        read_until(terminal, "refunded 1|refunded 2|None\r\n")
        assert finish(process)[0] == 0


@pytest.mark.slow
def test_neither_json_nor_a_piped_chat_asks(shell):
    with at_a_terminal(shell, "run", "app.py:asking", "go", "--json") as (terminal, process):
        assert LATER not in read_until(terminal, "=VALUE")
        assert finish(process)[0] == 10
    code, _, err = shell.run("run", "app.py:asking", input=b"go\nyes\nyes\n")
    assert (code, "refunded" in err) == (10, False)


@pytest.mark.parametrize(
    ("app", "sign", "number"),
    [("slow_import.py", "importing", signal.SIGINT), ("app.py:slow", "opening", signal.SIGTERM)],
)
@pytest.mark.slow
def test_a_signal_before_the_run_starts(shell, app, sign, number):
    (shell.folder / "slow_import.py").write_text(
        "import time\n"
        "try:\n"
        "    print('importing', flush=True)\n"
        "    while True: time.sleep(0.01)\n"
        "except BaseException:\n"
        "    from app import agent\n"
    )
    process = shell.start("run", app, "hello", "--json")
    read_until(process.stderr, f"{sign}\n")
    process.send_signal(number)
    code, out, err = finish(process)
    assert (code, err) == (128 + number, f"trioagent: interrupted by {number.name}\n")
    assert strict(out)["code"] == "Interrupted"


@pytest.mark.slow
def test_a_closed_stdout_detaches_quietly(shell):
    process = shell.start("run", "app.py", "flood")
    read_until(process.stderr, "waiting\n")
    process.stdout.close()
    assert process.wait(60) == 3
    assert process.stderr.read().replace(b"-> wait()\n", b"") == b""
    [record] = shell.json("runs")
    assert record["reason"] == {"type": "Detach", "message": "its output was closed"}


@pytest.mark.slow
def test_signals_work_when_nobody_reads_stdout(shell):
    process = shell.start("run", "app.py", "flood")
    read_until(process.stderr, "waiting\n")
    process.terminate()
    assert process.wait(60) == 5
    assert b"trioagent resume" in process.stderr.read()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.slow
def test_a_stdout_that_is_full_or_missing(shell):
    code, _, err = shell.run("-c", "trioagent --version >/dev/full", program=["bash"])
    assert code == 1
    assert "cannot write the output" in err
    assert shell.run("-c", "trioagent run app.py lookup <&- >&- 2>&-", program=["bash"])[0] == 0


@pytest.mark.slow
def test_text_stays_text_also_in_an_ascii_locale(shell):
    escaped = r"\x1b[2J\x00\x9b\r\u202e\ud800 "
    code, out, err = shell.run("run", "app.py", "odd", "--run-id=\x1b")
    assert (code, out) == (0, f"{escaped}é\nsecond line\n")
    assert f"tool: error: {escaped}é\\nmore: ValueError: why\n" in err

    shell.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    _, shown, _ = shell.run("show", "\x1b")
    assert f"  answer: {escaped}\\xe9\n  | second line\n" in shown
    assert (err + shown).replace("\n", "").isprintable()
    assert shell.run("run", "app.py", "é")[1] == "Heard \\xe9\n"


@pytest.mark.slow
def test_json_lines_are_strict_and_end_with_the_record(shell):
    code, out, _ = shell.run("run", "app.py", "odd", "--json")
    *events, record = map(strict, out.splitlines())
    assert code == 0
    assert list(record) == ["type", *(f for f in attrs.fields_dict(RunRecord) if f[0] != "_")]
    assert record["text"] == "".join(e["text"] for e in events if e["type"] == "TextDelta")
    [result] = [event for event in events if event["type"] == "ToolResult"]
    text = "\x1b[2J\x00\x9b\r\u202e\ufffd é"
    assert result["value"] == {"nan": None, "inf": None, text: text}


@pytest.mark.slow
def test_a_tool_that_exits_leaves_its_run_resumable(shell):
    code, _, err = shell.run("run", "app.py", "leave")
    assert code == 1
    assert "trioagent resume" in err
    assert re.search(r"trioagent: the app raised SystemExit: enough \(at .*app.py:\d+\)", err)


@pytest.mark.slow
def test_a_wrong_url_fails_the_run_which_resumes_once_it_is_mended(shell):
    with serve_in_thread(fails(404), "Hello.") as server:
        shell.env["OPENAI_BASE_URL"] = server.url
        code, out, err = shell.run("run", "app.py:remote", "hi", "--run-id=r")
        assert (code, out, err.count("\n")) == (1, "", 1)
        assert err.startswith("trioagent: run r failed: ModelError")
        assert "OPENAI_BASE_URL" in err
        assert shell.run("resume", "app.py:remote", "r") == (0, "Hello.\n", "")


@pytest.mark.slow
def test_demo(shell):
    temporary = shell.folder / "temporary"
    temporary.mkdir()
    shell.env["TMPDIR"] = str(temporary)
    process = shell.start("demo")
    code, out, err = finish(process)
    assert (code, err) == (0, "")
    assert out.count(f'charge_card(): completed -> "charged by process {process.pid}"') == 3
    assert int(re.search(r"shipped by process (\d+)", out)[1]) != process.pid
    assert (out.count("cancelled, open"), out.count("cancelled, sealed")) == (2, 2)
    made = "hold flight, hold hotel, charge"
    undone = f"{made}, refund, release hotel, release flight"
    assert re.findall(r"outside world has seen: (.*)\.", out) == [made, made, undone]
    pids = re.findall(r"^[456]\. .*rocess (\d+)", out, re.MULTILINE)
    assert len({*pids, str(process.pid)}) == 4
    assert re.findall(r"effect charge\(cents=90000\): (.*)", out) == [
        "cut off",
        *(f'{status} -> "found by process {pids[1]}"' for status in ("done", "undone")),
    ]
    assert {path.name for path in shell.folder.rglob("*")} == {"app.py", "temporary"}


@pytest.mark.slow
def test_demo_keeps_a_store_that_it_is_given(shell):
    _, out, _ = shell.run("demo", "--json", "--store", "demo runs.db")
    trees = [strict(line) for line in out.splitlines()]
    assert [tree["status"] for tree in trees[:3]] == ["detached", "completed", "aborted"]
    assert [(tree["status"], tree["effects"][-1]["status"]) for tree in trees[3:]] == [
        ("detached", "running"),
        ("waiting", "done"),
        ("aborted", "undone"),
    ]
    assert [receipt["attempts"] for receipt in trees[1]["children"][0]["receipts"]] == [1, 2]
    assert (shell.folder / "demo runs.db").exists()


@pytest.mark.slow
def test_stop_leaves_an_abort_handler_for_the_app_to_run(shell):
    process = shell.start("run", "app.py:handled", "wait", "--run-id", "r")
    read_until(process.stderr, "waiting\n")
    process.send_signal(signal.SIGINT)
    assert finish(process)[0] == 3

    code, out, err = shell.run("stop", "r", "--abort")
    assert (code, out) == (0, "Run r is stopping (Abort: trioagent stop --abort).\n")
    assert "To run the handler now: trioagent resume APP r" in err
    assert shell.run("resume", "app.py", "r")[0] == 8
    code, _, err = shell.run("resume", "app.py:handled", "r")
    assert (code, err.count("refunded")) == (4, 1)
    assert "abort handler: completed" in shell.run("show", "r")[1]


@pytest.mark.slow
def test_a_background_tool_is_shown_and_its_run_rolled_back(shell):
    code, _, err = shell.run("run", "app.py", "job", "--run-id", "r", "--session", "s")
    assert code == 0
    assert '.. job: "half way"\n' in err
    assert '<- job: "built"\n' in err
    assert shell.json("stop", "r", "--rollback")["status"] == "rolled_back"
    assert 'job(): completed -> "built"' in shell.run("show", "r")[1]
    assert shell.run("run", "app.py", "hi", "--session", "s")[1] == "Heard hi\n"
