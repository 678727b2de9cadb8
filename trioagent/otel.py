"""OpenTelemetry spans for runs, steps, model requests and tool calls."""

import importlib.util

if not (
    importlib.util.find_spec("opentelemetry") and importlib.util.find_spec("opentelemetry.trace")
):
    raise ModuleNotFoundError(
        "trioagent.otel needs the otel extra: pip install 'trioagent[otel]'", name="opentelemetry"
    )

from .agents._otel import Tracing

__all__ = ["Tracing"]
