"""What the two LangGraph adapters share: the checkpointer, and how a graph is run."""

import contextlib


@contextlib.asynccontextmanager
async def open_saver(path):
    if path is None:
        yield None  # With no checkpointer, a graph is at its cheapest.
        return

    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:
        await saver.setup()
        await saver.conn.execute("PRAGMA synchronous = FULL")
        yield saver


async def last_message(graph, name, first):
    state = await graph.ainvoke(
        {"messages": [first]},
        {"configurable": {"thread_id": name}, "recursion_limit": 20_000},
        durability="sync" if graph.checkpointer else None,
    )
    return state["messages"][-1]
