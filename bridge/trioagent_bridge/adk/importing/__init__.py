"""These modules copy ADK's sessions into a store, from a file, a database or a service."""
