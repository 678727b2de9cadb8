"""This module reads what the user types, or pipes in."""

import contextlib
import functools
import getpass
import os
import sys
from collections.abc import Callable, Iterator
from typing import BinaryIO

import trio

from ._console import Console


class Input:
    """Standard input, which is read one line at a time in a thread."""

    def __init__(self, console: Console) -> None:
        self.is_terminal = os.isatty(0) and console.err.is_terminal
        self._console = console

    @functools.cached_property
    def _stdin(self) -> BinaryIO:
        # `sys.stdin` is avoided because Python needs its lock at exit, when a thread may still be
        # reading.
        return open(0, "rb", closefd=False)

    async def line(self, prompt: str, *, is_secret: bool = False) -> str | None:
        """Return the next line, or None at the end. After a cancel, no more may be read."""
        err = self._console.err
        # The earlier output is written out first, so that no more input is taken while nobody reads
        # the results.
        await trio.to_thread.run_sync(self._console.out.wait, abandon_on_cancel=True)
        await trio.lowlevel.checkpoint()
        hidden = _without_echo if is_secret and self.is_terminal else contextlib.nullcontext
        with hidden(self._stdin.readline) as read:
            err.write(prompt * self.is_terminal)
            line = await trio.to_thread.run_sync(read, abandon_on_cancel=True)
        if not line:
            err.end_line()
            return None
        if self.is_terminal:
            err.mid_line = not line.endswith(b"\n")
        return decode(line).rstrip("\r\n")


@contextlib.contextmanager
def _without_echo(read: Callable[[], bytes]) -> Iterator[Callable[[], bytes]]:
    """Give a way to read a line, of which the terminal shows nothing but its end."""
    if sys.platform == "win32":
        yield lambda: os.fsencode(getpass.getpass("") + "\n")
        return
    import termios

    before, hidden = termios.tcgetattr(0), termios.tcgetattr(0)
    hidden[3] = hidden[3] & ~termios.ECHO | termios.ECHONL  # These are the local modes.
    termios.tcsetattr(0, termios.TCSANOW, hidden)
    try:
        yield read
    finally:
        with contextlib.suppress(termios.error):  # The terminal has been closed.
            # Half a secret must not be left for the shell to read, and to show.
            termios.tcflush(0, termios.TCIFLUSH)
            termios.tcsetattr(0, termios.TCSANOW, before)


def decode(data: bytes) -> str:
    encoding = sys.getfilesystemencoding()
    # An ASCII locale is one that nobody has set, and the bytes are most likely UTF-8.
    return data.decode("utf-8" if encoding == "ascii" else encoding, "surrogateescape")
