"""LangGraph: the stock agent, with `ChatOpenAI`, SQLite checkpoints and `durability="sync"`."""

from contextlib import asynccontextmanager
from functools import partial

from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.runtime import RunControl

from ._asyncio import cancel_midway
from ._script import NEXT_TURN, TASK
from ._stage import KILLED, Stop, Way, kill

NAME = "LangGraph"
PACKAGES = ["langgraph", "langchain", "langchain-openai", "langgraph-checkpoint-sqlite"]
BACKEND = "asyncio"
LAZY_IMPORTS = ["openai.resources.chat"]

THREAD = {"configurable": {"thread_id": "s"}}


@asynccontextmanager
async def open_graph(stage):
    @tool(description="Ends at once.")
    async def quick(runtime: ToolRuntime) -> str:
        return await stage.work("quick", runtime.tool_call_id)

    @tool(description="Takes long.")
    async def slow(runtime: ToolRuntime) -> str:
        return await stage.work("slow", runtime.tool_call_id)

    def agent(name, *tools, **more):
        model = ChatOpenAI(model=name, base_url=stage.url)
        return create_agent(model, [quick, slow, *tools], name=name, **more)

    # With no checkpointer of its own, it is a subgraph that uses its parent's.
    subgraph = agent("child")

    @tool(description="Asks another agent.")
    async def child(request: str) -> str:
        return (await subgraph.ainvoke(say(request)))["messages"][-1].text

    async with AsyncSqliteSaver.from_conn_string(str(stage.folder / "graph.db")) as saver:
        yield agent("parent", child, checkpointer=saver)


def say(text, *before):
    return {"messages": [*before, HumanMessage(text)]}


def stream(graph, input, **more):
    return graph.astream(input, THREAD, stream_mode="messages", durability="sync", **more)


async def run(stage, input, **more):
    async with open_graph(stage) as graph:
        async for message, _ in stream(graph, input, **more):
            stage.hear(message.text)


async def cancel(stage):
    await cancel_midway(stage, partial(run, stage, say(TASK)))


async def abort(stage):
    async with open_graph(stage) as graph:
        events = await graph.astream_events(say(TASK), THREAD, version="v3", durability="sync")

        async def read():
            async for message in events.messages:
                async for text in message.text:
                    stage.hear(text)

        async with events:
            await stage.stop_midway(read, events.abort)


async def drain(stage):
    control = RunControl()
    await stage.stop_midway(partial(run, stage, say(TASK), control=control), control.request_drain)


async def crash(stage):
    await stage.stop_midway(partial(run, stage, say(TASK)), kill)


async def next_turn(stage):
    await run(stage, say(NEXT_TURN))


async def repair(stage):
    """Answer the open calls first, as the page on INVALID_CHAT_HISTORY advises."""
    async with open_graph(stage) as graph:
        messages = (await graph.aget_state(THREAD)).values["messages"]
    results = {m.tool_call_id: m for m in messages if isinstance(m, ToolMessage)}
    ids = [call["id"] for m in messages if isinstance(m, AIMessage) for call in m.tool_calls]
    answers = [results.get(id) or ToolMessage("Stopped.", tool_call_id=id) for id in ids]
    await run(stage, say(NEXT_TURN, *answers))


async def resume(stage):
    await run(stage, None)


async def leave(stage, *, closing=False):
    async with open_graph(stage) as graph:
        messages = stream(graph, say(TASK))
        async for message, _ in messages:
            if stage.hear(message.text):
                stage.stopping()
                break
        if closing:
            await messages.aclose()
        del messages  # As in a plain `async for`, nothing else holds the generator.
        await stage.linger()


SEQUELS = {
    "next_turns": [
        Way("a new message", next_turn),
        Way("ToolMessages and a new message", repair, "if the caller writes the missing results"),
    ],
    "resumes": [Way("astream(None)", resume)],
}
STOPS = [
    Stop("task.cancel()", cancel, **SEQUELS),
    Stop("abort() of a v3 event stream", abort, **SEQUELS),
    Stop("request_drain()", drain, **SEQUELS),
    Stop("SIGKILL", crash, KILLED, **SEQUELS),
]
LEAVE = [Way("break", leave), Way("break and aclose()", partial(leave, closing=True))]
