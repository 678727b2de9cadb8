"""This module carries datagrams between the processes that share a SQLite file.

A process that exchanges datagrams has a named pipe in a folder beside the file. So a datagram comes
at once, and none of it touches the disk. A socket would not do, because its path may only be about
100 bytes long. A part is small enough to be written in one piece, so those of several senders
cannot get mixed up.

Some programs that copy folders fail at a pipe, so there is none until it is needed. A follower
makes its own, and asks for the owner's with an empty file, which the owner polls for.
"""

import contextlib
import errno
import logging
import os
import secrets
import select
import signal
import weakref
from collections.abc import Iterator
from pathlib import Path

import trio

from .._datagrams import SEND_TIMEOUT, OnDatagram, Transport, is_address

logger = logging.getLogger("trioagent")

# What follows an address in the name of the file that asks for its pipe.
_WANTED = ".wanted"
_SECONDS_BETWEEN_REQUESTS = 0.01


class PipeTransport(Transport):
    """This process's pipe, which is made when it is first needed, and its way to the others'."""

    def __init__(self, database: Path, on_datagram: OnDatagram) -> None:
        super().__init__(on_datagram)
        self._database = database
        self._folder = database.with_name(f"{database.name}-pipes")
        self._address = secrets.token_hex(8)
        self._fd: int | None = None
        self._is_closed = self._has_warned = False
        # Each receiver has a lock, so that the parts of two of our datagrams do not interleave.
        self._locks = weakref.WeakValueDictionary[str, trio.Lock]()

    def address(self) -> str:
        return self._address

    def poll(self) -> None:
        if self._fd is None and os.path.exists(f"{self._folder}/{self._address}{_WANTED}"):
            self._open()

    def _open(self) -> None:
        """Make this process's pipe, unless it has one. A follower asks again if this fails."""
        if self._fd is not None or self._is_closed:
            return
        try:
            self._fd = self._make(self._folder / self._address)
        except FileNotFoundError:
            pass  # Another process has tidied the folder just now.
        except OSError as error:
            if not self._has_warned:
                text = "text reaches other processes only in whole messages: no pipe in %s: %s"
                logger.warning(text, self._folder, error)
            self._has_warned = True
        else:
            trio.lowlevel.spawn_system_task(self._read, self._fd, name="trioagent datagrams")

    def _make(self, path: Path) -> int:
        self._remove_unread()
        database = self._database.stat()
        if not self._folder.is_dir():
            self._folder.mkdir(exist_ok=True)
            _give_to_user_of(database, self._folder)
        # The pipe gets its real name only once it is open, because others remove unread pipes.
        new = path.with_suffix(".new")
        os.mkfifo(new, 0o600)
        # It is opened for writing too, or it would read as ended whenever it has no sender.
        fd = os.open(new, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            # Whoever may write to the database may write to the pipe.
            os.chmod(fd, 0o600 | database.st_mode & 0o022)
            _give_to_user_of(database, new)
            new.rename(path)
        except OSError:
            os.close(fd)
            raise
        return fd

    def _remove_unread(self) -> None:
        """Remove what dead processes have left. A live follower repeats a request that is lost."""
        with contextlib.suppress(OSError):
            for path in list(self._folder.iterdir()):
                if path.suffix == _WANTED or _is_unread(path):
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
        self._open()
        if self._fd is None or not is_address(to):
            return
        with trio.move_on_after(SEND_TIMEOUT), contextlib.suppress(OSError):
            async with self._locks.setdefault(to, trio.Lock()):
                if wants_replies and not (self._folder / to).exists():
                    await self._request_pipe(to)
                # This fails at once if the receiver has gone.
                fd = os.open(self._folder / to, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
                try:
                    for part in self._split(text, select.PIPE_BUF - 1):
                        await _write(fd, f"{part}\n".encode())
                finally:
                    trio.lowlevel.notify_closing(fd)
                    os.close(fd)

    async def _request_pipe(self, to: str) -> None:
        """Have an owner make its pipe, and wait until it has."""
        request = self._folder / f"{to}{_WANTED}"
        try:
            while not (self._folder / to).exists():
                if not request.exists():
                    request.touch()
                await trio.sleep(_SECONDS_BETWEEN_REQUESTS)
        finally:
            request.unlink(missing_ok=True)

    def close(self) -> None:
        if self._fd is not None:
            trio.lowlevel.notify_closing(self._fd)
            os.close(self._fd)
            with contextlib.suppress(OSError):
                (self._folder / self._address).unlink()
                self._remove_unread()
                self._folder.rmdir()
        self._fd, self._is_closed = None, True


def _give_to_user_of(database: os.stat_result, path: Path) -> None:
    """Keep a follower that runs as root from locking others out, as SQLite does for its log."""
    if os.geteuid() == 0:
        with contextlib.suppress(PermissionError):
            os.chown(path, database.st_uid, database.st_gid, follow_symlinks=False)


def _is_unread(path: Path) -> bool:
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW))
    except OSError as error:
        return error.errno == errno.ENXIO
    return False


async def _write(fd: int, data: bytes) -> None:
    while True:
        with contextlib.suppress(BlockingIOError), _without_sigpipe():
            os.write(fd, data)
            return
        await trio.lowlevel.wait_writable(fd)


@contextlib.contextmanager
def _without_sigpipe() -> Iterator[None]:
    """Keep a receiver's death from killing a program that has stopped ignoring SIGPIPE."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        yield
    except BrokenPipeError:
        if signal.SIGPIPE in signal.sigpending():
            signal.sigwait([signal.SIGPIPE])
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
