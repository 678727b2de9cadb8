"""This module makes and closes the HTTP clients behind ADK's models.

ADK makes them late, never closes them, and has no public way to reach them. So this code reads
private attributes, and passes over any that it does not find.
"""

import asyncio
import contextlib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from google.adk.models.base_llm import BaseLlm
from google.adk.models.registry import LLMRegistry

from .._refusals import adk_classes

# These modules are imported in advance, because the libraries would otherwise block the loop to
# import them during their first request.
_LATE_IMPORTS = {
    "LiteLlm": ("litellm", "openai.resources"),
    "AnthropicLlm": ("anthropic.resources",),
}


class ReadyModel(NamedTuple):
    """A model to ask, the statuses on which the next one is asked, and the clients to close."""

    llm: BaseLlm
    falls_back_on: frozenset[int]
    clients: tuple[str, ...]


def make_ready(llm: BaseLlm, falls_back_on: frozenset[int] = frozenset()) -> list[ReadyModel]:
    """Return the models to try in turn, for one loop. It can block for many seconds."""
    classes = adk_classes(llm)
    if classes[0] == "FallbackModel":
        # The chain is taken apart because each of its models needs a request with only its own
        # signatures.
        chain: Any = llm
        models = [LLMRegistry.new_llm(m) if isinstance(m, str) else m for m in chain.models]
        statuses = falls_back_on | chain.retriable_status_codes
        return [ready for model in models for ready in make_ready(model, statuses)]

    if "LiteLlm" in classes:
        # ADK sets this too before it imports LiteLLM, which would otherwise load any `.env` that it
        # finds.
        os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    for name in classes:
        for module in _LATE_IMPORTS.get(name, ()):
            importlib.import_module(module)

    if clients := _cached_clients(llm):
        # A copy has clients of its own, which can be closed while the original is in use.
        llm = llm.model_copy()
        for name in clients:
            vars(llm).pop(name, None)
            vars(llm).pop(f"_per_loop_{name}", None)
        if "api_client" in clients:
            # Finding credentials blocks. A missing key is reported if the client is ever needed.
            with contextlib.suppress(ValueError):
                vars(llm)["api_client"] = inspect.getattr_static(llm, "api_client").func(llm)
    return [ReadyModel(llm, falls_back_on, clients)]


async def close_clients(models: Iterable[ReadyModel]) -> None:
    async with contextlib.AsyncExitStack() as stack:
        for llm, _, names in models:
            for client in filter(None, map(vars(llm).get, names)):
                stack.push_async_callback(_close, client)
                stack.push_async_callback(_close, getattr(client, "aio", None))
            if "LiteLlm" in adk_classes(llm):
                stack.push_async_callback(_close_litellms_idle_connections)


def _cached_clients(llm: BaseLlm) -> tuple[str, ...]:
    """Name the properties in which ADK keeps clients that it made itself."""
    if getattr(llm, "client", None) is not None:
        return ()
    return tuple(
        name
        for name in dir(type(llm))
        if name.endswith("_client")
        and isinstance(found := inspect.getattr_static(type(llm), name), functools.cached_property)
        and found.func.__module__.startswith("google.adk.")
    )


async def _close(client: object) -> None:
    close = getattr(client, "aclose", None) or getattr(client, "close", None)
    if close and inspect.isawaitable(closing := close()):
        await closing


async def _close_litellms_idle_connections() -> None:
    """Close the idle connections of LiteLLM's clients on this loop.

    All users of LiteLLM on a loop share those clients, so the clients stay open and can reconnect.
    """
    loop, litellm = asyncio.get_running_loop(), vars(sys.modules["litellm"])
    cache = _dig(litellm.get("in_memory_llm_clients_cache"), "cache_dict") or {}
    for key, client in [*cache.items(), ("", litellm.get("module_level_aclient"))]:
        transport = _dig(client, "_client", "_transport") or _dig(client, "client", "_transport")
        # A connector means aiohttp, which is LiteLLM's default transport.
        if connector := _dig(transport, "client", "connector"):
            ours, idle = _dig(connector, "_loop") is loop, not _dig(connector, "_acquired")
        else:
            pool = _dig(transport, "_pool", "connections") or ()
            ours = bool(pool) and key.endswith(f"-{id(loop)}")
            idle = ours and all(connection.is_idle() for connection in pool)
        if ours and idle:
            await _close(transport)


def _dig(value: Any, *names: str) -> Any:
    for name in names:
        value = getattr(value, name, None)
    return value
