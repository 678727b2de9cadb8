"""Small parts that many tests build agents from."""

import trio

from trioagent import (
    Agent,
    ModelMessage,
    ModelReply,
    StoreError,
    Text,
    ToolContext,
    ToolReport,
    ToolResult,
    UserMessage,
    current_stop_reason,
    tool,
)
from trioagent.testing import ScriptedModel


def scripted(*replies, name="agent", tools=(), **options):
    """An agent whose model gives `replies`, and then the last one again.

    It keeps its requests in `agent.model.requests`.
    """

    def reply(request):
        model.requests.append(request)
        return replies[min(request.step, len(replies) - 1)]

    model = ScriptedModel(reply)
    model.requests = []
    return Agent(name, model=model, tools=tools, **options)


class Gate:
    """A tool that waits until it is opened, and notes its attempts and what stopped them."""

    def __init__(self, name="gate", **options):
        self.attempts = []
        self.reasons = []
        self._entered = trio.Semaphore(0)
        self._open = trio.Event()
        self.tool = tool(self._run, name=name, **options)

    async def _run(self, ctx: ToolContext):
        self.attempts.append(ctx)
        self._entered.release()
        try:
            await self._open.wait()
        except trio.Cancelled:
            self.reasons.append(current_stop_reason())
            raise
        return "through"

    async def entered(self):
        await self._entered.acquire()

    def open(self):
        self._open.set()


class Stalling:
    """A model that says `pieces` and then nothing, the first time; and `answer` after that."""

    def __init__(self, *pieces, answer="the whole answer"):
        self.requests = []
        self.stalled = trio.Event()
        self._pieces = pieces
        self._answer = answer

    async def generate(self, request, emit):
        self.requests.append(request)
        if len(self.requests) > 1:
            return ModelReply([Text(self._answer)])
        for piece in self._pieces:
            emit(Text(piece) if isinstance(piece, str) else piece)
        self.stalled.set()
        return await trio.sleep_forever()


def last_error(text):
    """What a store raises to stand for the death of its process, which keeps no write for later."""
    error = StoreError(text)
    error._is_refusal = True
    return error


def receipts(record):
    return [(receipt.tool, receipt.status) for receipt in record.receipts]


def gist(messages):
    """What a model makes of its history, without the ids that differ from run to run."""
    lines = []
    for message in messages:
        match message:
            case UserMessage():
                lines.append(("user", message.text))
            case ModelMessage():
                lines.append(("model", message.text, *(call.name for call in message.calls)))
            case ToolReport():
                end = () if message.status == "running" else (message.error_code or message.value,)
                lines.append(("report", message.name, message.updates, *end))
            case ToolResult():
                lines.append((message.name, message.error_code or message.value))
    return lines


async def results(runner, run_id):
    return [event async for event in runner.events(run_id) if isinstance(event, ToolResult)]


async def stop_in(runner, gate, reason, message="go", **options):
    """Start a run, stop it inside `gate`, and return its record."""
    async with runner.start(message, **options) as run:
        await gate.entered()
        run.stop(reason)
    return run.record


async def finish(runner, run_id, **options):
    async with runner.resume(run_id, **options) as run:
        return await run.wait()


async def until(run, kind):
    async for event in run:
        if isinstance(event, kind):
            return event
    raise AssertionError(f"the run ended without a {kind.__name__}")
