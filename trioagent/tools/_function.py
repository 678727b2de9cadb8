"""Tools made from functions."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from ._context import ToolContext
from ._tool import Tool

if TYPE_CHECKING:
    from ._signature import Signature

P = ParamSpec("P")
R = TypeVar("R")


class FunctionTool(Tool, Generic[P, R]):
    """A function as a tool. It can still be called directly, and works as a method."""

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        timeout: float | None = None,
        replay: bool | None = None,
        background: bool | None = None,
    ) -> None:
        from ._signature import innermost

        if isinstance(function, FunctionTool):
            name, timeout = name or function.name, timeout or function.timeout
            replay = function.replay if replay is None else replay
            background = function.background if background is None else background
            function = function._function
        elif isinstance(function, Tool):
            raise TypeError(f"give the options to {type(function).__name__}(...) itself")
        if not callable(function):
            raise TypeError(
                f"{function!r} is not a tool: pass a function, an AgentTool(agent) or a Toolset"
            )
        inner = innermost(function)
        default_name = getattr(inner, "__name__", "")
        if default_name == "__call__":
            default_name = type(function).__name__
        super().__init__(
            default_name if name is None else name, timeout=timeout, replay=replay is None or replay
        )
        if inspect.isasyncgenfunction(inner) or inspect.isgeneratorfunction(inner):
            raise TypeError(
                f"the tool {self.name} is a generator, and Trio cannot keep a generator's cancel "
                "scopes sound: report progress with ctx.emit(value), and return the result"
            )
        self.blocking = not inspect.iscoroutinefunction(inner)
        self.background = bool(background)
        self.__doc__ = inner.__doc__
        self._function: Callable[P, R] = function

    # Lazy, so that a decorated function's annotations may name what is defined further down.
    @functools.cached_property
    def _signature(self) -> "Signature":
        from ._signature import signature_of

        return signature_of(self._function, self.name)

    @property
    def description(self) -> str:
        return self._signature.description

    @property
    def parameters(self) -> Mapping[str, Any]:
        return self._signature.schema

    def bind(self, args: Mapping[str, Any]) -> Callable[[ToolContext], Any]:
        return self._signature.bind(self._function, args)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool[..., R]":
        if instance is None or not inspect.isfunction(self._function):
            return self
        method = self._function.__get__(instance, owner)
        return FunctionTool(
            method,
            name=self.name,
            timeout=self.timeout,
            replay=self.replay,
            background=self.background,
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FunctionTool) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self.name)

    def _key(self) -> object:
        return self._function, self.name, self.timeout, self.replay, self.background


@overload
def tool(
    function: Callable[P, R],
    /,
    *,
    name: str | None = None,
    timeout: float | None = None,
    replay: bool | None = None,
    background: bool | None = None,
) -> FunctionTool[P, R]: ...
@overload
def tool(
    *,
    name: str | None = None,
    timeout: float | None = None,
    replay: bool | None = None,
    background: bool | None = None,
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    timeout: float | None = None,
    replay: bool | None = None,
    background: bool | None = None,
) -> Any:
    """Give a tool options. Without any, a plain function will do.

    After `timeout` seconds the call is aborted, and the run goes on. With `replay=False`, a call
    that may have started is never run again. With `background=True`, a call is answered at once
    and goes on; what it emits, and its end, reach the model as later messages.

    Given a tool, it keeps the options that are not named again.
    """
    make = functools.partial(
        FunctionTool, name=name, timeout=timeout, replay=replay, background=background
    )
    return make if function is None else make(function)


def to_tool(item: Tool | Callable[..., Any]) -> Tool:
    return item if isinstance(item, Tool) else FunctionTool(item)
