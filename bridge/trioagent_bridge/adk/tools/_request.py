"""This module lets ADK's `process_llm_request` edit one of our requests. It does no I/O."""

from collections.abc import Iterator, Sequence

import attrs
from google.adk.models.llm_request import LlmRequest
from google.adk.tools.base_tool import BaseTool
from google.genai import types

from trioagent import ModelMessage, ModelRequest, Text, ToolResult, ToolSpec, UserMessage

from .._content import Message, from_user_parts, media_of_response, to_contents
from .._declarations import to_spec
from .._refusals import IN_THE_MODEL, Unsupported

_CARRIED = {"contents", "config", "tools_dict"}
_CARRIED_CONFIG = {"system_instruction", "tools"}


class RequestDraft:
    """Our request as an `llm_request` for `tools` to edit. Errors name those tools as `who`."""

    def __init__(self, request: ModelRequest, tools: Sequence[BaseTool], who: str) -> None:
        self._request = request
        self._own = {tool.name for tool in tools} & {spec.name for spec in request.tools}
        self._who = who
        self.llm_request = LlmRequest(contents=to_contents(request.transcript()))
        self.llm_request.config.system_instruction = request.instruction or None

    def edited(self) -> ModelRequest:
        """Return our request with the edits, or raise `Unsupported` if it cannot hold one."""
        llm_request, blank = self.llm_request, LlmRequest()
        settings = [k for k, v in llm_request if k not in _CARRIED and v != getattr(blank, k)]
        settings += [k for k, v in llm_request.config if k not in _CARRIED_CONFIG and v is not None]
        if settings:
            raise Unsupported(
                f"{self._who} set {', '.join(settings)} in the request, which is the model's to "
                "set: use from_adk(llm, config=...)"
            )
        return attrs.evolve(
            self._request,
            instruction=self._instruction(),
            messages=tuple(self._messages()),
            tools=self._tools(),
        )

    def _instruction(self) -> str:
        text = self.llm_request.config.system_instruction or ""
        if not isinstance(text, str):
            raise Unsupported(f"{self._who} set a system_instruction that is no string: use text")
        return "\n\n".join(filter(None, [text, *self.llm_request._dynamic_instructions]))

    def _tools(self) -> tuple[ToolSpec, ...]:
        declared: dict[str, ToolSpec] = {}
        for tool in self.llm_request.config.tools or ():
            if not isinstance(tool, types.Tool):
                raise Unsupported(f"{self._who} adds a {type(tool).__name__}: use append_tools")
            fields = dict(tool)
            specs = map(to_spec, fields.pop("function_declarations", None) or ())
            declared.update((spec.name, spec) for spec in specs)
            if kinds := [kind for kind, value in fields.items() if value is not None]:
                raise Unsupported(f"{self._who} adds {', '.join(kinds)}, which {IN_THE_MODEL}")
        if unlisted := declared.keys() - self._own:
            raise Unsupported(
                f"{self._who} adds {', '.join(sorted(unlisted))} to the request only, where a "
                "resumed run would not find it: return it from a toolset's get_tools"
            )
        offered = (s for s in self._request.tools if s.name in declared or s.name not in self._own)
        return tuple(declared.get(spec.name, spec) for spec in offered)

    def _messages(self) -> Iterator[Message]:
        """Yield the edited messages. One that was left alone keeps what its provider needs."""
        originals, groups = to_contents(self._request.transcript()), _grouped(self._request)
        start = 0
        for content in self.llm_request.contents:
            try:
                found = originals.index(content, start)
            except ValueError:
                yield from self._new(content)
            else:
                yield from groups[found]
                start = found + 1

    def _new(self, content: types.Content) -> Iterator[Message]:
        messages, parts = self._request.messages, content.parts or []
        run_id, author = messages[-1].run_id, self._request.agent or self._who
        results = {m.call_id: m for m in messages if isinstance(m, ToolResult)}
        rest = []
        for part in parts:
            if (response := part.function_response) and response.id in results:
                result, value = results[response.id], response.response
                same = to_contents([result])[0].parts == [part]
                media = tuple(media_of_response(response.parts))
                edited = attrs.evolve(result, value=value, error_code=None, parts=media)
                yield result if same else edited
            else:
                rest.append(part)
        try:
            ours = from_user_parts(rest)
        except ValueError as error:
            raise Unsupported(f"{self._who} edited the request's contents, but {error}") from None
        texts = tuple(part for part in ours if isinstance(part, Text))
        if content.role == "model" and len(texts) == len(ours):
            yield ModelMessage(run_id=run_id, author=author, parts=texts)
        elif ours:
            yield UserMessage(run_id=run_id, author=author, parts=tuple(ours))


def _grouped(request: ModelRequest) -> list[list[Message]]:
    """Return the messages behind each item of `to_contents(request.transcript())`."""
    groups: list[list[Message]] = []
    in_results = False
    for message in request.messages:
        for told in ModelRequest(agent=request.agent, messages=[message]).transcript():
            if in_results and isinstance(told, ToolResult):
                groups[-1].append(message)
            else:
                groups.append([message])
            in_results = isinstance(told, ToolResult)
    return groups
