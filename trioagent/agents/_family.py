"""The agents whose code a runner has: its own, and those that its tools are known to run.

A stored run names its agent and holds no code. This is how a runner gets from that name back to
the code, to resume a nested run, to run its abort handler, or to give an answer its type.
"""

import contextlib
from collections.abc import Iterable
from typing import Any, ClassVar

import attrs

from ..records._record import RunRecord
from ..tools._effect import Effect
from ..tools._function import FunctionTool
from ..tools._tool import Tool
from ._agent import Agent, BaseAgent
from ._output import Misfit


class Delegate(Tool):
    """A tool that is known to run `agent` as a child."""

    agent: BaseAgent


def agents_under(root: BaseAgent | None) -> list[BaseAgent]:
    """Return the agents that can be the root of a run: `root`, and those that its tools run."""
    found = [] if root is None else [root]
    for each in found:
        for agent in each._family():
            for tool in agent.tools if isinstance(agent, Agent) else ():
                if isinstance(tool, Delegate) and tool.agent not in found:
                    found.append(tool.agent)
    return found


class KnownEffects(dict[str, Effect[..., Any]]):
    """A runner's effects by name. It also finds the built-in ones, though it does not list them.

    An extra adds to `built_in` as it is imported. Its toolsets may be made at run time or wrapped
    in others, so a runner could not find their effects by looking through its agents.
    """

    built_in: ClassVar[dict[str, Effect[..., Any]]] = {}

    def __missing__(self, name: str) -> Effect[..., Any]:
        return self.built_in[name]

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else self.built_in.get(name, default)


def effects_by_name(
    root: BaseAgent | None, given: Iterable[Effect[..., Any]]
) -> dict[str, Effect[..., Any]]:
    """Return the effects that a runner knows: those that it was given, and those that are tools."""
    family = (agent for each in agents_under(root) for agent in each._family())
    tools = (tool for agent in family if isinstance(agent, Agent) for tool in agent.tools)
    as_tools = [tool._effect for tool in tools if isinstance(tool, FunctionTool) and tool._effect]
    known = KnownEffects()
    for effect in (*given, *as_tools):
        if not isinstance(effect, Effect):
            raise TypeError(f"{effect!r} is not an effect: decorate its function with @effect")
        if known.setdefault(effect.name, effect) is not effect:
            raise ValueError(
                f"two effects are named {effect.name}, and a stored one is found by its name: "
                "give one of them another, as in @effect(name=...)"
            )
        effect._check_options()
    return known


def typed_record(root: BaseAgent | None, record: RunRecord) -> RunRecord:
    """Return the record with its output as the `output_type`, if that is known under `root`."""
    for agent in agents_under(root) if record._typed_by else ():
        if agent.name == record.agent:
            output = typed_answer(agent, record.text, record._typed_by, record.output)
            return attrs.evolve(record, output=output)
    return record


def typed_answer(root: BaseAgent, text: str, typed_by: str | None, otherwise: Any) -> Any:
    """Return an answer as its `output_type`, if this code has that type and it still fits."""
    lineage = root._find(typed_by) if typed_by else None
    if lineage and isinstance(agent := lineage[-1], Agent) and agent._output is not None:
        with contextlib.suppress(Misfit):
            return agent._output.parse(text)
    return otherwise
