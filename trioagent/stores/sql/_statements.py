"""This module names the statements of which an owner's ordinary write is made.

The PostgreSQL store knows what these mean, so it can answer them from its cache and send many as
one. A change to one of them needs the same change in `postgres/_rehearsal.py` and
`postgres/_script.py`. Any other statement needs nothing there.
"""

SELECT_RUN = "SELECT data FROM runs WHERE id = ?"
UPDATE_RUN = "UPDATE runs SET data = ? WHERE id = ?"
PUT_RUN = """
    INSERT INTO runs (id, app, user_id, session_id, parent_id, parent_call_id, status, reason, data)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
    SET status = excluded.status, reason = excluded.reason, data = excluded.data"""

ADD_EVENT = "INSERT INTO events (run_id, seq, data) VALUES (?, ?, ?)"

SELECT_CALLS = (
    "SELECT call_id, tool, status, attempts, phase, author, branch FROM calls"
    " WHERE run_id = ? ORDER BY position"
)
PUT_CALL = """
    INSERT INTO calls (run_id, call_id, tool, status, attempts, phase, author, branch)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (run_id, call_id) DO UPDATE
    SET status = excluded.status, attempts = excluded.attempts, phase = excluded.phase"""

# With `user_id IN ('', ?)`, SQLite would build a temporary table each time, at twice the cost.
SELECT_SHARED = """
    SELECT name, data FROM shared_state WHERE app = ? AND user_id = ''
    UNION ALL SELECT name, data FROM shared_state WHERE app = ? AND user_id = ?"""
PUT_SHARED = """
    INSERT INTO shared_state (app, user_id, name, data) VALUES (?, ?, ?, ?)
    ON CONFLICT (app, user_id, name) DO UPDATE SET data = excluded.data"""
# `_schema.py` says why effects are in this table.
PUT_EFFECT = """
    INSERT INTO shared_state (app, user_id, name, data) VALUES ('', ?, ?, ?)
    ON CONFLICT (app, user_id, name) DO UPDATE SET data = excluded.data"""
DELETE_SHARED = "DELETE FROM shared_state WHERE app = ? AND user_id = ? AND name = ?"
