"""This module has the connection to PostgreSQL, and is the only one that imports psycopg.

Statements wait until an answer is needed and then travel together, so a write costs no round
trip of its own. They go through psycopg's `pq` layer, as its cursors wait for a silent server
without limit.
"""

import contextlib
import os
import re
import selectors
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq.abc import PGresult

from ._url import MALFORMED

# How to read a number, by the oid of its column's type. Every other column is text.
_NUMBERS: dict[int, Callable[[bytes], Any]] = {20: int, 21: int, 23: int, 701: float}
# The SQLSTATEs that are worth another attempt: trouble with the connection or the server's state,
# a conflict, a lock, and a demoted primary.
_TRANSIENT = ("08", "57", "25P03", "53300", "40", "55P03", "25006")
NO_CONNECTION = "08000"


class Fault(Exception):
    """What the server or libpq reported, with its SQLSTATE."""

    def __init__(self, message: str, code: str = NO_CONNECTION) -> None:
        super().__init__(" ".join(message.split()))
        self.code = code

    @property
    def is_transient(self) -> bool:
        return self.code.startswith(_TRANSIENT)


def parameters(url: str) -> dict[str, Any]:
    """Return libpq's parameters for a URL, over defaults that notice a vanished server."""
    given: dict[str, Any] | None = None
    with contextlib.suppress(psycopg.Error, UnicodeError):  # Their texts quote the URL.
        given = conninfo_to_dict(url)
    # What stands in the place of a port may be a password whose host was left out.
    if given is None or not re.fullmatch(r"[\d,]*", given.get("port", "")):
        raise ValueError(MALFORMED)
    defaults = {
        "fallback_application_name": "trioagent",
        "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", 5),
        "keepalives_idle": 10,
        "keepalives_interval": 5,
        "keepalives_count": 3,
    }
    return defaults | given | {"client_encoding": "UTF8"}


class Connection:
    """A blocking connection, for one thread. Whatever goes wrong with it is raised as `Fault`.

    `answer_timeout` is for how many seconds the server may say nothing when an answer is due.
    """

    def __init__(self, parameters: dict[str, Any], answer_timeout: float) -> None:
        # A host name with an empty or overlong label is a UnicodeError.
        with _as_fault(UnicodeError), contextlib.ExitStack() as stack:
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._connection = stack.enter_context(
                contextlib.closing(psycopg.connect(**parameters, autocommit=True))
            )
            self._pq = self._connection.pgconn
            self._socket = self._pq.socket
            self._selector.register(self._socket, selectors.EVENT_READ)
            stack.pop_all()
        self._escaping = pq.Escaping(self._pq)
        self._answer_timeout = answer_timeout
        self._unsent: list[bytes] = []

    def close(self) -> None:
        self._selector.close()
        self._connection.close()

    def execute(self, sql: str, values: Sequence[Any] = (), /) -> Self:
        """Queue a statement, in which each `?` stands for a value."""
        first, *rest = sql.encode().split(b"?")
        filled = (self._literal(value) + text for value, text in zip(values, rest, strict=True))
        self._unsent.append(first + b"".join(filled))
        return self

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        for values in rows:
            self.execute(sql, values)

    def fetchall(self) -> list[Any]:
        """Send what is queued, and return the rows of the last statement."""
        statements, self._unsent = self._unsent, []
        with _as_fault():
            self._pq.send_query(b";".join(statements))
            while self._pq.flush():
                self._wait(selectors.EVENT_READ | selectors.EVENT_WRITE)
            results = list(self._results())
        return _rows(results[-1])

    def roll_back(self) -> None:
        self._unsent.clear()
        self.execute("ROLLBACK").fetchall()

    def still_answers(self) -> bool:
        """Roll back after a fault, and return whether the server said so."""
        try:
            self.roll_back()
        except Fault:
            return False
        return True

    def notifications(self, until: socket.socket) -> Iterator[list[str]]:
        """Yield the payloads that come, until there is something to read on `until`."""
        self._selector.register(until, selectors.EVENT_READ)
        with _as_fault():
            while True:
                yield [
                    each.extra.decode(errors="replace") for each in iter(self._pq.notifies, None)
                ]
                if any(key.fileobj is until for key, _ in self._selector.select()):
                    return
                self._pq.consume_input()

    def _results(self) -> Iterator[PGresult]:
        fault = None
        while True:
            while self._pq.is_busy():
                self._wait(selectors.EVENT_READ)
            if (result := self._pq.get_result()) is None:
                break
            if result.status == pq.ExecStatus.FATAL_ERROR:
                fault = fault or _fault(result)
            yield result
        if fault is not None:
            raise fault

    def _wait(self, events: int) -> None:
        self._selector.modify(self._socket, events)
        if not self._selector.select(self._answer_timeout):
            raise Fault(f"the server said nothing for {self._answer_timeout:g} s")
        self._pq.consume_input()

    def _literal(self, value: str | int | None) -> bytes:
        if value is None:
            return b"NULL"
        if isinstance(value, int):
            return b"%d" % value
        if "\0" in value:  # libpq would cut the text short there.
            raise Fault("a text holds a NUL character", "22021")
        with _as_fault():
            return self._escaping.escape_literal(value.encode())


@contextlib.contextmanager
def _as_fault(*also: type[Exception]) -> Iterator[None]:
    faults: tuple[type[Exception], ...] = (psycopg.Error, OSError, *also)
    try:
        yield
    except faults as error:
        # The cause is dropped, because psycopg's error holds the connection's password.
        raise Fault(str(error)) from None


def _fault(result: PGresult) -> Fault:
    code = result.error_field(pq.DiagnosticField.SQLSTATE)
    message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
    return Fault(message.decode(errors="replace"), code.decode() if code else NO_CONNECTION)


def _rows(result: PGresult) -> list[Any]:
    readers = [_NUMBERS.get(result.ftype(column), bytes.decode) for column in range(result.nfields)]
    return [
        tuple(
            None if (value := result.get_value(row, column)) is None else read(value)
            for column, read in enumerate(readers)
        )
        for row in range(result.ntuples)
    ]
