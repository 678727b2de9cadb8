"""Every code block in the README and the docs runs, and so do the examples and benchmarks."""

import functools
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tests.support.servers import anthropic_messages
from tests.support.servers.openai_chat import says, serve_in_thread
from tests.support.servers.openai_responses import responds
from trioagent.testing import explore

ROOT = Path(__file__).parents[2]
API = ROOT / "docs/reference/api"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)

# A guide's tests are its own, and really run. The README's command for the project's tests
# must not run this file again.
ONLY_COLLECT = f"-n0 --collect-only '{ROOT / 'tests/project/test_exports.py'}'"


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def has_code(page):
    languages = {language for language, _, _ in BLOCK.findall(page.read_text())}
    return bool(languages - {"py"} if page.parent == API else languages)


def run(command, folder, typed="", **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, "PATH": path, "PYTHONWARNINGS": "error", **variables},
        input=typed,
        capture_output=True,
        text=True,
        timeout=600,  # Without it, a block that hangs would never be named.
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def answer(request):
    if request.target.endswith("/messages"):
        return anthropic_messages.says("Yes, it is.")
    if request.target.endswith("/responses"):
        return responds("Yes, it is.")
    return says("Yes, ", "it is.")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if has_code(page)], ids=name_of)
def test_a_page(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    printed = None
    with serve_in_thread(answer) as server:
        variables = {
            "OPENAI_BASE_URL": server.url,
            "ANTHROPIC_BASE_URL": server.url,
            "PYTEST_ADDOPTS": "" if page.parent.name == "guides" else ONLY_COLLECT,
        }
        for language, title, code in BLOCK.findall(page.read_text()):
            if language == "python":
                script = tmp_path / (title or "block.py")
                script.write_text(code)
                printed = run([sys.executable, script], tmp_path, **variables)
            elif language == "sh":
                commands = re.sub(r"uv run (--(?:group|extra) \w+ )*", "", code)
                printed = run(["bash", "-ec", commands], tmp_path, **variables)
            elif language == "output":
                assert printed.strip() == code.strip()
            elif language == "py":
                # A signature is no program.
                assert page.parent == API
            else:
                # The tests of the chat protocols run the clients' code under Node.
                assert language in ("text", "json", "js", "jsx")


# What a guide must tell its reader to install, by the module that one of its programs imports.
NEEDS = {
    "fastapi": "fastapi",
    "hypothesis": "`testing`",
    "langchain_core": "langchain-core",
    "opentelemetry.sdk": "opentelemetry-sdk",
    "pydantic_ai": "pydantic-ai-slim",
    "pytest": "pytest-trio",
    "trioagent_bridge.adk": "`adk`",
    "trioagent_bridge.server": "`server`",
    "trioagent_bridge.temporal": "`temporal`",
    **{f"trioagent.{x}": f"`{x}`" for x in ("anthropic", "mcp", "openai", "otel", "server")},
}


def test_each_guide_names_the_files_and_packages_that_it_needs():
    unnamed = set()
    for page in ROOT.glob("docs/guides/*.md"):
        text = page.read_text()
        # The title of a block is shown on the site, but not in the repository.
        needs = [f"`{title}`" for _, title, _ in BLOCK.findall(text) if title]
        for module in re.findall(r"^(?:from|import) ([\w.]+)", text, re.MULTILINE):
            needs += [need for start, need in NEEDS.items() if module.startswith(start)]
        unnamed |= {(page.name, need) for need in needs if need not in BLOCK.sub("", text)}
    assert unnamed == set()


def links_of(page):
    """Return the file and the anchor of each link that stays in the repository."""
    # Code such as `Agent[Shop](...)` is no link.
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text()))
    return [
        (Path(os.path.normpath(page.parent / target)) if target else page, anchor)
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", prose)
    ]


@functools.cache
def anchors_of(path):
    text = "" if path.is_dir() else BLOCK.sub("", path.read_text(errors="replace"))
    headings = re.findall(r"^#+ (.+)", text, re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    broken = [
        f"{os.path.relpath(path, page.parent)}#{anchor}"
        for path, anchor in links_of(page)
        if not (path.exists() and anchor in anchors_of(path))
    ]
    assert broken == []


def test_every_page_can_be_reached_from_the_front_page():
    fronts = [ROOT / "docs/index.md", API / "index.md"]
    listed = {path for front in fronts for path, _ in links_of(front)}
    assert API / "index.md" in {path for path, _ in links_of(fronts[0])}
    missing = [name_of(page) for page in PAGES[1:] if page not in {*listed, *fronts}]
    assert missing == [], "add these to docs/index.md, which also gives the site its navigation"


LAST_LINES = {
    "adk_runner": ["charged", "detached", "shipped", "On its way."],
    "nested": [
        "attempt 1 was stopped by Detach(message='lunch')",
        "[('editor', 'detached'), ('researcher', 'detached')]",
        "[('editor', 'completed'), ('researcher', 'completed')]",
    ],
    "refund": ["['completed', 'cancelled']", "{'refunded': 800} {}"],
    "monitor": [
        "model: It fell below 100.",
        "{'_adk_long_running_tool_cancellations': {'watch_price': 'cancelled'}}",
    ],
    "chat": [" [interrupted]", "You said 'two', and I have much to say on that."],
    "handover": [
        "old worker: attempt 1",
        "old worker: exit code 0",
        "new worker: attempt 2",
        "new worker: completed, Exported.",
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAST_LINES)
def test_an_example(name, tmp_path):
    printed = run([sys.executable, ROOT / "examples" / f"{name}.py"], tmp_path, "one\ntwo\n")
    assert printed.endswith("\n".join([*LAST_LINES[name], ""]))


@pytest.mark.slow
def test_our_column_of_the_stop_table(tmp_path):
    printed = run([sys.executable, ROOT / "benchmarks" / "stop_table.py", "trioagent"], tmp_path)
    column = re.findall(r"^\| .+ \| (\w+) \|$", printed, re.MULTILINE)
    assert column == ["trioagent", *["yes"] * 10]


@pytest.mark.slow
def test_the_benchmarks_still_run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    schedules = runpy.run_path(ROOT / "benchmarks" / "schedules.py")
    assert explore(schedules["build"], budget=5).schedules == 5
    bridge = runpy.run_path(ROOT / "benchmarks" / "bridge.py")
    assert trio.run(bridge["measure"], None, 3) > 0
    deltas = runpy.run_path(ROOT / "benchmarks" / "deltas.py")
    assert trio.run(lambda: deltas["measure"](f"{tmp_path}/d.db", is_followed=True, count=3))[0] > 0
    stops = runpy.run_path(ROOT / "benchmarks" / "stops.py")
    assert len(trio.run(stops["from_its_block"], tmp_path / "stops.db")) == stops["STOPS"]
