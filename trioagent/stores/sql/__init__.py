"""What the two SQL stores share: their tables, their statements and their threads."""
