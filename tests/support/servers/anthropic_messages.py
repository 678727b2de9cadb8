"""Replies in the form of Anthropic's Messages API, and a server that keeps its documented rules.

    async with serve(Strict([thinking("Hm."), use("add", a=1)], [text("It is 1.")])) as server:
        model = Claude("m", base_url=server.url)

`serve` is that of `openai_chat`, which takes any path.
"""

import hashlib
import itertools
import json
import re

from .openai_chat import Reply, whole

THOUGHTS = ("thinking", "redacted_thinking")
USAGE = {"input_tokens": 10, "output_tokens": 5}
_ids = itertools.count()


def text(words, *citations):
    return {"type": "text", "text": words} | ({"citations": list(citations)} if citations else {})


def thinking(words):
    return {"type": "thinking", "thinking": words, "signature": "signed"}


def redacted():
    return {"type": "redacted_thinking", "data": "sealed"}


def use(name, **args):
    return {"type": "tool_use", "id": f"toolu_{next(_ids)}", "name": name, "input": args}


def search():
    """Return the use of a server's tool, and its result."""
    id = f"srvtoolu_{next(_ids)}"
    page = {"type": "web_search_result", "url": "https://a.example", "encrypted_content": "x"}
    return [
        {"type": "server_tool_use", "id": id, "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": id, "content": [page]},
    ]


def event(type, **fields):
    return f"event: {type}\ndata: {json.dumps({'type': type, **fields})}\n\n".encode()


def start(**usage):
    message = {"model": "m-dated", "role": "assistant", "content": [], "usage": USAGE | usage}
    return event("message_start", message=message)


def delta(index, type, **fields):
    return event("content_block_delta", index=index, delta={"type": type, **fields})


def block_events(index, block):
    """Stream one block, with what can be split in two pieces. An `input` may be raw text."""
    first, deltas = dict(block), []

    def pieces(kind, key, value):
        return [delta(index, kind, **{key: half}) for half in (value[:2], value[2:])]

    if block["type"] == "text":
        first = text("")
        deltas = [delta(index, "citations_delta", citation=c) for c in block.get("citations", ())]
        deltas += pieces("text_delta", "text", block["text"])
    elif block["type"] == "thinking":
        first |= {"thinking": "", "signature": ""}
        deltas = pieces("thinking_delta", "thinking", block["thinking"])
        deltas += [delta(index, "signature_delta", signature=block["signature"])]
    elif "input" in block:
        given, first["input"] = block["input"], {}
        raw = given if isinstance(given, str) else json.dumps(given) if given else ""
        deltas = pieces("input_json_delta", "partial_json", raw)
    begin = event("content_block_start", index=index, content_block=first)
    return [begin, *deltas, event("content_block_stop", index=index)]


def says(*blocks, stop=None, usage=None, **ending):
    blocks = [text(block) if isinstance(block, str) else block for block in blocks]
    stop = stop or ("tool_use" if any(b["type"] == "tool_use" for b in blocks) else "end_turn")
    events = [
        start(**(usage or {}) | {"output_tokens": 1}),
        event("ping"),
        *(each for index, block in enumerate(blocks) for each in block_events(index, block)),
        event(
            "message_delta",
            delta={"stop_reason": stop, **ending},
            usage={"output_tokens": (usage or USAGE).get("output_tokens", 5)},
        ),
        event("message_stop"),
    ]
    return Reply(b"".join(events))


def fails(status, message, type="invalid_request_error", headers=None):
    error = {"type": "error", "error": {"type": type, "message": message}}
    return whole(error, status=status, headers=headers)


def unmarked(value):
    """Return JSON without its marks for the cache, which are no part of a prompt."""
    if isinstance(value, dict):
        return {key: unmarked(item) for key, item in value.items() if key != "cache_control"}
    return [unmarked(item) for item in value] if isinstance(value, list) else value


def prompt(body):
    """Return what the cache goes by, as the text of each item in turn."""
    body = unmarked(body)
    blocks = [[m["role"], block] for m in body["messages"] for block in m["content"]]
    return [json.dumps(item) for item in (body.get("tools"), body.get("system"), *blocks)]


class Strict:
    """A script whose steps are each a list of blocks, or a `Reply`. The last one repeats.

    It refuses what Anthropic's server does, and signs each thought with all that came before it.
    """

    def __init__(self, *steps):
        self.steps = list(steps)
        self.accepted = []
        self.refusals = []

    def __call__(self, request):
        return self.answer(request.json)

    def answer(self, body):
        if problem := next(itertools.chain(_problems(body), _bad_signatures(body)), None):
            self.refusals.append(problem)
            return fails(400, problem)
        self.accepted.append(body)
        step = self.steps.pop(0) if len(self.steps) > 1 else self.steps[0]
        if isinstance(step, Reply):
            return step
        before, blocks = _without_thoughts(prompt(body)), []
        for block in step:
            if block["type"] in THOUGHTS:
                key = "signature" if block["type"] == "thinking" else "data"
                block = block | {key: _signature(before, block)}
            else:
                before.append(json.dumps(["assistant", block]))
            blocks.append(block)
        is_paused = step and step[-1]["type"] == "server_tool_use"
        is_paused = is_paused and all(block["type"] != "tool_use" for block in step)
        return says(*blocks, stop="pause_turn" if is_paused else None)


