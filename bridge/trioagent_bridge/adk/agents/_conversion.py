"""This module converts an ADK agent tree into a tree of our agents.

ADK's stock agents become our own kinds, so each of their calls is stored and can be resumed. Any
other agent or node is run by ADK, as the guest of one step.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
from google.adk import agents as adk
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.apps.app import App
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.function_tool import FunctionTool
from google.adk.tools.set_model_response_tool import SetModelResponseTool
from google.adk.tools.transfer_to_agent_tool import TransferToAgentTool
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
from trioagent.engine._guest import Hosting

from .._declarations import to_spec
from .._private_api import convert_tool_union_to_tools, get_transfer_targets, is_type_schema
from .._refusals import check_component
from ..context._services import Services
from ..hosting._hosts import HostedStep
from ..live._step import AppStep
from ..tools._tool import AdkTool, check_tool
from ..tools._toolset import yielding_to_stop_streaming
from ._hooks import agent_hooks
from ._model import AgentModel, before_model
from ._nested_run import AdkAgentTool
from ._resources import AgentToolset, AppResources

_KINDS = (adk.LlmAgent, adk.SequentialAgent, adk.ParallelAgent, adk.LoopAgent)
# A subclass that overrides one of these does something that only ADK can run.
_RUN_METHODS = ("run_async", "_run_impl", "_run_async_impl", "_llm_flow")
_CHOICE_METHODS = ("canonical_model", "canonical_model_async", "canonical_tools")


def to_agent(root: BaseNode, services: Services) -> BaseAgent:
    return Conversion(services).tree(root, services)


def step_for_whole_app(services: Services) -> HostedStep:
    """Return the function that has ADK's own runner run the tree, its plugins and compaction."""
    assert services.root is not None
    app = App.model_construct(
        name=services.root.name,
        root_agent=services.root,
        plugins=[],
        events_compaction_config=services.compaction if services.compacts else None,
        resumability_config=services.resumability,
        context_cache_config=services.context_cache,
    )
    return AppStep(services, app)


def runs_an_agent(tool: object) -> bool:
    """Return whether `tool` is an `AgentTool` that does not override how it runs."""
    return isinstance(tool, AgentTool) and type(tool).run_async is AgentTool.run_async


