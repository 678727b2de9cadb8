"""Sync ADK tools that are bound to a thread or to the loop, and the option that suits them."""

import asyncio
import contextlib
import logging
import os
import sqlite3
import subprocess
import sys

import pytest
from google.adk.agents import LlmAgent
from google.adk.tools import FunctionTool
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_toolset import BaseToolset

from tests.bridge.adk.twins import ADKS_WARNINGS, ON_BOTH_LOOPS, Seen, use
from tests.support.basics import results, scripted
from trioagent import Runner
from trioagent.testing import call
from trioagent_bridge import AsyncioRunner
from trioagent_bridge.adk import from_adk

pytestmark = ADKS_WARNINGS


def on_both_loops(test):
    for mark in ON_BOTH_LOOPS:
        test = mark(test)
    return test


@pytest.fixture
def count():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:

        def count():
            return connection.execute("select 3").fetchone()[0]

        yield count


def running():
    return asyncio.get_running_loop().is_running()


def current():
    return asyncio.get_event_loop().is_running()


def stepwise():
    yield asyncio.get_running_loop().is_running()


class Kit(BaseToolset):
    async def get_tools(self, readonly_context=None):
        return [FunctionTool(running)]


async def result_of(name, part, **options):
    async with Runner(scripted(call(name), "done", tools=[from_adk(part, **options)])) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    return result


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]


@on_both_loops
@pytest.mark.parametrize("function", [running, current, stepwise])
async def test_a_tool_that_needs_the_loop_names_the_option_and_works_with_it(function, caplog):
    failed = await result_of(function.__name__, function)
    assert failed.error_code == "TOOL_ERROR"
    assert failed.value.count("threads=False") == 1
    assert sum("TRIOAGENT_ADK_THREADS=0" in line for line in errors(caplog)) == 1
    assert (await result_of(function.__name__, function, threads=False)).value == {"result": True}


@on_both_loops
async def test_a_connection_works_where_the_loop_is_on_its_thread(count, loop_kind):
    failed = await result_of("count", count)
    assert failed.value.startswith("ProgrammingError: ")
    assert "threads=False" in failed.value
    assert ("check_same_thread=False" in failed.value) == (loop_kind == "thread")
    result = await result_of("count", count, threads=False)
    if loop_kind == "thread":
        assert "check_same_thread=False" in result.value
        assert "threads=False" not in result.value
    else:
        assert result.value == {"result": 3}


def test_a_connection_works_in_an_asyncio_application(count):
    async def main():
        agent = scripted(call("count"), "done", tools=[from_adk(count, threads=False)])
        async with AsyncioRunner(agent) as runner:
            await runner.run("go")
        return agent.model.requests[1].messages[-1].value

    assert asyncio.run(main()) == {"result": 3}


@on_both_loops
async def test_the_option_reaches_toolsets_predicates_and_nested_agents():
    seen = Seen()
    model = seen.model(
        outer=[use("inner", request="go"), "Done."],
        inner=[[use("running"), use("current")], "In."],
    )
    checked = FunctionTool(current, require_confirmation=lambda: not running())
    inner = LlmAgent(name="inner", model=model, tools=[Kit(), checked])
    outer = LlmAgent(name="outer", model=model, tools=[AgentTool(inner)])
    async with Runner(from_adk(outer, threads=False)) as runner:
        assert (await runner.run("go")).text == "Done."
    parts = seen.requests["inner"][1]["contents"][-1]["parts"]
    assert [part["function_response"]["response"] for part in parts] == [{"result": True}] * 2


@on_both_loops
async def test_an_error_callback_gets_the_same_class_and_the_log_still_names_the_option(
    count, caplog
):
    seen = Seen()

    def recover(tool, args, tool_context, error):
        seen.log.append(type(error))
        return {"count": 0}

    model = seen.model(a=[use("count"), "Done."])
    agent = LlmAgent(name="a", model=model, tools=[count], on_tool_error_callback=recover)
    async with Runner(from_adk(agent)) as runner:
        await runner.run("go")
    assert seen.log == [sqlite3.ProgrammingError]
    assert any("threads=False" in line for line in errors(caplog))


@on_both_loops
async def test_a_thread_of_the_tools_own_is_not_blamed_on_ours():
    async def own():
        return await asyncio.to_thread(running)

    assert (await result_of("own", own)).value == "RuntimeError: no running event loop"


@on_both_loops
async def test_the_option_wins_over_the_variable(monkeypatch):
    monkeypatch.setenv("TRIOAGENT_ADK_THREADS", "0")
    assert (await result_of("running", running)).value == {"result": True}
    assert (await result_of("running", running, threads=True)).error_code == "TOOL_ERROR"


def test_a_bad_choice_is_refused(monkeypatch):
    with pytest.raises(TypeError, match="threads must be a bool, not int"):
        from_adk(running, threads=4)
    monkeypatch.setenv("TRIOAGENT_ADK_THREADS", "4")
    with pytest.raises(ValueError, match="TRIOAGENT_ADK_THREADS must be 1"):
        from_adk(running)


FOLDER = """
import sqlite3
from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

connection = sqlite3.connect(":memory:")

def count():
    return connection.execute("select 40 + 2").fetchone()[0]

class Echo(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        got = llm_request.contents[-1].parts[0].function_response
        call = types.Part.from_function_call(name="count", args={})
        yield LlmResponse(content=types.ModelContent(f"Got {got.response}" if got else call))

root_agent = LlmAgent(name="shop", model=Echo(model="echo"), tools=[count])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="the loop has a thread of its own")
def test_a_folder_chooses_in_its_env_file(tmp_path):
    (folder := tmp_path / "shop").mkdir()
    (folder / "agent.py").write_text(FOLDER)
    (folder / ".env").write_text("TRIOAGENT_ADK_THREADS=0\n")
    done = subprocess.run(
        [sys.executable, "-m", "trioagent", "run", "shop", "go"],
        cwd=tmp_path,
        env={**os.environ, "TRIOAGENT_ASYNCIO_LOOP": "trio-asyncio"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    assert "Got {'result': 42}" in done.stdout, done.stderr