def _without_thoughts(items):
    return [item for item in items if not re.match(r'\["assistant", {[^{]*thinking"', item)]


def _signature(before, block):
    items = [json.loads(item) for item in before]
    signed = json.dumps([items, block.get("thinking")], sort_keys=True)
    return hashlib.sha256(signed.encode()).hexdigest()


def _bad_signatures(body):
    items = prompt(body)
    for index, item in enumerate(items[2:], 2):
        block = json.loads(item)[1]
        if block["type"] in THOUGHTS:
            expected = _signature(_without_thoughts(items[:index]), block)
            if block.get("signature", block.get("data")) != expected:
                yield (
                    "messages.1.content.0: Invalid `signature` in `thinking` block. "
                    "The block is bound to a different conversation."
                )


def _of_type(message, *types):
    return [block for block in message["content"] if block["type"] in types]


def _problems(body):
    messages = body["messages"]
    if json.dumps(body).count('"cache_control"') > 4:
        yield "A maximum of 4 blocks with cache_control may be provided."
    if [m["role"] for m in messages] != [
        ("user", "assistant")[n % 2] for n in range(len(messages))
    ]:
        yield "messages: roles must alternate, and the first must be the user's"
    if not messages or not all(message["content"] for message in messages):
        yield "messages: all messages must have non-empty content"
    if messages[-1]["role"] == "assistant" and not _of_type(messages[-1], "server_tool_use"):
        yield "This model does not support assistant message prefill."
    for block in [*body.get("system", ()), *(b for m in messages for b in m["content"])]:
        if block["type"] == "text" and not block["text"].strip():
            yield "messages: text content blocks must contain non-whitespace text"
        if block.get("is_error") and not block["content"]:
            yield "tool_result: content cannot be empty if `is_error` is true"
    for tool in body.get("tools", ()):
        if {"anyOf", "oneOf", "allOf"} & tool.get("input_schema", {}).keys():
            yield "input_schema does not support oneOf, allOf, or anyOf at the top level"
        names = tool.get("input_schema", {}).get("properties", ())
        if not all(re.fullmatch("[a-zA-Z0-9_.-]{1,64}", name) for name in names):
            yield "input_schema.properties: Property keys should match pattern"
    yield from _problems_with_calls(messages)
    yield from _problems_with_server_tools(messages)
    yield from _problems_with_thinking(body)


def _problems_with_calls(messages):
    uses = [block for message in messages for block in _of_type(message, "tool_use")]
    if len({block["id"] for block in uses}) < len(uses):
        yield "`tool_use` ids must be unique"
    for block in uses:
        if not all(re.fullmatch("[a-zA-Z0-9_-]{1,128}", block[key]) for key in ("id", "name")):
            yield "tool_use: String should match pattern '^[a-zA-Z0-9_-]+$'"
    for before, message in itertools.pairwise([{"content": []}, *messages, {"content": []}]):
        asked = [block["id"] for block in _of_type(before, "tool_use")]
        first = [block.get("tool_use_id") for block in message["content"][: len(asked)]]
        if first != asked or len(_of_type(message, "tool_result")) != len(asked):
            yield "`tool_use` ids were found without `tool_result` blocks immediately after"


def _problems_with_server_tools(messages):
    waiting = set()
    for message in messages:
        for block in message["content"]:
            if block["type"] == "server_tool_use":
                waiting.add(block["id"])
            elif block["type"] == "web_search_tool_result":
                if block["tool_use_id"] not in waiting:
                    yield "Each result block must have a `server_tool_use` block before it."
                waiting.discard(block["tool_use_id"])
            elif waiting and message["role"] == "user" and block["type"] != "tool_result":
                yield f"{min(waiting)} was found without a `web_search_tool_result` block"


def _problems_with_thinking(body):
    messages = body["messages"]
    if any(m["content"][-1]["type"] in THOUGHTS for m in messages):
        yield "The final block in an assistant message cannot be `thinking`."
    if body.get("thinking", {}).get("type") != "enabled":
        return
    if body["max_tokens"] <= body["thinking"]["budget_tokens"]:
        yield "`max_tokens` must be greater than `thinking.budget_tokens`."
    users = [n for n, m in enumerate(messages) if m["role"] == "user"]
    began = max(n for n in users if not _of_type(messages[n], "tool_result"))
    if began < users[-1] and messages[began + 1]["content"][0]["type"] not in THOUGHTS:
        yield "When `thinking` is enabled, a final `assistant` message must start with a thought."
