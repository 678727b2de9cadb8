"""This module tells at once that the holder of a claim has died.

Each open store holds an OS lock on a file of its own, which the kernel frees however the process
ends. A process id would not do: an unreaped process keeps its id, and containers reuse them.
Where there is no `flock`, a dead owner is noticed when its lease lapses.
"""

import contextlib
import os
import sys
from pathlib import Path

if sys.platform != "win32":
    import fcntl


class Liveness:
    """The lock files beside one database. `hold` and `release` act on this holder's own."""

    def __init__(self, database: Path, holder: str) -> None:
        self._folder = database.with_name(f"{database.name}-owners")
        self._holder = holder
        self._fd: int | None = None

    def hold(self) -> None:
        """Lock our file, and remove the files of dead holders.

        Call it under the database's write lock. Otherwise it could remove a file that another
        holder has just made and not yet locked.
        """
        if self._fd is not None or sys.platform == "win32":
            return
        self._folder.mkdir(exist_ok=True)
        for path in self._folder.iterdir():
            if not self.is_alive(path.name):
                with contextlib.suppress(OSError):
                    path.unlink()
        fd = os.open(self._folder / self._holder, os.O_CREAT | os.O_RDWR, 0o644)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
        except OSError:  # The next write must try again, because an unlocked file reads as a death.
            os.close(fd)
            raise
        self._fd = fd

    def release(self) -> None:
        if self._fd is not None:
            with contextlib.suppress(OSError):
                (self._folder / self._holder).unlink()
            os.close(self._fd)
            self._fd = None

    def is_alive(self, holder: str) -> bool:
        if sys.platform == "win32":
            return True
        try:
            with open(self._folder / holder, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except OSError:  # Either it is locked, or we cannot tell and the lease decides.
            return True
        return False
