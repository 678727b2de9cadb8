"""Any history is accepted by a server that keeps Anthropic's rules, and its prefix stays cached."""

import itertools
import json

import anthropic
import attrs
import httpx2
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.claude.common import SEARCH, said, user
from tests.support.servers.anthropic_messages import (
    Strict,
    prompt,
    redacted,
    search,
    text,
    thinking,
    use,
)
from trioagent import Image, ModelRequest, Reasoning, Text, ToolCall, ToolResult
from trioagent.anthropic import Claude

words = st.sampled_from(["", " \n", "Yes.", "\ud800"])
replies = st.lists(st.sampled_from(["thinking", "redacted", "text", "search", "call"]), max_size=4)
foreign_parts = st.one_of(
    words.map(Text),
    st.just(Reasoning("Hm.", extra={"origin": "other", "block": thinking("Hm.")})),
    st.builds(
        ToolCall,
        name=st.sampled_from(["add", "made.up name", ""]),
        extra=st.sampled_from([{}, {"origin": "other", "id": "functions.add:0"}]),
    ),
)
steps = st.one_of(
    st.tuples(st.just("claude"), replies, st.sampled_from(["", "", "pause", "defer"])),
    st.tuples(st.just("claude"), st.just(["thinking", "call"]), st.sampled_from(["", "defer"])),
    st.tuples(
        st.just("user"), st.lists(words | st.just(Image(b"\x89PNG")), min_size=1, max_size=2)
    ),
    st.tuples(st.just("foreign"), st.lists(foreign_parts, max_size=3), st.sampled_from("ab")),
    st.tuples(st.just("interrupted"), words, words),
    st.tuples(st.just("summary"), st.integers(0, 6)),
    st.tuples(st.just("instruction"), words),
)


class Session:
    """A conversation with a strict server. The SDK is real, and only the socket is left out."""

    def __init__(self, thinking):
        self.server = Strict()
        transport = httpx2.MockTransport(self.respond)
        http = httpx2.AsyncClient(transport=transport, trust_env=False)
        client = anthropic.AsyncAnthropic(
            base_url="http://127.0.0.1", api_key="k", http_client=http
        )
        self.model = Claude("m", client=client, thinking=thinking, server_tools=[SEARCH])
        self.has_budget = type(thinking) is int
        self.messages = []
        self.system = ""
        self.ids = map(str, itertools.count())
        self.cached = []  # The last prompt, unless something in it has had to change.
        self.is_edited = False
        self.deferred = self.due = self.first = None

    def respond(self, request):
        # The server runs a tool that it had put off only if the request still has its use.
        if not self.server.accepted:
            is_due = self.due and self.due["tool_use_id"].encode() + b'"' in request.content
            self.server.steps[0] = [self.due, *self.first] if is_due else self.first
        reply = self.server.answer(json.loads(request.content))
        return httpx2.Response(reply.status, content=b"".join(reply.steps))

    def add(self, parts, author="a", **fields):
        parts = [attrs.evolve(p, id=next(self.ids)) if type(p) is ToolCall else p for p in parts]
        self.messages.append(message := attrs.evolve(said(*parts, **fields), author=author))
        for number, call in enumerate(message.calls):
            result = {"value": ["", " ", {}][number % 3], "error_code": "FAILED" * (number % 2)}
            self.messages.append(
                ToolResult(run_id="r", author=author, call_id=call.id, name=call.name, **result)
            )

    def edit(self):
        self.cached, self.is_edited = [], True

    def leave_the_turn(self):
        if self.deferred:
            self.edit()

    async def user(self, parts):
        self.leave_the_turn()
        self.messages.append(user(*parts))

    async def foreign(self, parts, author):
        self.leave_the_turn()
        self.add(parts, author)

    async def interrupted(self, thought, answer):
        self.leave_the_turn()
        self.add([Reasoning(thought), Text(answer)], interrupted=True)

    async def summary(self, cut):
        kept = itertools.dropwhile(lambda m: isinstance(m, ToolResult), self.messages[cut:])
        self.messages = [user("A summary."), *kept]
        self.edit()

    async def instruction(self, words):
        self.system = words
        self.edit()

    async def claude(self, kinds, server_tool):
        make = {
            "thinking": lambda: [thinking("Hm.")],
            "redacted": lambda: [redacted()],
            "text": lambda: [text("Yes.")],
            "search": search,
            "call": lambda: [use("add", a=1)],
        }
        kinds = ["thinking"] * self.has_budget + sorted(kinds, key=lambda kind: kind == "call")
        blocks = [block for kind in kinds for block in make[kind]()]
        asked, found = search()
        script = [blocks]
        self.due, self.deferred = self.deferred, None
        if server_tool == "pause" and "call" not in kinds:
            script = [[*script[0], asked], [found, text("Found.")]]
        elif server_tool == "defer" and "call" in kinds:
            script, self.deferred = [[*script[0], asked]], found

        self.first = script[0]
        self.server.steps, self.server.accepted, self.server.refusals = script, [], []
        request = ModelRequest(messages=self.messages, agent="a", instruction=self.system)
        reply = await self.model.generate(request, lambda part: None)
        self.add(reply.parts)

        assert reply.finish in ("stop", "tool_calls")
        assert len(self.server.refusals) <= self.is_edited
        assert all("different conversation" in words for words in self.server.refusals)
        if not self.server.refusals:
            assert prompt(self.server.accepted[0])[: len(self.cached)] == self.cached
        self.cached, self.is_edited = prompt(self.server.accepted[-1]), False


@settings(max_examples=settings().max_examples // 10)
@given(st.lists(steps, min_size=4, max_size=10), st.sampled_from([None, True, 2000]))
def test_any_history_is_accepted(steps, thinking):
    async def main():
        session = Session(thinking)
        for name, *arguments in [*steps, ("claude", ["text"], "")]:
            await getattr(session, name)(*arguments)

    trio.run(main)
