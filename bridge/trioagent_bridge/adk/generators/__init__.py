"""These modules find the async generators among ADK's tools that stream, and run them."""
