"""A chat that can be interrupted: type a line while it is still answering. Ctrl-D ends it."""

import sys
from collections.abc import Callable

import trio

from trioagent import Agent, ModelReply, ModelRequest, Reasoning, Runner, Text, TextDelta


class Rambler:
    """A slow model that needs no key. Put OpenAIChat("some-model") in its place."""

    async def generate(
        self, request: ModelRequest, emit: Callable[[Text | Reasoning], None]
    ) -> ModelReply:
        text = f"You said {request.messages[-1].text!r}, and I have much to say on that."
        for character in text:
            await trio.sleep(0.04)
            emit(Text(character))
        return ModelReply([Text(text)])


async def answer(runner: Runner, line: str, task_status: trio.TaskStatus[None]) -> None:
    async with runner.start(line, session="chat") as run:
        task_status.started()
        async for event in run:
            if isinstance(event, TextDelta):
                print(event.text, end="", flush=True)
    print("" if run.record.status == "completed" else " [interrupted]")


async def main() -> None:
    agent = Agent("chat", model=Rambler())
    async with Runner(agent, busy="interrupt") as runner, trio.open_nursery() as nursery:
        while line := await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True):
            await nursery.start(answer, runner, line.strip())


if __name__ == "__main__":
    trio.run(main)
