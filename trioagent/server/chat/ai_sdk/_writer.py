"""This module writes a turn as the chunks of a UI message stream.

A turn is one assistant message, with the id of its run. A client that reattaches builds that anew.
One that posts answers goes on with its own copy, which may be out of date, so its last step is
reset and written again.
"""

from collections.abc import Iterable, Iterator
from typing import Literal

from .... import RunRecord
from ..._errors import HTTPError
from .._actions import Outcome
from .._chat import describe
from .._stream import Json
from .._turn import Asked, Call, Item, Reply
from ._parts import files_of, origin_of, other_parts, sources_of, tool_part

_FINISH_REASONS = {"length": "length", "context_overflow": "length"}


class ChunkWriter:
    """The `Writer` of the AI SDK. `steps_had` is how many steps the client's own copy has."""

    def __init__(self, outcome: Outcome, steps_had: int = 0) -> None:
        self.headers = {"x-vercel-ai-ui-message-stream": "v1"}
        self.last_words = b"data: [DONE]\n\n"
        self._turn, self._fork = outcome.turn, outcome.fork
        self._steps = steps_had
        # All of these are about the last step. They are by the id of a part.
        self._lengths: dict[str, int] = {}
        self._open: set[str] = set()
        self._tools: dict[str, Json] = {}

    async def begin(self) -> Iterable[Json]:
        metadata = {"runId": self._turn.run_id, "status": "running", "error": None}
        if self._fork is not None:
            metadata["fork"] = self._fork
        start = {"type": "start", "messageId": self._turn.run_id, "messageMetadata": metadata}
        return [start, *await self.redraw()]

    async def redraw(self) -> Iterable[Json]:
        chunks: list[Json] = [{"type": "reset-step"}] if self._steps else []
        self._forget()
        steps = self._turn.steps
        self._steps = min(self._steps, max(len(steps), 1))
        for index in range(max(self._steps - 1, 0), len(steps)):
            chunks += self._enter(index + 1)
            for item in steps[index]:
                chunks += self._write(item)
        return chunks

    def change(self, changed: Item | Call) -> Iterable[Json]:
        return [*self._enter(len(self._turn.steps)), *self._write(changed)]

    def state(self, before: Json | None, now: Json) -> Iterable[Json]:
        return [{"type": "data-state", "data": now, "transient": True}] if now or before else []

    def end(self, record: RunRecord) -> Iterable[Json]:
        about = describe(self._turn, record)
        if self._steps:
            yield {"type": "finish-step"}
        if record.status == "failed":
            # The client reads no further than an error.
            yield {"type": "finish", "finishReason": "error", "messageMetadata": about}
            yield {"type": "error", "errorText": record.error or "the run has failed"}
            return
        if record.status == "completed":
            reason = _FINISH_REASONS.get(about["finish"], "stop")
        elif record.status == "waiting":
            reason = "tool-calls" if record.questions else "other"
        else:
            reason = "interrupted"  # After this one, a client sends nothing by itself.
            yield {"type": "abort", "reason": about["reason"] or record.status}
        yield {"type": "finish", "finishReason": reason, "messageMetadata": about}

    def fail(self, error: HTTPError) -> Iterable[Json]:
        return [{"type": "error", "errorText": str(error)}]

    def _forget(self) -> None:
        self._lengths, self._open, self._tools = {}, set(), {}

    def _enter(self, step: int) -> Iterator[Json]:
        if self._steps < step:
            if self._steps:
                yield {"type": "finish-step"}
            yield {"type": "start-step"}
            self._steps = step
            self._forget()

    def _write(self, item: Item | Call) -> Iterator[Json]:
        if isinstance(item, Reply):
            yield from self._reply(item)
        elif isinstance(item, Call):
            yield from self._call(item)
        else:
            if isinstance(item, Asked) and item.call and item.call.result is None:
                yield from self._call(item.call)
            for part in other_parts(item):
                yield from self._tool(part) if part["type"] == "dynamic-tool" else [part]

    def _reply(self, reply: Reply) -> Iterator[Json]:
        is_whole = reply.message is not None
        has_gone_on = is_whole or bool(reply.text or reply.calls)
        yield from self._words("reasoning", reply, reply.reasoning, is_over=has_gone_on)
        yield from self._words("text", reply, reply.text, is_over=is_whole)
        yield from sources_of(reply)
        for call in reply.calls.values():
            yield from self._call(call) if is_whole else self._arguments(call)

    def _words(
        self, kind: Literal["text", "reasoning"], reply: Reply, text: str, *, is_over: bool
    ) -> Iterator[Json]:
        key = f"{reply.id}-{kind}"
        if more := self._more(key, text):
            if key not in self._open:
                self._open.add(key)
                yield {"type": f"{kind}-start", "id": key, "providerMetadata": origin_of(reply)}
            yield {"type": f"{kind}-delta", "id": key, "delta": more}
        if is_over and key in self._open:
            self._open.remove(key)
            yield {"type": f"{kind}-end", "id": key}

    def _arguments(self, call: Call) -> Iterator[Json]:
        which = {"toolCallId": call.id}
        if call.id not in self._lengths:
            yield {
                "type": "tool-input-start",
                "toolName": call.name,
                "providerExecuted": True,
            } | which
        if more := self._more(call.id, call.arguments):
            yield {"type": "tool-input-delta", "inputTextDelta": more} | which

    def _more(self, key: str, text: str) -> str:
        had, self._lengths[key] = self._lengths.get(key, 0), len(text)
        return text[had:]

    def _call(self, call: Call) -> Iterator[Json]:
        yield from self._tool(tool_part(call))
        yield from files_of(call)

    def _tool(self, part: Json) -> Iterator[Json]:
        """Give the chunks that turn the client's part for a call into this one."""
        had, self._tools[part["toolCallId"]] = self._tools.get(part["toolCallId"], {}), part
        if part == had:
            return
        which = {"toolCallId": part["toolCallId"]}
        runs_here = which | {"providerExecuted": part["providerExecuted"]}
        name = part.get("toolName") or part["type"].removeprefix("tool-")
        given = {"type": "tool-input-available", "toolName": name, "input": part["input"]}
        given |= runs_here | ({"dynamic": True} if "toolName" in part else {})
        is_given = not had or had["input"] != part["input"]
        if is_given:
            # A client makes the call as soon as it gets this chunk with `providerExecuted` false.
            # So that form must come only once, and after any approval.
            yield given | ({"providerExecuted": True} if "approval" in part else {})
        if (approval := part.get("approval")) and approval != had.get("approval"):
            is_given = False
            key = {"approvalId": approval["id"]}
            if approval["id"] != had.get("approval", {}).get("id"):
                request = {"type": "tool-approval-request", "reason": approval["requestReason"]}
                yield request | key | which
            if "approved" in approval:
                answer = {
                    name: approval[name] for name in ("approved", "reason") if name in approval
                }
                yield {"type": "tool-approval-response"} | key | answer
        match part["state"]:
            # This also moves a part on from "approval-responded", which a client would post again.
            case "input-available" if not is_given:
                yield given
            case "output-denied":
                yield {"type": "tool-output-denied"} | which
            case "output-error":
                yield {"type": "tool-output-error", "errorText": part["errorText"]} | runs_here
            case "output-available":
                output = {name: part[name] for name in ("output", "preliminary") if name in part}
                yield {"type": "tool-output-available"} | output | runs_here
