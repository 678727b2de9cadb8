"""A Trio runtime for LLM agents, where a stop says why and the stored run tells the truth."""

from .agents._abort_context import AbortContext
from .agents._agent import Agent, BaseAgent
from .agents._compaction import Compaction
from .agents._composed import Loop, Parallel, Sequential, StepResult, Workflow, WorkflowContext
from .agents._hooks import Hooks
from .agents._transfer import exit_loop
from .models._model import Model
from .models._reply import CallStream
from .models.openai_chat._model import OpenAIChat
from .records._calls import Receipt
from .records._effects import EffectRecord
from .records._errors import (
    BadAnswer,
    ContextOverflow,
    EffectFailed,
    EffectUncertain,
    Expired,
    InvalidOutput,
    MediaRefused,
    ModelCallLimit,
    ModelError,
    Refused,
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
    AgentEnded,
    AgentStarted,
    Answer,
    ArgumentsDelta,
    Correction,
    EffectNotice,
    Event,
    ModelMessage,
    Note,
    Question,
    ReasoningDelta,
    Resting,
    RunEnded,
    Session,
    Sleep,
    StateEvent,
    Status,
    Summary,
    TextDelta,
    TimeUp,
    ToolReport,
    ToolResult,
    ToolUpdate,
    Usage,
    UserMessage,
    Withdrawn,
)
from .records._linger import Linger
from .records._parts import Citation, File, Image, Reasoning, Text, ToolCall
from .records._questions import Decline
from .records._record import RunRecord, SessionSummary
from .records._request import ModelReply, ModelRequest, ToolSpec
from .records._settings import ModelSettings
from .records._state import Actions
from .runner._agent_tool import AgentTool
from .runner._run import Run
from .runner._runner import Runner
from .runner._sigterm import drain_on_sigterm
from .stopping._cleanup import cleanup
from .stopping._reasons import Abort, Detach, Handover, LeaseLost, OverBudget, Rollback, StopReason
from .stopping._scope import StopScope, current_stop_reason, stop_after
from .stores._memory import MemoryStore
from .stores._store import Store
from .stores.postgres._store import PostgresStore
from .stores.sqlite._store import SQLiteStore
from .tools._context import DurableContext, RunContext, StepContext, ToolContext, back_to_trio
from .tools._effect import NOT_DONE, Effect, EffectContext, NotDone, Retry, effect
from .tools._function import tool
from .tools._grace import within_grace
from .tools._process import ProcessResult, run_process
from .tools._tool import Deferred, InvalidArguments, Tool, Toolset

__all__ = [
    "NOT_DONE",
    "Abort",
    "AbortContext",
    "Actions",
    "Agent",
    "AgentEnded",
    "AgentStarted",
    "AgentTool",
    "Answer",
    "ArgumentsDelta",
    "BadAnswer",
    "BaseAgent",
    "CallStream",
    "Citation",
    "Compaction",
    "ContextOverflow",
    "Correction",
    "Decline",
    "Deferred",
    "Detach",
    "DurableContext",
    "Effect",
    "EffectContext",
    "EffectFailed",
    "EffectNotice",
    "EffectRecord",
    "EffectUncertain",
    "Event",
    "Expired",
    "File",
    "Handover",
    "Hooks",
    "Image",
    "InvalidArguments",
    "InvalidOutput",
    "LeaseLost",
    "Linger",
    "Loop",
    "MediaRefused",
    "MemoryStore",
    "Model",
    "ModelCallLimit",
    "ModelError",
    "ModelMessage",
    "ModelReply",
    "ModelRequest",
    "ModelSettings",
    "NotDone",
    "Note",
    "OpenAIChat",
    "OverBudget",
    "Parallel",
    "PostgresStore",
    "ProcessResult",
    "Question",
    "Reasoning",
    "ReasoningDelta",
    "Receipt",
    "Refused",
    "Resting",
    "Retry",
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
    "Sequential",
    "Session",
    "SessionBusy",
    "SessionSummary",
    "Sleep",
    "StateEvent",
    "Status",
    "StepContext",
    "StepResult",
    "StopReason",
    "StopScope",
    "Store",
    "StoreError",
    "Summary",
    "Text",
    "TextDelta",
    "TimeUp",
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
    "Withdrawn",
    "Workflow",
    "WorkflowContext",
    "back_to_trio",
    "cleanup",
    "current_stop_reason",
    "drain_on_sigterm",
    "effect",
    "exit_loop",
    "run_process",
    "stop_after",
    "tool",
    "within_grace",
]
