"""Effects, undos and waits on the command line."""

# The fixtures are imported by name, and used as parameters.
# ruff: noqa: F811

import json
import re
import signal
import time
from pathlib import Path

import pytest
import trio

from tests.cli.test_commands import finish, read_until, shell  # noqa: F401
from tests.cli.test_input import cli, folder, refused, write  # noqa: F401
from trioagent import Handover, Runner

APP = """
import os, pathlib, trio
from trioagent.testing import call

@effect
async def charge(ctx: EffectContext, cents: int, note: str = "\\x1b[2J") -> str:
    return "receipt 1"

@charge.undo
async def refund(ctx: EffectContext, receipt: str | None, cents: int, note: str) -> None:
    if os.path.exists("bank is down"):
        raise ConnectionError("no \\x1b[2J bank")
    with open("refunds", "a") as file:
        file.write(f"{receipt}\\n")

async def book(ctx: ToolContext, fails: bool = False):
    await charge.keyed("leg 1")(ctx, 900)
    if fails:
        raise ValueError("sold out")

async def choose(ctx: ToolContext, timeout: float | None = None):
    return repr(await ctx.ask("Which seat?", timeout=timeout))

async def nap(ctx: ToolContext, seconds: float):
    await ctx.sleep(seconds)

async def hang():
    while not os.path.exists("go on"):
        await trio.sleep(0.02)

@tool(confirm=True)
async def pay(cents: int, currency: str = "JPY"):
    return "paid"

CALLS = {
    "book": call("book"),
    "fail": call("book", fails=True),
    "choose": call("choose"),
    "hurry": call("choose", timeout=0.001),
    "soon": call("choose", timeout=3600),
    "pay": call("pay", cents=900),
    "hang": call("hang"),
    "nap": call("nap", seconds=5.01),
    "sleep": call("nap", seconds=86400),
}

def reply(request):
    words = [m for m in request.messages if isinstance(m, UserMessage)][-1].text.split()
    if request.step:
        return "|".join(str(m.value) for m in request.messages if isinstance(m, ToolResult))
    if words[0] == "nested":
        return call("child", request=" ".join(words[1:]))
    return [CALLS[word] for word in words]

tools = [book, choose, nap, hang, pay]
child = Agent("child", model=ScriptedModel(reply), tools=tools)
shop = Agent("shop", model=ScriptedModel(reply), tools=[*tools, AgentTool(child)])
agent = Runner(shop, effects=[charge])
other_app = Runner(shop, app="other", effects=[charge])

async def steps(ctx):
    await charge(ctx, 5)
    await ctx.run(Agent("broken", model=ScriptedModel([])), "Try.", on_error="return")
    await ctx.sleep(0.001)
    with trio.move_on_after(0.2):
        await ctx.ask("Any last words?", key="brief")
    return await ctx.ask("Go on?")

flow = Runner(Workflow("flow", steps), effects=[charge])
nested_flow = Runner(Sequential("outer", [flow.agent]), effects=[charge])
"""


@pytest.fixture(autouse=True)
def shop_app(folder):
    write(APP)


def start(cli, message, app="app.py"):
    return cli("run", app, message, "--run-id=r")


def shown(cli):
    return json.loads(cli("show", "r", "--json")[1])


def test_show_draws_effects_under_their_calls(cli):
    start(cli, "nested book")
    line = 'effect charge[leg 1](cents=900, note="\\u001b[2J"): done -> "receipt 1"'
    assert f"      book(): completed -> null\n        {line}\n" in cli("show", "r")[1]
    [effect] = shown(cli)["children"][0]["effects"]
    assert (effect["type"], effect["status"]) == ("EffectRecord", "done")


