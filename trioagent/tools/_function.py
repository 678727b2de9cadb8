"""Making a tool of a function, with or without the options of the decorator `tool`.

The schema is built in `_signature.py`, and only when it is first needed.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from ._context import ToolContext
from ._effect import Effect, as_tool_function
from ._threads import innermost
from ._tool import Confirm, Tool, Via

if TYPE_CHECKING:
    from ._signature import Signature

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")
Instance = TypeVar("Instance")


class Options(TypedDict, total=False):
    """The keyword arguments of `tool`, which says what each one means."""

    name: str | None
    timeout: float | None
    replay: bool | None
    background: bool | None
    confirm: Confirm | None
    confirm_timeout: float | None
    max_result_chars: int | None
    via: Via | None


class FunctionTool(Tool, Generic[P, R]):
    """A function as a tool. It can still be called directly, and works as a method."""

    def __init__(self, function: Callable[P, R], options: Mapping[str, Any]) -> None:
        # The effect that this tool makes and does nothing else, if it was made from one.
        self._effect: Effect[..., Any] | None = None
        if isinstance(function, Effect):
            self._effect, function = function, as_tool_function(function)
        elif isinstance(function, FunctionTool):
            self._effect = function._effect
            options, function = {**function._options, **options}, function._function
        elif isinstance(function, Tool):
            raise TypeError(f"give the options to {type(function).__name__}(...) itself")
        if not callable(function):
            raise TypeError(
                f"{function!r} is not a tool: pass a function, an AgentTool(agent) or a Toolset"
            )
        if isinstance(hidden := _unwrapped(function), Tool):
            raise TypeError(
                f"the tool {hidden.name} is inside a decorator or a partial, where its options "
                "would be lost: wrap the plain function, and apply tool(...) last"
            )
        inner = innermost(function)
        name = getattr(inner, "__name__", "")
        rest = {"name": type(function).__name__ if name == "__call__" else name, **options}
        self.via = rest.pop("via", None)
        super().__init__(**rest)
        if inspect.isasyncgenfunction(inner) or inspect.isgeneratorfunction(inner):
            raise TypeError(
                f"the tool {self.name} is a generator, and Trio cannot keep a generator's cancel "
                "scopes sound: report progress with ctx.emit(value), and return the result"
            )
        self._blocking = self.via is None and not inspect.iscoroutinefunction(inner)
        # `inspect.signature` and `help` follow this to the function.
        self.__wrapped__, self.__doc__ = function, inner.__doc__
        self._function: Callable[P, R] = function
        self._options: Mapping[str, Any] = options

    # This is lazy, so that the function's annotations may name what is defined further down.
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
        invoke, via = self._signature.bind(self._function, args), self.via
        if via is None:
            return invoke

        def elsewhere(ctx: ToolContext) -> Any:
            call = functools.partial(invoke, ctx)
            vars(call)["__qualname__"] = self.name  # For logs, and the names of tasks.
            return via(call)

        return elsewhere

    def _as_received(self, args: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._signature.values(args)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    @overload
    def __get__(
        self: Callable[Concatenate[Instance, Rest], R],
        instance: Instance,
        owner: type | None = None,
    ) -> "FunctionTool[Rest, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool[..., R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not inspect.isfunction(self._function):
            return self
        return FunctionTool(self._function.__get__(instance, owner), self._options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FunctionTool) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self.name)

    def _key(self) -> object:
        return self._effect or self._function, self._options


def _unwrapped(function: Any) -> Any:
    """Return what is inside all decorators and partials, or the first tool on the way there."""
    function = inspect.unwrap(function, stop=lambda each: isinstance(each, Tool))
    return _unwrapped(function.func) if isinstance(function, functools.partial) else function


@overload
def tool(function: Callable[P, R], /, **options: Unpack[Options]) -> FunctionTool[P, R]: ...
@overload
def tool(**options: Unpack[Options]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> Any:
    """Give a tool options, as `@tool(...)`. Without any, a plain function will do as a tool.

    A tool is an async function, or a sync one, which runs in a thread. Methods, partials and
    callable objects will do too, but generators will not. pydantic makes the schema from the
    signature, and checks the arguments. The descriptions come from the docstring, in the Google,
    NumPy or reST style.

    The calls of one model message run side by side, and each result is stored as it comes. The
    model sees the results in the order of the calls, and their changes to the state apply in that
    order too. `ToolResult` lists the errors that the model may get in place of a result.

    The function stays callable. Given a tool, this keeps the options that are not named again.
    Given an effect, it returns a tool that makes that one effect.

    Args:
        name: What the model calls it: 1 to 64 letters, digits, `_` and `-`. By default it is the
            function's name.
        timeout: After how many seconds that one call is aborted, while the run goes on. A tool that
            still returns within the runner's `grace` keeps its result. So one that ignores the
            stop, as a blocked thread does, has `timeout + grace` in all.
        replay: By default a call that was cut off runs again. With False, a call that may have
            started is never run again.
        background: With True, a call is answered at once and goes on. What it emits, and its end,
            reach the model as later messages.
        confirm: With True, or a predicate on the arguments, a call waits for a person's yes.
        confirm_timeout: After how many seconds a call with no answer gets the error `EXPIRED`.
        max_result_chars: The most characters of a result that a model is shown, which must be 100
            or more. It sees the start and the end of a longer one. The store, readers and hooks get
            all of it.
        via: `await via(function)` calls the tool and its cleanups somewhere other than on Trio.
            `asyncio_tool` sets it.
    """
    for option in options:
        if option not in (known := Options.__annotations__):
            raise TypeError(f"a tool has no option {option!r}: choose from {', '.join(known)}")
    given = {option: value for option, value in options.items() if value is not None}
    make = functools.partial(FunctionTool, options=given)
    return make if function is None else make(function)


def to_tool(item: Tool | Callable[..., Any]) -> Tool:
    return item if isinstance(item, Tool) else FunctionTool(item, {})
