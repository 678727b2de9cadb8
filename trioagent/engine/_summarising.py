"""Having a model summarise the first messages of a conversation.

The request for a summary has to fit too. If it does not, huge messages are shortened, and only
the first messages are summarised. The next summary, if one is still needed, begins with that one.
"""

import itertools
import logging

import attrs
import trio

from ..agents._agent import Agent
from ..agents._compaction import Compaction, retold, room_after_overflow
from ..records._errors import ContextOverflow, ModelError
from ..records._events import Summary, UserMessage, text_of
from ..records._limits import MAX_SMALLER_REQUESTS
from ..records._parts import Text
from ..records._request import ModelReply, ModelRequest
from ._sending import Sender
from ._step import Step

logger = logging.getLogger("trioagent")

_BE_BRIEF = "Your last summary was cut off for its length, so keep this one short."
# The endings of a reply that is whole, and yet no summary.
_NO_SUMMARY: dict[str | None, str] = {
    "length": "reached its token limit in a summary",
    "refusal": "declined to give a summary",
}


async def summarise(step: Step, agent: Agent, compaction: Compaction, cut: int) -> None:
    """Store a summary in place of the first `cut` messages, or of as many as its model takes."""
    messages = step.conversation.shown_to(agent.name)[:cut]
    settings = compaction._settings_beside(agent.model, agent.settings)
    room: int | None = None
    for tries in itertools.count(1):
        await trio.lowlevel.checkpoint()  # Neither a model nor a write need have one.
        text, count = retold(compaction, messages, room)
        request = ModelRequest(
            agent=agent.name,
            instruction=compaction.instruction,
            messages=[UserMessage(run_id=step.run.id, author="user", parts=(Text(text),))],
            settings=settings,
        )
        try:
            reply = await _whole_summary(step, agent, compaction, request)
            break
        except ContextOverflow as error:
            if tries > MAX_SMALLER_REQUESTS:
                raise ContextOverflow(
                    f"the request for a summary of {agent.name}'s conversation is too long, "
                    "however much is left out: give its Compaction a model with more room, and "
                    f"resume. The last error was: {error}"
                ) from error
            logger.warning("a request for a summary was too long, so less is sent: %s", error)
            room = room_after_overflow(len(text), tries)
    fields = {"text": text_of(reply.parts), "usage": reply.usage, "model": reply.model}
    step.run.journal.add(step.event(Summary, replaces=count, **fields))
    await step.stored()


async def _whole_summary(
    step: Step, agent: Agent, compaction: Compaction, request: ModelRequest
) -> ModelReply:
    """Return a reply that can stand for the history. If the first is cut short, ask once more."""
    model, fallback = compaction.model or agent.model, None if compaction.model else agent.fallback
    sender = Sender(step, request, None)
    if (reply := await sender.whole_reply(model, fallback)).finish == "length":
        await sender.set_aside(reply)
        # An agent's `max_tokens` is chosen for its answers, which may be far shorter than this.
        settings = compaction.settings or attrs.evolve(request.settings, max_tokens=None)
        instruction = f"{request.instruction}\n\n{_BE_BRIEF}"
        request = attrs.evolve(request, instruction=instruction, settings=settings)
        sender = Sender(step, request, None)
        reply = await sender.whole_reply(model, fallback)
    step.check_not_stopping()
    if reply.finish not in _NO_SUMMARY and text_of(reply.parts).strip():
        return reply
    await sender.set_aside(reply)
    raise ModelError(
        f"the model of {agent.name} {_NO_SUMMARY.get(reply.finish, 'gave an empty summary')}, so "
        "the history is as it was: resume to ask again, or give its Compaction another model, "
        "instruction or settings"
    )
