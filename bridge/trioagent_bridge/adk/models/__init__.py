"""These modules make any of ADK's models into one of ours."""