@pytest.mark.parametrize(("app", "indent"), [("app.py:flow", 2), ("app.py:nested_flow", 4)])
def test_a_workflows_effects_waits_and_failed_steps_are_drawn(cli, app, indent):
    assert start(cli, "go", app)[0] == 10
    [question] = shown(cli)["questions"]
    assert cli("resume", app, "r", f"--answer={question['id']}=onward")[0] == 0
    out = cli("show", "r")[1]
    for line in (
        "[broken] failed: ",
        "  message: Try.",
        "effect charge(",
        "slept 0.001 s",
        "asked",
    ):
        assert f"\n{' ' * indent}{line}" in out
    assert ['answered: "onward"' in out, "withdrew that question" in out] == [True, True]


def test_answer_stores_answers_and_runs_nothing(cli, refused):
    code, _, err = start(cli, "nested choose pay")
    ids = {question["tool"]: question["id"] for question in shown(cli)["questions"]}
    assert code == 10
    assert f'{ids["pay"]}: child asks to run pay(cents=900, currency="JPY")' in err
    assert f"--answer {ids['choose']}=VALUE" in err
    assert "question" in cli("runs")[1]

    refused(["answer", "r", f"{ids['choose']}=1", f"{ids['pay']}=1"], 8, "BadAnswer", "yes or no")
    code, _, err = cli("answer", "r", "--store=.trioagent/runs.db", f"{ids['choose']}=[12]")
    assert (code, f"Still open: {ids['pay']}" in err) == (0, True)
    refused(["answer", "r", f"{ids['choose']}=13"], 8, "BadAnswer", "already answered")
    code, out, _ = cli("answer", "r", f"--decline={ids['pay']}=not in yen", "--json")
    assert (code, json.loads(out)["status"], json.loads(out)["questions"]) == (0, "waiting", [])
    assert "shop: waiting (answered, for a worker)" in cli("show", "r")[1]

    code, out, _ = cli("resume", "app.py", "r")
    assert (code, "[12]" in out, "not in yen" in out) == (0, True, True)
    out = cli("show", "r")[1]
    assert 'asked: "Which seat?"\n        answered: [12]\n' in out
    assert "declined: not in yen\n" in out
    refused(["answer", "r", f"{ids['pay']}=yes"], 8, "BadAnswer", "is completed")


@pytest.mark.parametrize("flag", ["--decline={}=too much", "--answer={}=No: too much"])
def test_resume_takes_a_no_with_its_reason(cli, flag):
    start(cli, "pay")
    code, out, _ = cli("resume", "app.py", "r", flag.format(shown(cli)["questions"][0]["id"]))
    assert (code, "too much" in out) == (0, True)


def test_a_late_answer_is_refused_and_the_expiry_is_shown(cli, refused):
    start(cli, "hurry sleep")
    [question] = (event for event in shown(cli)["events"] if event["type"] == "Question")
    time.sleep(0.002)
    refused(["answer", "r", f"{question['id']}=1"], 8, "BadAnswer", "expired")
    assert cli("resume", "app.py", "r")[0] == 11
    assert "expired: no answer within 0.001 s" in cli("show", "r")[1]


def test_a_question_whose_time_is_over_does_not_look_open(cli, monkeypatch):
    start(cli, "soon")
    assert ("(expires " in cli("show", "r")[1], " question " in cli("runs")[1]) == (True, True)
    monkeypatch.setattr("trioagent.cli._text.unix_time", lambda: time.time() + 7200)
    assert ("(expired " in cli("show", "r")[1], " expired " in cli("runs")[1]) == (True, True)


def test_a_sleeping_run_does_not_look_like_one_that_asks(cli):
    for code, _, err in (start(cli, "nested sleep"), cli("resume", "app.py", "r")):
        assert code == 11
        assert re.search(r"Run r is waiting \(asleep until \d{4}-.*needs no answer", err)
        assert re.search(r" work \S+app.py --store ", err)
    head, root, _ = cli("runs")[1].splitlines()
    assert (head.split()[-1], root.split()[1:3]) == ("WAKES", ["waiting", "asleep"])
    out = cli("show", "r")[1]
    assert (out.count("sleep of 86400 s, until "), "\nwakes " in out) == (1, True)
    assert "question" not in out
    assert shown(cli)["wakes_at"] > shown(cli)["created_at"]


