"""ADK's graphs on the command line."""

# The fixtures are imported by name, and used as parameters.
# ruff: noqa: F811

import json
import shutil

import pytest

from tests.cli.test_commands import VALUE, at_a_terminal, finish, reply_to, shell  # noqa: F401
from tests.cli.test_input import cli, folder, write  # noqa: F401
from tests.support.graph_apps import APPS

pytestmark = pytest.mark.slow


def use(name):
    write(f"from tests.support.graph_apps import load\nagent = load({name!r})")


def test_each_text_and_call_is_printed_once(cli):
    use("shop")
    assert cli("run", "app.py", "order", "--run-id", "r") == (
        0,
        "[cashier] Got [{'paid': 5}].\n[shop] All done.\n",
        '[cashier] -> pay(cents=5)\n[cashier] <- pay: {"paid": 5}\n',
    )
    assert cli("show", "r")[1].splitlines()[1:4] == [
        "  message: order",
        '  [cashier] pay(cents=5): completed -> {"paid": 5}',
        "  answer: All done.",
    ]


def test_a_graph_that_is_a_tool_asks_in_its_own_words(cli):
    use("clerk")
    code, out, err = cli("run", "app.py", "go", "--run-id", "r")
    assert (code, out) == (10, "[paint] We have two.\n")
    assert "We have two" not in err
    assert "  colour: paint asks: Which colour?\n" in err
    assert cli("show", "r")[1].count("Which colour?") == 1
    assert cli("answer", "r", "colour=red")[0] == 0
    assert cli("resume", "app.py", "r")[:2] == (0, "Got {'painted': 'red'}.\n")
    assert cli("show", "r")[1].splitlines()[2:5] == [
        '  paint(what="door"): completed, 2 attempts -> {"painted": "red"}',
        "    [paint] asks: Which colour?",
        '    answered: "red"',
    ]


def test_a_request_for_input_is_answered_at_the_prompt(shell):
    shutil.copytree(APPS / "shop", shell.folder / "shop")
    with at_a_terminal(shell, "run", "shop", "ask") as (terminal, process):
        assert '? shop asks: Which colour? ["red", "blue"]' in reply_to(terminal, VALUE, b"red\n")
        reply_to(terminal, '[shop] {"wrapped": "red"}', b"")
        assert finish(process)[0] == 0


def test_nothing_of_a_sign_in_is_shown(cli):
    use("shop")
    assert "shop asks you to sign in: " in cli("run", "app.py", "key", "--run-id", "r")[2]
    [question] = json.loads(cli("show", "r", "--json")[1])["questions"]
    shown = [cli("resume", "app.py", "r", "--answer", f"{question['id']}=sesame", "--json")]
    shown += [cli("show", "r"), cli("show", "r", "--json")]
    for code, out, err in shown:
        assert (code, "The key has 6 letters." in out) == (0, True)
        assert "sesame" not in out + err
        assert "sealed" not in out + err


def test_a_text_that_is_never_given_whole_is_printed_in_one_piece(cli):
    write("""
from google.adk import Event, Workflow
from google.adk.apps import App
from trioagent_bridge.adk import from_adk

def mumble():
    for piece in "abc":
        yield Event(message=piece, partial=True)

def speak():
    yield Event(message="Hello.")

agent = from_adk(App(name="g", root_agent=Workflow(name="g", edges=[("START", mumble, speak)])))
""")
    assert cli("run", "app.py", "go")[:2] == (0, "[g] abc\n[g] Hello.\n")
