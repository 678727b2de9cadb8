"""Agno as it comes: with no database it stores nothing, and with one it stores a run at its end."""

from ._agno import open_agent, open_client

__all__ = ["open_agent", "open_client"]
