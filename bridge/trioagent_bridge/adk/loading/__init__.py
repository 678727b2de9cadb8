"""These modules load an agent folder, as `adk run` does."""
