"""This module gives a node that code runs with `run_node` the number that it had in an earlier try.

ADK numbers such nodes in the order in which they are asked for, and the number is all that tells
two runs of one node apart. But code that runs again may ask in another order, as when it loops over
a set, or gathers tasks that first look something up. One run would then get the other's output, and
be paid for twice. So a note with a digest of its input is stored before such a node begins.

Under a tool ADK gives them all the number 1. There the number is only ours, and the note's path has
no parent.

An input may also differ in each try, as a time does. Such a run takes the first number that is left
over, once no other run has come for that number in a while.
"""

import asyncio
import collections
import contextlib
import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from trioagent import RunIncompatible

from ._values import pack, without_types

logger = logging.getLogger("trioagent")

SECONDS_FOR_THE_SAME_INPUT = 10.0


def digest_of(node_input: object) -> str:
    # An input may have come through the state or one of ADK's events, which keep no types.
    text = json.dumps(without_types(pack(node_input)), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class StoredNumbers:
    """The runs that one unit has begun of one node, by ADK's paths."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self._unclaimed: dict[str, str] = {}
        # The digests of the runs that were claimed with another input.
        self._given_away: set[str] = set()
        self._all_are_claimed = asyncio.Event()

    @classmethod
    def read(
        cls, notes: Iterable[Mapping[str, Any]]
    ) -> collections.defaultdict[tuple[str, str], "StoredNumbers"]:
        """Return the numbers that the notes of a pass have stored.

        They are keyed by the unit's key and by the node's path without its number.
        """
        found = collections.defaultdict[tuple[str, str], StoredNumbers](cls)
        for data in notes:
            if "runs" in data:
                each = found[data["unit"], data["runs"].rpartition("@")[0]]
                each.digests[data["runs"]] = each._unclaimed[data["runs"]] = data["input"]
        return found

    def claim(self, digest: str) -> str | None:
        """Return the path of a run that had this input, unless all of those have been claimed."""
        path = next((path for path, each in self._unclaimed.items() if each == digest), None)
        return path and self._take(path)

    async def claim_a_leftover(self, name: str, digest: str) -> str | None:
        """For an input that `claim` does not know, return the path of a run that nothing claims."""
        if digest in self._given_away:
            raise RunIncompatible(
                f"the runs of {name} are asked for in another order than before, so one has been "
                f"given the output of another: pass each run_node({name}, ...) a run_id that "
                "stands for its input, or keep their order the same"
            )
        if self._unclaimed and not self._given_away:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SECONDS_FOR_THE_SAME_INPUT):
                    await self._all_are_claimed.wait()
        if not self._unclaimed:
            return None
        path, its_digest = next(iter(self._unclaimed.items()))
        if not self._given_away:
            logger.warning("%s has another input than before the stop, and is taken as it", path)
        self._given_away.add(its_digest)
        return self._take(path)

    def add(self, stem: str, number: int, digest: str) -> str:
        """Give a new run the first path from some number on that no other has."""
        while f"{stem}@{number}" in self.digests:
            number += 1
        self.digests[path := f"{stem}@{number}"] = digest
        return path

    def _take(self, path: str) -> str:
        del self._unclaimed[path]
        if not self._unclaimed:
            self._all_are_claimed.set()
        return path
