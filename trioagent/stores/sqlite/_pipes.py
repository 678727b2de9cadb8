"""This module carries letters between the processes that share a SQLite file.

Each process that owns or follows a run has a named pipe in a folder beside the file. So a letter
comes at once, nobody polls, and none of it touches the disk. A socket would not do, because its
path may only be about 100 bytes long. A part is small enough to be written in one piece, so the
parts of several senders cannot get mixed up.
"""

import contextlib
import errno
import logging
import os
import secrets
import select
import time
import weakref
from pathlib import Path

import trio

from .._mail import SEND_TIMEOUT, Mail, OnLetter, is_address

logger = logging.getLogger("trioagent")

# A pipe that nobody reads is a dead process's, unless it is so new that it is yet to be opened.
_SECONDS_TO_OPEN = 10.0


class Pipes(Mail):
    """This process's pipe, which is made when it is first needed, and its way to the others'."""

    def __init__(self, database: Path, on_letter: OnLetter) -> None:
        super().__init__(on_letter)
        self._database = database
        self._folder = database.with_name(f"{database.name}-pipes")
        self._address: str | None = None
        self._fd: int | None = None
        # By receiver, what keeps the parts of two of our letters apart.
        self._locks = weakref.WeakValueDictionary[str, trio.Lock]()

    def address(self) -> str:
        if self._address is None:
            self._address = secrets.token_hex(8)
            try:
                self._fd = self._make(self._folder / self._address)
            except OSError as error:
                text = (
                    "followers in other processes get only whole messages, as %s has no pipes: %s"
                )
                logger.warning(text, self._folder, error)
                self._address = ""
            else:
                trio.lowlevel.spawn_system_task(self._read, self._fd, name="trioagent letters")
        return self._address

    def _make(self, path: Path) -> int:
        self._remove_dead()
        while True:
            self._folder.mkdir(exist_ok=True)
            # The last process to leave removes the folder, and may have done so just now.
            with contextlib.suppress(FileNotFoundError):
                os.mkfifo(path, 0o600)
                break
        # Whoever may write to the database may write to the pipe.
        path.chmod(0o600 | self._database.stat().st_mode & 0o022)
        # It is opened for writing too, or it would read as ended whenever it has no sender.
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def _remove_dead(self) -> None:
        for path in self._folder.glob("*"):
            with contextlib.suppress(OSError):
                if path.is_fifo() and path.stat().st_mtime < time.time() - _SECONDS_TO_OPEN:
                    try:
                        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
                    except OSError as error:
                        if error.errno == errno.ENXIO:
                            path.unlink()

    async def _read(self, fd: int) -> None:
        rest = ""
        with contextlib.suppress(OSError, trio.ClosedResourceError):
            while self._fd is not None:
                await trio.lowlevel.wait_readable(fd)
                with contextlib.suppress(BlockingIOError):
                    data = b"" if self._fd is None else os.read(fd, 65536)
                    *parts, rest = (rest + data.decode("ascii", "replace")).split("\n")
                    for part in parts:
                        self._take(part)

    async def send(self, to: str, text: str, *, wants_replies: bool = False) -> None:
        await trio.lowlevel.checkpoint()
        if not (is_address(to) and self.address()):
            return
        with trio.move_on_after(SEND_TIMEOUT), contextlib.suppress(OSError):
            async with self._locks.setdefault(to, trio.Lock()):
                # This fails at once if the receiver has gone.
                fd = os.open(self._folder / to, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
                try:
                    for part in self._split(text, select.PIPE_BUF - 1):
                        await _write(fd, f"{part}\n".encode())
                finally:
                    trio.lowlevel.notify_closing(fd)
                    os.close(fd)

    def close(self) -> None:
        if self._fd is not None:
            trio.lowlevel.notify_closing(self._fd)
            os.close(self._fd)
            with contextlib.suppress(OSError):
                (self._folder / self.address()).unlink()
                self._folder.rmdir()
        self._fd, self._address = None, ""


async def _write(fd: int, data: bytes) -> None:
    while True:
        with contextlib.suppress(BlockingIOError):
            os.write(fd, data)
            return
        await trio.lowlevel.wait_writable(fd)
