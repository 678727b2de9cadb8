"""An answer that names its attempt is not given to a later question of the same id."""

# The fixtures are imported by name, and used as parameters.
# ruff: noqa: F811

import json

import pytest

from tests.cli.test_input import cli, folder, refused, write  # noqa: F401

APP = """
from trioagent.testing import call

async def order(ctx: ToolContext):
    return Deferred("Which?", call_again=True)

agent = Agent("shop", model=ScriptedModel([call("order"), "Done."]), tools=[order])
"""


@pytest.mark.parametrize(
    "command", [["answer", "r"], ["resume", "app.py", "r", "--answer"]], ids=["answer", "resume"]
)
def test_a_repeated_answer_is_refused(cli, refused, command):
    def question():
        [asked] = json.loads(cli("show", "r", "--json")[1])["questions"]
        return asked["id"], asked["attempt"]

    write(APP)
    hint = cli("run", "app.py", "go", "--run-id=r")[2]
    key, first = question()
    assert f"--attempt {key}={first}" in hint
    words = [*command, f"{key}=red", f"--attempt={key}={first}"]
    assert cli(*words)[0] in (0, 10)
    cli("resume", "app.py", "r")
    refused(words, 8, "BadAnswer", "is not open")
    refused(["resume", "app.py", "r", f"--attempt={key}={first}"], 8, "BadAnswer", "is not open")
    assert question() == (key, first + 1)
    refused([*command, f"{key}=red", "--attempt=last"], 2, "UsageError", "--attempt takes ID=N")
