"""This module writes to a stream that may be closed, or that nobody may be reading."""

import os
import queue
import select
import threading
from collections.abc import Callable

# After a signal, how many seconds a stream may take in nothing before it is given up.
_STALL_SECONDS = 1.0
_PIECE = 4096


class Writer:
    """A stream whose `write` never blocks, because a thread writes to a copy of `fd`."""

    def __init__(
        self, fd: int, encoding: str, signalled: Callable[[], bool], on_fault: Callable[[], None]
    ) -> None:
        self.encoding = encoding
        self.is_terminal = os.isatty(fd)
        self.mid_line = False
        self.fault: OSError | None = None
        self._fd = os.dup(fd)
        self._signalled = signalled
        self._on_fault = on_fault
        self._written = 0
        self._given_up = False
        self._queue: queue.SimpleQueue[bytes | threading.Event | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="trioagent output", daemon=True).start()

    def write(self, text: str) -> None:
        if text:
            self.mid_line = not text.endswith("\n")
            self._queue.put(text.encode(self.encoding, "backslashreplace"))

    def end_line(self) -> None:
        self.write("\n" * self.mid_line)

    def line(self, text: str) -> None:
        self.write("\n" * self.mid_line + text + "\n")

    def wait(self) -> bool:
        """Block until all is written or the stream has failed. Return False if it was given up."""
        reached = threading.Event()
        self._queue.put(reached)
        while not self._given_up:
            before = self._written
            if reached.wait(_STALL_SECONDS):
                return True
            self._given_up = self._signalled() and self._written == before
        return False

    def close(self) -> None:
        self.wait()
        self._queue.put(None)

    def _serve(self) -> None:
        while (item := self._queue.get()) is not None:
            if isinstance(item, threading.Event):
                item.set()
            elif self.fault is None:
                try:
                    self._send(memoryview(item))
                except OSError as error:
                    self.fault = error
                    self._on_fault()
        os.close(self._fd)

    def _send(self, data: memoryview) -> None:
        while data:
            try:
                count = os.write(self._fd, data[:_PIECE])
            except BlockingIOError:  # Another process can make a shared stream non-blocking.
                select.select([], [self._fd], [])
            else:
                self._written += count
                data = data[count:]
