"""This module defines the tables that both SQL stores have.

They are the stored format, so a change to them needs a new `FORMAT_VERSION` and a migration.

A new version would lock the workers of an older release out of the store during a deploy, and would
need a database role that may alter tables. So three things make do with the tables that there are.

- `runs.reason` holds the run's mark (`records/_marks.py`), of which a reason's name is one kind.
- An effect is a row of `shared_state`, which is a plain table of keys and values. Its `app` is
  empty, as no app's name can be. Its `user_id` is the id of its run, and its `name` is its key.
- A datagram on its way to a replica behind a pooler is such a row too (`postgres/_datagrams.py`).
  Its `user_id` is `DATAGRAMS`, which cannot be a run's, because `escape` never gives that text.
"""

FORMAT_VERSION = 1
DATAGRAMS = "\\ datagrams"


def schema(counter: str) -> tuple[str, ...]:
    """Return the statements that make the tables. `counter` is the type that numbers new rows."""
    # `data` holds the whole row or event. The other columns are there to find it by.
    return (
        f"""CREATE TABLE runs (
            position {counter} PRIMARY KEY, id TEXT NOT NULL UNIQUE,
            app TEXT NOT NULL, user_id TEXT NOT NULL, session_id TEXT NOT NULL, parent_id TEXT,
            parent_call_id TEXT, status TEXT NOT NULL, reason TEXT, data TEXT NOT NULL)""",
        "CREATE INDEX runs_by_parent ON runs (parent_id, position) WHERE parent_id IS NOT NULL",
        "CREATE INDEX runs_by_session ON runs (session_id, user_id, position)",
        # The status is an expression, so that a query can name this index and not the next.
        """CREATE INDEX runs_by_reason ON runs (reason, (status || ''), position)
            WHERE reason IS NOT NULL""",
        "CREATE INDEX runs_by_status ON runs (status, position)",
        "CREATE INDEX runs_by_user ON runs (user_id, position)",
        "CREATE INDEX runs_by_app ON runs (app, position)",
        """CREATE TABLE events (
            run_id TEXT NOT NULL, seq INTEGER NOT NULL, data TEXT NOT NULL,
            PRIMARY KEY (run_id, seq))""",
        f"""CREATE TABLE calls (
            position {counter} PRIMARY KEY, run_id TEXT NOT NULL, call_id TEXT NOT NULL,
            tool TEXT NOT NULL, status TEXT NOT NULL, attempts INTEGER NOT NULL,
            phase TEXT NOT NULL, author TEXT NOT NULL, branch TEXT NOT NULL,
            UNIQUE (run_id, call_id))""",
        """CREATE TABLE shared_state (
            app TEXT NOT NULL, user_id TEXT NOT NULL, name TEXT NOT NULL, data TEXT NOT NULL,
            PRIMARY KEY (app, user_id, name))""",
    )
