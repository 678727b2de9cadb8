"""This module converts the parts of one ADK event into ours. It does no I/O.

Whatever cannot be carried over adds a line to the `lost` set that the caller passes.
"""

from collections.abc import Mapping
from typing import Any

from google.adk.events.event import Event
from google.genai import types

from trioagent import Reasoning, Text

from .._content import ModelPart, UserPart, from_model_parts, from_user_parts
from ..context._state import is_credential
from ..models._citations import sources_of

# ADK addresses these calls to its client, and not to a tool. Its model never sees them, and they
# can hold secrets.
_ADK_CLIENT_CALLS = ("adk_request_confirmation", "adk_request_credential", "adk_framework")


def said_in(event: Event) -> list[types.Part]:
    """Return what an event says, which is all but its responses and ADK's own calls."""
    parts = event.content.parts if event.content and not event.partial else None
    return [
        part
        for part in parts or ()
        if not part.function_response
        and not (part.function_call and part.function_call.name in _ADK_CLIENT_CALLS)
    ]


def calls_in(event: Event) -> list[types.FunctionCall]:
    return [part.function_call for part in said_in(event) if part.function_call]


def responses_in(event: Event) -> list[types.FunctionResponse]:
    return [each for each in event.get_function_responses() if each.name not in _ADK_CLIENT_CALLS]


def graph_of(event: Event) -> str | None:
    """Return the app's root graph, if the event is nothing but the output of one of its nodes."""
    # A graph that is a tool has the id of its call in place of a number.
    name, _, number = event.node_info.path.partition("/")[0].rpartition("@")
    return name if _is_an_output(event) and number.isdigit() else None


def _is_an_output(event: Event) -> bool:
    return event.output is not None and not event.content


def user_parts(event: Event, lost: set[str]) -> list[UserPart]:
    parts: list[UserPart] = []
    for part in said_in(event):
        try:
            parts += from_user_parts([part])
        except ValueError:
            lost.add("Put a line of text in place of what a user's message cannot hold here")
            parts.append(_in_place_of(part))
    return parts


def model_parts(event: Event, lost: set[str]) -> list[ModelPart]:
    parts: list[ModelPart] = []
    for part in said_in(event):
        try:
            parts += from_model_parts([part], _origin_of(event))
        except ValueError:
            lost.add("Put a line of text in place of media in a model's reply")
            parts.append(_in_place_of(part))
    if parts and (sources := sources_of(event)):
        parts.append(Reasoning("", extra={"origin": _origin_of(event), **sources}))
    return parts


def without_credentials(state: Mapping[str, Any], lost: set[str]) -> dict[str, Any]:
    secret = {k for k, v in state.items() if is_credential(k, v)}
    lost.update(f"Left out state[{key!r}], which holds a credential" for key in secret)
    return {key: value for key, value in state.items() if key not in secret}


def note_other_losses(event: Event, lost: set[str]) -> None:
    apart = event.author != "user" and (event.branch or event.isolation_scope) and said_in(event)
    for found, what in (
        (event.actions.artifact_delta, "Left out artifacts, which are not kept with the sessions"),
        (event.custom_metadata, "Left out the custom_metadata of events"),
        (event.grounding_metadata and not said_in(event), "Left out sources that have no answer"),
        (_is_an_output(event) and not graph_of(event), "Left out the outputs of tools' nodes"),
        (event.input_transcription or event.output_transcription, "Left out transcriptions"),
        (apart, "Joined branches into one conversation, which every agent now sees"),
    ):
        if found:
            lost.add(what)


def _in_place_of(part: types.Part) -> Text:
    if (link := part.file_data) is not None:
        return Text(f"[A file ({link.mime_type}) at {link.file_uri}]")
    blob = part.inline_data
    kind = blob.mime_type if blob else ", ".join(part.model_dump(exclude_none=True))
    return Text(f"[Not imported: {kind}]")


def _origin_of(event: Event) -> str:
    """Name the kind of model that can read the event's signatures, as `origin_of` does."""
    model = event.model_version or "gemini"
    if "gemini" in model:
        return "adk gemini"
    return "adk anthropic" if "claude" in model else f"adk {model}"
