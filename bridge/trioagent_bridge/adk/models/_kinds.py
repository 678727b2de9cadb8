"""This module tells what kind of model one of ADK's is, and who provides it. It does no I/O."""

import re

from google.adk.models.base_llm import BaseLlm

from .._refusals import adk_classes

_FAMILIES = {"Gemini": "gemini", "AnthropicLlm": "anthropic", "Claude": "anthropic"}
# These are OpenTelemetry's names for the providers. It has `gcp.gen_ai` for either of Google's two
# services, between which a `Gemini` chooses only when it makes its client.
_PROVIDERS_BY_CLASS = {
    "Gemini": "gcp.gen_ai",
    "Claude": "gcp.vertex_ai",
    "AnthropicLlm": "anthropic",
    "AzureOpenAIResponsesLlm": "azure.ai.openai",
    "OpenAIResponsesLlm": "openai",
    "OpenAILlm": "openai",
}
_PROVIDERS_BY_LITELLMS_NAME = {
    "azure": "azure.ai.openai",
    "azure_ai": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex_ai": "gcp.vertex_ai",
    "watsonx": "ibm.watsonx.ai",
    "xai": "x_ai",
}


def origin_of(llm: BaseLlm) -> str:
    """Name the kind of model that can read the signatures of this one."""
    return f"adk {_FAMILIES.get(adk_classes(llm)[0], llm.model)}"


def provider_of(llm: BaseLlm) -> str:
    """Name the provider for a span. That of a `FallbackModel` is its first model's."""
    classes = adk_classes(llm)
    if "LiteLlm" in classes and "/" in llm.model:
        prefix = llm.model.partition("/")[0]
        return _PROVIDERS_BY_LITELLMS_NAME.get(prefix, prefix)
    if classes[0] == "FallbackModel" and isinstance(first := vars(llm)["models"][0], BaseLlm):
        return provider_of(first)
    return next(filter(None, map(_PROVIDERS_BY_CLASS.get, classes)), type(llm).__name__)


def is_litellm_on_anthropics_wire(llm: BaseLlm) -> bool:
    """Return whether LiteLLM converts its requests for Anthropic's API, or for Bedrock's."""
    route = r"anthropic/|bedrock/(?!openai/|agentcore/)|(vertex_ai/)?claude"
    return "LiteLlm" in adk_classes(llm) and re.match(route, llm.model) is not None


def takes_no_audio(llm: BaseLlm) -> bool:
    return "AnthropicLlm" in adk_classes(llm) or is_litellm_on_anthropics_wire(llm)


def uses_interactions(llm: BaseLlm) -> bool:
    return bool(getattr(llm, "use_interactions_api", False))


def checks_signatures(llm: BaseLlm, name: str) -> bool:
    """Return whether the model of this name refuses calls without a signature, as Gemini 3 does."""
    is_a_later_gemini = re.search(r"gemini-(?![12]\b)", name, re.IGNORECASE) is not None
    sends_signatures = not {"Gemini", "LiteLlm"}.isdisjoint(adk_classes(llm))
    return is_a_later_gemini and sends_signatures and not uses_interactions(llm)
