"""This module has `from_adk`, which checks an ADK component and chooses what it becomes."""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from google.adk.agents.base_agent import BaseAgent as AdkAgent
from google.adk.apps.app import App
from google.adk.artifacts.base_artifact_service import BaseArtifactService
from google.adk.auth.credential_service.base_credential_service import BaseCredentialService
from google.adk.memory.base_memory_service import BaseMemoryService
from google.adk.models.base_llm import BaseLlm
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.function_tool import FunctionTool
from google.adk.workflow import BaseNode

from trioagent import BaseAgent, Model, Tool, Toolset, tool

from ._declarations import to_spec
from ._private_api import NodeTool
from ._refusals import adk_classes, check_component
from .agents._conversion import Conversion, runs_an_agent, to_agent
from .context._services import Services
from .generators._streaming import is_empty_stub
from .models._model import AdkModel
from .tools._tool import AdkTool, check_tool, may_ask
from .tools._toolset import AdkToolset, OneTool, edits_requests

if TYPE_CHECKING:
    from google.genai import types

_SERVICES = {
    "artifact_service": BaseArtifactService,
    "memory_service": BaseMemoryService,
    "credential_service": BaseCredentialService,
    "threads": bool,
}


class ServiceOptions(TypedDict, total=False):
    """The options of `from_adk` that say what ADK's code runs with."""

    artifact_service: BaseArtifactService | None
    memory_service: BaseMemoryService | None
    credential_service: BaseCredentialService | None
    threads: bool | None


class Options(ServiceOptions, total=False):
    """The options of `from_adk` for a tool or a toolset."""

    name: str | None
    timeout: float | None
    replay: bool | None
    background: bool | None
    confirm: bool | Callable[..., object] | None
    confirm_timeout: float | None
    max_result_chars: int | None


@overload
def from_adk(
    part: BaseLlm,
    /,
    *,
    tools: Sequence[Any] = (),
    config: "types.GenerateContentConfig | None" = None,
) -> Model: ...
@overload
def from_adk(  # type: ignore[overload-overlap]
    part: AdkAgent | App,
    /,
    *,
    plugins: Sequence[BasePlugin] = (),
    **options: Unpack[ServiceOptions],
) -> BaseAgent: ...
@overload
def from_adk(part: BaseToolset, /, **options: Unpack[Options]) -> Toolset: ...
@overload
def from_adk(part: BaseTool, /, **options: Unpack[Options]) -> Tool | Toolset: ...
@overload
def from_adk(part: BaseNode | Callable[..., Any], /, **options: Unpack[Options]) -> Tool: ...
def from_adk(part: object, /, **options: Any) -> BaseAgent | Model | Tool | Toolset:
    """Convert one of ADK's agents, apps, models or tools to trioagent's equivalent.

    It raises `TypeError` for a part that needs something which trioagent cannot do.

    Args:
        part: An ADK agent or app becomes an agent, and a `BaseLlm` becomes a model. A `BaseTool`, a
            `BaseToolset`, a workflow node or a function becomes an item for an agent's `tools`.
        plugins: For an agent or an app, its plugins. They run after those that the app has.
        tools: For a model, the tools that run inside its server, such as `google_search`.
        config: For a model, its `GenerateContentConfig`.
        artifact_service: The service that ADK's code finds in its context. `memory_service` and
            `credential_service` are passed in the same way.
        threads: False runs sync tools on the asyncio loop, as ADK does, where they block all other
            work. By default each call has a thread, unless `TRIOAGENT_ADK_THREADS` is 0.
        name: For a tool, this means what it does for `tool`. So do `timeout`, `replay`,
            `background`, `confirm`, `confirm_timeout` and `max_result_chars`. A toolset takes no
            name, and gives the other options to each of its tools. An async generator whose code
            can yield more than one value is a background tool by default.
    """
    if isinstance(part, AdkAgent | App):
        _check_names(options, ("plugins", *_SERVICES), "an agent")
        return _from_app(part, options.pop("plugins", None) or (), options)
    if isinstance(part, BaseLlm):
        _check_names(options, ("tools", "config"), "a model")
        return AdkModel(part, **options)
    check_component(part)
    if not isinstance(part, BaseToolset):
        part = _to_tool(part)
    _check_names(options, tuple(Options.__annotations__), "a tool")
    options = {option: value for option, value in options.items() if value is not None}
    services = Services(**{k: check_service(k, options.pop(k)) for k in _SERVICES if k in options})
    if isinstance(part, AgentTool) and runs_an_agent(part):
        return Conversion(services).agent_tool(part, services, options)
    if isinstance(part, BaseTool):
        check_tool(part, services)
        # An empty `stop_streaming` becomes a toolset that lists no tool, so that its name stays
        # free for the runtime's own tool.
        if not (edits_requests(part) or (is_empty_stub(part) and "name" not in options)):
            if (declaration := part._get_declaration()) is None:
                raise TypeError(f"{part.name} has no declaration: give it a _get_declaration")
            return AdkTool(part, to_spec(declaration), services, options)
        part = OneTool(part)
    if "name" in options:
        raise TypeError(
            "a toolset, or a tool that edits requests, names its own tools: "
            "use ADK's tool_name_prefix"
        )
    # Making a throwaway tool refuses bad options now, and not each time that the tools are listed.
    tool(lambda: None, name="toolset", **may_ask(options))
    return AdkToolset(part, services, options)


def _from_app(part: AdkAgent | App, plugins: Sequence[Any], given: dict[str, Any]) -> BaseAgent:
    if not (isinstance(plugins, Sequence) and all(isinstance(p, BasePlugin) for p in plugins)):
        raise TypeError("plugins takes a list of ADK plugins, such as [LoggingPlugin()]")
    fields = {
        name: check_service(name, value) for name, value in given.items() if value is not None
    }
    if isinstance(part, AdkAgent):
        return to_agent(part, Services(plugins=PluginManager(list(plugins)), **fields))
    assert part.root_agent is not None
    manager = PluginManager([*part.plugins, *plugins])
    services = Services(
        plugins=manager,
        compaction=part.events_compaction_config,
        resumability=part.resumability_config,
        context_cache=part.context_cache_config,
        **fields,
    )
    return to_agent(part.root_agent, services)


def _to_tool(part: object) -> BaseTool:
    if isinstance(part, BaseTool):
        return part
    if isinstance(part, BaseNode):
        return NodeTool(part)
    if isinstance(part, Tool | Toolset):
        raise TypeError(f"{part!r} is trioagent's already: list it among the tools as it is")
    if inspect.isclass(part):
        raise TypeError(f"{part.__name__} is a class: pass {part.__name__}(...)")
    if not callable(part):
        raise TypeError(
            "from_adk takes one ADK agent, app, model, tool, toolset, node or function, "
            f"not a {type(part).__name__}"
        )
    return FunctionTool(part)


def _check_names(options: dict[str, Any], known: Sequence[str], what: str) -> None:
    for option in options:
        if option not in known:
            raise TypeError(f"{what} has no option {option!r}: choose from {', '.join(known)}")


def check_service(name: str, service: Any) -> Any:
    if not isinstance(service, _SERVICES[name]):
        raise TypeError(
            f"{name} must be a {_SERVICES[name].__name__}, not {type(service).__name__}"
        )
    if "SessionStateCredentialService" in adk_classes(service):
        raise TypeError(
            "SessionStateCredentialService would put secrets in the store: "
            "use InMemoryCredentialService, or a service of your own"
        )
    return service
