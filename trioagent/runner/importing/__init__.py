"""Turning a conversation from elsewhere into finished runs. Start at `_runs.py`."""
