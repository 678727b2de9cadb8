"""Code that wraps OpenAIChat, or calls it itself, and knows nothing of a reply's `finish`."""

import pytest

from tests.support.servers.openai_chat import DONE, Reply, delta, serve
from trioagent import Agent, ModelError, ModelMessage, ModelReply, OpenAIChat, Runner

USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}


class Redacting:
    def __init__(self, model):
        self.model, self.aclose = model, model.aclose

    async def generate(self, request, emit):
        reply = await self.model.generate(request, lambda part: emit(type(part)("***")))
        return ModelReply([type(part)("***") for part in reply.parts], usage=reply.usage)


async def test_a_wrapper_that_makes_its_own_reply_fails_the_run_and_the_tokens_count():
    replies = [
        Reply(delta(reasoning="secret"), delta(finish="length"), USAGE, DONE),
        Reply(delta(reasoning="secret"), delta(finish="content_filter"), USAGE, DONE),
        Reply(delta("secret"), USAGE, delta(finish="error") | {"error": {"message": "oom"}}, DONE),
    ]
    async with serve(*replies) as server:
        model = Redacting(OpenAIChat("m", base_url=server.url))
        async with Runner(Agent("a", model=model)) as runner:
            for words in "max_tokens", "filter", "oom":
                with pytest.raises(ModelError, match=words):
                    await runner.run("go", run_id=words)
                [(record, events)] = await runner.tree(words)
                [cut] = [each for each in events if isinstance(each, ModelMessage)]
                assert (record.usage.tokens, cut.interrupted) == (9, True)
                assert [part.text for part in cut.parts] == ["***"]
