"""An ADK agent tree as one of ours."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
from google.adk import agents as adk
from google.adk.agents.llm_agent import _convert_tool_union_to_tools
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.flows.llm_flows.extensions._agent_transfer import _get_transfer_targets
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.function_tool import FunctionTool
from google.adk.tools.set_model_response_tool import SetModelResponseTool
from google.adk.tools.transfer_to_agent_tool import TransferToAgentTool
from google.adk.utils._schema_utils import is_type_schema
from google.adk.workflow import BaseNode

from trioagent import (
    Agent,
    BaseAgent,
    Hooks,
    Parallel,
    Sequential,
    Tool,
    Toolset,
    Workflow,
    WorkflowContext,
)

from ._agent_hooks import agent_hooks
from ._agent_model import AgentModel, before_model
from ._agent_parts import AppParts, ListedOnly
from ._agent_step import run_as_one_step
from ._agent_tool import AdkAgentTool
from ._declarations import to_spec
from ._refusals import check_part
from ._services import Services
from ._tool import AdkTool, check_tool

_KINDS = (adk.LlmAgent, adk.SequentialAgent, adk.ParallelAgent, adk.LoopAgent)
# A subclass that has one of these of its own does what only ADK can run.
_BEHAVIOUR = ("run_async", "_run_impl", "_run_async_impl", "_llm_flow")
_CHOICES = ("canonical_model", "canonical_model_async", "canonical_tools")


def to_agent(root: BaseNode, services: Services) -> BaseAgent:
    return Conversion(services).tree(root, services)


def runs_an_agent(tool: object) -> bool:
    """Whether it is an `AgentTool` that does no more than ADK's."""
    return isinstance(tool, AgentTool) and type(tool).run_async is AgentTool.run_async


class Conversion:
    def __init__(self, services: Services) -> None:
        self._parts = AppParts(services.plugins)
        self._models: dict[int, AgentModel] = {}
        self._open: list[BaseNode] = []

    def tree(self, root: BaseNode, services: Services) -> BaseAgent:
        """Convert the root of a run."""
        if any(root is outer for outer in self._open):
            raise TypeError(
                f"{root.name} has itself as a tool, by way of AgentTool: use a transfer, or a loop"
            )
        for each in _family(root):
            if getattr(each, "mode", None) == "task":
                raise TypeError(
                    f"{each.name} has mode='task', which spans the user's turns inside one call: "
                    "make it a plain sub-agent, or wrap it in AgentTool"
                )
            for tool in getattr(each, "tools", ()):
                if isinstance(tool, BaseToolset):
                    self._parts.add(tool)
        self._open.append(root)
        services = attrs.evolve(services, root=root, branches=dict(_branches(root, "")))
        agent = self._agent(root, services, outermost=True)
        self._open.pop()
        return agent

    def agent_tool(self, tool: AgentTool, services: Services, options: Mapping[str, Any]) -> Tool:
        nested = attrs.evolve(
            services,
            plugins=services.plugins if tool.include_plugins else PluginManager(),
            nested=True,
        )
        return AdkAgentTool(tool, self.tree(tool.agent, nested), services, options)

    def _agent(self, node: BaseNode, services: Services, *, outermost: bool) -> BaseAgent:
        services = attrs.evolve(services, agent=node)
        if not isinstance(node, adk.BaseAgent) or not _converts(node):
            return self._one_step(node, services, outermost=outermost)
        common: dict[str, Any] = {
            "description": node.description,
            "hooks": [agent_hooks(services, outermost=outermost)],
        }
        if isinstance(node, adk.LlmAgent):
            return self._llm_agent(node, services, outermost, **common)
        steps = [self._agent(each, services, outermost=False) for each in node.sub_agents]
        if isinstance(node, adk.LoopAgent):
            repeat = functools.partial(_repeat, steps, node.max_iterations)
            return Workflow(node.name, repeat, steps, **common)
        kind = Parallel if isinstance(node, adk.ParallelAgent) else Sequential
        return kind(node.name, steps, **common)

    def _llm_agent(
        self,
        agent: adk.LlmAgent,
        services: Services,
        outermost: bool,
        description: str,
        hooks: list[Hooks],
    ) -> Agent:
        llm, schema = agent.canonical_model, agent.output_schema
        if id(llm) not in self._models:
            self._models[id(llm)] = AgentModel(llm)
        targets = {id(target) for target in _get_transfer_targets(agent)}
        return Agent(
            agent.name,
            description=description,
            model=self._models[id(llm)],
            tools=[*self._tools(agent, services), self._parts],
            sub_agents=[
                self._agent(each, services, outermost=outermost)
                for each in agent.sub_agents
                if id(each) in targets
            ],
            transfer_to_parent=not agent.disallow_transfer_to_parent,
            transfer_to_peers=not agent.disallow_transfer_to_peers,
            output_type=schema if schema and is_type_schema(schema) else None,
            hooks=[
                *hooks,
                Hooks(before_model=functools.partial(before_model, agent, services, llm)),
            ],
        )

    def _tools(self, agent: adk.LlmAgent, services: Services) -> Iterator[Tool | Toolset]:
        parts = [
            p if isinstance(p, BaseTool | BaseToolset) else FunctionTool(p) for p in agent.tools
        ]
        names = {part.name for part in parts if isinstance(part, BaseTool)}
        for part in [*parts, *(tool for tool in _implied_tools(agent) if tool.name not in names)]:
            if isinstance(part, BaseToolset):
                check_part(part)
                yield ListedOnly(part, services, {})
                continue
            check_tool(part, services)
            if getattr(part, "bypass_multi_tools_limit", False):
                yield ListedOnly(_StandIn(part, agent), services, {})
            elif isinstance(part, AgentTool) and runs_an_agent(part):
                yield self.agent_tool(part, services, {})
            elif declaration := part._get_declaration():
                yield AdkTool(part, to_spec(declaration), services, {})

    def _one_step(self, node: BaseNode, services: Services, *, outermost: bool) -> Workflow:
        return Workflow(
            node.name,
            functools.partial(run_as_one_step, node, services),
            [self._parts.holder(f"{node.name} (toolsets and plugins)")],
            description=node.description,
            hooks=[agent_hooks(services, outermost=outermost, with_callbacks=False)],
        )


