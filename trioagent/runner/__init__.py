"""Owning a run: claiming it, storing it, stopping it, and nesting one in another."""
