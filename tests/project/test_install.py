"""The project as users get it: installed afresh, and run outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

ROOT = Path(__file__).parents[2]
ENV = {k: v for k, v in os.environ.items() if not k.startswith(("GIT_", "PYTHON", "VIRTUAL_ENV"))}
NO_INDEX = re.compile(r"failed to (fetch|download)|network was disabled", re.IGNORECASE)

pytestmark = pytest.mark.slow


def run(folder: Path, *command: str | Path) -> subprocess.CompletedProcess:
    return subprocess.run(command, cwd=folder, env=ENV, capture_output=True, text=True, timeout=600)


def succeed(folder: Path, *command: str | Path) -> str:
    done = run(folder, *command)
    assert done.returncode == 0, done.stderr
    return done.stdout


def uv(folder: Path, *words: str | Path) -> None:
    done = run(folder, find_uv_bin(), *words)
    if done.returncode and NO_INDEX.search(done.stderr) and not os.environ.get("CI"):
        pytest.skip("the package index is out of reach")
    assert done.returncode == 0, done.stderr


def install_and_run_demo(folder: Path, *requirements: str | Path) -> None:
    uv(folder, "venv", "--python", sys.executable, "venv")
    uv(folder, "pip", "install", "--python", "venv", *requirements)
    out = succeed(folder, folder / "venv/bin/trioagent", "demo")
    assert "shop: completed" in out
    assert "shop: aborted" in out
    python = folder / "venv/bin/python", "-c"
    bridged = "trio.run(trioagent_bridge.call_asyncio, asyncio.sleep, 0.001)"
    succeed(folder, *python, f"import asyncio, trio, trioagent_bridge; {bridged}")
    bridged_extras = (f"trioagent_bridge.{name}" for name in ("adk", "server", "temporal"))
    extras = (f"trioagent.{name}" for name in ("anthropic", "mcp", "openai", "otel", "server"))
    for module in (*bridged_extras, *extras):
        missing = run(folder, *python, f"import {module}").stderr.splitlines()[-1]
        assert f"trioagent[{module.partition('.')[2]}]" in missing


def test_a_built_wheel(tmp_path):
    uv(tmp_path, "build", "--python", sys.executable, "--out-dir", tmp_path, ROOT)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        page = "trioagent/server/page/index.html"
        assert {"trioagent/py.typed", "trioagent_bridge/py.typed", page} <= set(archive.namelist())
        for name in ("markdown-it.esm.min.mjs", "markdown-it.LICENSE"):
            assert f"trioagent/server/page/vendor/{name}" in archive.namelist()
    install_and_run_demo(tmp_path, wheel)


def test_a_git_url(tmp_path):
    # A repository of its own, so that the test is of these files, committed or not.
    source = tmp_path / "source"
    for name in ("trioagent", "bridge"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com"
    succeed(source, *git, "init")
    succeed(source, *git, "add", ".")
    succeed(source, *git, "commit", "--no-gpg-sign", "--no-verify", "--message", "Test")
    install_and_run_demo(tmp_path, f"git+{source.as_uri()}")


def test_the_oldest_dependencies_allowed(tmp_path):
    # Only what is named here counts as direct. An old pydantic has no wheel for a new Python.
    oldest = "--resolution", "lowest-direct", "--only-binary", "pydantic-core"
    install_and_run_demo(tmp_path, *oldest, "--requirements", ROOT / "pyproject.toml", ROOT)


def test_a_clone_installs_no_extra_and_no_tool_unless_it_is_asked_to():
    def installed(*options):
        words = "export", "--frozen", "--offline", "--no-hashes", *options
        return set(re.findall(r"^([\w-]+)==", succeed(ROOT, find_uv_bin(), *words), re.MULTILINE))

    assert installed() == installed("--no-default-groups")
    assert {"hypercorn", "starlette"} <= installed("--extra", "server") - installed()
    assert "pytest" in installed("--group", "dev")
