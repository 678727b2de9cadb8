"""Carrying out a live run: its steps, the requests to models, the attempts at calls, the writes.

Everything here works on one `LiveRun`, and decides what to do next from that run's stored history.
The engine does not end a run. It says what the ending is, and the supervisor in `runner` does the
rest.

Read `_live_run.py` first. Then follow a round: `_driver.py`, `_agent_loop.py`, `_asking.py`,
`_sending.py`, `_calls.py`, `_attempt.py` and `_journal.py`.
"""