def test_an_abort_without_the_app_leaves_undos_due_and_says_so(cli, refused):
    start(cli, "nested book sleep")
    code, out, err = cli("stop", "r", "--abort")
    assert (code, "aborted" in out) == (0, True)
    assert "1 undo is left due, as this command lacks the app's code" in err
    assert err.endswith("trioagent try-undos APP r\n")
    [due] = json.loads(cli("undos", "--json")[1])
    assert (due["run_id"], due["undo_tries"]) == (shown(cli)["children"][0]["id"], 0)
    assert cli("undos", "r")[1].startswith(f"{due['run_id']}  {due['key']}  charge[leg 1](")
    assert cli("runs")[1].splitlines()[0].endswith("UNDOS DUE")
    code, out, _ = cli("check", "app.py:shop")
    assert (code, "has an undo due" in out, cli("check", "app.py")[0]) == (8, True, 0)

    assert cli("try-undos", "app.py:other_app") == (0, "", "No undo is due.\n")
    assert cli("try-undos", "app.py:shop", "r")[0] == 12
    code, out, err = cli("try-undos", "app.py")
    assert (code, out, err.startswith("Undone: charge")) == (0, "", True)
    assert Path("refunds").read_text() == "receipt 1\n"
    assert cli("undos") == (0, "", "No undo is due.\n")
    for words in (["undos", "x"], ["try-undos", "app.py", "x"], ["dismiss-undo", "x", "key"]):
        refused(words, 6, "RunNotFound")


def test_the_undos_of_one_app_are_not_run_for_another(cli, refused):
    start(cli, "nested book sleep")
    child = shown(cli)["children"][0]["id"]
    refused(["stop", "r", "--abort", "--with=app.py:other_app"], 8, "RunIncompatible", "'shop'")
    assert shown(cli)["status"] == "waiting"
    cli("stop", "r", "--abort")
    for run_id in ("r", child):
        refused(["try-undos", "app.py:other_app", run_id], 8, "RunIncompatible", "'other'")
    assert not Path("refunds").exists()
    assert cli("try-undos", "app.py", child)[0] == 0
    assert Path("refunds").exists()


def test_an_undo_that_fails_is_tried_again_and_dismissed(cli, refused):
    Path("bank is down").touch()
    code, _, err = start(cli, "fail")
    assert (code, "1 undo is left due" in err, " try-undos " in err) == (0, True, True)
    code, out, err = cli("try-undos", "app.py", "r")
    assert (code, "2 tries, next from " in out, "no \\x1b[2J bank" in out) == (12, True, True)
    key = shown(cli)["effects"][0]["key"]
    assert f"key: {key}" in cli("show", "r")[1]
    assert "\x1b" not in out + err + cli("show", "r")[1]

    refused(["dismiss-undo", "r", "other"], 8, "RunConflict", key)
    assert cli("dismiss-undo", "r", key)[0] == 0
    assert "done, undo dismissed" in cli("show", "r")[1]
    assert cli("undos", "--json")[1] == "[]\n"


@pytest.mark.parametrize(("choice", "drawn"), [("undo", ": undone"), ("keep", ": done, kept")])
def test_a_rollback_needs_a_choice_for_effects_that_stand(cli, refused, choice, drawn):
    start(cli, "book")
    refused(["stop", "r", "--rollback"], 8, "RunConflict", "charge", "'undo'", "'keep'")
    code, _, err = cli("stop", "r", "--rollback", f"--effects={choice}", "--with=app.py")
    assert (code, err) == (0, "")
    assert drawn in cli("show", "r")[1]
    assert Path("refunds").exists() == (choice == "undo")


