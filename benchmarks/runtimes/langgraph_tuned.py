"""A LangGraph graph cut down for speed: a delta channel, plain dicts, and no LangChain layers."""

import contextlib
import operator
from typing import Annotated, TypedDict

import pydantic
from langgraph.channels import DeltaChannel
from langgraph.config import get_stream_writer
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command

from ._by_hand import answer, ask, schemas_of
from ._langgraph import last_message, open_saver
from ._script import ANSWER, PROMPT


def _extend(messages, writes):
    return messages + [message for write in writes for message in write]


class State(TypedDict):
    # A dict with the key "role" would be turned into one of LangChain's message objects.
    messages: Annotated[list, DeltaChannel(_extend, snapshot_frequency=1000)]


class Chat(TypedDict):
    messages: Annotated[list, operator.add]


@contextlib.asynccontextmanager
async def open_agent(script, path):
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
    builder.add_edge(START, "model").add_edge("tool", "model")
    async with open_saver(path) as saver:
        graph = builder.compile(checkpointer=saver)
        yield run


@contextlib.asynccontextmanager
async def open_client(script, url):
    from openai import AsyncOpenAI

    async def model(state):
        reply = await ask(client, state["messages"], schemas, get_stream_writer())
        return Command(update={"messages": [reply]}, goto="tool" if "tool_calls" in reply else END)

    async def tool(state):
        calls = state["messages"][-1]["tool_calls"]
        return {"messages": [await answer(call, echo) for call in calls]}

    async def stream(prompt):
        state = {"messages": [{"role": "user", "content": prompt}]}
        texts = graph.astream(state, {"recursion_limit": 20_000}, stream_mode="custom")
        return [text async for text in texts]

    echo, schemas = pydantic.validate_call(script.echo), schemas_of(script.tools)
    builder = StateGraph(Chat).add_node(model).add_node(tool)
    graph = builder.add_edge(START, "model").add_edge("tool", "model").compile()
    async with AsyncOpenAI(base_url=url, api_key="unused") as client:
        yield stream
