"""The user's functions around agents, models and tools, and how one is called.

A hook may be sync or async, or be called through `via`. The engine gets all of them as async
functions, and decides when they run.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import attrs
from trio.lowlevel import disable_ki_protection

from ..tools._tool import Via

Hook: TypeAlias = Callable[..., Any]

AGENT_HOOKS = {"before_agent", "after_agent"}


@attrs.frozen(kw_only=True)
class Hooks:
    """Functions, sync or async, that can change, replace or refuse what an agent does.

    Each gets a `StepContext` as `ctx`. A hook that returns None changes nothing, and one that
    raises `Refused` says no.

    Args:
        before_agent: `(ctx)` may return an answer, in place of the agent's turn.
        after_agent: `(ctx, text)` may return another answer, which follows the agent's.
        before_model: `(ctx, request)` may return another request, or a reply in the model's place.
        after_model: `(ctx, request, reply)` may return another reply. With this hook set, the
            model's reply is not streamed.
        on_model_error: `(ctx, request, error)` may return a reply.
        before_tool: `(ctx, call)` may return a call with other arguments, or a result.
        after_tool: `(ctx, call, value)` may return another result.
        on_tool_error: `(ctx, call, error)` may return a result.
        via: Calls the hooks somewhere other than on Trio, as `via` does for a tool.
    """

    before_agent: Hook | None = None
    after_agent: Hook | None = None
    before_model: Hook | None = None
    after_model: Hook | None = None
    on_model_error: Hook | None = None
    before_tool: Hook | None = None
    after_tool: Hook | None = None
    on_tool_error: Hook | None = None
    via: Via | None = None

    def __attrs_post_init__(self) -> None:
        for name in self._given():
            if not callable(getattr(self, name)):
                raise TypeError(f"the hook {name} must be a function")

    def _given(self) -> list[str]:
        names = (field.name for field in attrs.fields(Hooks) if field.name != "via")
        return [name for name in names if getattr(self, name) is not None]


def to_hooks(hooks: Hooks | Iterable[Hooks]) -> tuple[Hooks, ...]:
    found = tuple(hooks) if isinstance(hooks, Iterable) else (hooks,)
    if not all(isinstance(each, Hooks) for each in found):
        raise TypeError("hooks takes a Hooks(before_tool=..., ...), or a list of them")
    return found


def hooks_named(name: str, all_hooks: Sequence[Hooks]) -> list[Hook]:
    """Return the hooks of one kind in order, as async functions."""
    return [
        functools.partial(_call, hook, hooks.via)
        for hooks in all_hooks
        if (hook := getattr(hooks, name)) is not None
    ]


async def first_of(hooks: Sequence[Hook], *args: object) -> Any:
    """Call hooks in order until one returns something, and return that."""
    for hook in hooks:
        if (value := await hook(*args)) is not None:
            return value
    return None


@disable_ki_protection
async def _call(hook: Hook, via: Via | None, *args: object) -> Any:
    value = hook(*args) if via is None else via(functools.partial(hook, *args))
    return await value if inspect.isawaitable(value) else value
