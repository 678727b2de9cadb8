"""ADK agent folders, and ADK's session file, through `load_adk` and the command line."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from trioagent import Runner, TrioAgentError
from trioagent.cli import main
from trioagent_bridge.adk import load_adk

MODEL = """
import os
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

class Model(BaseLlm):
    model: str = "scripted"

    async def generate_content_async(self, llm_request, stream=False):
        last = llm_request.contents[-1].parts[0]
        if last.function_response:
            part = types.Part(text=str(last.function_response.response))
        elif last.text in llm_request.tools_dict:
            part = types.Part.from_function_call(name=last.text, args={})
        else:
            part = types.Part(text=f"{len(llm_request.contents)} {os.environ.get('SHOP_WORD')}")
        yield LlmResponse(content=types.Content(role="model", parts=[part]))
"""
AGENT = """
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.tools import FunctionTool
from google.genai import types
from .model import Model

async def save(tool_context):
    await tool_context.search_memory("anything")
    return await tool_context.save_artifact("note.txt", types.Part(text="hello"))

def refund():
    return "refunded"

tools = [save, FunctionTool(refund, require_confirmation=True)]
root_agent = LlmAgent(name="clerk", model=Model(), tools=tools)
"""
SECRET = "s3cr3t-value"


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("ADK_FORCE_LOCAL_STORAGE", "1")
    monkeypatch.delenv("GOOGLE_CLOUD_AGENT_ENGINE_ID", raising=False)
    (tmp_path / ".env").touch()  # Or one further up would be loaded.
    yield
    for name in [name for name in os.environ if name.startswith("SHOP_")]:
        del os.environ[name]


def make(files: dict[str, str | bytes], name: str = "shop") -> Path:
    (folder := Path(name)).mkdir()
    for file, content in ({"model.py": MODEL} | files).items():
        (folder / file).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.fixture
def cli(capfd):
    return lambda *words: (main(words), *capfd.readouterr())


@pytest.mark.parametrize(
    ("name", "files", "app"),
    [
        ("shop", {"agent.py": AGENT, "__init__.py": "from . import agent"}, "shop"),
        ("shop", {"__init__.py": AGENT}, "shop"),
        ("my-shop", {"agent.py": AGENT.replace(".model", "model")}, "my-shop"),
        ("shop", {"agent.py": AGENT + "app = App(name='mall', root_agent=root_agent)"}, "mall"),
    ],
)
def test_the_forms_of_a_folder(cli, name, files, app):
    make(files | {".env": "SHOP_WORD=hello"}, name)
    assert cli("run", name, "hi")[:2] == (0, "1 hello\n")
    [record] = json.loads(cli("runs", "--json")[1])
    assert (record["app"], record["agent"]) == (app, "clerk")


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_a_yaml_folder():
    config = "name: clerk\nmodel_code: {name: shop.model.made}\ninstruction: Be brief.\n"
    folder = make({"root_agent.yaml": config, "model.py": MODEL + "made = Model()"})

    async def ask() -> str:
        async with Runner(load_adk(folder)) as runner:
            return (await runner.run("hi")).text

    assert trio.run(ask) == "1 None"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_artifacts_are_kept_in_the_folder_and_a_confirmation_is_answered(cli, tmp_path):
    folder = make({"agent.py": AGENT})
    for version in (0, 1):
        assert cli("run", "shop/", "save", "--session=s")[:2] == (0, f"{{'result': {version}}}\n")
    assert list(folder.glob(".adk/artifacts/**/note.txt"))
    code, _, err = cli("run", "shop", "refund")
    assert code == 10
    words = shlex.split(err.splitlines()[-1])
    words = words[words.index("resume") :]
    assert words[1] == str(tmp_path / "shop")
    assert cli(*words)[:2] == (0, "{'result': 'refunded'}\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_env_file_from_any_editor(monkeypatch, encoding):
    lines = [
        "SHOP_A=é # note",
        'export SHOP_B="two # words"',
        "SHOP_C='a",
        "b'",
        "SHOP_SET=from the file",
        "SHOP_D=${SHOP_A}!",
    ]
    monkeypatch.setenv("SHOP_SET", "from the shell")
    Path(".env").write_bytes("\r\n".join(lines).encode(encoding))
    load_adk(make({"agent.py": AGENT}))
    assert {k[5:]: v for k, v in os.environ.items() if k.startswith("SHOP_")} == {
        "A": "é",
        "B": "two # words",
        "C": "a\nb",
        "SET": "from the shell",
        "D": "é!",
    }


def test_adks_switch_turns_the_env_file_off(monkeypatch):
    monkeypatch.setenv("ADK_DISABLE_LOAD_DOTENV", "1")
    load_adk(make({"agent.py": AGENT, ".env": "SHOP_WORD=hello"}))
    assert "SHOP_WORD" not in os.environ


def test_an_unclosed_quote_is_named_by_its_line(cli):
    make({"agent.py": AGENT, ".env": f'SHOP_A=1\n\nSHOP_KEY="{SECRET}\nSHOP_WORD=hello\n'})
    code, out, err = cli("run", "shop", "hi")
    assert (code, out, err.count("\n"), SECRET in err) == (0, "1 hello\n", 1, False)
    assert ".env:3 is skipped" in err


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        ({}, "has no ADK agent"),
        ({"agent.py": "root_agent = 1"}, "shop.agent.root_agent is of type int"),
        ({"agent.py": AGENT + "root_agent = App(name='a', root_agent=root_agent)"}, "it `app`"),
        ({"agent.py": "import trioagent\nagent = trioagent.Runner(None)"}, "not its folder"),
        ({"agent.py": "\nimport gone"}, "agent.py:2"),
        ({"agent.py": "import os; int(os.environ['SHOP_KEY'])"}, "base 10: '$SHOP_KEY'"),
        ({".env": f"SHOP_KEY={SECRET}é".encode("latin-1")}, "save it as UTF-8"),
        ({".env": f"SHOP_KEY={SECRET}".encode("utf-16-le")}, "save it as UTF-8"),
        ({".env": f"'SHOP_KEY={SECRET}'=1"}, "cannot hold"),
    ],
)
def test_bad_folders(cli, files, phrase):
    make({".env": f"SHOP_KEY={SECRET}"} | files)
    code, out, err = cli("run", "shop", "hi")
    assert (code, out, err.count("\n"), SECRET in err) == (2, "", 1, False)
    assert phrase in err
    assert not Path(".trioagent").exists()


def test_what_is_not_an_importable_folder(cli):
    for name in ("json", "shop.v2"):
        with pytest.raises(TrioAgentError, match="rename the folder"):
            load_adk(make({"agent.py": AGENT}, name))
    with pytest.raises(TrioAgentError, match="there is no folder"):
        load_adk("gone")
    make({"agent.py": AGENT})
    assert "give its folder as APP" in cli("run", "shop.agent", "hi")[2]


@pytest.mark.slow
def test_a_session_of_adk_run_is_imported_and_goes_on(tmp_path):
    def run(program: str, *words: str, typed: str = "") -> subprocess.CompletedProcess:
        command = [Path(sys.executable).with_name(program), *words]
        env = os.environ | {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
        return subprocess.run(command, input=typed, env=env, capture_output=True, text=True)

    make({"agent.py": AGENT, ".env": "SHOP_WORD=hello"})
    assert "1 hello" in run("adk", "run", "shop", typed="hi\nexit\n").stdout
    source = "shop/.adk/session.db"
    refused = run("trioagent", "import-adk", source, "--app=other")
    assert (refused.returncode, refused.stderr.count("\n")) == (9, 1)
    assert run("trioagent", "import-adk", source).stdout == "sessions: 1, runs: 1, skipped: 0\n"
    report = json.loads(run("trioagent", "import-adk", source, "--app=shop", "--json").stdout)
    assert (report["type"], report["sessions"], report["skipped"]) == ("ImportReport", 0, 1)
    [record] = json.loads(run("trioagent", "runs", "--json").stdout)
    flags = f"--session={record['session_id']}", f"--user={record['user']}"
    assert run("trioagent", "run", "shop", "again", *flags).stdout == "3 hello\n"
