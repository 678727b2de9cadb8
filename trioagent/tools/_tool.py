"""What the runtime asks of a tool, and of a toolset."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeAlias

import trio

from ..records._request import ModelRequest
from ._context import RunContext, ToolContext

# Calls a function of no arguments somewhere else than on Trio, and returns what comes of it.
Via: TypeAlias = Callable[[Callable[[], Any]], Awaitable[Any]]


class InvalidArguments(Exception):
    """A tool refuses a call's arguments. The message is written for the model."""


class Tool(ABC):
    """Something that a model can call. Subclass it where no function signature gives the schema.

    The options are those of `tool`.
    """

    # Whether the function that `bind` returns must run in a thread.
    blocking = False
    # What the tool's own code, and so its cleanups, are called through.
    via: Via | None = None

    def __init__(
        self,
        name: str,
        *,
        timeout: float | None = None,
        replay: bool = True,
        background: bool = False,
    ) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)):
            raise ValueError(
                f"{name!r} cannot name a tool: models take 1 to 64 letters, digits, _ and -. "
                "Choose one with name=..., as in tool(function, name='lookup')"
            )
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError(f"the timeout of {name} must be a positive number, not {timeout!r}")
        self.name = name
        self.timeout = timeout
        self.replay = replay
        self.background = background

    @property
    @abstractmethod
    def description(self) -> str: ...

    @property
    @abstractmethod
    def parameters(self) -> Mapping[str, Any]:
        """The JSON Schema of the arguments."""

    @abstractmethod
    def bind(self, args: Mapping[str, Any]) -> Callable[[ToolContext], Any]:
        """Check `args` without running anything, and return an async function that makes the call.

        Raise `InvalidArguments` to refuse them.
        """

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


class Toolset(trio.abc.AsyncResource):
    """Tools that share a resource, such as a connection.

    A runner enters and leaves it (`async with`) in a task of its own, so it may hold a nursery.
    """

    @abstractmethod
    async def get_tools(self, ctx: RunContext) -> Sequence[Tool | Callable[..., Any]]:
        """Return the tools on offer. Asked before each model request, and on a resume."""

    async def prepare(self, request: ModelRequest, ctx: RunContext) -> ModelRequest:
        """Return the request to send in place of this one, such as with more instructions.

        Nothing of it is stored, so after a cancel or a resume it is asked again.
        """
        return request
