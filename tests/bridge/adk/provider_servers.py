"""The wire formats of Gemini, Anthropic and OpenAI, as steps for `openai_chat.serve`.

Each provider turns one script into its own stream, and reads a request back into common terms.
"""

import base64
import json
import ssl

import pytest

from tests.support.servers.openai_chat import DONE, Reply, delta, fragment

KEY = "dummy-key-0123456789"
# Not text, and with characters on which the two base64 alphabets differ.
SIGNATURE = base64.b64encode(b"\xfb\xff\xfe signed \x00").decode()

THEIR_WARNINGS = pytest.mark.filterwarnings(
    "ignore:Inheritance class AiohttpClientSession:DeprecationWarning",
    "ignore:Accessing the 'model_.*fields' attribute on the instance:DeprecationWarning",
    r"ignore:\[EXPERIMENTAL\]:UserWarning",
)


def root(server):
    return server.url.removesuffix("/v1")


def parts(*parts, finish=None, **fields):
    candidate = {"content": {"role": "model", "parts": list(parts)}} if parts else {}
    return {"candidates": [candidate | {"finishReason": finish} | fields]}


def event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def block(index, start, *deltas):
    return [
        event("content_block_start", index=index, content_block=start),
        *(event("content_block_delta", index=index, delta=delta) for delta in deltas),
    ]


class Provider:
    def says(self, *pieces, ending="stop"):
        return Reply(*self.begins(*pieces), *self.ends(ending))


class Gemini(Provider):
    def llm(self, server, monkeypatch):
        from google.adk.models.google_llm import Gemini

        # Loading the system's certificates for each client would be most of these tests' time.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        http = {"client_args": {"verify": tls}, "async_client_args": {"verify": tls, "ssl": tls}}
        options = {"api_key": KEY, "http_options": http}
        return Gemini(model="gemini-3-pro", base_url=root(server), client_kwargs=options)

    def begins(self, *pieces):
        return [parts({"text": piece}) for piece in pieces]

    def ends(self, ending):
        finish = {"stop": "STOP", "length": "MAX_TOKENS", "blocked": "SAFETY"}[ending]
        usage = {"promptTokenCount": 11, "candidatesTokenCount": 4, "thoughtsTokenCount": 3}
        return [parts(finish=finish) | {"usageMetadata": usage | {"totalTokenCount": 18}}]

    def thinks_and_calls(self, name, args):
        call = {"functionCall": {"name": name, "args": args}, "thoughtSignature": SIGNATURE}
        thoughts = [parts({"text": text, "thought": True}) for text in ("Let me ", "see.")]
        return Reply(*thoughts, parts(call), *self.ends("stop"))

    def cuts_a_call(self, name):
        pieces = [{"jsonPath": "$.city", "stringValue": "Os", "willContinue": True}]
        call = {"name": name, "partialArgs": pieces, "willContinue": True}
        return Reply(parts({"functionCall": call}), *self.ends("length"))

    def roles(self, body):
        return [content["role"] for content in body["contents"]]

    def signature(self, body):
        sent = body["contents"][1]["parts"][-1]["thoughtSignature"]
        return base64.b64encode(base64.urlsafe_b64decode(sent)).decode()

    def ids(self, body):
        call, result = (content["parts"][-1] for content in body["contents"][1:3])
        return call["functionCall"].get("id"), result["functionResponse"].get("id")


class Anthropic(Provider):
    def llm(self, server, monkeypatch):
        from google.adk.models.anthropic_llm import AnthropicLlm

        monkeypatch.setenv("ANTHROPIC_BASE_URL", root(server))
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        return AnthropicLlm(model="claude-test")

    def starts(self):
        usage = {"input_tokens": 11, "output_tokens": 1}
        message = {"id": "m", "type": "message", "role": "assistant", "model": "claude-test"}
        return event("message_start", message=message | {"content": [], "usage": usage})

    def begins(self, *pieces):
        deltas = [{"type": "text_delta", "text": piece} for piece in pieces]
        return [self.starts(), *block(0, {"type": "text", "text": ""}, *deltas)]

    def ends(self, ending):
        reason = {"stop": "end_turn", "length": "max_tokens", "blocked": "refusal"}[ending]
        last = event("message_delta", delta={"stop_reason": reason}, usage={"output_tokens": 7})
        return [last, event("message_stop")]

    def calls(self, index, name, arguments):
        start = {"type": "tool_use", "id": "srv_1", "name": name, "input": {}}
        return block(index, start, {"type": "input_json_delta", "partial_json": arguments})

    def thinks_and_calls(self, name, args):
        thinking = block(
            0,
            {"type": "thinking", "thinking": "", "signature": ""},
            *({"type": "thinking_delta", "thinking": text} for text in ("Let me ", "see.")),
            {"type": "signature_delta", "signature": SIGNATURE},
        )
        call = self.calls(1, name, json.dumps(args))
        return Reply(self.starts(), *thinking, *call, *self.ends("stop"))

    def cuts_a_call(self, name):
        return Reply(self.starts(), *self.calls(0, name, '{"city": "Os'), *self.ends("length"))

    def roles(self, body):
        return [message["role"].replace("assistant", "model") for message in body["messages"]]

    def signature(self, body):
        thinking = body["messages"][1]["content"][0]
        assert thinking["thinking"] == "Let me see."
        return thinking["signature"]

    def ids(self, body):
        call, result = (message["content"][-1] for message in body["messages"][1:3])
        return call["id"], result["tool_use_id"]


class LiteLlm(Provider):
    """LiteLLM in front of an OpenAI-compatible server."""

    def llm(self, server, monkeypatch):
        from google.adk.models.lite_llm import LiteLlm

        return LiteLlm("openai/test", api_base=server.url, api_key=KEY, max_retries=0)

    def begins(self, *pieces):
        return [delta(piece) for piece in pieces]

    def ends(self, ending):
        usage = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}
        usage["completion_tokens_details"] = {"reasoning_tokens": 3}
        finish = "content_filter" if ending == "blocked" else ending
        return [delta(finish=finish), {"choices": [], "usage": usage}, DONE]

    def thinks_and_calls(self, name, args):
        signed = {"google": {"thought_signature": SIGNATURE}}
        call = fragment(name, json.dumps(args), index=0, id="srv_1", extra_content=signed)
        thoughts = [delta(reasoning_content=text) for text in ("Let me ", "see.")]
        return Reply(*thoughts, call, *self.ends("tool_calls"))

    def cuts_a_call(self, name):
        return Reply(fragment(name, '{"city": "Os', index=0, id="srv_1"), *self.ends("length"))

    def roles(self, body):
        roles = {"assistant": "model", "tool": "user", "user": "user"}
        return [roles[message["role"]] for message in body["messages"]]

    def signature(self, body):
        return body["messages"][1]["tool_calls"][0]["extra_content"]["google"]["thought_signature"]

    def ids(self, body):
        call, result = body["messages"][1:3]
        return call["tool_calls"][0]["id"], result["tool_call_id"]


class LiteLlmToAnthropic(Anthropic):
    """LiteLLM reaches every provider but OpenAI through another client."""

    def llm(self, server, monkeypatch):
        from google.adk.models.lite_llm import LiteLlm

        return LiteLlm("anthropic/claude-test", api_base=root(server), api_key=KEY)
