"""This module reads the fields of a server's JSON, which may have null almost anywhere."""

from typing import Any


def field(container: dict[str, Any], key: str, kind: type[Any]) -> Any:
    """Return a value if it has the expected type, and else None."""
    value = container.get(key)
    return value if type(value) is kind else None


def objects(container: dict[str, Any], key: str) -> list[dict[str, Any]]:
    return [item for item in field(container, key, list) or () if isinstance(item, dict)]
