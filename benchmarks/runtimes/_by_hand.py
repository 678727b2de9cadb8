"""Chat Completions as a program with no agent runtime writes them: schemas, and a reply."""

import inspect
import json

TYPES = {str: "string", int: "integer", bool: "boolean"}


def schemas_of(tools):
    return [{"type": "function", "function": _function(tool)} for tool in tools]


def _function(tool):
    parameters = inspect.signature(tool).parameters.values()
    schema = {
        "type": "object",
        "properties": {each.name: {"type": TYPES[each.annotation]} for each in parameters},
        "required": [each.name for each in parameters if each.default is each.empty],
    }
    return {"name": tool.__name__, "description": inspect.getdoc(tool), "parameters": schema}


def reply_of(pieces, calls):
    message = {"role": "assistant", "content": "".join(pieces)}
    return {**message, "tool_calls": calls} if calls else message


async def ask(client, messages, schemas, show):
    """Stream a reply with the `openai` package, call `show` with each piece, and return it."""
    pieces, calls = [], {}
    async for chunk in await client.chat.completions.create(
        model="bench", messages=messages, tools=schemas, stream=True
    ):
        for choice in chunk.choices:
            if text := choice.delta.content:
                pieces.append(text)
                show(text)
            for part in choice.delta.tool_calls or ():
                function = {"name": part.function.name, "arguments": ""}
                begun = {"id": part.id, "type": "function", "function": function}
                call = calls.setdefault(part.index, begun)
                call["function"]["arguments"] += part.function.arguments or ""
    return reply_of(pieces, list(calls.values()))


async def answer(call, tool):
    result = await tool(**json.loads(call["function"]["arguments"]))
    return {"role": "tool", "tool_call_id": call["id"], "content": result}
