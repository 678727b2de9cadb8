"""This module builds ADK's `LlmRequest` in a shape that strict servers accept. It does no I/O."""

import copy
import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

import pydantic
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.tools.base_tool import BaseTool
from google.genai import types

from trioagent import MediaRefused, ModelMessage, ModelRequest

from .._content import Message, own_data, to_contents
from .._private_api import is_id_pairing_model
from .._refusals import adk_classes
from ._errors import Explained
from ._kinds import origin_of, takes_no_audio, uses_interactions
from ._options import apply_output_schema
from ._results import as_text_if_it_is, with_media_in_sight
from ._settings import apply_settings
from ._signatures import with_skip_signatures, without_foreign_data

# This text stands between a tool's result and the user's next message, where a stop left no reply.
NO_REPLY = "(No reply was given.)"

T = TypeVar("T", bound=pydantic.BaseModel)


def to_llm_request(
    request: ModelRequest, llm: BaseLlm, config: types.GenerateContentConfig | None = None
) -> LlmRequest:
    """Return a request that shares nothing with the arguments, so it may be changed in place."""
    origin = origin_of(llm)
    config = config.model_copy(deep=True) if config else types.GenerateContentConfig()
    config.system_instruction = request.instruction or None
    if request.tools:
        declarations = [
            types.FunctionDeclaration(
                name=tool.name,
                description=tool.description,
                parameters_json_schema=copy.deepcopy(dict(tool.parameters)),
            )
            for tool in request.tools
        ]
        config.tools = [types.Tool(function_declarations=declarations)]
    apply_settings(request.settings, config)
    apply_output_schema(request, llm, config)
    # ADK's models look here to learn whether there are tools. They never run them.
    tools = {t.name: BaseTool(name=t.name, description=t.description) for t in request.tools}

    # Gemini pairs calls with results by their order, and Vertex AI refuses ids it did not make.
    by_order = "Gemini" in adk_classes(llm) and not uses_interactions(llm)
    messages = request.transcript()
    ids = _wire_ids(messages, origin, make_up=not by_order)
    contents = to_contents(messages, origin)
    for content in contents:
        content.parts = [_make_acceptable(part, ids, tools) for part in content.parts or ()]
    contents = _alternating(with_media_in_sight(contents, llm, llm.model))
    contents = with_skip_signatures(contents, llm, llm.model)
    return LlmRequest(model=llm.model, contents=contents, config=config, tools_dict=tools)


def adapt_request(
    made: LlmRequest, messages: Sequence[Message], llm: BaseLlm, *, renamed: bool
) -> LlmRequest:
    """Return a request that ADK made of `messages`, with the ids and signatures that `llm` reads.

    It is `renamed` if a callback has chosen the model's name.
    """
    origin = origin_of(llm)
    pairs_by_id = is_id_pairing_model(llm) or uses_interactions(llm)
    said = [message for message in messages if isinstance(message, ModelMessage)]
    ours = {call.id for message in said for call in message.calls}
    ids = _wire_ids(said, origin, make_up=pairs_by_id)
    contents = copy.deepcopy(made.contents)
    for part in (part for content in contents for part in content.parts or ()):
        if (named := part.function_call or part.function_response) and named.id in ours:
            named.id = ids.get(named.id or "")
    name = made.model if renamed else llm.model
    contents = with_media_in_sight(without_foreign_data(contents, said, origin), llm, name)
    contents = with_skip_signatures(contents, llm, name)
    return made.model_copy(
        update={"model": name, "contents": contents, "config": own_copy(made.config)}
    )


def media_types_in(request: LlmRequest) -> list[str]:
    parts = [part for content in request.contents for part in content.parts or ()]
    responses = filter(None, (part.function_response for part in parts))
    of_results = (part for response in responses for part in response.parts or ())
    media = [part.inline_data or part.file_data for part in parts]
    more = [part.inline_data or part.file_data for part in of_results]
    return [each.mime_type or "" for each in media if each] + [m.mime_type or "" for m in more if m]


def check_audio(request: LlmRequest, llm: BaseLlm) -> None:
    """Refuse audio that the model cannot be sent, which LiteLLM would leave out in silence."""
    if takes_no_audio(llm) and any(kind.startswith("audio/") for kind in media_types_in(request)):
        raise Explained("cannot be sent audio: send a transcript instead", MediaRefused)


def own_copy(config: T) -> T:
    """Copy a config, so that one model of a fallback chain cannot change what the next is sent.

    A deep copy would fail, because the HTTP options may hold a client or an SSL context.
    """
    fields: dict[str, object] = {}
    for name, value in config:
        if isinstance(value, list | dict):
            fields[name] = value.copy()
        elif isinstance(value, types.HttpOptions | types.HttpRetryOptions):
            fields[name] = own_copy(value)
    return config.model_copy(update=fields)


def _wire_ids(messages: Iterable[Message], origin: str, *, make_up: bool) -> dict[str, str]:
    """Return ids that are unique in the request, and the same in every later one."""
    ids: dict[str, str] = {}
    taken: set[str] = set()
    for message in messages:
        for call in message.calls if isinstance(message, ModelMessage) else ():
            wire_id = own_data(call, origin).get("id")
            if not wire_id or wire_id in taken:
                if not make_up:
                    continue
                # Nine letters and digits is the one form that every server takes.
                wire_id = hashlib.sha256(call.id.encode()).hexdigest()[:9]
            ids[call.id] = wire_id
            taken.add(wire_id)
    return ids


def _make_acceptable(part: types.Part, ids: dict[str, str], tools: Collection[str]) -> types.Part:
    if named := part.function_call or part.function_response:
        named.id = ids.get(named.id or "")
        if named.name not in tools:  # A model can make up a name that its server won't read back.
            named.name = re.sub(r"[^a-zA-Z0-9_-]", "_", named.name or "")[:64] or "unnamed"
    return as_text_if_it_is(part)


def _alternating(contents: Iterable[types.Content]) -> list[types.Content]:
    """Make the user's and the model's contents alternate, and leave out those that are empty."""
    merged: list[types.Content] = []
    for content in contents:
        parts = content.parts or []
        if content.role == "model":
            parts = [p for p in parts if p.thought_signature or not (p.text or "").isspace()]
            if not any(p.function_call or (p.text and not p.thought) for p in parts):
                continue
        last = merged[-1].parts if merged and merged[-1].role == content.role else None
        if last and last[-1].function_response:
            merged.append(types.Content(role="model", parts=[types.Part(text=NO_REPLY)]))
        elif last:
            last += parts
            continue
        merged.append(types.Content(role=content.role, parts=parts))
    return merged
