"""This module carries datagrams between the replicas of a PostgreSQL store.

A datagram travels by NOTIFY, on a channel that only its receiver knows. A replica behind a pooler
in transaction mode cannot listen, and says so in its address. A datagram for that one is put in a
table, without waiting for the disk, and the receiver polls for it and deletes it as it reads.

Datagrams have a thread and a connection of their own, so they never wait in front of a commit.
Those exist only while there is something to do. Their transactions are not serializable, so they
cannot make one of the store's fail either.
"""

import contextlib
import itertools
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable

import trio

from .._datagrams import SEND_TIMEOUT, OnDatagram, Transport, is_address
from ..sql._schema import DATAGRAMS
from ..sql._store import start_thread
from ._cache import as_arrays
from ._connection import LONGEST_PAYLOAD, Connection, Fault

logger = logging.getLogger("trioagent")

# A transaction with a NOTIFY keeps all others that have one from committing, so each is kept small.
_PARTS_AT_ONCE = 64
# The last character of an address says how its datagrams must travel.
_LISTENS, _POLLS = "n", "p"
# All of these are seconds. The poll interval is also the least time between two trips.
_POLL_INTERVAL = 0.015
# How long a follower that cannot listen goes on polling for replies after it has sent something.
_POLL_FOR = 3.0
# How long the thread and its connection outlast their last work.
_IDLE_FOR = 10.0
_PAUSE_AFTER_A_FAULT = 0.5
_CLOSE_TIMEOUT = 1.0
# A datagram that is still in the table after so long has no receiver.
_STALE_AFTER = 5
# One listener that has stopped reading keeps every later notice in the server's queue, and once
# that is full, the store's commits fail. So datagrams are dropped while it is fuller than this.
_MOST_OF_THE_QUEUE = 0.05

_NOTIFY = """
    SELECT pg_notify(channel, payload) FROM unnest(?, ?) AS parts(channel, payload)
    WHERE (SELECT pg_notification_queue_usage()) < ?"""
# A row's name has three words: the receiver's id, the server's time, and a unique number that keeps
# one sender's parts in order.
_PUT = """
    INSERT INTO trioagent.shared_state
    SELECT '', ?, receiver || ' ' || floor(date_part('epoch', now()))::bigint || ' ' || number, part
    FROM unnest(?, ?, ?) AS parts(receiver, number, part)"""
_DELETE = "DELETE FROM trioagent.shared_state WHERE app = '' AND user_id = ? AND "
_FETCH = _DELETE + "split_part(name, ' ', 1) = ? RETURNING split_part(name, ' ', 3), data"
_SWEEP = _DELETE + "split_part(name, ' ', 2)::bigint <= date_part('epoch', now()) - ?"


