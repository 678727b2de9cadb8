"""A LangGraph graph cut down for speed: a delta channel, plain dicts, and no LangChain layers."""

import contextlib
from typing import Annotated, TypedDict

import pydantic
from langgraph.channels import DeltaChannel
from langgraph.config import get_stream_writer
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command

from ._langgraph import last_message, open_saver
from ._script import ANSWER, PROMPT


def _extend(messages, writes):
    return messages + [message for write in writes for message in write]


class State(TypedDict):
    # A dict with the key "role" would be turned into one of LangChain's message objects.
    messages: Annotated[list, DeltaChannel(_extend, snapshot_frequency=1000)]


def _build(script, saver):
    async def model(state):
        n = await script.next_call(state["messages"][-1]["content"])
        if n is None:
            return Command(update={"messages": [{"by": "assistant", "content": ANSWER}]}, goto=END)
        call = {"id": f"call-{n}", "name": "echo", "args": {"n": n}}
        return Command(update={"messages": [{"by": "assistant", "call": call}]}, goto="tool")

    async def tool(state):
        call = state["messages"][-1]["call"]
        result = await echo(**call["args"])
        return {"messages": [{"by": "tool", "call_id": call["id"], "content": result}]}

    async def run(name):
        return (await last_message(graph, name, {"by": "user", "content": PROMPT}))["content"]

    echo = pydantic.validate_call(script.echo)
    builder = StateGraph(State).add_node(model).add_node(tool)
    graph = builder.add_edge(START, "model").add_edge("tool", "model").compile(checkpointer=saver)
    return run


@contextlib.asynccontextmanager
async def open_agent(script, path):
    async with open_saver(path) as saver:
        yield _build(script, saver)


def open_agent_with_no_store(script, path):
    return contextlib.nullcontext(_build(script, None))


@contextlib.asynccontextmanager
async def open_stream(url):
    from openai import AsyncOpenAI

    async def model(state):
        asked = [{"role": m["by"], "content": m["content"]} for m in state["messages"]]
        write, pieces = get_stream_writer(), []
        async for chunk in await client.chat.completions.create(
            model="bench", messages=asked, stream=True
        ):
            if chunk.choices and (text := chunk.choices[0].delta.content):
                pieces.append(text)
                write(text)
        return {"messages": [{"by": "assistant", "content": "".join(pieces)}]}

    async def stream(prompt):
        state = {"messages": [{"by": "user", "content": prompt}]}
        return [text async for text in graph.astream(state, stream_mode="custom")]

    graph = StateGraph(State).add_node(model).add_edge(START, "model").compile()
    async with AsyncOpenAI(base_url=url, api_key="unused") as client:
        yield stream