class _StandIn(BaseToolset):
    """What ADK puts in place of a search tool that a model cannot have beside other tools."""

    def __init__(self, tool: BaseTool, agent: adk.LlmAgent) -> None:
        super().__init__()
        self._tool, self._agent = tool, agent

    async def get_tools(self, readonly_context: ReadonlyContext | None = None) -> list[BaseTool]:
        agent = self._agent
        several = len(agent.tools) > 1 or bool(_get_transfer_targets(agent))
        return await _convert_tool_union_to_tools(
            self._tool, readonly_context, agent.canonical_model, several
        )


async def _repeat(steps: Sequence[BaseAgent], times: int | None, ctx: WorkflowContext) -> None:
    """Unlike in our `Loop`, an escalation lets its step end, and ends every loop around it."""
    for _ in itertools.count() if times is None else range(times):
        for step in steps:
            if (await ctx.run(step)).ends_loop:
                return


def _converts(agent: adk.BaseAgent) -> bool:
    kind = next((kind for kind in _KINDS if isinstance(agent, kind)), None)
    if kind is None or any(
        getattr(type(agent), name, None) is not getattr(kind, name, None)
        for name in _BEHAVIOUR + _CHOICES
    ):
        return False
    if isinstance(agent, adk.LlmAgent):
        return agent.code_executor is None and agent.mode in (None, "chat")
    return bool(agent.sub_agents)


def _implied_tools(agent: adk.LlmAgent) -> Iterator[BaseTool]:
    if targets := _get_transfer_targets(agent):
        yield TransferToAgentTool([target.name for target in targets])
    schema, capabilities = agent.output_schema, agent.canonical_model.capabilities
    if schema and (targets or agent.tools) and not capabilities.output_schema_and_tools:
        yield SetModelResponseTool(schema)


def _family(node: BaseNode) -> Iterator[BaseNode]:
    yield node
    for child in node._iter_static_children():
        yield from _family(child)


def _branches(node: BaseNode, branch: str) -> Iterator[tuple[str, str]]:
    if branch:
        yield node.name, branch
    for child in node.sub_agents if isinstance(node, adk.BaseAgent) else ():
        forks = isinstance(node, adk.ParallelAgent)
        inner = f"{branch}.{node.name}.{child.name}".lstrip(".") if forks else branch
        yield from _branches(child, inner)
