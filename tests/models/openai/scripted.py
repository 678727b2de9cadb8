"""One server and one model for a whole table of cases, since a new client takes a while to make."""

from contextlib import aclosing, asynccontextmanager

from tests.support.servers.openai_chat import serve
from trioagent import ModelError, ModelRequest, OpenAIChat, Text, UserMessage


def user(*parts):
    parts = tuple(Text(part) if isinstance(part, str) else part for part in parts)
    return UserMessage(run_id="r", author="user", parts=parts)


class Scripted:
    """`requests` and `emitted` are those of the last `ask`."""

    def answer(self, request):
        reply = self._replies[min(len(self.requests), len(self._replies) - 1)]
        self.requests.append(request)
        return reply(request) if callable(reply) else reply

    async def ask(self, *replies, **fields):
        """Play these replies, of which the last repeats. Return the model's reply, or its error."""
        self._replies, self.requests, self.emitted = replies, [], []
        request = ModelRequest(**{"messages": [user("hi")]} | fields)
        try:
            return await self.model.generate(request, self.emitted.append)
        except ModelError as error:
            return error

    def had(self, field):
        return [field in request.json for request in self.requests]


@asynccontextmanager
async def scripted(**options):
    chat = Scripted()
    async with serve(chat.answer) as server:
        chat.model = OpenAIChat("m", base_url=server.url, **{"api_key": ""} | options)
        async with aclosing(chat.model):
            yield chat
