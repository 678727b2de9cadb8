"""`sys.exit` in a sync function of ADK's."""

import sys

import pytest
from google.adk.apps import App
from google.adk.tools import FunctionTool
from google.adk.workflow import START, Workflow

from tests.support.basics import results, scripted
from trioagent import Runner
from trioagent.testing import call
from trioagent_bridge.adk import from_adk


def leave():
    """Leave."""
    sys.exit("no config")


@pytest.mark.parametrize("threads", [True, False])
async def test_it_fails_only_that_call(threads):
    agent = scripted(call("leave"), "done", tools=[from_adk(leave, threads=threads)])
    async with Runner(agent) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert result.error_code == "TOOL_ERROR"
    assert "sys.exit('no config')" in result.value


async def test_in_a_graph_it_is_the_error_of_its_node():
    graph = Workflow(name="graph", edges=[(START, FunctionTool(leave))])
    async with Runner(from_adk(App(name="app", root_agent=graph))) as runner:
        with pytest.raises(Exception, match="no config"):
            await runner.run("{}")


@pytest.mark.parametrize("threads", [True, False])
async def test_a_function_node_that_calls_it_fails(threads):
    app = App(name="app", root_agent=Workflow(name="graph", edges=[(START, leave)]))
    async with Runner(from_adk(app, threads=threads)) as runner:
        with pytest.raises(Exception, match="no config"):
            await runner.run("go")
