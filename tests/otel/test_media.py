"""What spans say about the media in a result."""

from tests.support.basics import scripted
from trioagent import Image, Runner, tool
from trioagent.otel import Tracing
from trioagent.testing import call


async def test_spans_name_a_picture_and_hold_none_of_it(provider):
    look = tool(lambda: Image(bytes(100_000)), name="look")
    agent = scripted(call("look"), "Seen.", tools=[look])
    async with Runner(agent, tracing=Tracing(provider, content=True)) as runner:
        await runner.run("go")
    recorded = str([dict(span.attributes) for span in provider.spans()])
    assert "[Image: image/png, 100,000 bytes]" in recorded
    assert len(recorded) < 10_000
