"""One server and one model for a whole table of cases, since a new client takes a while to make."""

from contextlib import aclosing, asynccontextmanager

from tests.models.openai.scripted import Scripted
from tests.support.servers.openai_chat import serve
from trioagent import ModelMessage, ToolResult, ToolSpec
from trioagent.openai import OpenAIResponses

TOOL = ToolSpec(name="f", description="Do it.", parameters={"type": "object", "properties": {}})


@asynccontextmanager
async def scripted(**options):
    api = Scripted()
    async with serve(api.answer) as api.server:
        options = {"base_url": api.server.url, "api_key": ""} | options
        api.model = OpenAIResponses("m", **options)
        async with aclosing(api.model):
            yield api


def said(*parts):
    return ModelMessage(run_id="r", author="a", parts=parts)


def result(call, value="ok"):
    return ToolResult(run_id="r", author="a", call_id=call.id, name=call.name, value=value)


def kinds(request):
    """Return the role or the type of each item, with a star if it has an id."""
    items = request.json["input"]
    return [item.get("role", item["type"]) + "*" * ("id" in item) for item in items]