class PostgresTransport(Transport):
    """The datagrams of one replica. Only three of its methods run in the listening thread."""

    def __init__(
        self, name: str, connect: Callable[[], Connection], on_datagram: OnDatagram
    ) -> None:
        super().__init__(on_datagram)
        self._name, self._connect = name, connect
        self._receiver_id = secrets.token_hex(8)
        self.channel = _channel_of(self._receiver_id)
        self._token = trio.lowlevel.current_trio_token()
        # This is None until the listener has found out.
        self._can_listen: bool | None = None
        self._has_said_it_polls = False
        self._numbers = itertools.count()
        self._db: Connection | None = None
        self._ended: trio.Event | None = None
        # This guards the fields below, which say what the thread has to do. Times are monotonic.
        self._work = threading.Condition()
        self._outbox: list[tuple[str, list[str], trio.Event]] = []
        self._must_fetch = self._is_serving = self._is_closed = False
        self._poll_until = -math.inf
        self._sweep_at = math.inf
        self._last_put_at = -math.inf

    def address(self) -> str:
        with self._work:
            self._has_said_it_polls |= not self._can_listen
            return self._receiver_id + (_LISTENS if self._can_listen else _POLLS)

    async def send(self, to: str, text: str, *, wants_replies: bool = False) -> None:
        sent = trio.Event()
        if not is_address(to):
            return
        with self._work:
            self._outbox.append((to, self._split(text, LONGEST_PAYLOAD), sent))
            if wants_replies and not self._can_listen:
                self._poll_until = time.monotonic() + _POLL_FOR
            self._wake()
        with trio.move_on_after(SEND_TIMEOUT):
            await sent.wait()

    def poll(self) -> None:
        if self._can_listen is False:
            if self._ended is None:  # Replicas before this one may have died with datagrams unread.
                self.sweep()
            self._fetch_soon()

    def sweep(self) -> None:
        with self._work:
            self._sweep_at = -math.inf
            self._wake()

    def close(self) -> None:
        with self._work:
            self._is_closed = True
            self._work.notify()

    async def wait_closed(self) -> None:
        # The thread holds no claims, so one that is stuck can be left to end by its own timeouts.
        if self._ended is not None:
            with trio.move_on_after(_CLOSE_TIMEOUT):
                await self._ended.wait()

    def listening(self) -> None:
        """Take note, in the listening thread, that notices come from now on."""
        with self._work:
            self._can_listen = True

    def cannot_listen(self) -> None:
        """Take note, in the listening thread, that no notice will ever come."""
        self._can_listen = False

    def hear(self, payload: str) -> None:
        """Take a notice, in the listening thread. An empty one says to look in the table."""
        if payload:
            self._token.run_sync_soon(self._take, payload)
        else:
            self._token.run_sync_soon(self._fetch_soon)

    def _fetch_soon(self) -> None:
        with self._work:
            self._must_fetch = True
            self._wake()

    def _wake(self) -> None:
        if not (self._is_serving or self._is_closed):
            self._is_serving, self._ended = True, start_thread(self._name, self._serve)
        self._work.notify()

    # The rest runs in the thread.

    def _serve(self) -> None:
        while self._wait_for_work():
            with self._work:
                now, datagrams, self._outbox = time.monotonic(), self._outbox, []
                fetches, self._must_fetch = self._must_fetch or now < self._poll_until, False
                if sweeps := now >= self._sweep_at:
                    is_last = now > self._last_put_at + _STALE_AFTER
                    self._sweep_at = math.inf if is_last else now + _STALE_AFTER
            pause = _POLL_INTERVAL
            try:
                self._db = self._db or self._connect()
                self._send(self._db, [(to, part) for to, parts, _ in datagrams for part in parts])
                self._collect(self._db, fetches=fetches, sweeps=sweeps)
            except Fault as fault:
                # The store's own transactions report an outage, and datagrams may be lost.
                logger.debug("datagrams to other replicas were lost: %s", fault)
                self._disconnect()
                pause = _PAUSE_AFTER_A_FAULT
            for _, _, sent in datagrams:
                self._token.run_sync_soon(sent.set)
            with self._work:
                self._work.wait_for(lambda: self._is_closed, now + pause - time.monotonic())

    def _wait_for_work(self) -> bool:
        """Return True once there is work. If idle for long or closed, hang up and return False."""
        give_up_at = time.monotonic() + _IDLE_FOR
        with self._work:
            while not self._is_closed:
                now = time.monotonic()
                if self._outbox or self._must_fetch or not self._poll_until <= now < self._sweep_at:
                    return True
                if now >= give_up_at:
                    self._disconnect()
                    self._is_serving = False
                    return False
                self._work.wait(min(give_up_at, self._sweep_at) - now)
        self._leave()
        return False

    def _leave(self) -> None:
        """Delete what has come for this replica, and do a sweep that was asked for."""
        sweeps = self._sweep_at < math.inf
        with contextlib.suppress(Fault):
            if self._db is not None or sweeps:
                self._db = self._db or self._connect()
                self._collect(self._db, fetches=self._has_said_it_polls, sweeps=sweeps)
        self._disconnect()

    def _send(self, db: Connection, parts: list[tuple[str, str]]) -> None:
        for start in range(0, len(parts), _PARTS_AT_ONCE):
            some = parts[start : start + _PARTS_AT_ONCE]
            rows = [(to[:-1], self._number(), part) for to, part in some if to[-1] == _POLLS]
            # A replica that polls gets an empty notice, in case it has begun to listen since.
            notices = [(_channel_of(to[:-1]), part * (to[-1] != _POLLS)) for to, part in some]
            _begin(db)
            if rows:
                db.execute(_PUT, (DATAGRAMS, *as_arrays(rows)))
                with self._work:
                    self._last_put_at = time.monotonic()
                    self._sweep_at = min(self._sweep_at, self._last_put_at + _STALE_AFTER + 1)
            db.execute(_NOTIFY, (*as_arrays(notices), _MOST_OF_THE_QUEUE))
            db.execute("COMMIT").fetchall()

    def _collect(self, db: Connection, *, fetches: bool, sweeps: bool) -> None:
        if not (fetches or sweeps):
            return
        _begin(db)
        found = db.execute(_FETCH, (DATAGRAMS, self._receiver_id)) if fetches else None
        if sweeps:
            db.execute(_SWEEP, (DATAGRAMS, _STALE_AFTER))
        db.execute("COMMIT").fetchall()
        for _, part in sorted(found.fetchall()) if found else ():
            self._token.run_sync_soon(self._take, part)

    def _number(self) -> str:
        return f"{self._receiver_id}{next(self._numbers):016x}"

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            db.close()


def _channel_of(receiver_id: str) -> str:
    return f"trioagent_{receiver_id}"


def _begin(db: Connection) -> None:
    db.begin("READ COMMITTED")
    # The limits keep a replica that freezes here from holding up the others' datagrams.
    db.execute(
        "SELECT set_config('synchronous_commit', 'off', true),"
        " set_config('lock_timeout', '1s', true),"
        " set_config('idle_in_transaction_session_timeout', '2s', true)"
    )
