"""The runtimes that `speed.py` measures: an adapter each, and in underscore modules the rig.

An adapter has two async context managers, and imports its SQLite store and its HTTP client only
when it is asked for them:

- `open_agent(script, path)` gives `run(name)`, which plays the script in a new session and returns
  the final text. It stores in the SQLite file `path`, or in memory if that is None.
- `open_stream(url)` gives `stream(prompt)`, which returns the pieces of text that a reader saw.

If the runtime has an abort of its own, `run` also takes `on_start`, and calls it with a function
that aborts. Otherwise an abort is a cancel of the task.
"""

from typing import NamedTuple


class Runtime(NamedTuple):
    title: str
    loop: str
    packages: tuple[str, ...]


OURS, FLOOR = "ours", "floor"

# By the name of the adapter's module.
RUNTIMES = {
    OURS: Runtime("trioagent", "trio", ("trioagent",)),
    "adk": Runtime("ADK", "asyncio", ("google-adk",)),
    "langgraph_stock": Runtime("LangGraph, stock", "asyncio", ("langchain", "langchain-openai")),
    "langgraph_tuned": Runtime(
        "LangGraph, tuned", "asyncio", ("langgraph", "langgraph-checkpoint-sqlite")
    ),
    "openai_agents": Runtime("OpenAI Agents", "asyncio", ("openai-agents", "openai")),
    "pydantic_agent": Runtime("Pydantic AI", "asyncio", ("pydantic-ai-slim",)),
    FLOOR: Runtime("Bare Trio", "trio", ("trio",)),
}


class NoFigure(Exception):
    """The runtime does not do this work. The message goes in its cell."""
