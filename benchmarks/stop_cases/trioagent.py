"""trioagent, with `OpenAIChat` on SQLite."""

from functools import partial

from trioagent import Abort, Agent, AgentTool, Detach, OpenAIChat, Runner, TextDelta, ToolContext

from ._script import NEXT_TURN, TASK
from ._stage import KILLED, Stop, Way, kill

NAME = "trioagent"
PACKAGES = ["trioagent"]
BACKEND = "trio"
LAZY_IMPORTS = ["httpx2", "pydantic.main", "docstring_parser"]


def open_runner(stage):
    async def quick(ctx: ToolContext) -> str:
        return await stage.work("quick", ctx.call_id)

    async def slow(ctx: ToolContext) -> str:
        return await stage.work("slow", ctx.call_id)

    def agent(name, *tools):
        return Agent(name, model=OpenAIChat(name, base_url=stage.url), tools=[quick, slow, *tools])

    return Runner(agent("parent", AgentTool(agent("child"))), store=stage.folder / "runs.db")


async def stop(reason, stage):
    async with open_runner(stage) as runner, runner.start(TASK, session="s", run_id="r") as run:

        async def read():
            async for event in run:
                if isinstance(event, TextDelta):
                    stage.hear(event.text)

        await stage.stop_midway(read, partial(run.stop, reason) if reason else kill)


async def next_turn(stage):
    async with open_runner(stage) as runner:
        await runner.run(NEXT_TURN, session="s")


async def resume(stage):
    async with open_runner(stage) as runner, runner.resume("r") as run:
        await run.wait()


async def leave(stage):
    async with open_runner(stage) as runner:
        async with runner.start(TASK) as run:
            async for event in run:
                if isinstance(event, TextDelta) and stage.hear(event.text):
                    stage.stopping()
                    break
        await stage.linger()


SEQUELS = {"next_turns": [Way("a new message", next_turn)], "resumes": [Way("resume()", resume)]}
STOPS = [
    Stop("run.stop(Abort())", partial(stop, Abort()), **SEQUELS),
    Stop("run.stop(Detach())", partial(stop, Detach()), **SEQUELS),
    Stop("SIGKILL", partial(stop, None), KILLED, **SEQUELS),
]
LEAVE = [Way("break out of the run's block", leave)]
