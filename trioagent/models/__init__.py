"""The model protocol and its implementations."""
