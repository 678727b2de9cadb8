"""A runner inside a plain tool hears why its parent stops, and resumes with it, with no wiring."""

import trio

from trioagent import Agent, Detach, Runner, ToolContext, current_stop_reason
from trioagent.testing import ScriptedModel, call

searching = trio.Event()


async def search(topic: str, ctx: ToolContext) -> str:
    """Search the archive."""
    searching.set()
    try:
        await trio.sleep(0.2)
    except trio.Cancelled:
        print(f"attempt {ctx.attempt} was stopped by {current_stop_reason()}")
        raise
    return f"three papers on {topic}"


researcher = Agent(
    "researcher",
    model=ScriptedModel([call("search", topic="tides"), "There are three papers."]),
    tools=[search],
)


async def research(question: str) -> str:
    """Have a researcher answer a question."""
    async with Runner(researcher) as runner:
        return (await runner.run(question)).text


editor = Agent(
    "editor",
    model=ScriptedModel([call("research", question="Tides?"), "Read the three papers."]),
    tools=[research],
)


async def main() -> None:
    async with Runner(editor) as runner:
        async with runner.start("What should I read?") as run:
            await searching.wait()
            run.stop(Detach("lunch"))
        print([(record.agent, record.status) for record in await runner.runs()])

        async with runner.resume(run.id) as run:
            await run.wait()
        print([(record.agent, record.status) for record in await runner.runs()])


if __name__ == "__main__":
    trio.run(main)
