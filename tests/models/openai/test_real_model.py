"""OpenAIChat against llama.cpp serving a small model. `.ci/real-model` sets both up."""

import json
import os
import re
import subprocess
import time
import urllib.request
from pathlib import Path

import attrs
import pytest
import trio

from trioagent import (
    Abort,
    Agent,
    ContextOverflow,
    Image,
    MediaRefused,
    ModelMessage,
    OpenAIChat,
    Runner,
    Text,
    TextDelta,
    ToolCall,
    ToolResult,
    UserMessage,
)

TEMPLATE = Path(__file__).parents[3] / ".ci" / "chat-template.jinja"
CONTEXT = 8192
PATIENCE = 120


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The address of a running llama-server."""
    program, model = (os.environ.get(f"TRIOAGENT_LLAMA_{name}") for name in ("SERVER", "MODEL"))
    if not (program and model):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            'TRIOAGENT_LLAMA_SERVER or TRIOAGENT_LLAMA_MODEL is unset: eval "$(.ci/real-model)"'
        )
    options = f"--host 127.0.0.1 --port 0 --jinja --offline --no-ui --slots -t 1 -np 1 -c {CONTEXT}"
    command = [program, "-m", model, "--chat-template-file", TEMPLATE, *options.split()]
    log = tmp_path_factory.mktemp("llama") / "log"
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while not (url := address_once_ready(log.read_text(errors="replace"))):
                if server.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"llama-server did not start:\n{log.read_text(errors='replace')}")
                time.sleep(0.05)
            yield url
        finally:
            server.kill()


def address_once_ready(log):
    found = re.search(r"listening on (http://127\.0\.0\.1:\d+)\s", log)
    return found[1] if found and "model loaded" in log else None


def connect(url, **settings):
    return OpenAIChat(
        "smollm2", base_url=f"{url}/v1", api_key="", extra_body={"temperature": 0, **settings}
    )


async def slot(url):
    """Return the server's own account of what it is generating."""

    def fetch():
        with urllib.request.urlopen(f"{url}/slots", timeout=PATIENCE) as response:
            return json.load(response)[0]

    return await trio.to_thread.run_sync(fetch)


def example(city, weather):
    who = {"run_id": "example", "author": "a"}
    call = ToolCall(id=city, name="get_weather", args={"city": city})
    return [
        UserMessage(parts=(Text(f"What is the weather in {city}?"),), **who),
        ModelMessage(parts=(call,), **who),
        ToolResult(call_id=call.id, name=call.name, value=weather, **who),
        ModelMessage(parts=(Text(f"It is {weather} in {city}."),), **who),
    ]


@attrs.frozen
class WithExamples:
    """A model this small calls a tool only after it has been shown how."""

    model: OpenAIChat

    async def generate(self, request, emit):
        messages = [*example("Rome", "sunny"), *example("Oslo", "cold"), *request.messages]
        return await self.model.generate(attrs.evolve(request, messages=messages), emit)

    async def aclose(self):
        await self.model.aclose()


@pytest.mark.slow
async def test_a_streamed_tool_call(llama):
    asked = []

    async def get_weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return "foggy"

    model = WithExamples(connect(llama, max_tokens=64))
    async with Runner(Agent("a", model=model, tools=[get_weather]), max_model_calls=3) as runner:
        record = await runner.run("What is the weather in Paris?")
    assert asked == ["Paris"]
    assert "foggy" in record.text
    assert record.usage.model_calls == 2
    assert record.usage.output_tokens > 0


@pytest.mark.slow
async def test_the_server_stops_generating_at_a_stop(llama):
    # Left alone, it would go on until its context was full.
    async with Runner(Agent("a", model=connect(llama, ignore_eos=True))) as runner:
        async with runner.start("Tell a long story.") as run:
            async for event in run:
                if isinstance(event, TextDelta):
                    break
            assert (await slot(llama))["is_processing"]
            run.stop(Abort("enough"))
        assert run.record.status == "aborted"
        assert run.record.text.startswith(event.text)

        # The runner is still open, so it is the stop that closed the connection.
        with trio.fail_after(PATIENCE):
            while (state := await slot(llama))["is_processing"]:  # noqa: ASYNC110
                await trio.sleep(0.02)
    [progress] = state["next_token"]
    assert 0 < progress["n_decoded"] < CONTEXT // 2


@pytest.mark.slow
async def test_the_servers_own_refusals_and_endings_are_understood(llama):
    async def mark(place: tuple[int, str], notes: list) -> None:
        """Mark a place."""

    model = connect(llama, max_tokens=2, ignore_eos=True)
    async with Runner(Agent("a", model=model)) as runner:
        with pytest.raises(ContextOverflow):
            await runner.run("word " * 2 * CONTEXT)
        with pytest.raises(MediaRefused):
            await runner.run(["What is this?", Image(b"img")], session="s")
        record = await runner.run("Tell a story.", session="s")
        [message] = [e async for e in runner.events(record.id) if isinstance(e, ModelMessage)]
    assert (message.finish, message.usage.output_tokens) == ("length", 2)
    assert message.model
    async with Runner(Agent("a", model=model, tools=[mark])) as runner:
        assert (await runner.run("Say hello.")).status == "completed"
