"""This module stores the events of a live session, and shows readers what is said in it.

All of this code runs on the asyncio loop.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from google.adk.events.event import Event

from trioagent import Reasoning, Text, Usage
from trioagent.engine._guest import OUTCOMES_KEY, Lane, Report

from .._refusals import Unsupported
from ..hosting._recorder import Recorder
from ..hosting._units import Unit
from ..models._reply import pieces_of
from ..models._usage import usage_of
from ._media import without_media

# An event that has lost its media, and has no more than these, is not worth storing.
_BARE = {"id", "timestamp", "invocation_id", "author", "branch", "content", "node_info", "partial"}
_BARE |= {"live_session_id", "model_version", "long_running_tool_ids"}


def said_in(event: Event) -> list[Text | Reasoning]:
    """Return what an event says, in writing or by a transcription."""
    spoken = event.input_transcription or event.output_transcription
    return [*pieces_of(event), *([Text(spoken.text)] if spoken and spoken.text else ())]


class LiveRecorder(Recorder):
    """The record of one live session, which has no earlier tries."""

    async def show(self, event: Event) -> None:
        if event.author != "user":
            for piece in said_in(event):
                await self.guest.show(self._lane_of(event), piece)

    async def count(self, event: Event) -> None:
        """Store the usage of an event that ADK has kept out of the session, as it does audio."""
        if (usage := _usage_in(event)) is not None and not self.is_stored(event):
            lane = self._lane_of(event)
            await self.guest.store(lane, Report({}), usage=usage, model=event.model_version)

    async def park(self, unit: Unit, waits: Sequence[str] = ()) -> NoReturn:
        if waits:
            text = f"a call of {unit.author} has to wait, which it cannot in a live session"
            await self.guest.fail(Unsupported(f"{text}: have the model ask the user instead"))
        await super().park(unit)

    async def _store(self, event: Event, data: dict[str, Any], delta: Mapping[str, Any]) -> None:
        harmless = without_media(data)
        if harmless != data and "content" in harmless and not harmless["content"].get("parts"):
            del harmless["content"]
            if not event.model_dump(exclude=_BARE, exclude_defaults=True):
                return
        # The outcome of `stop_streaming` was stored with its call's result, and may have changed
        # since.
        delta = {key: value for key, value in delta.items() if key != OUTCOMES_KEY}
        lane, said, is_the_users = self._lane_of(event), said_in(event), event.author == "user"
        await self.guest.store(
            lane,
            self.changes.report({"event": harmless, "unit": lane.name}, delta),
            is_history=True,
            says=() if is_the_users else said,
            heard="".join(piece.text for piece in said) if is_the_users else "",
            usage=_usage_in(event),
            model=event.model_version,
        )
        self._stored_ids.add(event.id)

    def _place(self, event: Event, delta: Mapping[str, Any], place: float) -> None:
        outcomes = self.session.state.get(OUTCOMES_KEY)
        super()._place(event, delta, place)
        if outcomes is not None:
            self.session.state[OUTCOMES_KEY] = outcomes

    def _lane_of(self, event: Event) -> Lane:
        # A streaming tool's messages have a branch of their own, and so do not cut into a reply.
        author = event.author or self.root.author
        return Lane(f"{author}@{event.branch or ''}", author)


def _usage_in(event: Event) -> Usage | None:
    return usage_of([event]) if event.usage_metadata else None
