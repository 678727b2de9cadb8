"""Logging a change to the state that another change has replaced unseen.

Calls of one message, background calls and branches each work on a copy of the state, so that a
resume does not depend on timing. If two of them change one key, only one change stays, and neither
can know. The log names the key and never a value, which may be private.
"""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from ..records._background import OUTCOMES_KEY
from ..records._conversation import Conversation
from ..records._events import ToolReport, ToolResult
from ..records._state import Change, is_sessions_own

logger = logging.getLogger("trioagent")

_ABSENT = object()


def log_lost_writes(run_id: str, writers: Iterable[tuple[str, Change]]) -> None:
    """Log what is lost when changes that were made side by side take effect in this order."""
    latest: dict[str, tuple[str, Any]] = {}
    for writer, change in writers:
        for key in (*change.delta, *change.removed):
            value = change.delta.get(key, _ABSENT)
            if key in latest and not _is_same_setting(latest[key][1], value):
                _log(run_id, key, latest[key][0], writer)
            latest[key] = writer, value


def check_outcome(conversation: Conversation, outcome: ToolResult | ToolReport) -> None:
    """Log what is lost by an outcome that is about to join the conversation."""
    keys, round = (*outcome.state_delta, *outcome.removed_keys), conversation.round
    if isinstance(outcome, ToolReport):
        if (live := conversation.background.live.get(outcome.call_id)) is not None:
            conversation.apply_latest(now := dict(conversation.state))
            for key in filter(is_sessions_own, keys):
                value = now.get(key, _ABSENT)
                has_changed = value != live.state.get(key, _ABSENT)
                if has_changed and not _is_same_setting(value, _written(outcome, key)):
                    _log(outcome.run_id, key, "other code of the run", _name(outcome))
    elif round is not None:
        for key in filter(round.last_to_change.__contains__, keys):
            other = round.results[round.calls[round.last_to_change[key]].id]
            lost, kept = sorted((other, outcome), key=lambda each: round.positions[each.call_id])
            if not _is_same_setting(_written(lost, key), _written(kept, key)):
                _log(outcome.run_id, key, _name(lost), _name(kept))


def check_branches(run_id: str, branches: Mapping[str, Conversation]) -> None:
    """Log what is lost when the branches of these agents are joined."""
    writers = []
    for name, branch in branches.items():
        keys, state = [key for key in branch._changed_keys if key != OUTCOMES_KEY], branch.state
        delta = {key: state[key] for key in keys if key in state}
        change = Change(delta, tuple(key for key in keys if key not in state))
        writers.append((f"the branch of {name}", change))
    log_lost_writes(run_id, writers)


def _is_same_setting(one: Any, other: Any) -> bool:
    """Return whether two writes agree, so that nothing is lost.

    Equal numbers, lists and dicts do not count, because each writer may have added one to them.
    """
    return one == other and type(one) not in (int, float, list, dict)


def _written(outcome: ToolResult | ToolReport, key: str) -> Any:
    return outcome.state_delta.get(key, _ABSENT)


def _name(outcome: ToolResult | ToolReport) -> str:
    return f"the tool {outcome.name} (call {outcome.call_id})"


def _log(run_id: str, key: str, lost: str, kept: str) -> None:
    logger.warning(
        "in run %s, the change that %s made to state[%r] is lost, because %s changed that key "
        "without seeing it: give each its own key, as in state[f'item:{ctx.call_id}']",
        *(run_id, lost, key, kept),
    )
