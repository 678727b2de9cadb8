"""Declaring an effect: one change to the world, with the functions that find it and undo it.

An `Effect` holds no state, and runs nothing by itself. Awaiting one hands it to the maker behind
the context that it is given. `engine/_effects.py` then makes it, and `engine/_undoer.py` undoes it.
"""

import enum
import functools
import inspect
import math
import random
import re
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Final,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

import attrs

from ..records._type_variables import Deps, HeldDeps
from ..records._values import to_count
from ._context import DurableContext, check_label, check_seconds
from ._tool import Tool, Via

if TYPE_CHECKING:
    from ._effect_signature import EffectSignature

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class NotDone(enum.Enum):
    """The type of `NOT_DONE`, with which a check says that its effect has not happened."""

    NOT_DONE = "NOT_DONE"

    def __repr__(self) -> str:
        return "NOT_DONE"

    def __bool__(self) -> Literal[False]:
        return False


NOT_DONE: Final = NotDone.NOT_DONE
"""What the check of an effect returns to say that the effect has not happened."""


@attrs.frozen(kw_only=True, eq=False)
class EffectContext(Generic[HeldDeps]):
    """What an effect, its check and its undo are given.

    Attributes:
        key: An idempotency key. It is the same in all three functions, in every attempt and in
            every process.
        attempt: The number of this attempt at the effect, from 1. In an undo, it counts the tries
            at that undo.
        deps: The run's deps.
        run_id: The run's id.
        app: The app of the run's session.
        user: The user of the run's session.
        session_id: The id of the run's session.
    """

    key: str
    attempt: int
    deps: HeldDeps = attrs.field(repr=False)
    run_id: str
    app: str
    user: str
    session_id: str


@attrs.frozen
class Retry:
    """How an effect that raises is tried again.

    Args:
        attempts: How often it may fail in all. A stop or a crash uses up none.
        on: The errors after which it is tried again. Its timeout counts as a `TimeoutError`.
        delay: The least seconds between two attempts. The pause doubles each time, with jitter.
        max_delay: The most seconds between two attempts.
    """

    attempts: int = 3
    on: type[Exception] | tuple[type[Exception], ...] = attrs.field(default=Exception, kw_only=True)
    delay: float = attrs.field(default=0.5, kw_only=True)
    max_delay: float = attrs.field(default=30.0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        to_count(self.attempts, "attempts", least=1)
        for kind in self.on if isinstance(self.on, tuple) else (self.on,):
            if not (isinstance(kind, type) and issubclass(kind, Exception)):
                raise TypeError(f"on takes an exception class or a tuple of them, not {kind!r}")
        check_seconds(self.delay, "delay")
        check_seconds(self.max_delay, "max_delay")

    def _pause_after(self, failures: int, seed: str) -> float:
        """Return the seconds until the next attempt. The same seed gives the same jitter."""
        doubled = self.delay * 2.0 ** min(failures - 1, 64)
        most = min(1.5 * doubled, self.max_delay)
        # At `max_delay` the jitter has to go downwards, but it never goes below `delay`.
        shortest = min(max(self.delay, most / 1.5), most)
        return random.Random(f"{seed} {failures}").uniform(shortest, most)


class Options(TypedDict, total=False):
    """The keyword arguments of `effect`, which says what each one means."""

    name: str | None
    retry: Retry | None
    timeout: float | None
    replay: bool
    via: Via | None


class Effect(Generic[P, R, Deps]):
    """A function that `effect` has made an effect.

    `await charge(ctx, *args)`, with the context of a tool or a workflow, makes the effect `charge`.
    If an earlier attempt of the call has made it, that gives the stored outcome instead. An effect
    that gives no result raises `EffectFailed` or `EffectUncertain`.

    Attributes:
        name: The name that it is stored under.
        retry: The `Retry` that `effect` was given, or None.
        timeout: The timeout that `effect` was given, or None.
        replay: Whether an attempt that was cut off may be repeated without a check.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        retry: Retry | None = None,
        timeout: float | None = None,
        replay: bool = True,
        via: Via | None = None,
    ) -> None:
        from ._effect_signature import check_effect_function

        if not callable(function):
            raise TypeError(f"effect takes a function, not {function!r}: give options by keyword")
        if isinstance(function, Tool):
            raise TypeError("an effect cannot be made of a tool: write tool(effect(function), ...)")
        name = getattr(function, "__name__", "") if name is None else name
        if not (isinstance(name, str) and re.fullmatch(r"[\w.-]{1,64}", name)):
            raise ValueError(
                f"{name!r} cannot name an effect: use 1 to 64 letters, digits, _, . and -, as in "
                "effect(function, name='charge')"
            )
        if not isinstance(retry, Retry | None):
            raise TypeError(f"the retry of {name} must be a Retry(...), not {retry!r}")
        if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < math.inf):
            raise ValueError(f"the timeout of {name} must be a positive number, not {timeout!r}")
        check_effect_function(function, name)
        self.name = name
        self.retry = retry
        self.timeout = timeout
        self.replay = replay
        self.__doc__ = function.__doc__
        self._function, self._via = function, via
        self._check: _Companion | None = None
        self._undo: _Companion | None = None
        # Only built-in effects set these two. This one says whether an effect with a given result
        # is only a note, and no change to the world. It gets None while there is no result.
        self._is_note: Callable[[Any], bool] = lambda result: False
        # Whether its maker may keep it without `keep_effects`, once there is nothing left to undo.
        self._is_kept_alone = False

    def __call__(
        self, ctx: DurableContext[Deps], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, R]:
        """Make the effect, or return what came of it on an earlier attempt of this call."""
        return self._make("", ctx, *args, **kwargs)

    def keyed(
        self, label: str
    ) -> Callable[Concatenate[DurableContext[Deps], P], Coroutine[Any, Any, R]]:
        """Return the effect under a label, so that one call can make it more than once."""
        return functools.partial(self._make, check_label(label, f"the label of {self.name}"))

    def check(self, function: F) -> F:
        """Have `function(ctx, *args)` asked whether the effect has happened, if that is in doubt.

        It returns the effect's result, or `NOT_DONE`.
        """
        self._check = self._companion(function, "check", self._check)
        return function

    def undo(self, function: F) -> F:
        """Have `function(ctx, result, *args)` undo the effect, if the work around it is given up.

        `result` is the effect's result, or None if it has none. The function may be called more
        than once.
        """
        self._undo = self._companion(function, "undo", self._undo)
        return function

    def __repr__(self) -> str:
        return f"<effect {self.name}>"

    # This is lazy, so that the function's annotations may name what is defined further down.
    @functools.cached_property
    def _signature(self) -> "EffectSignature":
        from ._effect_signature import EffectSignature

        return EffectSignature(self._function, self.name)

    def _make(
        self, label: str, ctx: DurableContext, /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, R]:
        if isinstance(ctx, EffectContext):
            raise RuntimeError(
                f"the effect {self.name} was awaited inside another effect, a check or an undo: "
                "await both from the tool, or call a plain function here"
            )
        if not isinstance(ctx, DurableContext):
            raise TypeError(
                f"the effect {self.name} takes the context of a tool or a Workflow first, not "
                f"{type(ctx).__name__}: give the tool a parameter ctx: ToolContext, and pass it"
            )
        maker = ctx._maker_for(f"the effect {self.name}")
        stored = self._signature.to_stored_args(args, kwargs)
        return ctx._on_trio(self.name, functools.partial(maker.make_effect, self, label, stored))

    def _companion(
        self, function: Callable[..., Any], role: str, before: "_Companion | None"
    ) -> "_Companion":
        from ._effect_signature import how_to_call

        if before is not None:
            raise ValueError(f"the effect {self.name} has its {role} already: give it only one")
        return _Companion(function, how_to_call(function, role, self._function, self.name))

    def _check_options(self) -> None:
        """Raise for what could not be known until the check and the undo had been added."""
        if not self.replay and self.retry is not None and self._check is None:
            raise ValueError(
                f"the effect {self.name} has replay=False, so it can be tried again only once a "
                f"check has said NOT_DONE: add one with @{self.name}.check, or drop its retry"
            )
        # Making the signature raises for a type that cannot be stored.
        self._signature  # noqa: B018


@attrs.frozen
class _Companion:
    """A check or an undo, and those of the effect's parameters that it takes by position."""

    function: Callable[..., Any]
    positional: tuple[str, ...]

    def bind(self, first: tuple[Any, ...], values: Mapping[str, Any]) -> Callable[[], Any]:
        """Return it as a function of no arguments."""
        named = {name: value for name, value in values.items() if name not in self.positional}
        args = (values[name] for name in self.positional)
        return functools.partial(self.function, *first, *args, **named)


# Here and for `effect`, the second overload is for a sync function. If that returned a plain `R`,
# an async function would fit both overloads with different results. mypy would then drop the
# signature of any such function that has an `Any` in it.
class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[EffectContext[Deps], P], Awaitable[R]], /
    ) -> Effect[P, R, Deps]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[EffectContext[Deps], P], R | Awaitable[R]], /
    ) -> Effect[P, R, Deps]: ...


