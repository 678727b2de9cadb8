"""A sign-in on the command line takes a URL or a key, and does not show it."""

# The fixtures are imported by name, and used as parameters.
# ruff: noqa: F811

import json
import termios

import pytest

from tests.bridge.adk import oauth_server
from tests.bridge.adk.twins import ADKS_WARNINGS
from tests.cli.test_commands import VALUE, at_a_terminal, finish, reply_to, shell  # noqa: F401
from tests.cli.test_input import cli, folder, write  # noqa: F401
from tests.support.graph_apps import APPS

pytestmark = [*ADKS_WARNINGS, pytest.mark.filterwarnings("ignore:This method is deprecated")]


def answer(cli, text_for):
    code, _, err = cli("run", "app.py", "key", "--run-id", "r")
    assert code == 10, err
    [question] = json.loads(cli("show", "r", "--json")[1])["questions"]
    return cli("resume", "app.py", "r", "--answer", f"{question['id']}={text_for(question)}")


@pytest.mark.parametrize("way", ["converted", "graph"])
def test_the_url_that_the_browser_ends_up_at_is_an_answer(cli, way):
    with oauth_server.serve() as provider:

        def url_for(question):
            signed_in = provider.sign_in(question["details"])
            return signed_in["exchangedAuthCredential"]["oauth2"]["authResponseUri"]

        write(
            "from tests.bridge.adk.sign_in_app import Mail\n"
            f"agent = Mail({provider.url!r}).agent({way!r}, 'managed')"
        )
        code, out, err = answer(cli, url_for)
    assert (code, out.endswith("1 of 1\n"), provider.posts) == (0, True, ["/token"])
    assert "hush" not in out + err


def test_a_key_that_looks_like_a_number_is_given_as_it_is_written(cli, monkeypatch):
    monkeypatch.setattr("tests.bridge.adk.sign_in_app.API_KEY", "1234e567")
    write(
        "from tests.bridge.adk.sign_in_app import Mail\n"
        "agent = Mail('http://127.0.0.1').agent('converted', 'with_a_key')"
    )
    assert answer(cli, lambda question: "1234e567")[:2] == (0, "1 of 1\n")


@pytest.mark.slow
@pytest.mark.parametrize("typed", [b"sesame\n", b"sesame\x03"])
def test_the_prompt_does_not_echo_and_leaves_the_terminal_as_it_was(shell, typed):
    (shell.folder / "shop").mkdir()
    (shell.folder / "shop" / "agent.py").write_text((APPS / "shop" / "agent.py").read_text())
    with at_a_terminal(shell, "run", "shop", "key") as (terminal, process):
        assert "The key, which is not shown" in reply_to(terminal, VALUE, typed)
        last = "The key has 6 letters." if typed.endswith(b"\n") else "is waiting:"
        assert "sesame" not in reply_to(terminal, last, b"")
        finish(process)
        assert termios.tcgetattr(terminal)[3] & termios.ECHO
