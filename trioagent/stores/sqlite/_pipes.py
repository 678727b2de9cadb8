"""This module carries letters between the processes that share a SQLite file.

A process that exchanges letters has a named pipe in a folder beside the file. So a letter comes at
once, and none of it touches the disk. A socket would not do, because its path may only be about 100
bytes long. A part is small enough to be written in one piece, so those of several senders cannot
get mixed up.

Some programs that copy folders fail at a pipe, so there is none until it is needed. A follower
makes its own, and knocks at an owner's address with an empty file. The owner then makes one too.
"""

import contextlib
import errno
import logging
import os
import secrets
import select
import weakref
from pathlib import Path

import trio

from .._mail import SEND_TIMEOUT, Mail, OnLetter, is_address

logger = logging.getLogger("trioagent")

_KNOCK = ".knock"
_SECONDS_BETWEEN_KNOCKS = 0.01


class Pipes(Mail):
    """This process's pipe, which is made when it is first needed, and its way to the others'."""

    def __init__(self, database: Path, on_letter: OnLetter) -> None:
        super().__init__(on_letter)
        self._database = database
        self._folder = database.with_name(f"{database.name}-pipes")
        self._address = secrets.token_hex(8)
        self._knock = self._folder / f"{self._address}{_KNOCK}"
        self._fd: int | None = None
        self._may_open = True
        # By receiver, what keeps the parts of two of our letters apart.
        self._locks = weakref.WeakValueDictionary[str, trio.Lock]()

    def address(self) -> str:
        return self._address

    def look(self) -> None:
        if self._may_open and os.path.exists(self._knock):
            self._open()

    def _open(self) -> None:
        """Make this process's pipe. It is tried only once."""
        self._may_open = False
        try:
            self._fd = self._make(self._folder / self._address)
        except OSError as error:
            text = "text reaches other processes only in whole messages, as %s takes no pipe: %s"
            logger.warning(text, self._folder, error)
        else:
            trio.lowlevel.spawn_system_task(self._read, self._fd, name="trioagent letters")

    def _make(self, path: Path) -> int:
        self._remove_dead()
        # It gets its name once it is open, so that a pipe which nobody reads is a dead process's.
        new = path.with_suffix(".new")
        while True:
            self._folder.mkdir(exist_ok=True)
            # The last process to leave removes the folder, and may have done so just now.
            with contextlib.suppress(FileNotFoundError):
                os.mkfifo(new, 0o600)
                break
        # Whoever may write to the database may write to the pipe.
        new.chmod(0o600 | self._database.stat().st_mode & 0o022)
        # It is opened for writing too, or it would read as ended whenever it has no sender.
        fd = os.open(new, os.O_RDWR | os.O_NONBLOCK)
        new.rename(path)
        return fd

    def _remove_dead(self) -> None:
        for path in self._folder.glob("*"):
            try:
                if is_address(path.name):
                    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
            except OSError as error:
                if error.errno == errno.ENXIO:
                    with contextlib.suppress(OSError):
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
        if self._may_open:
            self._open()
        if self._fd is None or not is_address(to):
            return
        with trio.move_on_after(SEND_TIMEOUT), contextlib.suppress(OSError):
            async with self._locks.setdefault(to, trio.Lock()):
                if wants_replies and not (self._folder / to).exists():
                    await self._knock_at(to)
                # This fails at once if the receiver has gone.
                fd = os.open(self._folder / to, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
                try:
                    for part in self._split(text, select.PIPE_BUF - 1):
                        await _write(fd, f"{part}\n".encode())
                finally:
                    trio.lowlevel.notify_closing(fd)
                    os.close(fd)

    async def _knock_at(self, to: str) -> None:
        """Have an owner make its pipe, and wait until it has."""
        knock = self._folder / f"{to}{_KNOCK}"
        try:
            while not (self._folder / to).exists():
                knock.touch()
                await trio.sleep(_SECONDS_BETWEEN_KNOCKS)
        finally:
            knock.unlink(missing_ok=True)

    def close(self) -> None:
        if self._fd is not None:
            trio.lowlevel.notify_closing(self._fd)
            os.close(self._fd)
            with contextlib.suppress(OSError):
                (self._folder / self._address).unlink()
                self._remove_dead()
                self._folder.rmdir()
        self._fd, self._may_open = None, False


async def _write(fd: int, data: bytes) -> None:
    while True:
        with contextlib.suppress(BlockingIOError):
            os.write(fd, data)
            return
        await trio.lowlevel.wait_writable(fd)
