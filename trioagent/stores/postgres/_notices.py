"""This module tells other replicas of a commit by NOTIFY, and listens for theirs.

A notice only saves time. It can be lost, so replicas also poll. Behind a pooler in transaction mode
they only poll, because a LISTEN would stay with a connection that then serves someone else.
"""

import contextlib
import json
import selectors
import socket
from collections.abc import Callable, Sequence

from ...records._rows import RunRow
from .._store import CommitNotice, holder_of
from ._backoff import Backoff
from ._connection import LONGEST_PAYLOAD, Connection, Fault, Frequent
from ._datagrams import PostgresTransport

_CHANNEL = "trioagent"
_PROBES = 8
_ANYTHING = CommitNotice(None, stop=True)


def announce(db: Connection, holder: str, rows: Sequence[RunRow]) -> None:
    """Queue notices of these rows. PostgreSQL sends them if and when the transaction commits."""
    if rows:
        sql = f"SELECT pg_notify('{_CHANNEL}', payload) FROM unnest(?) payload"
        db.execute(Frequent(sql), (_payloads(holder, rows),))


def listen(
    connect: Callable[[], Connection],
    holder: str,
    tell: Callable[[CommitNotice], None],
    transport: PostgresTransport,
    until: socket.socket,
) -> None:
    """Pass on what others commit and send, until there is something to read on `until`."""
    backoff = Backoff()
    with selectors.DefaultSelector() as pause:
        pause.register(until, selectors.EVENT_READ)
        while True:
            with contextlib.suppress(Fault), contextlib.closing(connect()) as db:
                if not _has_own_session(db, connect):
                    transport.cannot_listen()
                    return
                db.execute(f"LISTEN {transport.channel}")
                db.execute(f"LISTEN {_CHANNEL}").fetchall()
                transport.listening()
                backoff.reset()
                tell(_ANYTHING)  # Notices may have been missed while nobody listened.
                for channel, payload in db.notifications(until):
                    if channel == transport.channel:
                        transport.hear(payload)
                    elif notice := _read(payload, holder):
                        tell(notice)
            if pause.select(backoff.next_delay()):
                return


def _has_own_session(db: Connection, connect: Callable[[], Connection]) -> bool:
    """Return whether one process of the server serves this connection, and serves no other."""

    def process_of(connection: Connection) -> int:
        [(pid,)] = connection.execute("SELECT pg_backend_pid()").fetchall()
        return int(pid)

    ours = process_of(db)
    if db.is_direct:
        return True
    # There is a pooler. In transaction mode it either takes its processes in turn, and so gives us
    # another the second time, or takes the last that was used, and so lends ours to `other`.
    with contextlib.closing(connect()) as other:
        return all(
            process_of(db) == process_of(db) == ours != process_of(other) for _ in range(_PROBES)
        )


def _payloads(holder: str, rows: Sequence[RunRow]) -> list[str]:
    to_stop = {holder_of(row.owner) for row in rows if row.owner and (row.reason or row.answers)}
    payload = json.dumps([holder, list({row.id for row in rows}), list(to_stop)])
    if len(payload) <= LONGEST_PAYLOAD:
        return [payload]
    if half := len(rows) // 2:
        return _payloads(holder, rows[:half]) + _payloads(holder, rows[half:])
    return [""]  # One id is too long by itself. An unreadable payload stands for any change.


def _read(payload: str, holder: str) -> CommitNotice | None:
    try:
        writer, run_ids, to_stop = json.loads(payload)
        return (
            None if writer == holder else CommitNotice(list(map(str, run_ids)), holder in to_stop)
        )
    except (ValueError, TypeError):
        return _ANYTHING
