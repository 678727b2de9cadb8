"""The answer of a step, and how the answers of several steps combine.

An answer is always text, and may also be JSON data. It is stored in the step's `AgentEnded`, so a
step that is not taken again on a resume gives the very same answer.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..agents._agent import Agent, BaseAgent
from ..agents._output import Misfit
from ..records._conversation import StepProgress
from ..records._errors import InvalidOutput
from ..records._events import AgentEnded
from ..records._media import check_for_media
from ..records._record import answer_value
from ..records._state import NO_ACTIONS, NO_CHANGE, Actions, Change
from ..records._values import to_json_value, to_readable


class StepAnswer(NamedTuple):
    """What comes of a step, in the fields of `AgentEnded`.

    An agent with an `output_type` that ends with no answer has `typed_by` and no text. Its value
    is None, because an empty string would pass for a value of the wrong type.
    """

    text: str = ""
    output: Any = None
    typed_by: str | None = None
    actions: Actions = NO_ACTIONS
    # Whether the user's code gave the text, so that no model message holds it yet.
    needs_message: bool = False
    error: str | None = None

    @classmethod
    def of(cls, value: object) -> "StepAnswer":
        """Return the answer of a step that has no `output_type`."""
        return _of_value(None, value)

    @property
    def value(self) -> Any:
        """The answer as JSON data."""
        return answer_value(self.text, self.output, self.typed_by)

    def then(self, later: "StepAnswer") -> "StepAnswer":
        """Return the answer of two steps in a row, which is the last that was given."""
        last = later if later.text or (later.typed_by and not self.text) else self
        return last._replace(actions=self.actions._then(later.actions))

    def replaced(self, agent: BaseAgent, value: object) -> "StepAnswer":
        """Return this answer with the value that a hook or a workflow has given in its place."""
        return _of_value(agent, value)._replace(actions=self.actions, needs_message=True)

    def change_for(self, agent: BaseAgent) -> Change:
        """Return the change that stores the answer under the agent's `output_key`."""
        if not (isinstance(agent, Agent) and agent.output_key and self.text):
            return NO_CHANGE
        return Change({agent.output_key: self.value})


def stored_answer(ended: AgentEnded) -> StepAnswer:
    """Return the answer of a step that has ended."""
    return StepAnswer(ended.text, ended.output, ended._typed_by, ended.actions, error=ended.error)


def no_answer(agent: BaseAgent) -> StepAnswer:
    """Return what comes of a step that the user's code has ended before its agent answered."""
    is_typed = isinstance(agent, Agent) and agent._output is not None
    return StepAnswer(typed_by=agent.name if is_typed else None)


def answer_of_agent(agent: Agent, progress: StepProgress) -> StepAnswer:
    """Return the model's answer, or else the result of the tool that has ended the step.

    Such a result is not checked against the `output_type`, which is a demand on the model alone. A
    tool that returns nothing gives no answer.
    """
    if progress.answer is not None:
        answer = _of_value(agent, progress.answer.text)
    elif progress.ended_by is not None and progress.ended_by.value is not None:
        answer = _of_value(None, progress.ended_by.value)
    else:
        answer = no_answer(agent)
    return answer._replace(actions=progress.actions)


def answer_of_branches(answers: Mapping[str, StepAnswer]) -> StepAnswer:
    """Return the answer of a `Parallel`: the texts in order, and the values by name."""
    return StepAnswer(
        "\n\n".join(each.text for each in answers.values() if each.text),
        {name: each.value for name, each in answers.items()},
        actions=Actions(ends_loop=any(each.actions.ends_loop for each in answers.values())),
    )


def _of_value(agent: BaseAgent | None, value: object) -> StepAnswer:
    if not (isinstance(agent, Agent) and (kind := agent._output) is not None):
        check_for_media(value, "the answer")
        plain = to_json_value(value, "the answer")
        return (
            StepAnswer(plain) if isinstance(plain, str) else StepAnswer(to_readable(plain), plain)
        )
    try:
        text = kind.to_text(value)
        return StepAnswer(text, kind.to_data(kind.parse(text)), agent.name)
    except Misfit as misfit:
        raise InvalidOutput(
            f"a hook gave {agent.name} an answer that does not fit its output_type: {misfit}"
        ) from None
