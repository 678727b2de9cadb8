"""Generated programs with effects and waits, and what they must leave in the world outside."""
