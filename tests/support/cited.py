"""An agent whose answer is cut off and has sources, for the front ends to show."""

import attrs

from trioagent import Agent, AgentTool, Citation, Usage
from trioagent.testing import ScriptedModel, call

ANSWER = "Café au lait is"
USAGE = Usage(
    input_tokens=100,
    output_tokens=20,
    cache_read_tokens=60,
    cache_write_tokens=30,
    reasoning_tokens=15,
)
CITATIONS = (
    Citation(url="https://example.com/coffee", title="Coffee", start=0, end=4),
    Citation(url="https://example.com/coffee", title="Coffee", start=5, end=12),
    Citation(url="javascript:alert(1)", title="<b>Milk</b>\x1b[2J"),
)


class Billed(ScriptedModel):
    async def generate(self, request, emit):
        reply = await super().generate(request, emit)
        reply = attrs.evolve(reply, usage=USAGE, model=f"{request.agent}-v1")
        if getattr(reply.parts[0], "text", None) != ANSWER:
            return reply
        return attrs.evolve(reply, finish="length", citations=CITATIONS)


def cited_agent():
    """It takes two replies, and a nested run takes one."""
    helper = Agent("helper", model=Billed(["Ask a barista."]))
    model = Billed([call("helper", request="coffee?"), ANSWER])
    return Agent("desk", model=model, tools=[AgentTool(helper)])


agent = cited_agent()  # For the command line.
