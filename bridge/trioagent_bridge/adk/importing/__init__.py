"""These modules copy the sessions of an ADK SQLite file into a store."""
