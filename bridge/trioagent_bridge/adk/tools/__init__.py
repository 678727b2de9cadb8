"""These modules make ADK's tools and toolsets into ours."""
