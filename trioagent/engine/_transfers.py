"""Telling the model the truth when one of its messages has several transfers.

The last transfer of a message is the one that counts. Which one that is cannot be read from the
message, because any tool can make a transfer, and a hook can refuse one. So a call of
`transfer_to_agent` is held back until the calls after it have their results. It is then made like
any stored call, and is refused if one of those has transferred.
"""

import functools
from collections.abc import Sequence

from ..agents._transfer import TransferToAgent, refuse_transfer
from ..records._conversation import Conversation
from ..records._parts import ToolCall
from ._step import Step
from ._toolbox import ReadyCall


def is_held_back(step: Step, call: ToolCall) -> bool:
    """Return whether a stored call is a transfer that has to wait for a later call."""
    if call.name != TransferToAgent.NAME or call.id in step.run.work:
        return False
    conversation = step.conversation
    return any(conversation.is_open(each.id) for each in _later_calls(conversation, call))


def held_back_transfers(step: Step) -> list[ToolCall]:
    """Return the transfers of the stored round that have to wait for a later call."""
    round = step.conversation.round
    return [] if round is None else [call for call in round.calls if is_held_back(step, call)]


def plan_transfer(
    step: Step, call: ToolCall, plan: ReadyCall, calls: Sequence[ToolCall]
) -> ReadyCall | None:
    """Return how to make a transfer that is among `calls`, or None if it is to be held back."""
    if (round := step.conversation.round) is None:  # Its message is new, and is not stored yet.
        return plan if call is calls[-1] else None
    for later in reversed(_later_calls(step.conversation, call)):
        if (result := round.results.get(later.id)) and result.actions.transfer:
            return plan._replace(invoke=functools.partial(refuse_transfer, result.actions.transfer))
    return plan


def _later_calls(conversation: Conversation, call: ToolCall) -> Sequence[ToolCall]:
    round = conversation.round
    if round is None or call.id not in round.positions:
        return ()
    return round.calls[round.positions[call.id] + 1 :]
