"""Generated programs for the race kit: drawing them, and making their agents."""
