"""This module says how the processes that share a store send each other datagrams.

A datagram is an ASCII text that one process sends to one other. It is not part of any transaction,
it is never synced to disk, and it may be lost. A pipe or a NOTIFY carries only so much at a time,
so a datagram travels in parts. If one part is lost, the whole datagram is dropped.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

# This is called in Trio's thread, with the sender's address and the text.
OnDatagram: TypeAlias = Callable[[str, str], None]

# An address becomes the name of a file or of a channel, so only these characters are accepted.
is_address = re.compile(r"[0-9a-z]{1,32}").fullmatch
_PART = re.compile(r"([0-9a-z]{1,32}) (\d{1,9}) (\d{1,9}) (.*)", re.DOTALL)
_LONGEST_HEADING = 64
# For how many seconds a datagram may wait for its turn, before it is given up.
SEND_TIMEOUT = 5.0


class Transport(ABC):
    """The datagrams of one open store. Nothing here raises because of a datagram that is lost."""

    def __init__(self, on_datagram: OnDatagram) -> None:
        self._on_datagram = on_datagram
        # For each sender, the parts of its latest datagram that have arrived so far.
        self._parts: dict[str, list[str]] = {}

    @abstractmethod
    def address(self) -> str:
        """Return where datagrams reach this process.

        Only a process that can read the store can learn an address, because addresses appear only
        in claims and in datagrams.
        """

    @abstractmethod
    async def send(self, to: str, text: str, *, wants_replies: bool = False) -> None:
        """Return once the datagram is on its way, or is lost.

        A follower sets `wants_replies`, so that the transport gets ready for the owner's replies.
        """

    @abstractmethod
    def poll(self) -> None:
        """Check for datagrams that wait for this process and cannot arrive by themselves."""

    def sweep(self) -> None:  # noqa: B027
        """Soon remove any datagrams that dead processes have left in the store."""

    @abstractmethod
    def close(self) -> None: ...

    def _split(self, text: str, size: int) -> list[str]:
        """Return a datagram in parts of at most `size` characters."""
        room, sender = size - _LONGEST_HEADING, self.address()
        texts = [text[start : start + room] for start in range(0, len(text), room)]
        return [f"{sender} {index} {len(texts)} {each}" for index, each in enumerate(texts)]

    def _take(self, part: str) -> None:
        """Take in one part, and pass its datagram on if that is now complete."""
        if (found := _PART.fullmatch(part)) is None:
            return
        sender, index, count, text = found[1], int(found[2]), int(found[3]), found[4]
        earlier = self._parts.pop(sender, [])
        if index == len(parts := earlier if index else []):
            parts.append(text)
            if len(parts) == count:
                self._on_datagram(sender, "".join(parts))
            else:
                self._parts[sender] = parts
