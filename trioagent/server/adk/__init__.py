"""These modules serve the routes of `adk api_server`, in ADK's JSON. They do not import ADK."""
