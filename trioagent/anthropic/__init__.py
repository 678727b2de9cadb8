"""Claude, on Anthropic's Messages API."""

from .._extras import require_extra

require_extra("anthropic", __name__)

from ._model import Claude

__all__ = ["Claude"]
