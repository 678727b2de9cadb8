"""A model on OpenAI's Responses API, by way of the `openai` SDK."""

from .._extras import require_extra

require_extra("openai", __name__)

from ._model import OpenAIResponses

__all__ = ["OpenAIResponses"]
