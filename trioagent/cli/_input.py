"""This module reads what the user types, or pipes in."""

import functools
import os
import sys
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

    async def line(self, prompt: str) -> str | None:
        """Return the next line, or None at the end. After a cancel, no more may be read."""
        err = self._console.err
        # The earlier output is written out first, so that no more input is taken while nobody reads
        # the results.
        await trio.to_thread.run_sync(self._console.out.wait, abandon_on_cancel=True)
        await trio.lowlevel.checkpoint()
        err.write(prompt * self.is_terminal)
        line = await trio.to_thread.run_sync(self._stdin.readline, abandon_on_cancel=True)
        if not line:
            err.end_line()
            return None
        if self.is_terminal:
            err.mid_line = not line.endswith(b"\n")
        return decode(line).rstrip("\r\n")


def decode(data: bytes) -> str:
    encoding = sys.getfilesystemencoding()
    # An ASCII locale is one that nobody has set, and the bytes are most likely UTF-8.
    return data.decode("utf-8" if encoding == "ascii" else encoding, "surrogateescape")
