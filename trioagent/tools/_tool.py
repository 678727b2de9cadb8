"""What the runtime asks of a tool, and of a toolset."""

import math
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import trio

from ..records._errors import TrioAgentError
from ..records._limits import MIN_SHOWN_CHARS
from ..records._request import ModelRequest
from ..records._values import to_json_value
from ._confirm import as_declared, ask_predicate, with_defaults
from ._context import RunContext, ToolContext, check_seconds

# Calls a function of no arguments somewhere other than on Trio, and returns what comes of it.
Via: TypeAlias = Callable[[Callable[[], Any]], Awaitable[Any]]
Confirm: TypeAlias = bool | Callable[..., object]


@attrs.frozen
class Deferred:
    """What a tool returns to leave its call open until someone answers it.

    Args:
        details: JSON data for whoever answers, such as a job's id.
        call_again: By default the answer becomes the call's result. With True, the tool is called
            again, and finds the answer in `ctx.answer`.
        timeout: After how many seconds with no answer the call gets the error `EXPIRED`.
    """

    details: Any = None
    call_again: bool = attrs.field(default=False, kw_only=True)
    timeout: float | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.timeout is not None:
            check_seconds(self.timeout, "the timeout of a Deferred")


class InvalidArguments(TrioAgentError):
    """A tool refuses a call's arguments. The message is written for the model."""


class Tool(ABC):
    """Something that a model can call. Subclass it where no function signature gives the schema.

    A subclass has the properties `description` and `parameters`, and the method `Tool.bind`. To
    decide for itself which calls need a confirmation, it passes `confirm=True` and overrides
    `Tool.needs_confirmation`.

    The constructor takes the options of `tool`, apart from `via`, which is an attribute to set.

    Attributes:
        via: Calls the tool somewhere other than on Trio, as the option of that name does.
    """

    # Whether the function that `bind` returns must run in a thread.
    _blocking = False
    # What the tool's own code, and so its cleanups, are called through.
    via: Via | None = None
    confirm_timeout: float | None = None
    max_result_chars: int | None = None

    def __init__(
        self,
        name: str,
        *,
        timeout: float | None = None,
        replay: bool = True,
        background: bool = False,
        confirm: Confirm = False,
        confirm_timeout: float | None = None,
        max_result_chars: int | None = None,
    ) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)):
            raise ValueError(
                f"{name!r} cannot name a tool: models take 1 to 64 letters, digits, _ and -. "
                "Choose one with name=..., as in tool(function, name='lookup')"
            )
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError(f"the timeout of {name} must be a positive number, not {timeout!r}")
        if not (isinstance(confirm, bool) or callable(confirm)):
            raise TypeError(f"the confirm of {name} must be True, False or a predicate")
        if background and confirm is not False:
            raise ValueError(
                f"{name} cannot both be confirmed and run in the background, where it is answered "
                "at once: have another tool ask"
            )
        if confirm_timeout is not None:
            check_seconds(confirm_timeout, f"the confirm_timeout of {name}")
            if confirm is False:
                raise ValueError(f"{name} has a confirm_timeout and never asks: add confirm=True")
        if max_result_chars is not None:
            if not (type(max_result_chars) is int and max_result_chars >= MIN_SHOWN_CHARS):
                raise ValueError(
                    f"the max_result_chars of {name} must be a whole number, {MIN_SHOWN_CHARS} or "
                    f"more, not {max_result_chars!r}"
                )
            self.max_result_chars = max_result_chars
        self.name = name
        self.confirm_timeout = confirm_timeout
        self.confirm = confirm
        self.timeout = timeout
        self.replay = replay
        self.background = background

    @property
    @abstractmethod
    def description(self) -> str:
        """What the model is told that the tool does."""

    @property
    @abstractmethod
    def parameters(self) -> Mapping[str, Any]:
        """The JSON Schema of the arguments."""

    @abstractmethod
    def bind(self, args: Mapping[str, Any]) -> Callable[[ToolContext], Any]:
        """Check `args`, and return an async function of the `ToolContext` that makes the call.

        This method itself runs nothing. To refuse the arguments, raise `InvalidArguments` with
        words for the model.
        """

    async def needs_confirmation(self, args: Mapping[str, Any], ctx: RunContext) -> bool:
        """Whether a call with `args`, which `bind` has taken, must wait for a yes.

        It is not called if `confirm` is False. A resume calls it again for a call that has been
        neither started nor asked about.
        """
        if isinstance(self.confirm, bool):
            return self.confirm
        return await ask_predicate(self.confirm, self._as_received(args), ctx)

    def _as_received(self, args: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the arguments as the tool will get them, which is how a predicate sees them."""
        return as_declared(self.parameters, args)

    def _full_args(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments that a confirmation holds for."""
        return dict(
            to_json_value(
                with_defaults(args, [self.parameters], self.parameters), "it", sys.maxsize
            )
        )

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


def string_parameter(name: str, **schema: Any) -> Mapping[str, Any]:
    """Return the `parameters` of a built-in tool that takes one string."""
    return {
        "type": "object",
        "properties": {name: {"type": "string", **schema}},
        "required": [name],
        "additionalProperties": False,
    }


def string_argument(args: Mapping[str, Any], name: str) -> str:
    """Return the one argument of such a tool, or raise `InvalidArguments`."""
    if args.keys() != {name} or not isinstance(text := args[name], str):
        raise InvalidArguments(f"it takes one argument, {name}, which is a string")
    return text


class Toolset(trio.abc.AsyncResource):
    """Tools that share a resource, such as a connection, or that differ from run to run.

    It is a `trio.abc.AsyncResource`, so a subclass has `aclose` as well as `Toolset.get_tools`.
    List it among an agent's `tools`.

    The first runner that uses a toolset enters it with `async with`, in a task of its own, so it
    may hold a nursery. The last runner leaves it. A toolset that crashes in between is logged, and
    is entered again before it is next asked for tools.

    ```python
    import trio
    from trioagent import Agent, RunContext, Runner, Toolset
    from trioagent.testing import ScriptedModel, call


    class Notes(Toolset):
        async def get_tools(self, ctx: RunContext) -> list:
            return [self.add] if ctx.user != "guest" else []

        async def add(self, text: str) -> None:
            print("noted:", text)

        async def aclose(self) -> None:
            print("closed")


    async def main() -> None:
        model = ScriptedModel([call("add", text="milk"), "Done."])
        async with Runner(Agent("clerk", model=model, tools=[Notes()])) as runner:
            await runner.run("Note that we need milk.")


    trio.run(main)
    ```

    ```output
    noted: milk
    closed
    ```
    """

    @abstractmethod
    async def get_tools(self, ctx: RunContext) -> Sequence[Tool | Callable[..., Any]]:
        """Return the tools on offer. This is called before each model request, and on a resume."""

    async def prepare(self, request: ModelRequest, ctx: RunContext) -> ModelRequest:
        """Return the request to send in place of this one, such as with more instructions.

        Nothing of it is stored, so after a cancel or a resume it is asked again.
        """
        return request

    def _raise_if_down(self) -> None:
        """Raise the cause, if `get_tools` has left tools out that may be on offer again later."""
