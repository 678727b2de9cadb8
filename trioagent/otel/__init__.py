"""OpenTelemetry spans and metrics for runs, steps, model requests, calls, effects and waits."""

from .._extras import require_extra

require_extra("otel", __name__)

from ._tracing import Tracing

__all__ = ["Tracing"]
