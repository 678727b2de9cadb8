"""This module begins transactions, each of which reads the server's clock and the store's format.

Every setting is made for one transaction only. Through a pooler, one that was made for the session
would reach the pooler's other clients, and be missing from our own next transaction.
"""

import math
import time

import attrs

from .._disruptions import Disruptions
from ._connection import Answer, Connection, Frequent
from ._schema import check_format

# How long a writer waits for a locked row. This ends a deadlock sooner than PostgreSQL would.
_ROW_LOCK_TIMEOUT_MS = 250

_FIRST_SELECT = """
    SELECT version, date_part('epoch', clock_timestamp()), {holders},
        set_config('search_path', 'trioagent', true), set_config('jit', 'off', true),
        -- A scan of a whole table, however small, conflicts with every write to it.
        set_config('enable_seqscan', 'off', true){more}
    FROM trioagent.store_format"""
_FIRST_OF_READ = _FIRST_SELECT.format(
    holders="""(SELECT string_agg(id, ' ') FROM trioagent.holders
        WHERE seen_at > now() - interval '1 hour')""",
    more="",
)
_FIRST_OF_WRITE = _FIRST_SELECT.format(
    holders="NULL",  # To read them would conflict with every other commit.
    more=""",
        set_config('lock_timeout', ?, true),
        -- The server ends the transaction of a replica that is frozen or cut off.
        set_config('idle_in_transaction_session_timeout', ?, true),
        -- That timeout does not run while the server waits to send the rest of a long answer,
        set_config('tcp_user_timeout', ?, true),
        -- nor while it waits for the rest of a trip's statements.
        set_config('tcp_keepalives_idle', '1', true),
        set_config('tcp_keepalives_interval', '1', true),
        CASE current_setting('synchronous_commit')
            WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END""",
)


@attrs.define
class Begun:
    """A transaction whose first statements are queued. Its methods send them if they must."""

    _url: str
    _clock: "ServerClock"
    first: Answer
    _asked_at: float = attrs.Factory(time.monotonic)
    _now: float | None = None
    _holders: frozenset[str] = frozenset()

    def now(self) -> float:
        """Return the server's time at the beginning, or raise if the store has another format."""
        if self._now is None:
            rows = self.first.fetchall()
            check_format(self._url, [version for version, *_ in rows])
            [(_, now, holders, *_)] = rows
            self._now, self._holders = float(now), frozenset((holders or "").split())
            self._clock.correct(self._now, self._asked_at)
        return self._now

    def recent_holders(self) -> frozenset[str]:
        """Return the holders that have written lately and have not left. Only a read has them."""
        self.now()
        return self._holders


class ServerClock:
    """The server's clock, as far as it can be told between two readings. Any thread may ask."""

    def __init__(self, disruptions: Disruptions) -> None:
        self._disruptions = disruptions
        # How far the server's clock is ahead of the monotonic one, at the least. A store's first
        # transaction is a read, so this is known before any write needs it.
        self._offset = -math.inf

    def estimate(self) -> float:
        return time.monotonic() + self._offset

    def correct(self, now: float, asked_at: float) -> None:
        """Take in a reading of the server's clock. The estimate stays if the reading allows it."""
        self._disruptions.clock_read(now, asked_at)
        least, most = now - time.monotonic(), now - asked_at
        if not least <= self._offset <= most:
            self._offset = least


def begin_read(db: Connection, url: str, clock: ServerClock) -> Begun:
    db.begin("REPEATABLE READ READ ONLY")
    return Begun(url, clock, db.execute(Frequent(_FIRST_OF_READ)))


def begin_write(
    db: Connection, url: str, clock: ServerClock, *, idle_timeout: float, alone: bool
) -> Begun:
    """Begin a serialisable transaction, or with `alone` one that keeps all other writers out."""
    idle_ms = round(idle_timeout * 1000)
    wait_ms = idle_ms * 3 // 2
    db.begin("READ COMMITTED" if alone else "SERIALIZABLE", idle_timeout)
    db.execute(f"SET LOCAL lock_timeout = {wait_ms}")
    # LOCK TABLE waits before the snapshot is taken. The SELECT of an advisory lock would not.
    db.execute(f"LOCK TABLE trioagent.store_format IN {'EXCLUSIVE' if alone else 'ROW SHARE'} MODE")
    timeouts = wait_ms if alone else _ROW_LOCK_TIMEOUT_MS, idle_ms, idle_ms
    return Begun(url, clock, db.execute(Frequent(_FIRST_OF_WRITE), tuple(map(str, timeouts))))
