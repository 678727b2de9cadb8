"""This module makes OpenTelemetry spans for a run, by the GenAI semantic conventions.

Instructions, messages, arguments, results and error texts reach a span only if the user has asked
for `content`.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from opentelemetry import metrics, trace

from ..engine._tracer import Tracer
from ..models._bad_endings import error_for, has_ended_badly
from ..records._calls import Receipt
from ..records._events import Event, ModelMessage, ToolReport, ToolResult, UserMessage
from ..records._parts import Reasoning, Text, ToolCall
from ..records._questions import Questions
from ..records._record import RunRecord
from ..records._request import ModelReply, ModelRequest
from ..records._values import dumps
from ..stopping._reasons import StopReason
from ..stopping._scope import current_stop_reason
from ..tools._effect import NOT_DONE, EffectContext
from ._metrics import Metrics, printable
from ._waits import report_waits


class Tracing(Tracer):
    """Makes OpenTelemetry spans and metrics for the runner that is given it as `tracing`.

    Args:
        provider: The tracer provider that gets the spans. By default it is the global one.
        content: Whether the spans hold instructions, messages, arguments, results and the texts of
            errors. By default they do not.
        meter_provider: The provider that gets the metrics. By default it is the global one.
    """

    def __init__(
        self,
        provider: trace.TracerProvider | None = None,
        *,
        content: bool = False,
        meter_provider: metrics.MeterProvider | None = None,
    ):
        self._tracer = trace.get_tracer("trioagent", tracer_provider=provider)
        self._metrics = Metrics(meter_provider)
        self._content = content

    def _picked_up(self, record: RunRecord, *, lease_lapsed: bool) -> None:
        self._metrics.picked_up(record, lease_lapsed=lease_lapsed)

    def _repeated(self, tool: str) -> None:
        self._metrics.repeated(tool)

    def _committed(self, seconds: float) -> None:
        self._metrics.committed(seconds)

    @contextlib.contextmanager
    def _run(
        self,
        record: Callable[[], RunRecord],
        stored: Callable[[], tuple[Sequence[Event], Questions]],
    ) -> Iterator[None]:
        first = record()
        with self._span("invoke_agent", first.agent) as attributes, self._metrics.live(record):
            attributes["gen_ai.agent.name"] = first.agent
            attributes["gen_ai.conversation.id"] = first.session_id
            attributes["trioagent.run.id"] = first.id
            attributes["trioagent.run.parent_id"] = first.parent_id
            try:
                yield
            finally:
                last = record()
                attributes |= {"trioagent.run.status": last.status, **_stop_attributes(last.reason)}
                attributes["trioagent.run.wakes_at"] = last.wakes_at and last.wakes_at.isoformat()
                attributes["trioagent.run.open_questions"] = len(last.questions) or None
                report_waits(last, *stored(), self._metrics, content=self._content)
                if last.status == "failed" and last.error is not None:
                    attributes["error.type"] = last.error.partition(":")[0]
                    self._add_error_message(attributes, last.error)

    @contextlib.contextmanager
    def _step(self, agent: str, path: str) -> Iterator[None]:
        with self._span("invoke_agent", agent) as attributes:
            attributes |= {"gen_ai.agent.name": agent, "trioagent.step.path": path}
            yield

    @contextlib.contextmanager
    def _model(
        self, model: Any, request: ModelRequest, replies: list[ModelReply]
    ) -> Iterator[None]:
        name, settings = str(getattr(model, "name", type(model).__name__)), request.settings
        provider = str(getattr(model, "provider", type(model).__name__))
        with self._span("chat", name, trace.SpanKind.CLIENT) as attributes:
            attributes |= {
                "gen_ai.agent.name": request.agent,
                "gen_ai.provider.name": provider,
                "gen_ai.request.model": name,
                "gen_ai.request.temperature": settings.temperature,
                "gen_ai.request.top_p": settings.top_p,
                "gen_ai.request.max_tokens": settings.max_tokens,
                "gen_ai.output.type": request.output_schema and "json",
            }
            if self._content:
                attributes["gen_ai.system_instructions"] = dumps([_part(Text(request.instruction))])
                attributes["gen_ai.input.messages"] = dumps(
                    list(map(_message, request.transcript()))
                )
            try:
                yield
            finally:
                # A reply that has ended badly fails the span, and was paid for all the same.
                for reply in replies:
                    self._metrics.replied(reply, _finish_reason(reply), name, provider)
                    attributes |= self._reply_attributes(reply)

    def _reply_attributes(self, reply: ModelReply) -> dict[str, Any]:
        usage, ending = reply.usage, _finish_reason(reply)
        attributes: dict[str, Any] = {
            "gen_ai.response.model": reply.model,
            "gen_ai.response.finish_reasons": [ending],
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        }
        if has_ended_badly(reply):
            attributes["error.type"] = type(error_for(reply, "the model")).__name__
        if self._content:
            said = {"role": "assistant", "parts": list(map(_part, reply.parts))}
            attributes["gen_ai.output.messages"] = dumps([said | {"finish_reason": ending}])
        return attributes

    @contextlib.contextmanager
    def _tool(
        self, call: ToolCall, ending: Callable[[], tuple[Receipt, Event | None]]
    ) -> Iterator[None]:
        with self._span("execute_tool", call.name) as attributes:
            attributes |= {
                "gen_ai.tool.name": call.name,
                "gen_ai.tool.call.id": call.id,
                "gen_ai.tool.type": "function",
                "gen_ai.tool.call.arguments": dumps(call.args) if self._content else None,
            }
            try:
                yield
            finally:
                receipt, result = ending()
                attributes["trioagent.receipt.status"] = receipt.status
                attributes["trioagent.receipt.attempts"] = receipt.attempts
                if isinstance(result, ToolResult | ToolReport) and result.error_code:
                    attributes["error.type"] = result.error_code
                    self._add_error_message(attributes, result.value)
                elif isinstance(result, ToolResult | ToolReport) and self._content:
                    attributes["gen_ai.tool.call.result"] = dumps(result.value)

    @contextlib.contextmanager
    def _effect(
        self, name: str, role: str, ctx: EffectContext, args: Mapping[str, Any], results: list[Any]
    ) -> Iterator[None]:
        began, outcome = time.perf_counter(), "cut_off"
        with self._span(role, name, is_gen_ai=False) as attributes:
            # An undo may be tried days after its run, in a trace of its own. These ids link them.
            attributes |= {
                "gen_ai.conversation.id": ctx.session_id,
                "trioagent.run.id": ctx.run_id,
                "trioagent.effect.name": name,
                "trioagent.effect.role": role,
                "trioagent.effect.key": ctx.key,
                "trioagent.effect.attempt": ctx.attempt,
                "trioagent.effect.arguments": dumps(args) if self._content else None,
            }
            try:
                yield
            except Exception:
                outcome = "raised"
                raise
            else:
                [result] = results
                outcome = "not_done" if result is NOT_DONE else "returned"
                if self._content and outcome == "returned" and role != "undo":
                    attributes["trioagent.effect.result"] = _as_json(result)
            finally:
                attributes["trioagent.effect.outcome"] = outcome
                self._metrics.effect_called(name, role, outcome, time.perf_counter() - began)

    @contextlib.contextmanager
    def _span(
        self,
        operation: str,
        of: str,
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
        *,
        is_gen_ai: bool = True,
    ) -> Iterator[dict[str, Any]]:
        """Open a span, and yield its attributes to be filled in. A stop does not fail the span."""
        attributes: dict[str, Any] = {"gen_ai.operation.name": operation} if is_gen_ai else {}
        with self._tracer.start_as_current_span(
            printable(f"{operation} {of}"),
            kind=kind,
            attributes=dict(attributes),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield attributes
            except Exception as error:
                attributes["error.type"] = type(error).__name__
                self._add_error_message(attributes, str(error))
                raise
            finally:
                for key, value in (_stop_attributes(current_stop_reason()) | attributes).items():
                    if value is not None:
                        span.set_attribute(
                            key, printable(value) if isinstance(value, str) else value
                        )
                if "error.type" in attributes:
                    span.set_status(trace.StatusCode.ERROR)

    def _add_error_message(self, attributes: dict[str, Any], text: str) -> None:
        attributes["trioagent.error.message"] = text if self._content else None


def _as_json(result: object) -> str | None:
    """Return an effect's result, which is yet to be checked, unless it has no JSON form."""
    import pydantic_core  # This is imported late because only `content` needs it.

    try:
        return dumps(pydantic_core.to_jsonable_python(result))
    except Exception:  # An error from here would turn an effect that has worked into a failure.
        return None


