"""A live model whose part a test plays, and a client that is on a call with an `AdkRunner`."""

import asyncio
import contextlib
import functools

from google.adk.agents import LiveRequestQueue
from google.adk.models import BaseLlm, LlmResponse
from google.adk.models.base_llm_connection import BaseLlmConnection
from google.genai import types
from pydantic import PrivateAttr

SOUND = b"\x01\x02sound-of-a-voice\x03\x04"
AUDIO = types.Blob(mime_type="audio/pcm;rate=16000", data=SOUND)


def on_asyncio(test):
    """Run an async test on a loop of its own. The limit only keeps a bug from hanging the suite."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


class Line(BaseLlmConnection):
    """One connection. `sent` has what ADK has sent on it since the history."""

    def __init__(self):
        self.history, self.sent, self.is_closed = [], asyncio.Queue(), False
        self._responses = asyncio.Queue()

    def give(self, **fields):
        self._responses.put_nowait(LlmResponse(**fields))

    def speak(self, text):
        self.give(content=types.ModelContent([types.Part(inline_data=AUDIO)]))
        for word in text.split("|"):
            self.give(output_transcription=types.Transcription(text=word), partial=True)
        whole = types.Transcription(text=text.replace("|", ""), finished=True)
        self.give(output_transcription=whole, partial=False)
        self.give(turn_complete=True)

    def hear(self, text):
        self.give(input_transcription=types.Transcription(text=text, finished=True), partial=False)

    def call(self, name, call_id=None, /, **args):
        call = types.FunctionCall(id=call_id or name, name=name, args=args)
        self.give(content=types.ModelContent([types.Part(function_call=call)]))

    def fail(self, error):
        self._responses.put_nowait(error)

    async def response(self):
        """Return the next function response that is sent."""
        while not isinstance(sent := await self.sent.get(), types.Content) or not (
            found := sent.parts[0].function_response
        ):
            pass
        return found.response

    async def send_history(self, history):
        self.history = history

    async def send_content(self, content):
        self.sent.put_nowait(content)

    async def send_realtime(self, blob):
        self.sent.put_nowait(blob)

    async def receive(self):
        while (response := await self._responses.get()) is not None:
            if isinstance(response, Exception):
                raise response
            yield response
        self._responses.put_nowait(None)

    async def close(self):
        self.is_closed = True
        self._responses.put_nowait(None)


class LiveModel(BaseLlm):
    model: str = "scripted-live"
    _lines: asyncio.Queue = PrivateAttr(default_factory=asyncio.Queue)
    _requests: list = PrivateAttr(default_factory=list)

    @contextlib.asynccontextmanager
    async def connect(self, llm_request):
        self._lines.put_nowait(line := Line())
        try:
            yield line
        finally:
            line.is_closed = True

    async def generate_content_async(self, llm_request, stream=False):
        self._requests.append(llm_request)
        yield LlmResponse(content=types.ModelContent("in writing"))

    async def line(self):
        return await self._lines.get()

    @property
    def is_unused(self):
        return self._lines.empty() and not self._requests


class Client:
    """A task that reads `run_live` in the session "s" of the user "u"."""

    def __init__(self, runner, **options):
        self.queue, self.events, self._new = LiveRequestQueue(), [], asyncio.Queue()
        self.runner, self.task = runner, asyncio.create_task(self._read(options))

    async def _read(self, options):
        async for event in self.runner.run_live(
            user_id="u", session_id="s", live_request_queue=self.queue, **options
        ):
            self.events.append(event)
            self._new.put_nowait(event)

    async def until(self, test):
        while not test(event := await self._new.get()):
            pass
        return event

    async def turn(self):
        await self.until(lambda event: event.turn_complete)

    async def record(self):
        return await self.runner.trioagent.get(self.events[0].invocation_id)

    async def hang_up(self):
        self.queue.close()
        await self.task
        return await self.record()

    async def stop(self, reason):
        self.task.cancel(reason)
        await asyncio.wait([self.task])
        assert self.task.cancelled()
        return await self.record()


def gist(contents):
    """Return each part as its text, the name of its call, or its response."""
    return [
        part.text
        or (part.function_call and part.function_call.name)
        or part.function_response.response
        for content in contents
        for part in content.parts
    ]
