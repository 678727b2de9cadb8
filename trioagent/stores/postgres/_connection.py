"""This module has the connection to PostgreSQL, and is the only one that imports psycopg.

Statements wait until an answer is needed, and then travel together in one round trip. They go
through psycopg's `pq` layer, because psycopg's cursors would wait for a silent server for ever.
Values are always bound as parameters. Behind a pooler no statement is prepared under a name,
because the pooler's other clients would inherit it.
"""

import contextlib
import functools
import itertools
import os
import re
import selectors
import socket
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq.abc import PGresult

from ._url import MALFORMED

# The oids of types.
_UNKNOWN, _BIGINT, _TEXT, _FLOAT, _TEXT_ARRAY = 0, 20, 25, 701, 1009
# How to read a number, by the oid of its column's type. Every other column is text.
_NUMBERS: dict[int, Callable[[bytes], Any]] = {_BIGINT: int, 21: int, 23: int, _FLOAT: float}
_INT32 = struct.Struct("!i").pack
_NULL = _INT32(-1)
# It is left to the server to refuse a text that is not valid.
_ANY_TEXT = "utf-8", "surrogatepass"

# The SQLSTATEs of a transaction that has conflicted with another, or for which the server has run
# out of the locks by which it detects conflicts.
CONFLICTS = ("40", "53200")
LOCKED = "55P03"
DUPLICATE = "23505"
# What a standby or a demoted primary says to a write.
READ_ONLY = ("25006", "0A000")
# Trouble with the connection or the server's state.
UNREACHABLE = ("08", "57", "25P03", "53300")
NO_CONNECTION = "08000"

# Timeouts grow with the size of what is on its way, as if the link carried 1 Mbit/s.
SLOWEST_BYTES_PER_SECOND = 125_000
# The most bytes that a NOTIFY can carry.
LONGEST_PAYLOAD = 7999
# Up to this many bytes are handed to the kernel in one piece.
_ONE_PIECE = 32_000


class Fault(Exception):
    """What the server or libpq reported, with its SQLSTATE."""

    def __init__(self, message: str, code: str = NO_CONNECTION) -> None:
        super().__init__(" ".join(message.split()))
        self.code = code

    @property
    def is_transient(self) -> bool:
        return self.code.startswith((*UNREACHABLE, *CONFLICTS, LOCKED, *READ_ONLY))


def parameters(url: str) -> dict[str, Any]:
    """Return libpq's parameters for a URL, over defaults that notice a vanished server."""
    given: dict[str, Any] | None = None
    with contextlib.suppress(psycopg.Error, UnicodeError):  # Their messages quote the URL.
        given = conninfo_to_dict(url)
    # If the host was left out, the password is parsed as the port, and errors would quote it.
    if given is None or not re.fullmatch(r"[\d,]*", given.get("port", "")):
        raise ValueError(MALFORMED)
    defaults = {
        "fallback_application_name": "trioagent",
        "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", 5),
        "keepalives_idle": 10,
        "keepalives_interval": 5,
        "keepalives_count": 3,
    }
    # libpq would take the first of several hosts that answers, even if that is a standby.
    hosts = [
        given.get(name) or os.environ.get(f"PG{name.upper()}") for name in ("host", "hostaddr")
    ]
    if any("," in str(each) for each in hosts):
        defaults["target_session_attrs"] = os.environ.get("PGTARGETSESSIONATTRS", "read-write")
    return defaults | given | {"client_encoding": "UTF8"}


@attrs.define(eq=False)
class Answer:
    """The answer to a statement. `rows` is None until it has come, and if the statement failed."""

    _send: Callable[[], None]
    rows: list[Any] | None = None

    def fetchall(self) -> list[Any]:
        if self.rows is None:
            self._send()
        assert self.rows is not None
        return self.rows


class Frequent(str):
    """A statement that most trips make. Unless there is a pooler, the server prepares it once."""

    __slots__ = ()


