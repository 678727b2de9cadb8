"""These modules make ADK's own runners follow the reason of a stop."""
