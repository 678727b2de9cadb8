"""Defines the scenario that a user gives to the race kit, and calls its check."""

import enum
import inspect
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Final, TypeAlias

import trio

from ... import BaseAgent, Effect, File, Image, Question, Runner, RunRecord, Session, Text

MAX_CHECK_SECONDS = 5.0

ErrorKinds: TypeAlias = type[Exception] | tuple[type[Exception], ...]


class _NoAnswer(enum.Enum):
    NO_ANSWER = "NO_ANSWER"


NO_ANSWER: Final = _NoAnswer.NO_ANSWER
"""What the `answer` function of a `Scenario` returns to let a question expire."""


class ScenarioError(Exception):
    """The scenario fails undisturbed, never ends, does not replay, or lacks an `answer`."""


class Scenario:
    """An agent, a message, and what must hold however the run is disturbed.

    Args:
        agent: The agent to run.
        message: The user's message, which starts the run.
        check: A sync or async function of the run's record, or of the record and the session. It
            is called once the run is over for good or is over its budget. It fails by raising or
            by returning False.
        same_outcome: Whether a run that completes must also have gone as the undisturbed one did.
        answer: A function that is called once for each question, and returns its answer. It may
            return `NO_ANSWER` to let the question expire.
        resume_on: The errors after which a failed run is resumed. Any other failure is a race.
        tolerate: The errors that a handler, a cleanup, a check or an undo is meant to raise. Any
            other failure of those is reported.
        effects: The effects that each `Runner` is to know.
        deps: The `deps` of each start and resume.
        state: The changes to the state that come with the message.
        **options: Further arguments for each `Runner`. The kit supplies the `store` itself.
    """

    def __init__(
        self,
        agent: BaseAgent,
        message: str | Sequence[str | Text | Image | File],
        *,
        check: Callable[[RunRecord], object] | Callable[[RunRecord, Session], object] | None = None,
        same_outcome: bool = True,
        answer: Callable[[Question], object] | None = None,
        resume_on: ErrorKinds = (),
        tolerate: ErrorKinds = (),
        effects: Iterable[Effect[..., Any]] = (),
        deps: Any = None,
        state: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(agent, BaseAgent):
            raise TypeError(f"a Scenario takes an Agent, not {type(agent).__name__}")
        if "store" in options:
            raise TypeError("a Scenario takes no store: the kit supplies one that it can fail")
        if not (check is None or callable(check)):
            raise TypeError("check must be a function of the run's record")
        if not (answer is None or callable(answer)) or inspect.iscoroutinefunction(answer):
            raise TypeError("answer must be a sync function from a Question to its answer")
        for name, given in {"resume_on": resume_on, "tolerate": tolerate}.items():
            kinds = given if isinstance(given, tuple) else (given,)
            if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
                raise TypeError(f"{name} must be an exception class, or a tuple of them")
        if not isinstance(effects, Iterable):
            raise TypeError("effects takes a list of effects: put this one in a list")
        self.agent = agent
        self.message = message
        self.check = check
        self.same_outcome = same_outcome
        self.answer = answer
        self.resume_on = resume_on
        self.tolerate = tolerate
        self.deps = deps
        self.state = state
        self.options = options
        if listed := tuple(effects):
            self.options["effects"] = listed

    def _known_effects(self) -> list[Effect[..., Any]]:
        """Return its `effects`, and those that stand in its agents' tools."""
        runner = Runner(self.agent, effects=self.options.get("effects", ()))
        return list(runner._settings.known_effects.values())


def wants_session(check: Callable[..., object] | None) -> bool:
    """Return whether a scenario's check takes the session as well as the record."""
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):  # An annotation may name what only a type checker sees.
        import annotationlib

        options["annotation_format"] = annotationlib.Format.FORWARDREF
    parameters = inspect.signature(check, **options).parameters.values() if check else ()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) > 1


def run_check(
    check: Any, record: RunRecord, session: Session, *, with_session: bool
) -> BaseException | None:
    """Call a scenario's check, and return the error with which it failed, if any."""

    async def wait_for(verdict: Awaitable[object]) -> object:
        with trio.move_on_after(MAX_CHECK_SECONDS):
            return await verdict
        raise TimeoutError(f"it took over {MAX_CHECK_SECONDS:g} s, though the run is over")

    if check is None:
        return None
    try:
        verdict = check(record, session) if with_session else check(record)
        if inspect.isawaitable(verdict):
            verdict = trio.run(wait_for, verdict)
    except BaseException as error:
        # pytest's `Failed` is a failure, though it is not an Exception. A pytest skip and
        # Hypothesis's `assume` are not failures, so they must reach their own framework.
        kind = type(error)
        is_failure = isinstance(error, Exception) or kind.__name__ == "Failed"
        if not is_failure or kind.__module__.startswith("hypothesis"):
            raise
        return error
    return AssertionError("it returned False") if verdict is False else None
