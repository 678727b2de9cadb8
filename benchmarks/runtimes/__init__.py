"""The runtimes that `speed.py` measures: an adapter each, and in underscore modules the rig.

An adapter has two async context managers, and imports its SQLite store and its HTTP client only
when it is asked for them:

- `open_agent(script, path)` gives `run(name)`, which plays the script in a new session and returns
  the final text. It stores in the SQLite file `path`, or in memory if that is None.
- `open_client(script, url)` gives `stream(prompt)`, which runs an agent with all of the script's
  tools against the server at `url`, and returns the pieces of text that a reader saw.
"""

from typing import NamedTuple


class Runtime(NamedTuple):
    title: str
    loop: str
    packages: tuple[str, ...]
    # False if the adapter has no `open_agent`.
    scripted: bool = True


# The functions of `_measures.py` that use `open_client`. Their last argument is the server's URL.
CLIENT_JOBS = ("client_rounds", "long_history", "chunks")

# By the name of the adapter's module.
RUNTIMES = {
    "ours": Runtime("trioagent", "trio", ("trioagent",)),
    "ours_responses": Runtime("trioagent, Responses API", "trio", ("openai",), scripted=False),
    "ours_claude": Runtime("trioagent, Claude's API", "trio", ("anthropic",), scripted=False),
    "adk": Runtime("ADK", "asyncio", ("google-adk",)),
    "agno_plain": Runtime("Agno", "asyncio", ("agno",)),
    "agno_checkpoints": Runtime("Agno, with checkpoints", "asyncio", ("agno",)),
    "dbos_loop": Runtime("DBOS, around a loop", "asyncio", ("dbos",)),
    "langgraph_stock": Runtime("LangGraph, stock", "asyncio", ("langchain", "langchain-openai")),
    "langgraph_tuned": Runtime(
        "LangGraph, tuned", "asyncio", ("langgraph", "langgraph-checkpoint-sqlite")
    ),
    "microsoft": Runtime("Microsoft Agent Framework", "asyncio", ("agent-framework-core",)),
    "openai_agents": Runtime("OpenAI Agents", "asyncio", ("openai-agents", "openai")),
    "pydantic_agent": Runtime("Pydantic AI", "asyncio", ("pydantic-ai-slim",)),
    "openai_loop": Runtime("A loop on `openai`", "asyncio", ("openai",), scripted=False),
    "floor": Runtime("Bare Trio", "trio", ("trio",)),
}


class NoFigure(Exception):
    """The runtime does not do this work. The message goes in its cell."""
