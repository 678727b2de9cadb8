"""This module sets up the command's two output streams.

Results go to stdout. Everything else goes to stderr, including logs and what the app prints.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

import attrs

from .._json import to_json
from ._outcomes import describe
from ._signals import StopRequests
from ._text import as_line
from ._writer import Writer


@attrs.define
class Console:
    """The command's output. `say` and `send` write results, and `note` and `complain` the rest."""

    out: Writer
    err: Writer
    json: bool = False

    def say(self, line: str) -> None:
        self.out.line(as_line(line))

    def send(self, value: object) -> None:
        self.out.line(to_json(value))

    def note(self, line: str) -> None:
        self.err.line(as_line(line))

    def complain(self, line: str) -> None:
        self.note(f"trioagent: {line}")


@contextlib.contextmanager
def open_console(stops: StopRequests) -> Iterator[Console]:
    _fill_closed_streams()
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with contextlib.ExitStack() as stack:
        out = err = Writer(1, encoding, lambda: stops.signalled, stops.output_closed)
        stack.callback(out.close)
        # Streams that end in one place share a writer, which keeps their lines in order.
        if not _end_in_one_place(1, 2):
            err = Writer(2, encoding, lambda: stops.signalled, lambda: None)
            stack.callback(err.close)
        console = Console(out, err)
        with _prints_to_stderr(), _logs_to(console):
            yield console


def _end_in_one_place(first: int, second: int) -> bool:
    if os.fstat(first).st_ino:
        return os.path.sameopenfile(first, second)
    # Windows gives inode 0 to every pipe and device, but a process has only one console. NUL also
    # passes for a terminal there, though it has no size.
    try:
        return os.get_terminal_size(first) == os.get_terminal_size(second)
    except (OSError, ValueError):
        return False


def _fill_closed_streams() -> None:
    """Give a closed standard stream the null device, or the next file opened would become it."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


@contextlib.contextmanager
def _prints_to_stderr() -> Iterator[None]:
    """Keep what the app and its subprocesses print out of the results."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


class _OneLine(logging.Handler):
    """A log handler that writes each record to stderr as one line, with no traceback."""

    def __init__(self, console: Console) -> None:
        super().__init__(logging.WARNING)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = record.getMessage()
        except Exception:  # A slip in a log call must not fail the tool that made it.
            text = str(record.msg)
        if record.exc_info and (error := record.exc_info[1]):
            cause = describe(error)
            text = f"{text.partition(f': {type(error).__name__}')[0]}: {cause}"
        self._console.note(f"{record.name}: {record.levelname.lower()}: {text}")


@contextlib.contextmanager
def _logs_to(console: Console) -> Iterator[None]:
    """Take trioagent's records, and those that nobody handles, leaving the root to the app."""
    logger, handler = logging.getLogger("trioagent"), _OneLine(console)
    before = logger.propagate, logging.lastResort
    logger.propagate, logging.lastResort = False, handler
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate, logging.lastResort = before
