"""The contexts that the user's code is given, and the view of the state that they hold.

Each context adds to the one before. A `RunContext` only reads. A `StepContext` can also change the
state and ask for actions. A `DurableContext` can also make effects and wait, and a `ToolContext`
knows its call. The engine sits above this package, so it hands in what they need as functions.
"""

import functools
from collections.abc import (
    Awaitable,
    Callable,
    Coroutine,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from contextvars import ContextVar
from typing import Any, Generic, Protocol, TypeVar, cast

import attrs
import sniffio
import trio

from ..records._events import Seen
from ..records._limits import MAX_KEYS_PER_CHANGE, MAX_NAME_LENGTH, MAX_WAIT
from ..records._state import (
    NO_ACTIONS,
    NO_CHANGE,
    Actions,
    Change,
    is_shared,
    is_temp,
    shared_overflow,
)
from ..records._type_variables import HeldDeps
from ..records._values import copy_json, dumps, to_json_value, to_text, with_every_field
from ._threads import call_origin

T = TypeVar("T")

back_to_trio = ContextVar[Callable[..., Awaitable[Any]] | None](
    "trioagent.back_to_trio", default=None
)
"""A context variable with which a tool on another event loop makes effects and waits.

A `via` that runs a tool's async code on another loop sets it, in that code's context, to a
function. `await function(job, stay_awake, may_rest)` is to run `job()` on Trio, inside the call,
and return its outcome.

The tool needs some turns of its loop to get from one job to the next, and the call must not rest
meanwhile. So the function calls `stay_awake()` on Trio, which holds back a rest, and the return of
a wait, until the function that `stay_awake` returns is called. `may_rest` says whether the call can
rest on this job, as it can on a wait or a step.
"""


class State(MutableMapping[str, Any]):
    """One call's private view of the state.

    A value is copied when it is first read, so a change made in place counts like an assignment,
    and no other call sees it.
    """

    __slots__ = ("_assigned", "_layers", "_own", "_removed", "actions", "knows", "limited")

    def __init__(self, *layers: Mapping[str, Any], knows: Callable[[str], object] = bool) -> None:
        self.actions = NO_ACTIONS
        # Says whether there is an agent of a given name to transfer to.
        self.knows = knows
        # Whether `change` checks the limits on keys. It does not while a workflow repeats a change
        # that is stored already, which must not be refused.
        self.limited = True
        self._layers = layers
        self._own: dict[str, Any] = {}
        self._assigned: tuple[str, ...] | set[str] = ()
        self._removed: dict[str, None] = {}

    def rebase(self, *layers: Mapping[str, Any]) -> None:
        """Show `layers` from now on.

        A value that has been read keeps its identity if it is equal in `layers`, so that the code
        can go on changing it in place.
        """
        self._layers, self._assigned, self._removed = layers, (), {}
        self._own = {
            key: value
            for key, value in self._own.items()
            if any(key in layer for layer in layers)
            and dumps(to_json_value(value, key)) == dumps(self._original(key))
        }

    def __getitem__(self, key: str) -> Any:
        if key not in self._own:
            if key in self._removed:
                raise KeyError(key)
            self._own[key] = copy_json(self._original(key))
        return self._own[key]

    def __setitem__(self, key: str, value: Any) -> None:
        key, value = _to_item(key, value)
        self._own[key] = value
        self._removed.pop(key, None)
        if isinstance(self._assigned, tuple):
            self._assigned = set()
        self._assigned.add(key)

    def __delitem__(self, key: str) -> None:
        self[key]
        del self._own[key]
        self._removed[key] = None

    def __iter__(self) -> Iterator[str]:
        keys = dict.fromkeys(key for layer in (*self._layers, self._own) for key in layer)
        return (key for key in keys if key not in self._removed)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def setdefault(self, key: str, default: Any = None) -> Any:
        # The stored copy is returned, so that `setdefault(key, []).append(x)` takes effect.
        if key not in self:
            self[key] = default
        return self[key]

    def clear(self) -> None:
        # The inherited method would list all the keys again for each one that it removes.
        self._removed |= dict.fromkeys(self)
        self._own.clear()

    def change(self) -> Change:
        """Return what was done to this view, or raise if that cannot be stored.

        The keys are counted here and not as they are set. An error in the middle of a tool would
        hide from the model that the tool has done its work, and the model would call it again.
        """
        if not (self._own or self._removed):
            return NO_CHANGE if self.actions is NO_ACTIONS else Change(actions=self.actions)
        delta = {}
        for key, value in self._own.items():
            plain = _to_value(key, value)
            if key in self._assigned or dumps(plain) != dumps(self._original(key)):
                delta[key] = plain
        change = Change(delta, tuple(self._removed), self.actions)
        if not self.limited:
            return change
        _check_count(delta, "the change to the state")
        if any(map(is_shared, delta)):
            present = {key: value for layer in self._layers[::-1] for key, value in layer.items()}
            if problem := shared_overflow(present, change):
                raise ValueError(problem)
        return change

    def _original(self, key: str) -> Any:
        for layer in self._layers:
            if key in layer:
                return layer[key]
        raise KeyError(key)


@attrs.frozen(kw_only=True, eq=False)
class RunContext(Generic[HeldDeps]):
    """What an instruction function or a toolset knows of the run.

    Like every context, it takes the type of its deps, as in `RunContext[Shop]`.

    Attributes:
        run_id: The run's id.
        app: The app of the run's session.
        agent: The agent's name.
        session_id: The id of the run's session.
        user: The user of the run's session.
        deps: The object that was given to `Runner.start` or `Runner.resume`, or that `make_deps`
            made. It is never stored.
        state: The session's state, which is read-only here.
        messages: The conversation so far, as the agent's model is shown it in a `ModelRequest`.
    """

    run_id: str
    app: str
    agent: str
    session_id: str
    user: str
    deps: HeldDeps = attrs.field(repr=False)
    state: Mapping[str, Any] = attrs.field(repr=False)
    messages: Sequence[Seen] = attrs.field(repr=False)


def to_change(values: object, what: str) -> Change:
    """Check a user's dict of state changes. Errors call it `what`."""
    if isinstance(values, Mapping):
        _check_count(values, what)
    change = to_imported_change(values, what)
    if problem := shared_overflow({}, change):
        raise ValueError(problem)
    return change


def to_imported_change(values: object, what: str) -> Change:
    """Do what `to_change` does with no limit on keys, as an imported session may have many."""
    if not isinstance(values, Mapping | None):
        raise TypeError(f"{what} must be a dict, not {type(values).__name__}")
    return Change(dict(_to_item(key, value) for key, value in (values or {}).items())) or NO_CHANGE


def _to_item(key: object, value: object) -> tuple[str, Any]:
    if not isinstance(key, str):
        raise TypeError(f"a state key must be a string, not {key!r}")
    key = to_text(key)
    return key, _to_value(key, value)


def _to_value(key: str, value: object) -> Any:
    """Return the JSON copy of a value that the state keeps, or a handle as it is.

    A handle is a subclass of `str` that sets `__trioagent_handle__`. Readers see a plain string. A
    bridge attaches an object to it, which then lasts as long as the `temp:` key does.
    """
    if isinstance(value, str) and is_temp(key) and hasattr(value, "__trioagent_handle__"):
        return value
    return to_json_value(value, f"state[{key!r}]")


def _check_count(values: Mapping[str, Any], what: str) -> None:
    if len(values) > MAX_KEYS_PER_CHANGE:
        raise ValueError(
            f"{what} has {len(values):,} keys, over the limit of {MAX_KEYS_PER_CHANGE:,}: "
            "put them in a dict under one key, or keep the data in a database"
        )


@attrs.frozen(kw_only=True, eq=False)
class StepContext(RunContext[HeldDeps]):
    """What a hook is given, and the base of the contexts of tools and workflows.

    Its code can change `state`, and ask for the actions `transfer`, `end_turn` and `end_loop`. Both
    are stored together with what comes of that code, or not at all. The actions take effect once
    the open calls have their results.

    The start of a state key says who shares it:

    - `app:` keys belong to all sessions of the app. The last write wins.
    - `user:` keys belong to all sessions of this user in the app. The last write wins.
    - `temp:` keys belong to this block of this run, and are never stored.
    - Any other key belongs to the session.

    Values become JSON before anyone else sees them, as the results of tools do, and keys become
    strings. NaN, NUL and lone surrogates are kept. Only ADK's code may keep any object, under a
    `temp:` key.

    Attributes:
        state: The session's state. Setting a key, deleting one and changing a value in place all
            count as changes.
    """

    state: MutableMapping[str, Any] = attrs.field(repr=False)

    def transfer(self, agent: str) -> None:
        """End this agent's turn, and have the agent of that name go on."""
        if not (isinstance(agent, str) and cast(State, self.state).knows(agent)):
            raise ValueError(f"there is no agent named {agent!r} to transfer to")
        self._act(Actions(transfer=agent))

    def end_turn(self) -> None:
        """Ask the model no more in this agent's turn. A tool's result is then the answer."""
        self._act(Actions(ends_turn=True))

    def end_loop(self) -> None:
        """End the innermost `Loop` once this agent's turn is over."""
        self._act(Actions(ends_loop=True))

    def note_artifact(self, name: str, version: int) -> None:
        """Record in `actions.artifacts` that this code has saved a file's version elsewhere.

        ADK's clients see it as `artifactDelta`.
        """
        if not (isinstance(name, str) and type(version) is int):
            raise TypeError(f"an artifact has a name and a whole number, not {name!r}, {version!r}")
        self._act(Actions(artifacts={to_text(name): version}))

    def _act(self, actions: Actions) -> None:
        state = cast(State, self.state)
        state.actions = state.actions._with(actions)


class Maker(Protocol):
    """What makes effects and waits for a context. `engine/_maker.py` implements it."""

    async def make_effect(self, effect: Any, label: str, args: Mapping[str, Any]) -> Any: ...

    async def keep_effects(self, label: str) -> None: ...

    def wait_for_code(self) -> Callable[[], None]: ...

    async def sleep(self, seconds: float, label: str) -> None: ...

    async def ask(self, details: Any, in_full: Any, seconds: float | None, label: str) -> Any: ...


@attrs.frozen(kw_only=True, eq=False)
class DurableContext(StepContext[HeldDeps]):
    """The base of the contexts of tools and workflows, with which they make effects and wait.

    A tool or a workflow that waits for long is unwound, and later runs again from its top. Its
    finished effects and waits then return at once. Each wait of one call needs a `key` of its own.
    """

    _maker: Callable[[], Maker] | None = attrs.field(default=None, repr=False)

    def sleep(self, seconds: float, key: str = "") -> Coroutine[Any, Any, None]:
        """Wait for `seconds`. The deadline is stored once, so a resume waits only for the rest.

        During a sleep of over 5 seconds the run can rest, and then takes up no worker.
        """
        maker, seconds = self._maker_for("ctx.sleep"), check_seconds(seconds, "a sleep")
        job = functools.partial(maker.sleep, seconds, check_label(key, "key"))
        return self._on_trio("ctx.sleep", job, may_rest=True)

    def ask(
        self, details: Any, timeout: float | None = None, key: str = ""
    ) -> Coroutine[Any, Any, Any]:
        """Ask a `Question` with these JSON `details`, and return its answer, or a `Decline`.

        Raises `Expired` if `timeout` seconds pass with no answer.
        """
        maker, plain = self._maker_for("ctx.ask"), to_json_value(details, "what is asked")
        in_full = with_every_field(details, otherwise=plain)
        timeout = None if timeout is None else check_seconds(timeout, "the timeout of a question")
        job = functools.partial(maker.ask, plain, in_full, timeout, check_label(key, "key"))
        return self._on_trio("ctx.ask", job, may_rest=True)

    def keep_effects(self, key: str = "") -> Coroutine[Any, Any, None]:
        """Pass the point of no return: from now on nothing undoes the effects that are done.

        That covers the effects of this call and of its nested runs. It also covers those of this
        run's calls that had ended before the model asked for this one. It returns once that is
        stored. If a stop has come first, it keeps nothing.

        Code that runs again comes to this point again. Give the point a `key` if other tasks make
        effects beside it, or if the code may skip a point. A key that is already stored keeps
        nothing more, so give new effects a new key. To use one twice in an attempt is an error.
        """
        maker = self._maker_for("ctx.keep_effects")
        job = functools.partial(maker.keep_effects, check_label(key, "key"))
        return self._on_trio("ctx.keep_effects", job)

    def _maker_for(self, what: str) -> Maker:
        if call_origin.get(True) is None:
            raise RuntimeError(
                f"{what} was used in a thread, where it cannot be awaited: make the tool async, "
                "and put its blocking code in an effect"
            )
        if self._maker is None:
            raise RuntimeError(f"{what} needs a context that a Runner has made: run the agent")
        return self._maker()

    def _on_trio(
        self, what: str, job: Callable[[], Awaitable[T]], *, may_rest: bool = False
    ) -> Coroutine[Any, Any, T]:
        coroutine: Any = self._run_on_trio(job, may_rest)
        coroutine.__qualname__ = what  # Python's warning names it, if it is never awaited.
        return cast(Coroutine[Any, Any, T], coroutine)

    async def _run_on_trio(self, job: Callable[[], Awaitable[T]], may_rest: bool) -> T:
        # trio-asyncio runs the tasks of its loop inside a Trio task.
        if trio.lowlevel.in_trio_task() and sniffio.thread_local.name != "asyncio":
            return await job()
        if (way_back := back_to_trio.get()) is None:
            raise RuntimeError(
                "effects and waits run on Trio, and this code has no way back there: "
                "wrap the tool with trioagent_bridge.asyncio_tool, and await them in the tasks "
                "that it starts"
            )
        assert self._maker is not None
        return cast(T, await way_back(job, self._maker().wait_for_code, may_rest))


def check_seconds(seconds: float, what: str) -> float:
    """Check the length of a wait, which errors call `what`."""
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{what} takes a number of seconds, not {type(seconds).__name__}")
    if not 0 <= seconds <= MAX_WAIT:
        raise ValueError(f"{what} must be from 0 seconds to 100 years, not {seconds!r} seconds")
    return float(seconds)


def check_label(label: str, what: str) -> str:
    """Check what tells apart the effects or the waits of one call. Errors call it `what`."""
    if not isinstance(label, str):
        raise TypeError(f"{what} must be a string, not {type(label).__name__}: use str(...)")
    if len(label) > MAX_NAME_LENGTH:
        raise ValueError(f"{what} must be at most {MAX_NAME_LENGTH} characters long")
    return to_text(label)


@attrs.frozen(kw_only=True, eq=False)
class ToolContext(DurableContext[HeldDeps]):
    """What a tool gets for a parameter that is annotated `ToolContext`, or `ToolContext[Deps]`.

    The model is not told of that parameter. A call sees the state as it was at its model message,
    and its changes are stored with its result, or not at all.

    Attributes:
        call_id: The call's id. It stays the same across resumes, so it serves as an idempotency
            key.
        attempt: 1, plus the number of earlier attempts that may have entered the tool.
        confirmed: Whether the call had to be confirmed, and was.
        answer: The latest input that the tool has asked for with `Deferred`, or None.
    """

    call_id: str
    attempt: int
    confirmed: bool
    answer: Any = attrs.field(repr=False)
    _emit: Callable[[object], None] = attrs.field(repr=False)
    _add_cleanup: Callable[[Callable[[], object]], None] = attrs.field(repr=False)

    def emit(self, value: object) -> None:
        """Show readers a `ToolUpdate`, and for a background tool, tell the model too.

        It never waits, and works in any thread. Only the latest updates are kept.

        It raises `trio.Cancelled` in a sync background tool that has been stopped, and in any sync
        tool that has outlasted its grace. That ends the tool's thread.
        """
        self._emit(value)

    def add_cleanup(self, function: Callable[[], object]) -> None:
        """Have `function`, sync or async, called once when this attempt ends, however it ends.

        Cleanups run last in, first out, each shielded for the runner's `grace`. One that fails is
        logged, and does not skip the others.
        """
        self._add_cleanup(function)
