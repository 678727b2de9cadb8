"""This module applies an agent's `ModelSettings` to a request of ADK's. It does no I/O.

ADK's models take all of a request's config, and leave out what they do not support, at most with a
warning. So each setting is checked here against what that kind of model is known to send. A user's
own `BaseLlm` is given the whole config, and is trusted with it.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.models.interactions_utils import build_generation_config
from google.adk.models.llm_request import LlmRequest
from google.genai import types

from trioagent import ModelSettings

from .._private_api import claude_drops_sampling
from .._refusals import adk_classes
from ._errors import Explained
from ._kinds import is_litellm_on_anthropics_wire, uses_interactions
from ._tools import declarations_of, withdraw_tools

_FIELDS = {"temperature": "temperature", "top_p": "top_p", "max_tokens": "max_output_tokens"}
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_SAMPLING = "temperature", "top_p"
_EXTRAS = "extra_body", "extra_headers"
_READ_NO_HTTP_OPTIONS = {"OpenAILlm", "OpenAIResponsesLlm", "OCIGenAILlm"}
# These models cannot name a tool in `tool_choice`. They would ask for a call of any tool.
_NAME_NO_TOOL = {"LiteLlm", "OpenAILlm", "OpenAIResponsesLlm"}
_NO_SETTINGS = ModelSettings()


def apply_settings(settings: ModelSettings, config: types.GenerateContentConfig) -> None:
    """Write an agent's settings over those of `config`, whose tools are already declared."""
    for ours, theirs in _FIELDS.items():
        if (value := getattr(settings, ours)) is not None:
            setattr(config, theirs, value)
    if (choice := settings.tool_choice) is not None and config.tools:
        calling = types.FunctionCallingConfig(
            mode=types.FunctionCallingConfigMode(_MODES.get(choice, "ANY")),
            allowed_function_names=None if choice in _MODES else [choice],
        )
        tool_config = config.tool_config or types.ToolConfig()
        config.tool_config = tool_config.model_copy(update={"function_calling_config": calling})
    if settings.extra_headers or settings.extra_body:
        http = config.http_options or types.HttpOptions()
        headers = {**(http.headers or {}), **settings.extra_headers}
        body = {**(http.extra_body or {}), **copy.deepcopy(dict(settings.extra_body))}
        config.http_options = http.model_copy(
            update={"headers": headers or None, "extra_body": body or None}
        )


def honour_settings(settings: ModelSettings, llm: BaseLlm, request: LlmRequest) -> None:
    """See to it that `llm` obeys the settings that `request` has, or raise `Explained`."""
    if settings == _NO_SETTINGS:
        return
    wanted = {name for name in (*_FIELDS, *_EXTRAS) if getattr(settings, name) not in (None, {})}
    choice = settings.tool_choice if request.config.tools else None
    if choice not in (None, "auto"):
        wanted.add("tool_choice")
    for names, why in _left_out(llm, request.config, settings):
        if refused := [name for name in names if name in wanted]:
            raise Explained(f"cannot honour {' or '.join(refused)} in ModelSettings, because {why}")
    classes = adk_classes(llm)
    if choice and choice not in _MODES and _NAME_NO_TOOL.intersection(classes):
        declared = {str(each.name) for each in declarations_of(request)}
        if choice not in declared:
            raise Explained(f"is not offered the tool {choice!r}: correct tool_choice")
        withdraw_tools(request, declared - {choice})
    if "LiteLlm" in classes and (http := request.config.http_options) and settings.extra_body:
        # ADK would put the request's `extra_body` in the place of the model's own.
        body = {**(_arguments_of(llm).get("extra_body") or {}), **(http.extra_body or {})}
        request.config.http_options = http.model_copy(update={"extra_body": body})


def _left_out(
    llm: BaseLlm, config: types.GenerateContentConfig, settings: ModelSettings
) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield the settings that a model would not send with this config, and why and what to do."""
    classes, thinking = adk_classes(llm), config.thinking_config
    budget = (thinking and thinking.thinking_budget) or 0
    while_thinking = "ADK leaves that out while Claude thinks: remove it, or turn thinking off"
    if "AnthropicLlm" in classes:
        yield _EXTRAS, "ADK's Claude does not send that: use trioagent.anthropic.Claude"
        if budget or getattr(config, "effort", None):
            yield _SAMPLING, while_thinking
        if budget > 0 and settings.tool_choice != "none":
            yield ("tool_choice",), while_thinking
        if claude_drops_sampling(llm):
            yield _SAMPLING, "this version of Anthropic's API has no such field: remove it"
    elif "LiteLlm" in classes:
        if is_litellm_on_anthropics_wire(llm):
            why = "LiteLLM does not merge that into this provider's requests"
            yield ("extra_body",), f"{why}: give its fields to LiteLlm(...)"
        if "claude" in llm.model.lower() and _litellm_thinks(llm, thinking):
            if settings.temperature != 1:
                yield ("temperature",), while_thinking
            if (settings.top_p or 0) < 0.95:
                yield ("top_p",), while_thinking
    elif uses_interactions(llm):
        sent = build_generation_config(config)
        unsent = [name for name in (*_SAMPLING, "tool_choice") if name not in sent]
        why = "ADK does not send that to the Interactions API: remove it, or use_interactions_api"
        yield (*unsent, "extra_body"), why
    elif _READ_NO_HTTP_OPTIONS.intersection(classes) or _is_apigees_chat(llm):
        yield _EXTRAS, f"ADK's {classes[0]} does not send that: give it to the model itself"
        if "OCIGenAILlm" in classes:
            yield ("tool_choice",), "ADK's OCIGenAILlm does not send that: remove it"


def _litellm_thinks(llm: BaseLlm, thinking: types.ThinkingConfig | None) -> bool:
    arguments = _arguments_of(llm)
    if thinking is not None and thinking.thinking_budget != 0:
        return bool(
            thinking.thinking_budget or thinking.thinking_level or thinking.include_thoughts
        )
    is_on = (arguments.get("thinking") or {}).get("type") in ("enabled", "adaptive")
    return thinking is None and (is_on or arguments.get("reasoning_effort") not in (None, "none"))


def _arguments_of(llm: BaseLlm) -> Mapping[str, Any]:
    return getattr(llm, "_additional_args", None) or {}


def _is_apigees_chat(llm: BaseLlm) -> bool:
    return getattr(llm, "_api_type", None) == "chat_completions"
