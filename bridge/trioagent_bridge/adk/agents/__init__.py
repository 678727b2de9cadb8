"""These modules convert an ADK agent tree into our agents, with its callbacks and plugins."""
