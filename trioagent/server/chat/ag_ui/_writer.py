"""This module writes a turn as AG-UI's events.

AG-UI takes text back only by a snapshot of all messages. So a stream begins with one, which also
puts right whatever a client believes of earlier turns, and has another whenever a reply is dropped.
"""

from collections.abc import Iterable, Iterator

from .... import RunRecord
from ..._errors import HTTPError
from .._actions import Outcome
from .._chat import Chat, describe
from .._stream import Json
from .._turn import Asked, Call, Item, Reply, Turn, key_of
from ._messages import (
    arguments_of,
    citations_of,
    history_of,
    interrupt_of,
    messages_of,
    reasoning_id,
    result_of,
)
from ._requests import AgUiRequest


class EventWriter:
    """The `Writer` of AG-UI. It is given no outcome for a chat that has no turn."""

    def __init__(self, chat: Chat, request: AgUiRequest, outcome: Outcome | None) -> None:
        self.headers: dict[str, str] = {}
        self.last_words = b""
        self._chat = chat
        self._turn = outcome.turn if outcome else Turn("")
        self._fork = outcome and outcome.fork
        self._run = {"threadId": request.thread_id, "runId": request.run_id}
        # A client that reattaches is told to make no call, because another tab or device may be
        # making it, or this one may have made it before its page was reloaded.
        self._clients_tools = {tool.name for tool in request.tools if not request.options.reattach}
        self._clients_ids = [message.id for message in request.messages]
        self._reasonings = {each.id for each in request.messages if each.role == "reasoning"}
        self._has_begun = False
        # How much has been sent of each text, by its id, and what ends each one that is open.
        self._lengths: dict[str, int] = {}
        self._endings: dict[str, Json] = {}

    async def begin(self) -> Iterable[Json]:
        messages = await self._history()
        events = list(self._start())
        # A client keeps its own order, and adds what it lacks at the end. So one that has missed a
        # turn in the middle is first cut back to where it went astray.
        ids = [message["id"] for message in messages if message["role"] != "activity"]
        stored = set(ids)
        had = [each for each in self._clients_ids if each in stored]
        if had[:1] == ids[:1] and had != ids[: len(had)]:
            astray = next(ours for ours, its in zip(ids, had, strict=False) if ours != its)
            cut = next(at for at, message in enumerate(messages) if message["id"] == astray)
            events.append({"type": "MESSAGES_SNAPSHOT", "messages": messages[:cut]})
        return [*events, self._snapshot(messages)]

    async def redraw(self) -> Iterable[Json]:
        endings = [event for key in list(self._endings)[::-1] for event in self._close(key)]
        return [*endings, self._snapshot(await self._history())]

    def change(self, changed: Item | Call) -> Iterator[Json]:
        if isinstance(changed, Reply):
            yield from self._reply(changed)
        elif isinstance(changed, Call):
            yield from self._call(changed)
        elif not isinstance(changed, Asked):  # A question is told when the run rests.
            for message in messages_of(changed):
                yield from _whole(message)

    def state(self, before: Json | None, now: Json) -> Iterable[Json]:
        if before is None:
            return [{"type": "STATE_SNAPSHOT", "snapshot": now}]
        patch: list[Json] = [{"op": "remove", "path": _path(k)} for k in before if k not in now]
        for key, value in now.items():
            if key not in before or before[key] != value:
                patch.append({"op": "add", "path": _path(key), "value": value})
        return [{"type": "STATE_DELTA", "delta": patch}]

    def end(self, record: RunRecord) -> Iterable[Json]:
        about: Json = describe(self._turn, record) | ({"fork": self._fork} if self._fork else {})
        usage = {name: count for name, count in about["usage"].items() if count is not None}
        event: Json = {"metadata": about, **({"usage": [usage]} if usage else {})}
        if record.status == "failed":
            return [_error("RunFailed", record.error or "the run has failed") | event]
        if record.status == "detached":
            why = f"the answer is paused ({about['reason']}): run the agent again to go on"
            return [_error("Detached", why) | event]
        if record.output is not None:
            event["result"] = record.output
        return [{"type": "RUN_FINISHED", **self._run, "outcome": self._outcome(record), **event}]

    def fail(self, error: HTTPError) -> Iterable[Json]:
        return [*self._start(), _error(error.kind, str(error))]

    def _start(self) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield {"type": "RUN_STARTED", **self._run}

    def _outcome(self, record: RunRecord) -> Json:
        if record.status in ("aborted", "rolled_back"):
            return {"type": "cancelled"}
        known = self._turn.questions
        waiting = [known[key] for key in map(key_of, record.questions) if key in known]
        if not waiting:
            return {"type": "success"}
        if all(map(self._is_clients_call, waiting)):
            calls = [asked.question.call_id for asked in waiting]
            return {"type": "success", "pendingToolCallIds": calls}
        return {"type": "interrupt", "interrupts": [interrupt_of(asked) for asked in waiting]}

    def _is_clients_call(self, asked: Asked) -> bool:
        return asked.is_for_result and asked.question.tool in self._clients_tools

    async def _history(self) -> list[Json]:
        """Read the other turns anew, so that a long stream does not hold on to them."""
        async with self._chat.service.whole_reads:
            turns = {turn.run_id: turn for turn, _ in (await self._chat.past()).turns}
            return history_of((turns | {self._turn.run_id: self._turn}).values())

    def _snapshot(self, messages: list[Json]) -> Json:
        self._lengths = {}
        for reply in self._turn.replies():
            self._lengths |= {reply.id: len(reply.text), reasoning_id(reply): len(reply.reasoning)}
        # If a snapshot has no reasoning at all, a client keeps the reasoning that it had. So
        # reasoning that was taken back is sent as empty.
        if not any(message["role"] == "reasoning" for message in messages):
            emptied = sorted(self._reasonings)
            messages += [{"id": key, "role": "reasoning", "content": ""} for key in emptied]
        return {"type": "MESSAGES_SNAPSHOT", "messages": messages}

    def _reply(self, reply: Reply) -> Iterator[Json]:
        is_whole = reply.message is not None
        which = {"messageId": (key := reasoning_id(reply))}
        if more := self._more(key, reply.reasoning):
            self._reasonings.add(key)
            yield from self._open(key, "REASONING", which)
            yield from self._open(f"{key} message", "REASONING_MESSAGE", which, role="reasoning")
            yield {"type": "REASONING_MESSAGE_CONTENT", **which, "delta": more}
        if is_whole or reply.text or reply.calls:
            yield from [*self._close(f"{key} message"), *self._close(key)]

        which = {"messageId": reply.id}
        citations = citations_of(reply) if reply.text else {}
        if (more := self._more(reply.id, reply.text)) or citations:
            yield from self._open(
                reply.id, "TEXT_MESSAGE", which, role="assistant", name=reply.author
            )
        if more:
            yield {"type": "TEXT_MESSAGE_CONTENT", **which, "delta": more}
        if is_whole:
            yield from (event | citations for event in self._close(reply.id))
        for call in reply.calls.values():
            yield from self._arguments(reply, call)

    def _arguments(self, reply: Reply, call: Call) -> Iterator[Json]:
        which, text = {"toolCallId": call.id}, arguments_of(call)
        if not text.startswith(call.arguments):
            # The arguments of a call that is begun again take the place of those that it had.
            yield from self._close(call.id)
            self._lengths.pop(call.id, None)
        yield from self._open(
            call.id, "TOOL_CALL", which, toolCallName=call.name, parentMessageId=reply.id
        )
        if more := self._more(call.id, text):
            yield {"type": "TOOL_CALL_ARGS", **which, "delta": more}
        if call.args is not None:
            yield from self._close(call.id)

    def _call(self, call: Call) -> Iterator[Json]:
        if call.result is not None:
            message = result_of(call)
            message.pop("error", None)  # The event has no such field.
            yield {"type": "TOOL_CALL_RESULT", "messageId": message.pop("id"), **message}
        elif call.update is not None:
            value = {"toolCallId": call.id, "value": call.update.value}
            yield {"type": "CUSTOM", "name": "tool_update", "value": value}

    def _more(self, key: str, text: str) -> str:
        had, self._lengths[key] = self._lengths.get(key, 0), len(text)
        return text[had:]

    def _open(self, key: str, kind: str, which: Json, **fields: str) -> Iterator[Json]:
        if key not in self._endings:
            self._endings[key] = {"type": f"{kind}_END", **which}
            yield {"type": f"{kind}_START", **which, **fields}

    def _close(self, key: str) -> list[Json]:
        return [self._endings.pop(key)] if key in self._endings else []


def _whole(message: Json) -> Iterator[Json]:
    """Give a message that is no reply: a report, or a user's that has steered the run."""
    which, content = {"messageId": message["id"]}, message["content"]
    if message["role"] == "activity":
        kind = message["activityType"]
        yield {"type": "ACTIVITY_SNAPSHOT", **which, "activityType": kind, "content": content}
        return
    # These events have no place for attachments, which come with the next snapshot.
    text = content if isinstance(content, str) else "".join(p.get("text", "") for p in content)
    yield {"type": "TEXT_MESSAGE_START", **which, "role": "user"}
    yield {"type": "TEXT_MESSAGE_CONTENT", **which, "delta": text}
    yield {"type": "TEXT_MESSAGE_END", **which}


def _error(code: str, message: str) -> Json:
    return {"type": "RUN_ERROR", "code": code, "message": message}


def _path(key: str) -> str:
    return "/" + key.replace("~", "~0").replace("/", "~1")
