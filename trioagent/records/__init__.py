"""Events, rows and the rules about them, as pure functions and tables.

Nothing here does I/O or awaits. Start with `_lifecycle.py`, which is the life of a run, and
`_calls.py`, which is the life of a call. `_history.py` folds stored events into what comes next.
"""