def _finish_reason(reply: ModelReply) -> str:
    """Return the convention's word for an ending, which is ours but for that of a call."""
    if reply.finish not in (None, "stop", "tool_calls"):
        return str(reply.finish)
    return "tool_call" if any(isinstance(part, ToolCall) for part in reply.parts) else "stop"


def _stop_attributes(reason: StopReason | None) -> dict[str, Any]:
    return {
        "trioagent.stop.reason": reason and type(reason).__name__,
        "trioagent.stop.message": reason and str(reason.message),
    }


def _message(event: UserMessage | ModelMessage | ToolResult) -> dict[str, Any]:
    if isinstance(event, ToolResult):
        part = {"type": "tool_call_response", "id": event.call_id, "response": event.value}
        return {"role": "tool", "parts": [part]}
    role = "user" if isinstance(event, UserMessage) else "assistant"
    return {"role": role, "parts": list(map(_part, event.parts))}


def _part(part: Any) -> dict[str, Any]:
    if isinstance(part, Text | Reasoning):
        return {"type": "text" if isinstance(part, Text) else "reasoning", "content": part.text}
    if isinstance(part, ToolCall):
        return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": part.args}
    # A file's or an image's bytes are left out, because they would outgrow any collector's limit.
    return {"type": type(part).__name__.lower(), "mime_type": part.media_type}
