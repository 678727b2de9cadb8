"""What comes of a step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..records._errors import InvalidOutput
from ..records._events import AgentEnded
from ..records._lane import Turn
from ..records._state import NO_ACTIONS, NO_CHANGE, Actions, Change
from ..records._values import to_json_value, to_readable
from ._agent import Agent, BaseAgent
from ._output import Misfit


class Outcome(NamedTuple):
    """As in `AgentEnded`. `unsaid` means that no message has the text yet."""

    text: str = ""
    output: Any = None
    typed_by: str | None = None
    actions: Actions = NO_ACTIONS
    unsaid: bool = False

    def then(self, later: "Outcome") -> "Outcome":
        """Return the outcome of two steps in a row, whose answer is the last that was given."""
        last = later if later.text else self
        return last._replace(actions=self.actions._then(later.actions))

    def replaced(self, agent: BaseAgent, value: object) -> "Outcome":
        """Return it with the answer that the user's code has given."""
        return _of_value(agent, value)._replace(actions=self.actions, unsaid=True)

    def stored_by(self, agent: BaseAgent) -> Change:
        if not (isinstance(agent, Agent) and agent.output_key and self.text):
            return NO_CHANGE
        return Change({agent.output_key: self.text if self.output is None else self.output})


def of_step(ended: AgentEnded) -> Outcome:
    return Outcome(ended.text, ended.output, ended._typed_by, ended.actions)


def of_turn(agent: Agent, turn: Turn) -> Outcome:
    if turn.answer is not None:
        return _of_value(agent, turn.answer.text)._replace(actions=turn.actions)
    value = turn.ended_by and turn.ended_by.value
    return _of_value(None, "" if value is None else value)._replace(actions=turn.actions)


def together(outcomes: Mapping[str, Outcome]) -> Outcome:
    """Return the outcome of branches: their texts in order, and their outputs by name."""
    return Outcome(
        "\n\n".join(each.text for each in outcomes.values() if each.text),
        {
            name: each.text if each.output is None else each.output
            for name, each in outcomes.items()
        },
        actions=Actions(ends_loop=any(each.actions.ends_loop for each in outcomes.values())),
    )


def typed(root: BaseAgent, text: str, typed_by: str | None, otherwise: Any) -> Any:
    """Return an answer as its `output_type`, if this code has that type and it still fits."""
    lineage = root._find(typed_by) if typed_by else None
    if lineage and isinstance(agent := lineage[-1], Agent) and agent._output is not None:
        try:
            return agent._output.parse(text)
        except Misfit:
            pass
    return otherwise


def _of_value(agent: BaseAgent | None, value: object) -> Outcome:
    plain = to_json_value(value, "the answer")
    text = plain if isinstance(plain, str) else to_readable(plain)
    if not (isinstance(agent, Agent) and agent._output is not None):
        return Outcome(text, None if isinstance(plain, str) else plain)
    try:
        return Outcome(text, to_json_value(agent._output.parse(text), "it"), agent.name)
    except Misfit as misfit:
        raise InvalidOutput(
            f"a hook gave {agent.name} an answer that does not fit its output_type: {misfit}"
        ) from None
