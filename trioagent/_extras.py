"""The check that an extra is installed, with an error that says how to install it."""

from importlib.util import find_spec

# The modules that each extra brings. A package is listed before its submodules, because looking for
# a submodule imports the package, and raises if that is missing.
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
