"""One turn passes from each kind of model to each other, and every server takes its history."""

import itertools
import json

import pytest

from tests.bridge.adk import provider_servers
from tests.bridge.adk.test_changing_models import GEMINI, look, signatures
from tests.support.servers import anthropic_messages as messages
from tests.support.servers import openai_chat
from tests.support.servers import openai_responses as responses
from trioagent import Agent, OpenAIChat, Runner
from trioagent.anthropic import Claude
from trioagent.openai import OpenAIResponses
from trioagent_bridge.adk import from_adk

pytestmark = provider_servers.THEIR_WARNINGS

# Claude, Responses, Gemini and OpenAIChat. Each ordered pair occurs once.
ORDER = "CRGOCGROGCORC"


class InTurn:
    def __init__(self, models):
        self.models = models
        self.order = iter(ORDER)

    async def generate(self, request, emit):
        return await self.models[next(self.order)].generate(request, emit)

    async def aclose(self):
        for model in self.models.values():
            await model.aclose()


@pytest.mark.slow
async def test_a_turn_moves_between_all_of_them(monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)  # Loading it would take most of the time.
    assert set(itertools.pairwise(ORDER)) == set(itertools.permutations("CRGO", 2))
    steps = [[messages.thinking("Claude's own."), messages.use("look")] for _ in range(3)]
    anthropic, openai = messages.Strict(*steps, [messages.text("Done.")]), responses.Strict()

    def respond(request):
        openai.check(request)
        return openai.responds(responses.thinks("GPT's own."), responses.calls("look"))

    async with (
        openai_chat.serve(anthropic) as claude,
        openai_chat.serve(respond) as gpt,
        openai_chat.serve(GEMINI.thinks_and_calls("look", {})) as gemini,
        openai_chat.serve(openai_chat.calls(("look", {}))) as chat,
    ):
        models = {
            "C": Claude("m", base_url=claude.url, thinking=2000),
            "R": OpenAIResponses("m", base_url=gpt.url),
            "G": from_adk(GEMINI.llm(gemini, None)),
            "O": OpenAIChat("m", base_url=chat.url),
        }
        async with Runner(Agent("agent", model=InTurn(models), tools=[look])) as runner:
            assert (await runner.run("go")).text == "Done."

    assert not anthropic.refusals
    for before, after in itertools.pairwise(map(messages.prompt, anthropic.accepted)):
        assert after[: len(before)] == before
    assert all(all(signatures(request)) for request in gemini.requests)
    private = ["Claude's own.", "sealed", "thoughtSignature", None]
    for server, own in zip((claude, gpt, gemini, chat), private, strict=True):
        sent = json.dumps(server.requests[-1].json)
        assert [words for words in private if words and words in sent] == [own] * bool(own)
