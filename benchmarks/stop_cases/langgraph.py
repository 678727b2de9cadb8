"""LangGraph: the stock agent, with `ChatOpenAI`, SQLite checkpoints and `durability="sync"`."""

from contextlib import asynccontextmanager
from functools import partial

from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.runtime import RunControl

from ._asyncio import cancel_midway
from ._script import CRASH_SCENES, NEXT_TURN, TASK
from ._stage import CALLER_REPAIRS, KILLED, PLAIN_SCENES, Stop, Way, kill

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
        if runtime.config["configurable"].get("given_up"):
            raise InterruptedError
        if stage.scene != "charged":
            return await stage.work("slow", runtime.tool_call_id)
        await charge(runtime.tool_call_id)
        return await stage.finish("slow", runtime.tool_call_id)

    @task
    async def charge(key):
        return await stage.charge(key)

    def agent(name, *tools, **more):
        model = ChatOpenAI(model=name, base_url=stage.url)
        return create_agent(model, [quick, slow, *tools], name=name, **more)

    # With no checkpointer of its own, it is a subgraph that uses its parent's.
    subgraph = agent("child")

    @tool(description="Asks another agent.")
    async def child(request: str) -> str:
        return (await subgraph.ainvoke(say(request)))["messages"][-1].text

    async with AsyncSqliteSaver.from_conn_string(str(stage.folder / "graph.db")) as saver:
        if stage.scene == "abandoned":
            yield saga(stage, [quick, slow]).compile(checkpointer=saver)
        else:
            yield agent("parent", child, checkpointer=saver)


def saga(stage, tools):
    """Build an agent's graph by hand, as only then can its tools' node have an error handler."""

    async def model(state):
        return {"messages": [await chat.ainvoke(state["messages"])]}

    async def compensate(state):
        stage.refund_receipts(
            state["messages"], "by a node's error handler, on a resume that fails"
        )

    chat = ChatOpenAI(model="parent", base_url=stage.url).bind_tools(tools)
    builder = StateGraph(MessagesState).add_node(model)
    builder.add_node("tools", ToolNode(tools), error_handler=compensate)
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition)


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


async def give_up(stage):
    async with open_graph(stage) as graph:
        await graph.ainvoke(None, {"configurable": {"thread_id": "s", "given_up": True}})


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
        Way("ToolMessages and a new message", repair, CALLER_REPAIRS),
    ],
    "resumes": [Way("astream(None)", resume)],
    "give_ups": [Way("a resume that tells the tool to fail", give_up)],
}
STOPS = [
    Stop("task.cancel()", cancel, scenes=[*PLAIN_SCENES, "charged", "aborted"], **SEQUELS),
    Stop("abort() of a v3 event stream", abort, **SEQUELS),
    Stop("request_drain()", drain, **SEQUELS),
    Stop("SIGKILL", crash, KILLED, scenes=[*PLAIN_SCENES, *CRASH_SCENES], **SEQUELS),
]
LEAVE = [Way("break", leave), Way("break and aclose()", partial(leave, closing=True))]
