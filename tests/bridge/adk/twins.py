"""Running one ADK app twice: on ADK's own runner, and on ours."""

import collections
import copy
import difflib
import json
import pprint
import re
import sys
from typing import Any

import attrs
import pytest
from google.adk.apps import App
from google.adk.artifacts import InMemoryArtifactService
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import Runner as AdkRunner
from google.adk.sessions import InMemorySessionService
from google.genai import types

from trioagent import Runner
from trioagent_bridge import call_asyncio
from trioagent_bridge.adk import from_adk

ADKS_WARNINGS = [
    pytest.mark.filterwarnings(r"ignore:\[EXPERIMENTAL\]"),
    pytest.mark.filterwarnings("ignore:(Loop|Sequential|Parallel)Agent is deprecated"),
    pytest.mark.filterwarnings("ignore:global_instruction field is deprecated"),
    pytest.mark.filterwarnings("ignore:The `plugins` argument is deprecated"),
]
_LOOPS = [pytest.param("trio-asyncio", marks=pytest.mark.slow)] * (sys.version_info < (3, 14))
ON_BOTH_LOOPS = [
    pytest.mark.usefixtures("loop_kind"),
    pytest.mark.parametrize("loop_kind", [*_LOOPS, "thread"], indirect=True),
]


def use(tool, /, **args):
    return types.Part.from_function_call(name=tool, args=args)


def says(text):
    return LlmResponse(content=types.ModelContent(text))


class Script(BaseLlm):
    """Gives each agent its replies in turn, and keeps what it was asked."""

    model: str = "script"
    replies: Any
    requests: Any

    async def generate_content_async(self, llm_request, stream=False):
        agent = (llm_request.config.labels or {}).get("adk_agent_name", "summarizer")
        self.requests[agent].append(_dump(llm_request))
        reply = self.replies[agent][len(self.requests[agent]) - 1]
        if isinstance(reply, Exception):
            raise reply
        if not isinstance(reply, LlmResponse):
            tokens = 100 * len(llm_request.contents)
            usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=tokens)
            content = types.Content(role="model", parts=types.ModelContent(reply).parts)
            reply = LlmResponse(content=content, usage_metadata=usage)
        yield copy.deepcopy(reply)


def _dump(request):
    config = request.config.model_copy(update={"response_schema": None})
    fields = config.model_dump(mode="json", exclude_none=True)
    return {
        "model": request.model,
        "instruction": fields.pop("system_instruction", None),
        "contents": [each.model_dump(mode="json", exclude_none=True) for each in request.contents],
        "tools": fields.pop("tools", []),
        "schema": request.config.response_schema,
        "config": fields,
    }


@attrs.define
class Seen:
    """All that is compared. An app writes its tool calls and callbacks to `log`."""

    requests: dict = attrs.Factory(lambda: collections.defaultdict(list))
    log: list = attrs.Factory(list)
    state: dict = attrs.Factory(dict)
    answers: list = attrs.Factory(list)

    def model(self, kind=Script, /, **replies):
        return kind(replies=replies, requests=self.requests)


@attrs.frozen
class Reply:
    """A turn that answers the open question."""

    value: Any


async def on_both(make, *turns, state=None):
    """`make(seen)` returns an agent or an app. Return what ADK made of it, and what we did."""
    theirs, ours, turns = Seen(), Seen(), turns or ["go"]
    await call_asyncio(_on_adk, make(theirs), theirs, turns, state)
    await _on_ours(make(ours), ours, turns, state)
    return theirs, ours


def assert_same(theirs, ours):
    lines = [pprint.pformat(_comparable(seen), width=160).splitlines() for seen in (theirs, ours)]
    difference = "\n".join(difflib.unified_diff(*lines, "ADK", "ours", n=1, lineterm=""))
    assert _comparable(ours) == _comparable(theirs), difference


def _comparable(seen):
    """Each runner makes up its own ids for calls."""
    requests = json.dumps(seen.requests, default=repr)
    requests = re.sub(r"adk-[-0-9a-f]{36}|call_[0-9a-f]{24}", "ID", requests)
    return [seen.log, json.loads(requests), seen.state, seen.answers]


async def same(make, *turns, state=None):
    theirs, ours = await on_both(make, *turns, state=state)
    assert_same(theirs, ours)
    assert not any(isinstance(answer, Failed) for answer in ours.answers), ours.answers
    return ours


@attrs.frozen
class Failed:
    error: Exception = attrs.field(eq=False)


async def _on_adk(part, seen, turns, state):
    app = part if isinstance(part, App) else App(name="app", root_agent=part)
    sessions, names = InMemorySessionService(), {"user_id": "default", "session_id": "s"}
    runner = AdkRunner(
        app=app, session_service=sessions, artifact_service=InMemoryArtifactService()
    )
    await sessions.create_session(app_name=app.name, state=copy.deepcopy(state), **names)
    waiting = None
    for turn in turns:
        message = types.UserContent(_response(waiting, turn) if isinstance(turn, Reply) else turn)
        answer = ""
        try:
            async for event in runner.run_async(new_message=message, **names):
                for call in event.get_function_calls():
                    waiting = call if call.id in (event.long_running_tool_ids or ()) else waiting
                parts = (event.content and event.content.parts) or ()
                text = "".join(part.text for part in parts if part.text and not part.thought)
                if event.is_final_response():
                    answer = text or event.output or answer
        except Exception as error:
            answer = Failed(error)
        seen.answers.append(answer)
    await runner.close()
    seen.state = (await sessions.get_session(app_name=app.name, **names)).state


def _response(call, reply):
    value = {"confirmed": reply.value} if isinstance(reply.value, bool) else reply.value
    response = types.FunctionResponse(id=call.id, name=call.name, response=value)
    return types.Part(function_response=response)


async def _on_ours(part, seen, turns, state):
    agent, record = from_adk(part, artifact_service=InMemoryArtifactService()), None
    async with Runner(agent, app="app") as runner:
        for turn in turns:
            if isinstance(turn, Reply):
                [question] = record.questions
                block = runner.resume(record.id, answers={question.call_id: turn.value})
            else:
                block = runner.start(turn, session="s", state=None if record else state)
            try:
                async with block as run:
                    seen.answers.append((record := await run.wait()).text)
            except Exception as error:
                seen.answers.append(Failed(error))
        seen.state = (await runner.session("s")).state