class _Statement(NamedTuple):
    sql: str
    values: Sequence[Any]
    answer: Answer
    # For how many seconds its transaction may wait for us, if that is limited.
    idle_timeout: float | None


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
            self._pq.enter_pipeline_mode()
            self._socket = self._pq.socket
            self._selector.register(self._socket, selectors.EVENT_READ)
            stack.pop_all()
        # Whether the last trip was cut short, so that nobody knows how far the server got.
        self.is_broken = False
        self._answer_timeout = answer_timeout
        self._idle_timeout: float | None = None
        self._unsent: list[_Statement] = []
        # The name of each prepared statement by its text and types, and the answer to preparing it.
        self._prepared: dict[tuple[object, ...], tuple[bytes, Answer]] = {}
        self._numbers = itertools.count(1)
        self._announced_pid = self._pq.backend_pid
        self._pid = self.execute("SELECT pg_backend_pid()")

    @property
    def is_direct(self) -> bool:
        """Whether a trip has shown that there is no pooler. A pooler makes up a process id."""
        return self._pid.rows == [(self._announced_pid,)]

    def close(self) -> None:
        self._selector.close()
        self._connection.close()

    def begin(self, mode: str, idle_timeout: float | None = None) -> None:
        """Queue a BEGIN. A transaction that sets itself an idle timeout has to name it here."""
        self._idle_timeout = idle_timeout
        self.execute(f"BEGIN ISOLATION LEVEL {mode}")

    def execute(self, sql: str, values: Sequence[Any] = (), /) -> Answer:
        """Queue a statement. Each `?` stands for a value, and a list for an array of texts."""
        answer = Answer(self.send)
        self._unsent.append(_Statement(sql, values, answer, self._idle_timeout))
        return answer

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        for values in rows:
            self.execute(sql, values)

    def send(self) -> None:
        """Send what is queued, fill in the answers up to the first fault, and raise that."""
        if not self._unsent:
            return
        self.is_broken = True
        with _as_fault():
            expected, size = self._write()
            timeout = self._answer_timeout + size / SLOWEST_BYTES_PER_SECOND
            while self._pq.flush():
                self._wait(selectors.EVENT_READ | selectors.EVENT_WRITE, timeout)
        fault, is_farewell = None, False
        try:
            for answer, result in self._results(expected, timeout):
                if fault is None and result.status == pq.ExecStatus.FATAL_ERROR:
                    fault = _fault(result)
                    severity = result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED)
                    is_farewell = severity != b"ERROR"
                elif fault is None and answer is not None:
                    answer.rows = _rows(result)
            self.is_broken = False
        except Fault as cut:
            # If the server said why it hung up, that is raised. A statement's own fault is dropped,
            # because it may be a mere conflict, and the caller must learn that the link is cut.
            fault = fault if is_farewell else cut
        if fault is not None:
            raise fault

    def roll_back(self) -> None:
        """Drop what is queued, and let the next trip begin by ending any open transaction."""
        self._unsent.clear()
        if self._pq.transaction_status != pq.TransactionStatus.IDLE:
            self.execute("ROLLBACK")

    def check(self) -> None:
        """Raise `Fault` if the server is known to have hung up. This makes no trip."""
        with _as_fault():
            self._pq.consume_input()  # Its farewell comes first, and then the end of the stream.
            self._pq.consume_input()

    def notifications(self, until: socket.socket) -> Iterator[tuple[str, str]]:
        """Yield the channel and payload of each notice, until `until` has something to read."""
        self._selector.register(until, selectors.EVENT_READ)
        with _as_fault():
            while True:
                for each in iter(self._pq.notifies, None):
                    yield each.relname.decode(), each.extra.decode(errors="replace")
                if any(key.fileobj is until for key, _ in self._selector.select()):
                    return
                self._pq.consume_input()

    def _write(self) -> tuple[list[list[Answer | None]], int]:
        """Hand the statements to libpq. Return the answers of each piece, and the size of all."""
        statements, self._unsent = self._unsent, []
        pieces: list[list[Answer | None]] = [[]]
        total = in_piece = 0
        # The server skips all that follows a fault, so some may not have been prepared after all.
        self._prepared = {k: each for k, each in self._prepared.items() if each[1].rows is not None}
        for sql, values, answer, idle_timeout in statements:
            text, bound = _numbered(sql), list(map(_bind, values))
            types, data = [oid for oid, _ in bound], [each for _, each in bound]
            formats = [pq.Format.BINARY] * len(data)
            size = len(text) + sum(len(each) for each in data if each)
            total, in_piece = total + size, in_piece + size
            # A read is never split. It may follow a commit, and if that failed, the server would
            # skip its BEGIN and run its next piece outside any transaction.
            if in_piece <= _ONE_PIECE or not values or idle_timeout is None:
                if isinstance(sql, Frequent) and self.is_direct:
                    name = self._name_of(text, types, pieces[-1])
                    self._pq.send_query_prepared(name, data, formats)
                else:
                    self._pq.send_query_params(text, data, types, formats)
                pieces[-1].append(answer)
                continue
            # We could freeze with half of this sent, while the transaction holds locks. The server
            # times a client only from the end of a piece until the next message has wholly come,
            # so the values get a piece to themselves, and the time that their size calls for.
            limit = round((idle_timeout + size / SLOWEST_BYTES_PER_SECOND) * 1000)
            allow = b"SET LOCAL idle_in_transaction_session_timeout = %d" % limit
            self._pq.send_query_params(allow, None)
            self._pq.send_prepare(b"", text, types)
            self._pq.pipeline_sync()
            self._pq.send_query_prepared(b"", data, formats)
            self._pq.pipeline_sync()
            pieces[-1] += None, None
            pieces += [answer], []
            in_piece = 0
        self._pq.pipeline_sync()
        return pieces, total

    def _name_of(self, text: bytes, types: list[int], piece: list[Answer | None]) -> bytes:
        """Return the name of a prepared statement. If it has none yet, prepare it in this piece."""
        if (key := (text, *types)) not in self._prepared:
            # Its first words tell it from the others in the server's log.
            name = b"%d: %s" % (next(self._numbers), b" ".join(text.split())[:40])
            self._pq.send_prepare(name, text, types)
            piece.append(answer := Answer(self.send))
            self._prepared[key] = name, answer
        return self._prepared[key][0]

    def _results(
        self, pieces: list[list[Answer | None]], timeout: float
    ) -> Iterator[tuple[Answer | None, PGresult]]:
        def next_result() -> PGresult:
            while self._pq.is_busy():
                self._wait(selectors.EVENT_READ, timeout)
            if (result := self._pq.get_result()) is None:
                raise Fault("the server has closed the connection")
            return result

        with _as_fault():
            for piece in pieces:
                for answer in piece:
                    yield answer, next_result()
                    self._pq.get_result()  # A None ends each statement's results.
                # What the server says as it hangs up can come in the place of a piece's end.
                if (end := next_result()).status != pq.ExecStatus.PIPELINE_SYNC:
                    raise _fault(end)

    def _wait(self, events: int, timeout: float) -> None:
        self._selector.modify(self._socket, events)
        if not self._selector.select(timeout):
            raise Fault(f"the server said nothing for {timeout:.0f} s")
        self._pq.consume_input()


@functools.lru_cache(256)
def _numbered(sql: str) -> bytes:
    first, *rest = sql.split("?")
    return (first + "".join(f"${n}{text}" for n, text in enumerate(rest, 1))).encode()


def _bind(value: str | int | float | list[Any] | None) -> tuple[int, bytes | None]:
    """Return a value's type and its binary form, in which nothing needs to be escaped."""
    if value is None:
        return _UNKNOWN, None
    if isinstance(value, str):
        return _TEXT, value.encode(*_ANY_TEXT)
    if isinstance(value, int):
        return _BIGINT, struct.pack("!q", value)
    if isinstance(value, float):
        return _FLOAT, struct.pack("!d", value)
    # The header says: one dimension, may hold nulls, the items' type, their count, the first index.
    header = struct.pack("!5i", 1, 1, _TEXT, len(value), 1)
    items = [
        _NULL if item is None else _INT32(len(data := f"{item}".encode(*_ANY_TEXT))) + data
        for item in value
    ]
    return _TEXT_ARRAY, header + b"".join(items)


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
