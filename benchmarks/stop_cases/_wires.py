"""Chat Completions and Gemini requests as one kind of history, and replies in either form."""

import json
from typing import NamedTuple

# The tool by which an Agno team calls a member. It stands for the script's tool `child`.
DELEGATE = "delegate_task_to_member"


class Item(NamedTuple):
    kind: str  # "user", "model", "call" or "result"
    text: str = ""
    tool: str = ""
    id: str = ""


def read_chat(body):
    tools = {}
    for message in body["messages"]:
        text = message.get("content") or ""
        if not isinstance(text, str):
            text = "".join(part.get("text", "") for part in text)
        if message["role"] == "tool":
            id = message["tool_call_id"]
            yield Item("result", text, tools.get(id, ""), id)
        elif text and message["role"] in ("user", "assistant"):
            yield Item("user" if message["role"] == "user" else "model", text)
        for call in message.get("tool_calls") or ():
            tools[call["id"]] = call["function"]["name"].replace(DELEGATE, "child")
            yield Item("call", "", tools[call["id"]], call["id"])


def read_gemini(body):
    for content in body["contents"]:
        for part in content["parts"]:
            # Gemini pairs by name where there is no id.
            if call := part.get("functionCall"):
                yield Item("call", "", call["name"], call.get("id", call["name"]))
            elif result := part.get("functionResponse"):
                text = json.dumps(result["response"])
                yield Item("result", text, result["name"], result.get("id", result["name"]))
            elif part.get("text"):
                yield Item(content["role"], part["text"])


def _arguments(tool):
    return {
        "child": {"request": "Do your part."},
        DELEGATE: {"member_id": "child", "task": "Do your part."},
        "finish_task": {"result": "Done."},
    }.get(tool, {})


def write_chat(reply_id, text, calls, *, last, streamed):
    message = {"role": "assistant", "content": text or None}
    if calls:
        message["tool_calls"] = [
            {
                "index": index,
                "id": id,
                "type": "function",
                "function": {"name": tool, "arguments": json.dumps(_arguments(tool))},
            }
            for index, (id, tool) in enumerate(calls.items())
        ]
    finish = ("tool_calls" if calls else "stop") if last else None
    choice = {"index": 0, "delta" if streamed else "message": message, "finish_reason": finish}
    kind = "chat.completion.chunk" if streamed else "chat.completion"
    reply = {"id": reply_id, "object": kind, "created": 1, "model": "scripted", "choices": [choice]}
    if not streamed:
        return json.dumps(reply)
    return f"data: {json.dumps(reply)}\n\n" + ("data: [DONE]\n\n" if last else "")


def write_gemini(reply_id, text, calls, *, last, streamed):
    parts = [
        {"functionCall": {"id": id, "name": tool, "args": _arguments(tool)}}
        for id, tool in calls.items()
    ]
    candidate = {"content": {"role": "model", "parts": parts or [{"text": text}]}}
    if last:
        candidate["finishReason"] = "STOP"
    reply = json.dumps({"responseId": reply_id, "candidates": [candidate]})
    return f"data: {reply}\n\n" if streamed else reply
