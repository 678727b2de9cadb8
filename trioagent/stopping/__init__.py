"""Stop reasons and the scopes that carry them. Needs only Trio and attrs."""
