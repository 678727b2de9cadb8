"""trioagent, with `OpenAIChat` on SQLite."""

from functools import partial

from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Detach,
    EffectContext,
    OpenAIChat,
    Runner,
    TextDelta,
    ToolContext,
    effect,
)

from ._script import CRASH_SCENES, NEXT_TURN, TASK
from ._stage import KILLED, PLAIN_SCENES, Stop, Way, kill

NAME = "trioagent"
PACKAGES = ["trioagent"]
BACKEND = "trio"
LAZY_IMPORTS = ["httpx2", "pydantic.main", "docstring_parser"]


def open_runner(stage):
    @effect
    async def charge(ctx: EffectContext) -> str:
        return await stage.charge(ctx.key)

    @charge.undo
    async def refund(ctx: EffectContext, receipt: str | None) -> None:
        stage.refund(ctx.key, "by the effect's undo")

    async def work(tool, ctx):
        if stage.charges(tool):
            await charge(ctx)
        return await stage.finish(tool, ctx.call_id)

    async def quick(ctx: ToolContext) -> str:
        return await work("quick", ctx)

    async def slow(ctx: ToolContext) -> str:
        return await work("slow", ctx)

    def agent(name, *tools):
        return Agent(name, model=OpenAIChat(name, base_url=stage.url), tools=[quick, slow, *tools])

    parent = agent("parent", AgentTool(agent("child")))
    return Runner(parent, store=stage.folder / "runs.db", effects=[charge])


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


async def give_up(stage):
    async with open_runner(stage) as runner:
        await runner.stop("r", Abort())


async def leave(stage):
    async with open_runner(stage) as runner:
        async with runner.start(TASK) as run:
            async for event in run:
                if isinstance(event, TextDelta) and stage.hear(event.text):
                    stage.stopping()
                    break
        await stage.linger()


SEQUELS = {
    "next_turns": [Way("a new message", next_turn)],
    "resumes": [Way("resume()", resume)],
    "give_ups": [Way("runner.stop(Abort())", give_up)],
}
STOPS = [
    Stop("run.stop(Abort())", partial(stop, Abort()), scenes=[*PLAIN_SCENES, "aborted"], **SEQUELS),
    Stop(
        "run.stop(Detach())", partial(stop, Detach()), scenes=[*PLAIN_SCENES, "charged"], **SEQUELS
    ),
    Stop("SIGKILL", partial(stop, None), KILLED, scenes=[*PLAIN_SCENES, *CRASH_SCENES], **SEQUELS),
]
LEAVE = [Way("break out of the run's block", leave)]
