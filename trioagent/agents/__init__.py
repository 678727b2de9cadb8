"""Agents and the model-and-tools loop."""
