"""LangGraph's stock agent, which is LangChain's `create_agent`."""

import contextlib

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from ._langgraph import last_message, open_saver
from ._script import ANSWER, PROMPT


class Scripted(BaseChatModel):
    script: object

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        raise NotImplementedError

    async def _agenerate(self, messages, stop=None, run_manager=None, **options):
        n = await self.script.next_call(messages[-1].content)
        if n is None:
            reply = AIMessage(ANSWER)
        else:
            reply = AIMessage(
                "", tool_calls=[{"id": f"call-{n}", "name": "echo", "args": {"n": n}}]
            )
        return ChatResult(generations=[ChatGeneration(message=reply)])


@contextlib.asynccontextmanager
async def open_agent(script, path):
    async def run(name):
        return (await last_message(graph, name, HumanMessage(PROMPT))).content

    async with open_saver(path) as saver:
        graph = create_agent(Scripted(script=script), [script.echo], checkpointer=saver)
        yield run


@contextlib.asynccontextmanager
async def open_client(script, url):
    from langchain_openai import ChatOpenAI

    async def stream(prompt):
        chunks = graph.astream({"messages": [("user", prompt)]}, stream_mode="messages")
        return [chunk.content async for chunk, _ in chunks if isinstance(chunk, AIMessage)]

    graph = create_agent(ChatOpenAI(model="bench", base_url=url, api_key="unused"), script.tools)
    yield stream
