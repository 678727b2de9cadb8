"""Having a model summarise the first messages of a conversation.

The request for a summary has to fit too. If it does not, huge messages are shortened, and only
the first messages are summarised. The next summary, if one is still needed, begins with that one.
"""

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
# The words for each way in which a reply can end without being a summary.
_NO_SUMMARY: dict[str | None, str] = {
    "length": "reached its token limit in a summary",
    "refusal": "declined to give a summary",
}


async def summarise(step: Step, agent: Agent, compaction: Compaction, cut: int) -> None:
    """Store a summary in place of the first `cut` messages, or of as many as its model takes."""
    messages = step.conversation.shown_to(agent.name)[:cut]
    model, fallback = compaction.model or agent.model, None if compaction.model else agent.fallback
    instruction = compaction.instruction
    settings = compaction._settings_beside(agent.model, agent.settings)
    room: int | None = None
    overflows = cut_replies = 0
    while True:
        await trio.lowlevel.checkpoint()  # A model and a write may both return without one.
        text, count = retold(messages, room)
        request = ModelRequest(
            agent=agent.name,
            instruction=instruction,
            messages=[UserMessage(run_id=step.run.id, author="user", parts=(Text(text),))],
            settings=settings,
            is_summary=True,
        )
        sender = Sender(step, request, None)
        try:
            reply = await sender.whole_reply(model, fallback)
        except ContextOverflow as error:
            if (overflows := overflows + 1) > MAX_SMALLER_REQUESTS:
                raise ContextOverflow(
                    f"the request for a summary of {agent.name}'s conversation is too long, "
                    "however much is left out: give its Compaction a model with more room, and "
                    f"resume. The last error was: {error}"
                ) from error
            logger.warning("a request for a summary was too long, so less is sent: %s", error)
            room = room_after_overflow(len(text), overflows)
            continue
        step.check_not_stopping()
        if reply.finish not in _NO_SUMMARY and (summary := text_of(reply.parts)).strip():
            break
        await sender.set_aside(reply)
        if reply.finish != "length" or ((cut_replies := cut_replies + 1) > 2 and fallback is None):
            raise _no_summary(agent, reply)
        logger.warning("a summary for %s was cut off, so it is asked for again", agent.name)
        if cut_replies == 1:
            # An agent's `max_tokens` is chosen for its answers, which may be far shorter than this.
            settings = compaction.settings or attrs.evolve(settings, max_tokens=None)
            instruction = f"{instruction}\n\n{_BE_BRIEF}"
        elif cut_replies > 2 and fallback is not None:
            model, fallback = fallback, None
        else:  # A local server also says "length" when the request has all but filled its context.
            room = room_after_overflow(len(text), 1)
    fields = {"text": summary, "usage": reply.usage, "model": reply.model}
    step.run.journal.add(step.event(Summary, replaces=count, **fields))
    await step.stored()


def _no_summary(agent: Agent, reply: ModelReply) -> ModelError:
    return ModelError(
        f"the model of {agent.name} {_NO_SUMMARY.get(reply.finish, 'gave an empty summary')}, so "
        "the history is as it was: resume to ask again, or give its Compaction another model, "
        "instruction or settings"
    )
