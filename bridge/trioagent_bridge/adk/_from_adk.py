"""Which of ours an ADK part becomes."""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from google.adk.artifacts.base_artifact_service import BaseArtifactService
from google.adk.auth.credential_service.base_credential_service import BaseCredentialService
from google.adk.memory.base_memory_service import BaseMemoryService
from google.adk.models.base_llm import BaseLlm
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.function_tool import FunctionTool
from google.adk.workflow import BaseNode

from trioagent import Model, Tool, Toolset, tool

from ._context import Services
from ._declarations import to_spec
from ._refusals import adk_classes, check_part
from ._tool import AdkTool, check_tool
from ._toolset import AdkToolset, OneTool, edits_requests

if TYPE_CHECKING:
    from google.genai import types

_SERVICES = {
    "artifact_service": BaseArtifactService,
    "memory_service": BaseMemoryService,
    "credential_service": BaseCredentialService,
}


class Options(TypedDict, total=False):
    artifact_service: BaseArtifactService | None
    memory_service: BaseMemoryService | None
    credential_service: BaseCredentialService | None
    name: str | None
    timeout: float | None
    replay: bool | None
    background: bool | None


@overload
def from_adk(
    part: BaseLlm,
    /,
    *,
    tools: Sequence[Any] = (),
    config: "types.GenerateContentConfig | None" = None,
) -> Model: ...
@overload
def from_adk(part: BaseToolset, /, **options: Unpack[Options]) -> Toolset: ...
@overload
def from_adk(part: BaseTool, /, **options: Unpack[Options]) -> Tool | Toolset: ...
@overload
def from_adk(part: BaseNode | Callable[..., Any], /, **options: Unpack[Options]) -> Tool: ...
def from_adk(part: object, /, **options: Any) -> Model | Tool | Toolset:
    """Make an agent's model of an ADK model, or an item of its `tools` of one of ADK's.

    Raises `TypeError` for a part that needs what trioagent cannot do.

    Args:
        part: A `BaseLlm`; or a `BaseTool`, a `BaseToolset`, a workflow node or a function.
        tools: For a model, the tools that run inside its server, such as `google_search`.
        config: For a model, its `GenerateContentConfig`.
        artifact_service: With `memory_service` and `credential_service`, what `tool_context` uses.
        name: With `timeout`, `replay` and `background`, as for `tool`. A toolset takes no name,
            and gives the others to each of its tools.
    """
    if isinstance(part, BaseLlm):
        from ._model import AdkModel

        _check_names(options, ("tools", "config"), "a model")
        return AdkModel(part, **options)
    check_part(part)
    if not isinstance(part, BaseToolset):
        part = _to_tool(part)
    _check_names(options, tuple(Options.__annotations__), "a tool")
    options = {option: value for option, value in options.items() if value is not None}
    services = Services(**{k: _service(k, options.pop(k)) for k in _SERVICES if k in options})
    if isinstance(part, BaseTool):
        check_tool(part, services)
        if not edits_requests(part):
            if (declaration := part._get_declaration()) is None:
                raise TypeError(f"{part.name} has no declaration: give it a _get_declaration")
            return AdkTool(part, to_spec(declaration), services, options)
        part = OneTool(part)
    if "name" in options:
        raise TypeError(
            "a toolset, or a tool that edits requests, names its own tools: "
            "use ADK's tool_name_prefix"
        )
    tool(lambda: None, name="toolset", **options)  # Refuses bad values now, not at each listing.
    return AdkToolset(part, services, options)


def _to_tool(part: object) -> BaseTool:
    if isinstance(part, BaseTool):
        return part
    if isinstance(part, BaseNode):
        from google.adk.tools._node_tool import NodeTool

        return NodeTool(part)
    if isinstance(part, Tool | Toolset):
        raise TypeError(f"{part!r} is trioagent's already: list it among the tools as it is")
    if inspect.isclass(part):
        raise TypeError(f"{part.__name__} is a class: pass {part.__name__}(...)")
    if not callable(part):
        raise TypeError(
            "from_adk takes one ADK model, tool, toolset, node or function, "
            f"not a {type(part).__name__}"
        )
    return FunctionTool(part)


def _check_names(options: dict[str, Any], known: Sequence[str], what: str) -> None:
    for option in options:
        if option not in known:
            raise TypeError(f"{what} has no option {option!r}: choose from {', '.join(known)}")


def _service(name: str, service: Any) -> Any:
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