def test_a_stop_names_the_effects_that_it_leaves_standing(cli):
    start(cli, "nested book")
    assert "not undone" not in cli("stop", "r", "--abort")[2]
    cli("stop", "r", "--rollback", "--effects=keep")
    code, _, err = cli("stop", "r", "--rollback", "--effects=undo", "--with=app.py")
    assert (code, err.startswith("These are not undone:\n  effect charge[leg 1](")) == (0, True)
    assert "done, kept" in err
    assert not Path("refunds").exists()


def stored(shell, run_id, status, also=lambda record: True):
    async def reached():
        async with Runner(None, store=shell.folder / ".trioagent/runs.db") as runner:
            with trio.fail_after(60):
                while True:
                    if (record := await runner.get(run_id)).status == status and also(record):
                        return record
                    await trio.sleep(0.05)

    return trio.run(reached)


@pytest.fixture
def shop(shell):
    (shell.folder / "app.py").write_text(Path("app.py").read_text())
    return shell


@pytest.mark.slow
def test_a_live_run_is_answered_from_another_process(shop, cli):
    process = shop.start("run", "app.py", "choose hang", "--run-id=r")
    read_until(process.stderr, "asks a question, ")
    key = read_until(process.stderr, "\n").strip()
    assert cli("answer", "r", f"{key}=12", f"--store={shop.folder}/.trioagent/runs.db")[0] == 0
    read_until(process.stderr, '<- choose: "12"')
    (shop.folder / "go on").touch()
    assert finish(process)[:2] == (0, "12|None\n")


@pytest.mark.slow
def test_run_stays_through_a_short_sleep_whoever_wakes_it(shop):
    worker = shop.start("work", "app.py")
    read_until(worker.stderr, "Working on the runs of shop")
    beside_a_worker = shop.start("run", "app.py", "nap")
    alone = shop.start("run", "app.py", "nap", "--store=own.db")
    in_memory = shop.start("run", "app.py", "nap", "--store=:memory:", "--wait=0")
    assert shop.run("run", "app.py", "nap", "--run-id=left", "--wait=0")[0] == 11
    for process in (beside_a_worker, alone, in_memory):
        code, out, err = finish(process)
        assert (code, out, err.count("<- nap: null")) == (0, "None\n", 1)
    stored(shop, "left", "completed")


@pytest.mark.slow
def test_a_stay_ends_at_ctrl_c_and_at_an_abort_from_elsewhere(shop, cli):
    process = shop.start("run", "app.py", "book sleep", "--run-id=r", "--wait=2d")
    read_until(process.stderr, "asleep until")
    process.send_signal(signal.SIGINT)
    code, _, err = finish(process)
    assert (code, "needs no answer" in err) == (11, True)

    process = shop.start("resume", "app.py", "r", "--wait=2d")
    read_until(process.stderr, "asleep until")
    cli("stop", "r", "--abort", f"--store={shop.folder}/.trioagent/runs.db")
    code, _, err = finish(process)
    assert (code, "Run r is aborted" in err, "effect charge" in err) == (4, True, True)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_worker_takes_answered_runs_and_due_undos_and_hands_over(shop, cli, number):
    store = f"--store={shop.folder}/.trioagent/runs.db"
    cli("run", "app.py", "book sleep", "--run-id=aborted", store)
    cli("stop", "aborted", "--abort", store)
    write(APP.replace('return "paid"', "await hang()"), str(shop.folder / "app.py"))
    cli("run", "app.py", "pay", "--run-id=r", store)
    cli("answer", "r", f"{stored(shop, 'r', 'waiting').questions[0].id}=yes", store)

    worker = shop.start("work", "app.py")
    stored(shop, "r", "running")
    stored(shop, "aborted", "aborted", lambda record: record.effects[0].status == "undone")
    worker.send_signal(number)
    assert finish(worker)[0] == 0
    assert type(stored(shop, "r", "detached").reason) is Handover
    assert (shop.folder / "refunds").read_text() == "receipt 1\n"
