"""A Trio runtime for LLM agents, where a stop says why and the stored run tells the truth."""

from .agents._agent import Agent
from .models._model import Model
from .models._openai import OpenAIChat
from .records._errors import (
    ModelCallLimit,
    ModelError,
    RunBusy,
    RunConflict,
    RunIncompatible,
    RunnerClosed,
    RunNotFound,
    RunOver,
    SessionBusy,
    StoreError,
    TrioAgentError,
)
from .records._events import (
    Event,
    ModelMessage,
    ReasoningDelta,
    RunEnded,
    Session,
    TextDelta,
    ToolReport,
    ToolResult,
    ToolUpdate,
    UserMessage,
)
from .records._parts import File, Image, Reasoning, Text, ToolCall
from .records._record import Receipt, RunRecord, Usage
from .records._request import ModelReply, ModelRequest, ToolSpec
from .runner._agent_tool import AgentTool
from .runner._run import Run
from .runner._runner import Runner
from .runner._settings import AbortContext
from .runner._sigterm import drain_on_sigterm
from .stopping._cleanup import cleanup
from .stopping._reasons import Abort, Detach, Handover, LeaseLost, Rollback, StopReason
from .stopping._scope import StopScope, current_stop_reason, stop_after
from .stores._memory import MemoryStore
from .stores._sqlite import SQLiteStore
from .tools._context import RunContext, ToolContext
from .tools._function import tool
from .tools._grace import within_grace
from .tools._process import ProcessResult, run_process
from .tools._tool import InvalidArguments, Tool, Toolset

__all__ = [
    "Abort",
    "AbortContext",
    "Agent",
    "AgentTool",
    "Detach",
    "Event",
    "File",
    "Handover",
    "Image",
    "InvalidArguments",
    "LeaseLost",
    "MemoryStore",
    "Model",
    "ModelCallLimit",
    "ModelError",
    "ModelMessage",
    "ModelReply",
    "ModelRequest",
    "OpenAIChat",
    "ProcessResult",
    "Reasoning",
    "ReasoningDelta",
    "Receipt",
    "Rollback",
    "Run",
    "RunBusy",
    "RunConflict",
    "RunContext",
    "RunEnded",
    "RunIncompatible",
    "RunNotFound",
    "RunOver",
    "RunRecord",
    "Runner",
    "RunnerClosed",
    "SQLiteStore",
    "Session",
    "SessionBusy",
    "StopReason",
    "StopScope",
    "StoreError",
    "Text",
    "TextDelta",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolReport",
    "ToolResult",
    "ToolSpec",
    "ToolUpdate",
    "Toolset",
    "TrioAgentError",
    "Usage",
    "UserMessage",
    "cleanup",
    "current_stop_reason",
    "drain_on_sigterm",
    "run_process",
    "stop_after",
    "tool",
    "within_grace",
]
