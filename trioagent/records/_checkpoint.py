"""Checkpoints, with which a session's history is folded without reading all of its events.

From one run to the next, the fold carries over only the messages that a model is shown, the
session's own keys, and a few small facts. The first message of the next run resets everything else.
A checkpoint describes what is carried over, and is kept in the row of that next run. It is void
once that run is rolled back. That is soon enough, because runs are rolled back newest first, so
that run goes before any run that the checkpoint describes.

A checkpoint points to messages and values, and does not copy them. So it is small, and no text
outlives its event, whichever release deletes or rolls back the run. It is JSON with these fields:

- `runs`: the ids of the runs that it points into. An event is named by a place in this list and
  its `seq`.
- `messages`: the event of each message.
- `notes`, if there are any: the events that guests are given.
- `stand_ins`, if there are any: which messages an agent's model is shown only in part.
- `state`: for each key, the event that set it, and the key's place in that event's `state_delta`.
  The outcomes of `stop_streaming` are in no event, so they stand here as a key and its value.
- `agent`, `speaker` and `tokens`, as the fold has them.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ._events import Event, Question, StateEvent
from ._history import History

# A checkpoint is made only if the number of events that it saves reading exceeds the number of its
# own entries by this much. A smaller saving would not pay for storing and reading it.
_LEAST_SAVING = 64


class Past(NamedTuple):
    """All that is needed to fold a session's history, or the first part of it."""

    # The events after the checkpoint, or all if there is none.
    events: Sequence[Event] = ()
    checkpoint: Mapping[str, Any] | None = None
    # The earlier events that the checkpoint points to.
    kept: Sequence[Event] = ()

    def fold(self) -> History:
        history = History() if self.checkpoint is None else _restore(self.checkpoint, self.kept)
        for event in self.events:
            history.add(event)
        return history


def to_checkpoint(history: History, events: Sequence[Event]) -> dict[str, Any] | None:
    """Return a checkpoint of a history that was folded from `events`, if it is worth keeping."""
    main = history.main
    if len(events) < _LEAST_SAVING + 2 * (len(main.placed) + len(main.notes) + len(main.state)):
        return None
    if not main.is_settled or len(history.conversations) > 1:
        return None
    runs: dict[str, int] = {}

    def pointer(event: Event) -> list[Any]:
        return [runs.setdefault(event.run_id, len(runs)), event.seq]

    # The fold does not copy values, so the state holds the very objects of the events.
    sources = {
        key: (event, place)
        for event in events
        if isinstance(event, StateEvent) and not isinstance(event, Question)
        for place, (key, value) in enumerate(event.state_delta.items())
        if key in main.state and main.state[key] is value
    }
    messages = [pointer(event) for event in main.placed]
    state = [
        [*pointer(sources[key][0]), sources[key][1]] if key in sources else [key, value]
        for key, value in main.state.items()
    ]
    facts: dict[str, Any] = {
        "agent": history.current_agent,
        "speaker": main.speaker,
        "tokens": main.tokens,
    }
    if main.notes:
        facts["notes"] = [pointer(event) for event in main.notes]
    if stand_ins := main.stand_ins.to_entries(main.placed):
        facts["stand_ins"] = stand_ins
    return {"runs": list(runs), "messages": messages, "state": state, **facts}


def pointed_to(checkpoint: Mapping[str, Any]) -> dict[str, set[int]]:
    """Return the `seq` numbers of the events that a checkpoint needs, by run."""
    wanted: dict[str, set[int]] = {}
    for run, seq, *_ in (
        *checkpoint["messages"],
        *checkpoint.get("notes", ()),
        *checkpoint["state"],
    ):
        if isinstance(run, int):
            wanted.setdefault(checkpoint["runs"][run], set()).add(seq)
    return wanted


def _restore(checkpoint: Mapping[str, Any], kept: Sequence[Event]) -> History:
    runs, history = checkpoint["runs"], History()
    events: dict[Any, Any] = {(event.run_id, event.seq): event for event in kept}

    @functools.cache
    def items(run: int, seq: int) -> list[tuple[str, Any]]:
        return list(events[runs[run], seq].state_delta.items())

    main = history.main
    main.placed = [events[runs[run], seq] for run, seq in checkpoint["messages"]]
    main.notes = [events[runs[run], seq] for run, seq in checkpoint.get("notes", ())]
    main.stand_ins.restore(main.placed, checkpoint.get("stand_ins", ()))
    main.state = dict(
        items(*entry[:2])[entry[2]] if isinstance(entry[0], int) else entry
        for entry in checkpoint["state"]
    )
    main.speaker, main.tokens = checkpoint["speaker"], checkpoint["tokens"]
    history.current_agent = checkpoint["agent"]
    return history
