"""Replies in the form of OpenAI's Responses API, for the server in `openai_chat.py`.

    async with serve(responds(thinks("Hm."), calls("add", a=1)), responds("It is 1.")) as server:
        model = OpenAIResponses("m", base_url=server.url)

`Strict` also holds each request to the rules by which OpenAI refuses an `input`.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from tests.support.servers.openai_chat import Reply, Request, whole

USAGE = {"input_tokens": 7, "output_tokens": 2, "total_tokens": 9}

_numbers = itertools.count()


def says(text: str, **fields: Any) -> dict:
    content = {"type": "output_text", "text": text, "annotations": fields.pop("annotations", [])}
    return item("message", "msg", role="assistant", content=[content]) | fields


def thinks(*summaries: str, **fields: Any) -> dict:
    summary = [{"type": "summary_text", "text": text} for text in summaries]
    thought = item("reasoning", "rs", summary=summary, content=[])
    return thought | {"encrypted_content": f"sealed {thought['id']}"} | fields


def calls(name: str, arguments: str | None = None, **args: Any) -> dict:
    arguments = json.dumps(args) if arguments is None else arguments
    call = item("function_call", "fc", name=name, arguments=arguments)
    return call | {"call_id": call["id"].replace("fc", "call")}


def searches(query: str = "q") -> dict:
    return item("web_search_call", "ws", action={"type": "search", "query": query})


def item(kind: str, prefix: str, **fields: Any) -> dict:
    return {"type": kind, "id": f"{prefix}_{next(_numbers)}", "status": "completed", **fields}


def events(*items: dict) -> Iterator[dict]:
    """Yield the events that stream these items, with each text in pieces of four characters."""
    yield {"type": "response.created", "response": {"status": "in_progress", "error": None}}
    for index, each in enumerate(items):
        where = {"output_index": index, "item_id": each["id"]}
        empty = {"content": [], "summary": [], "arguments": "", "encrypted_content": "partial"}
        begun = each | {k: v for k, v in empty.items() if k in each} | {"status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": index, "item": begun}
        texts = [
            (p["type"], p.get("text") or p.get("refusal"), {}) for p in each.get("content", [])
        ]
        for number, part in enumerate(each.get("summary", [])):
            texts.append(("reasoning_summary_text", part["text"], {"summary_index": number}))
        texts.append(("function_call_arguments", each.get("arguments"), {}))
        for kind, text, more in texts:
            for piece in re.findall("(?s).{1,4}", text or ""):
                yield {"type": f"response.{kind}.delta", "delta": piece, **where, **more}
        yield {"type": "response.output_item.done", "output_index": index, "item": each}


def response(*items: dict, **fields: Any) -> dict:
    usual = {"object": "response", "status": "completed", "model": "m-2030", "error": None}
    return usual | {"usage": USAGE, "output": list(items)} | fields


def responds(*given: dict | str, **fields: Any) -> Reply:
    """A whole stream. A string is a message, and `fields` are those of the last response."""
    items = [says(each) if isinstance(each, str) else each for each in given]
    last = response(*items, **fields)
    return Reply(*events(*items), {"type": f"response.{last['status']}", "response": last})


def refuses(message: str, *, status: int = 400, **fields: Any) -> Reply:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": None}
    return whole({"error": error | fields}, status=status)


class Strict:
    """What OpenAI knows of the items that it has given. `check` asserts that it takes a request."""

    def __init__(self) -> None:
        self._given: dict[str, dict] = {}
        self._follower: dict[str, str | None] = {}
        self._reasoning: dict[str, str] = {}

    def responds(self, *items: dict, **fields: Any) -> Reply:
        reasoning = None
        for each, after in itertools.zip_longest(items, items[1:]):
            self._given[each["id"]] = each
            if each["type"] == "reasoning":
                reasoning = each["id"]
                self._follower[reasoning] = after and after["id"]
            elif reasoning:
                self._reasoning[each["id"]] = reasoning
        return responds(*items, **fields)

    def check(self, request: Request) -> None:
        assert request.json["store"] is False
        items = request.json["input"]
        ids = [each["id"] for each in items if "id" in each]
        assert len(ids) == len(set(ids)), "Duplicate item found"
        assert set(ids) <= self._given.keys(), "Item with id not found"
        for index, each in enumerate(items):
            self._check_fields(each)
            if each["type"] == "reasoning":
                following = [after.get("id", "") for after in items[index + 1 : index + 2]]
                assert following == [self._follower[each["id"]]], "Reasoning has no following item"
            elif needed := self._reasoning.get(each.get("id")):
                assert needed in ids[: ids.index(each["id"])], "An item lacks its reasoning"
        _check_calls(items)

    def _check_fields(self, each: dict) -> None:
        given = self._given.get(each.get("id"), {})
        assert each["type"] == given.get("type", each["type"])
        match each["type"]:
            case "reasoning":
                assert each.keys() == {"type", "id", "summary", "encrypted_content"}
                assert each["encrypted_content"] == given["encrypted_content"]
            case "message" if each["role"] == "user":
                assert each.keys() == {"type", "role", "content"}
                assert {part["type"][:6] for part in each["content"]} == {"input_"}
            case "message" if given:
                assert {part["type"] for part in each["content"]} == {"output_text"}
                assert (each["status"], each.get("phase")) == ("completed", given.get("phase"))
            case "message":
                assert each["content"].strip()
                assert each.keys() <= {"type", "role", "content", "phase"}
            case "function_call":
                assert re.fullmatch(r"[\w-]{1,64}", each["name"], re.ASCII)
                assert 0 < len(each["call_id"]) <= 64
                assert isinstance(json.loads(each["arguments"]), dict)
            case "function_call_output":
                output = each["output"]
                kinds = set() if isinstance(output, str) else {part["type"] for part in output}
                assert kinds <= {"input_text", "input_image", "input_file"}
            case _:
                assert each == given


def _check_calls(items: list[dict]) -> None:
    made, waiting = set(), set()
    for each in items:
        if each["type"] == "function_call":
            assert each["call_id"] not in made, "Duplicate call_id"
            made.add(each["call_id"])
            waiting.add(each["call_id"])
        elif each["type"] == "function_call_output":
            assert each["call_id"] in waiting, "No tool call found for function call output"
            waiting.remove(each["call_id"])
        elif each.get("role") == "user":
            assert not waiting, "No tool output found for function call"
    assert not waiting, "No tool output found for function call"
