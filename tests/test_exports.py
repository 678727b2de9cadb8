"""The public surface. A name that is added here is kept for good."""

import re
import subprocess
import sys
from pathlib import Path

import trioagent
import trioagent.mcp
import trioagent.otel
import trioagent.server
import trioagent.testing
import trioagent_bridge
import trioagent_bridge.adk
import trioagent_bridge.temporal

PUBLIC = """
    Abort Agent AgentTool Detach Event File Handover Image LeaseLost MemoryStore Model
    ModelCallLimit ModelError ModelMessage ModelReply ModelRequest OpenAIChat Reasoning
    ReasoningDelta Receipt Run RunBusy RunConflict RunContext RunEnded RunIncompatible RunNotFound
    RunRecord Runner RunnerClosed SQLiteStore Session SessionBusy StopReason StopScope StoreError
    Text TextDelta ToolCall ToolContext ToolResult ToolSpec Toolset TrioAgentError Usage
    UserMessage cleanup current_stop_reason stop_after tool
    AbortContext ProcessResult Rollback RunOver ToolReport ToolUpdate drain_on_sigterm run_process
    InvalidArguments PostgresStore Tool within_grace
    AgentEnded AgentStarted Answer BadAnswer BaseAgent Compaction Correction Deferred Hooks
    InvalidOutput Loop ModelSettings OverBudget Parallel Question Refused Sequential StepContext
    StepResult Summary Workflow WorkflowContext exit_loop
"""
TESTING = """
    Fault RaceFound Report Scenario ScenarioError Schedule ScriptedModel Violation audit call
    explore reasons schedules
"""
BRIDGE = """
    AsyncioResource AsyncioRun AsyncioRunner asyncio_tool call_asyncio choose_loop hold_asyncio
    stream_asyncio
"""
EXPORTS = {
    trioagent: PUBLIC,
    trioagent.mcp: "MCPServerError MCPToolset",
    trioagent.otel: "Tracing",
    trioagent.server: "App create_app serve",
    trioagent.testing: TESTING,
    trioagent_bridge: BRIDGE,
    trioagent_bridge.adk: "detachable from_adk import_adk load_adk",
    trioagent_bridge.temporal: "AgentPlugin AgentRequest AgentResult AgentWorkflow",
}


def test_the_exports():
    for module, names in EXPORTS.items():
        assert sorted(module.__all__) == sorted(names.split())


def test_every_export_is_documented():
    docs = Path(__file__).parents[1] / "docs"
    manual = "".join(page.read_text() for page in docs.glob("*.md"))
    for module in EXPORTS:
        for name in module.__all__:
            assert getattr(module, name).__doc__
            assert re.search(rf"\b{name}\b", manual), name


def test_the_import_loads_nothing_heavy():
    program = "import sys, trioagent; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = """asyncio google httpx2 hypercorn hypothesis mcp opentelemetry psycopg pydantic
    starlette temporalio trioagent_bridge"""
    assert not set(heavy.split()) & set(loaded)
