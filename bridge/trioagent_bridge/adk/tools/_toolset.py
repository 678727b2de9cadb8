"""This module makes one of our toolsets of an ADK toolset."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import attrs
import trio
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset

from trioagent import ModelRequest, RunContext, Tool, Toolset

from .._artifacts import OffersArtifacts
from .._declarations import to_spec
from .._refusals import Unsupported
from .._running import Closer, call_adk
from ..context._credentials import authorize_toolset
from ..context._invocation import Invocation
from ..context._services import Services
from ..context._session import SIGN_IN_TOOL_PREFIX
from ..generators._streaming import STOP_STREAMING, is_empty_stub
from ._request import RequestDraft
from ._sign_in import SignInTool
from ._tool import AdkTool, check_tool


def edits_requests(component: BaseTool | BaseToolset) -> bool:
    stock = (BaseTool.process_llm_request, BaseToolset.process_llm_request)
    return getattr(component.process_llm_request, "__func__", None) not in stock


class OneTool(BaseToolset):
    """A toolset around one tool that edits requests, which among ours only a toolset can do."""

    def __init__(self, tool: BaseTool) -> None:
        super().__init__()
        self.tool = tool

    async def get_tools(self, readonly_context: ReadonlyContext | None = None) -> list[BaseTool]:
        return [self.tool]


@attrs.frozen(eq=False, repr=False)
class _Listing:
    """The tools that a toolset gave one run, and the services with its credentials."""

    toolset: BaseToolset
    tools: Sequence[BaseTool]
    services: Services

    @property
    def components(self) -> list[BaseTool | BaseToolset]:
        return [self.toolset, *self.tools]


class _Listed(AdkTool):
    """A tool that keeps its listing alive, since the toolset holds listings only weakly."""

    listing: _Listing


class AdkToolset(Toolset, OffersArtifacts):
    """An ADK toolset as one of ours. `closes` says whether it closes the ADK toolset too."""

    closes = True

    def __init__(
        self, toolset: BaseToolset, services: Services, options: Mapping[str, Any]
    ) -> None:
        self._toolset = toolset
        self._name = toolset.tool.name if isinstance(toolset, OneTool) else type(toolset).__name__
        self._services = services
        self._options = options
        # This remembers what each run was last offered, for as long as the run holds those tools.
        self._listings = weakref.WeakValueDictionary[object, _Listing]()
        closes = self.closes and not isinstance(toolset, OneTool)
        self._closer = Closer(f"{self._name}.close", toolset.close) if closes else None

    async def __aenter__(self) -> Self:
        if self._closer is not None:
            await self._closer.__aenter__()
        return self

    async def aclose(self) -> None:
        """Close the ADK toolset. Under a cancel that still runs to its end, within the grace."""
        if self._closer is not None:
            await self._closer.aclose()

    async def get_tools(self, ctx: RunContext) -> Sequence[Tool]:
        """List the tools. A cancel ends a connection that is half made."""

        async def wrap() -> list[Tool]:
            listing = self._listings[_key(ctx)] = await self._list(ctx)
            # Outside a converted agent an empty `stop_streaming` is always left out, because the
            # agent may have a background tool that this toolset does not know of.
            alone = self._services.agent is None
            tools = [tool for tool in listing.tools if not (alone and is_empty_stub(tool))]
            return _without_stub([ours for tool in tools if (ours := self._wrap(tool, listing))])

        return await call_adk(f"{self._name}.get_tools", wrap, threads=self._services.threads)

    async def prepare(self, request: ModelRequest, ctx: RunContext) -> ModelRequest:
        """Let the toolset and its tools edit the request. A cancel leaves nothing of that."""
        known = self._listings.get(_key(ctx))
        if known is not None and not any(map(edits_requests, known.components)):
            return request

        async def edit() -> ModelRequest:
            listing = known or await self._list(ctx)
            invocation = Invocation(ctx, listing.services, self._name)
            draft = RequestDraft(request, listing.tools, self._name)
            for component in listing.components:
                await component.process_llm_request(
                    tool_context=invocation.context, llm_request=draft.llm_request
                )
            invocation.check_unchanged()
            return draft.edited()

        name = f"{self._name}.process_llm_request"
        return await call_adk(name, edit, threads=self._services.threads)

    async def _list(self, ctx: RunContext) -> _Listing:
        invocation = Invocation(ctx, self._services, self._name)
        credentials = await authorize_toolset(self._toolset, invocation)
        sign_in = SignInTool.of(self._toolset)
        if credentials is None:
            assert sign_in is not None
            return _Listing(OneTool(sign_in), [sign_in], self._services)
        tools = await self._toolset.get_tools_with_prefix(invocation.readonly)
        invocation.check_unchanged()
        # The user may have signed in elsewhere while the call was waiting.
        if sign_in is not None and sign_in.has_open_call(ctx):
            tools = [*tools, sign_in]
        return _Listing(self._toolset, tools, attrs.evolve(self._services, credentials=credentials))

    def _wrap(self, tool: BaseTool, listing: _Listing) -> Tool | None:
        services, options = listing.services, self._options
        if isinstance(tool, SignInTool):  # The app's callbacks and options are for its own tools.
            services, options = attrs.evolve(services, agent=None, plugins=PluginManager()), {}
        try:
            check_tool(tool, self._services)
            if (declaration := tool._get_declaration()) is None:
                return None
            ours = _Listed(tool, to_spec(declaration), services, options)
        except (TypeError, ValueError) as error:
            raise Unsupported(
                f"{self._name} offers {tool.name}, which has to be left out with tool_filter "
                f"or mended: {error}"
            ) from error
        ours.listing = listing
        return ours


class _Merged(Toolset):
    """One toolset made of a converted agent's toolsets and its own `stop_streaming`.

    They are listed together, because the app's `stop_streaming` is left out if any of their tools
    is a background tool. Such toolsets hold nothing open and edit no request, so only `get_tools`
    is passed on.
    """

    def __init__(self, fixed: Sequence[Tool], toolsets: Sequence[Toolset]) -> None:
        self._stubs = [tool for tool in fixed if tool.name == STOP_STREAMING]
        self._background = any(tool.background for tool in fixed)
        self._toolsets = toolsets

    async def get_tools(self, ctx: RunContext) -> Sequence[Tool]:
        tools = list(self._stubs)
        for toolset in self._toolsets:
            tools += [tool for tool in await toolset.get_tools(ctx) if isinstance(tool, Tool)]
        # Toolsets that have the same credential need only one sign-in.
        sign_ins = {t.name: t for t in tools if t.name.startswith(SIGN_IN_TOOL_PREFIX)}
        tools = [tool for tool in tools if sign_ins.get(tool.name, tool) is tool]
        return _without_stub(tools, background=self._background)

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


def yielding_to_stop_streaming(parts: Sequence[Tool | Toolset]) -> Iterator[Tool | Toolset]:
    """Yield a converted agent's tools, without its own `stop_streaming` if ours is on offer.

    Ours is on offer while the agent has a background tool. ADK still declares the app's own
    function to the model, but ours answers the calls.
    """
    fixed = [part for part in parts if isinstance(part, Tool)]
    if toolsets := [part for part in parts if isinstance(part, Toolset)]:
        yield from (tool for tool in fixed if tool.name != STOP_STREAMING)
        yield _Merged(fixed, toolsets)
    else:
        yield from _without_stub(fixed)


def _without_stub(tools: list[Tool], *, background: bool = False) -> list[Tool]:
    if background or any(tool.background for tool in tools):
        return [tool for tool in tools if tool.name != STOP_STREAMING]
    return tools


def _key(ctx: RunContext) -> object:
    return ctx.app, ctx.user, ctx.session_id, ctx.run_id, ctx.agent