@overload
def effect(
    function: Callable[Concatenate[EffectContext[Deps], P], Awaitable[R]],
    /,
    **options: Unpack[Options],
) -> Effect[P, R, Deps]: ...
@overload
def effect(
    function: Callable[Concatenate[EffectContext[Deps], P], R | Awaitable[R]],
    /,
    **options: Unpack[Options],
) -> Effect[P, R, Deps]: ...
@overload
def effect(**options: Unpack[Options]) -> _Decorator: ...
def effect(function: Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> Any:
    """Make a function, sync or async, an effect: it is stored, never repeated, and can be undone.

    Use it as `@effect` or as `@effect(...)`. It returns an `Effect`. The function takes an
    `EffectContext` first. Its other arguments and its result pass through JSON, and come back as
    their annotated types. A sync function runs in a thread.

    Args:
        name: What it is stored under: 1 to 64 letters, digits, `_`, `.` and `-`. By default it is
            the function's name.
        retry: A `Retry`, which says when to try again after it has raised. By default it is not
            tried again.
        timeout: After how many seconds an attempt, a check or an undo is cut off. It is also how
            long a request that was cut off is taken to be on its way. Without a timeout, an undo
            has 30 seconds.
        replay: By default an attempt that was cut off is repeated. With False, it is repeated only
            after a check has returned `NOT_DONE`, so `retry` then needs a check.
        via: `await via(function)` calls the effect, its check and its undo somewhere other than on
            Trio. `asyncio_effect` sets it.
    """
    for option in options:
        if option not in (known := Options.__annotations__):
            raise TypeError(f"an effect has no option {option!r}: choose from {', '.join(known)}")
    return functools.partial(Effect, **options) if function is None else Effect(function, **options)


def as_tool_function(made: Effect[..., Any]) -> Callable[..., Any]:
    """Return the function of a tool that makes this one effect, with the model's arguments."""
    signature = made._signature

    async def make(**values: Any) -> Any:
        ctx = values.pop(signature.context_name)
        args = [values.pop(name) for name in signature.positional]
        return await made(ctx, *args, **values)

    make.__name__, make.__doc__ = made.name, inspect.getdoc(made._function)
    vars(make)["__signature__"] = signature.of_tool
    return make
