"""A streamed reply as server-sent events, in Chat Completions, Responses or Claude's Messages.

Each function takes the reply's pieces of text, and the `n` of each call that it makes to `echo`.
"""

import json


def _line(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n"


def _arguments(n):
    return json.dumps({"n": n})


def chat(words, calls):
    def event(choices, **more):
        head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1}
        return _line({**head, "model": "bench", "choices": choices, **more})

    def delta(finish=None, **delta):
        return event([{"index": 0, "delta": delta, "finish_reason": finish}])

    yield delta(role="assistant", content=words[0])
    for word in words[1:]:
        yield delta(content=word)
    for index, n in enumerate(calls):
        function = {"name": "echo", "arguments": _arguments(n)}
        call = {"index": index, "id": f"call_{n}", "type": "function", "function": function}
        yield delta(tool_calls=[call])
    yield delta("tool_calls" if calls else "stop")
    yield event([], usage={"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2})
    yield "data: [DONE]\n\n"


def responses(words, calls):
    def event(kind, **fields):
        return _line({"type": f"response.{kind}", **fields})

    response = {"id": "resp_1", "object": "response", "model": "bench"}
    yield event("created", response={**response, "status": "in_progress", "output": []})
    message = {"type": "message", "id": f"msg_{min(calls, default='last')}", "role": "assistant"}
    yield event("output_item.added", output_index=0, item={**message, "content": []})
    place = {"item_id": message["id"], "output_index": 0, "content_index": 0}
    for word in words:
        yield event("output_text.delta", **place, delta=word)
    text = {"type": "output_text", "text": "".join(words), "annotations": []}
    output = [{**message, "status": "completed", "content": [text]}]
    yield event("output_item.done", output_index=0, item=output[0])
    for index, n in enumerate(calls, 1):
        call = {"type": "function_call", "id": f"fc_{n}", "call_id": f"call_{n}", "name": "echo"}
        output.append({**call, "status": "completed", "arguments": _arguments(n)})
        yield event("output_item.added", output_index=index, item={**call, "arguments": ""})
        yield event("output_item.done", output_index=index, item=output[-1])
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    ended = {**response, "status": "completed", "output": output, "usage": usage}
    yield event("completed", response=ended)


def claude(words, calls):
    def block(index, start, deltas):
        yield _line({"type": "content_block_start", "index": index, "content_block": start})
        for delta in deltas:
            yield _line({"type": "content_block_delta", "index": index, "delta": delta})
        yield _line({"type": "content_block_stop", "index": index})

    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "model": "bench"}
    yield _line({"type": "message_start", "message": {**message, "content": [], "usage": usage}})
    texts = [{"type": "text_delta", "text": word} for word in words]
    yield from block(0, {"type": "text", "text": ""}, texts)
    for index, n in enumerate(calls, 1):
        call = {"type": "tool_use", "id": f"call_{n}", "name": "echo", "input": {}}
        yield from block(index, call, [{"type": "input_json_delta", "partial_json": _arguments(n)}])
    stop = {"stop_reason": "tool_use" if calls else "end_turn"}
    yield _line({"type": "message_delta", "delta": stop, "usage": usage})
    yield _line({"type": "message_stop"})


# By the last part of the request's path.
WIRES = {"completions": chat, "responses": responses, "messages": claude}
