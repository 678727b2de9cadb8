"""The line that names a missing extra."""

from importlib.util import find_spec

# A package comes before its submodules, as looking for one of those imports it.
_MODULES = {
    "adk": ("google", "google.adk"),
    "anthropic": ("anthropic",),
    "mcp": ("mcp", "mcp_types"),  # Versions of mcp before 2 come without the second.
    "openai": ("openai",),
    "otel": ("opentelemetry", "opentelemetry.trace"),
    "postgres": ("psycopg",),
    "server": ("starlette", "hypercorn"),
    "temporal": ("temporalio",),
    "testing": ("hypothesis",),
}


class MissingExtra(ModuleNotFoundError):
    """The packages of an extra are not installed."""


def require_extra(extra: str, needed_by: str) -> None:
    for module in _MODULES[extra]:
        if find_spec(module) is None:
            raise MissingExtra(
                f"{needed_by} needs the {extra} extra: pip install 'trioagent[{extra}]'",
                name=module,
            )