class Conversion:
    """The conversion of one app, whose agents share their models and their resources."""

    def __init__(self, services: Services) -> None:
        self._resources = AppResources(services)
        self._models: dict[int, AgentModel] = {}
        self._open: list[BaseNode] = []

    def tree(self, root: BaseNode, services: Services) -> BaseAgent:
        """Convert the root of a run."""
        if any(root is outer for outer in self._open):
            raise TypeError(
                f"{root.name} has itself as a tool, by way of AgentTool: use a transfer, or a loop"
            )
        for each in _descendants(root):
            for tool in getattr(each, "tools", ()):
                if isinstance(tool, BaseToolset):
                    self._resources.add(tool)
        self._open.append(root)
        services = attrs.evolve(services, root=root, branches=dict(_branches(root, "")))
        services = attrs.evolve(services, agent=root)
        if _needs_adks_runner(root, services):
            agent: BaseAgent = self.whole_app(services)
        else:
            agent = self._agent(root, services, outermost=True)
            # An `AdkRunner` may have begun one of this agent's runs, and only ADK can resume that.
            if not services.nested:
                agent._stands_in_for(self.whole_app(services))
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
        if not isinstance(node, adk.BaseAgent) or not _is_convertible(node):
            hooks = agent_hooks(services, outermost=outermost, with_callbacks=False)
            return self._hosted(node, HostedStep(services, None), [hooks])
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
        targets = {id(target) for target in get_transfer_targets(agent)}
        return Agent(
            agent.name,
            description=description,
            model=self._models[id(llm)],
            tools=[*self._tools(agent, services), self._resources],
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
        return yielding_to_stop_streaming(list(self._each_tool(agent, services)))

    def _each_tool(self, agent: adk.LlmAgent, services: Services) -> Iterator[Tool | Toolset]:
        components = [
            p if isinstance(p, BaseTool | BaseToolset) else FunctionTool(p) for p in agent.tools
        ]
        names = {component.name for component in components if isinstance(component, BaseTool)}
        for component in [
            *components,
            *(tool for tool in _implied_tools(agent) if tool.name not in names),
        ]:
            if isinstance(component, BaseToolset):
                check_component(component)
                yield AgentToolset(component, services, {})
                continue
            check_tool(component, services)
            if getattr(component, "bypass_multi_tools_limit", False):
                yield AgentToolset(_StandIn(component, agent), services, {})
            elif isinstance(component, AgentTool) and runs_an_agent(component):
                yield self.agent_tool(component, services, {})
            elif declaration := component._get_declaration():
                yield AdkTool(component, to_spec(declaration), services, {})

    def whole_app(self, services: Services) -> Hosting:
        """Return the agent that has ADK's own runner run the tree."""
        assert services.root is not None
        return self._hosted(services.root, step_for_whole_app(services), [])

    def _hosted(self, node: BaseNode, function: HostedStep, hooks: list[Hooks]) -> Hosting:
        return Hosting(
            node.name,
            function,
            [self._resources.placeholder_agent(f"{node.name} (toolsets and plugins)")],
            description=node.description,
            hooks=hooks,
            transfer_to_parent=not getattr(node, "disallow_transfer_to_parent", True),
        )


class _StandIn(BaseToolset):
    """A toolset that gives ADK's substitute for a search tool.

    ADK uses the substitute when the model cannot have the search tool beside other tools.
    """

    def __init__(self, tool: BaseTool, agent: adk.LlmAgent) -> None:
        super().__init__()
        self._tool, self._agent = tool, agent

    async def get_tools(self, readonly_context: ReadonlyContext | None = None) -> list[BaseTool]:
        agent = self._agent
        several = len(agent.tools) > 1 or bool(get_transfer_targets(agent))
        return await convert_tool_union_to_tools(
            self._tool, readonly_context, agent.canonical_model, several
        )


async def _repeat(steps: Sequence[BaseAgent], times: int | None, ctx: WorkflowContext) -> None:
    """Run the body of a `LoopAgent`.

    Our `Loop` is not used, because in ADK an escalation lets its step finish, and then ends every
    loop around it.
    """
    for _ in itertools.count() if times is None else range(times):
        for step in steps:
            if (await ctx.run(step)).ends_loop:
                return


def _needs_adks_runner(root: BaseNode, services: Services) -> bool:
    """Return whether ADK is to run a whole tree, and not only some agents in it."""
    # ADK has to run the tree if it has a task, which spans several of the user's turns, or a
    # context cache, which ADK finds by the events of earlier turns.
    modes = [getattr(each, "mode", None) for each in _descendants(root)]
    if "task" in modes or (services.context_cache is not None and not services.nested):
        return True
    is_convertible = isinstance(root, adk.BaseAgent) and _is_convertible(root)
    # ADK's runner refuses a `single_turn` agent as the root.
    return not is_convertible and modes[0] != "single_turn"


def _is_convertible(agent: adk.BaseAgent) -> bool:
    kind = next((kind for kind in _KINDS if isinstance(agent, kind)), None)
    if kind is None or any(
        getattr(type(agent), name, None) is not getattr(kind, name, None)
        for name in _RUN_METHODS + _CHOICE_METHODS
    ):
        return False
    if isinstance(agent, adk.LlmAgent):
        return agent.code_executor is None and agent.mode in (None, "chat")
    return bool(agent.sub_agents)


def _implied_tools(agent: adk.LlmAgent) -> Iterator[BaseTool]:
    """Yield the tools that ADK adds to an agent by itself, for transfers and typed answers."""
    if targets := get_transfer_targets(agent):
        yield TransferToAgentTool([target.name for target in targets])
    schema, capabilities = agent.output_schema, agent.canonical_model.capabilities
    if schema and (targets or agent.tools) and not capabilities.output_schema_and_tools:
        yield SetModelResponseTool(schema)


def _descendants(node: BaseNode) -> Iterator[BaseNode]:
    yield node
    for child in node._iter_static_children():
        yield from _descendants(child)


def _branches(node: BaseNode, branch: str) -> Iterator[tuple[str, str]]:
    """Yield the name and ADK's branch of each agent that is under a `ParallelAgent`."""
    if branch:
        yield node.name, branch
    for child in node.sub_agents if isinstance(node, adk.BaseAgent) else ():
        forks = isinstance(node, adk.ParallelAgent)
        inner = f"{branch}.{node.name}.{child.name}".lstrip(".") if forks else branch
        yield from _branches(child, inner)
