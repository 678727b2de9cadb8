"""What the race kit is given: a scenario, and schedules of faults."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from .. import BaseAgent, File, Image, Question, RunRecord, Session, Text

STOPS = ("detach", "handover", "abort", "rollback")
KINDS = (*STOPS, "cancel", "leave", "lease", "crash", "write")
WAYS = ("run", "scope", "store")
_FAULT = re.compile(r"^([a-z]+)(?:\.([a-z]+))?@(\d+)(?:~([\d.]+))?$")


class ScenarioError(Exception):
    """The scenario fails undisturbed, never ends, does not replay, or lacks an `answer`."""


class Scenario:
    """An agent, a message, and what must hold however the run is disturbed.

    `check(record)` or `check(record, session)`, sync or async, is called once the run is over for
    good or over its budget, and fails by raising or by returning False. With `same_outcome`, a run
    that completes must also have gone as the undisturbed one did. `answer(question)` is called
    once for each question. A run that fails with one of `resume_on` is resumed. `options` go to
    each `Runner`, apart from `store`, which the kit supplies.
    """

    def __init__(
        self,
        agent: BaseAgent,
        message: str | Sequence[str | Text | Image | File],
        *,
        check: Callable[[RunRecord], object] | Callable[[RunRecord, Session], object] | None = None,
        same_outcome: bool = True,
        answer: Callable[[Question], object] | None = None,
        resume_on: type[Exception] | tuple[type[Exception], ...] = (),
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
        kinds = resume_on if isinstance(resume_on, tuple) else (resume_on,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise TypeError("resume_on must be an exception class, or a tuple of them")
        self.agent = agent
        self.message = message
        self.check = check
        self.same_outcome = same_outcome
        self.answer = answer
        self.resume_on = resume_on
        self.deps = deps
        self.state = state
        self.options = options


@attrs.frozen
class Fault:
    """One disturbance, `step` scheduler steps after the one before, or after the start.

    A stop comes `via` the run's handle, an enclosing scope, or the store. In real time a fault
    may come a `delay` of seconds after its step.
    """

    kind: str = attrs.field(validator=attrs.validators.in_(KINDS))
    step: int = attrs.field(validator=[attrs.validators.instance_of(int), attrs.validators.ge(0)])
    via: str = attrs.field(default="run", validator=attrs.validators.in_(WAYS))
    delay: float = attrs.field(default=0.0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.via != "run" and self.kind not in STOPS:
            raise ValueError(f"only {', '.join(STOPS)} take a `via`, and {self.kind} does not")

    def __str__(self) -> str:
        via = "" if self.via == "run" else f".{self.via}"
        return f"{self.kind}{via}@{self.step}" + (f"~{self.delay:.6f}" if self.delay else "")


@attrs.frozen
class Schedule:
    """Some faults, and the seed of Trio's scheduler."""

    faults: tuple[Fault, ...] = attrs.field(
        default=(),
        converter=tuple[Fault, ...],
        validator=attrs.validators.deep_iterable(attrs.validators.instance_of(Fault)),
    )
    seed: int = attrs.field(default=0, validator=attrs.validators.instance_of(int))


def to_token(schedule: Schedule, mark: str) -> str:
    return "/".join([mark, str(schedule.seed), *map(str, schedule.faults)])


def from_token(token: str) -> tuple[Schedule, str]:
    """Return the schedule, and the mark of the scenario that it is for."""
    try:
        mark, seed, *words = token.strip().split("/")
        faults = []
        for word in words:
            [(kind, via, step, delay)] = _FAULT.findall(word)
            faults.append(Fault(kind, int(step), via or "run", delay=float(delay or 0)))
        return Schedule(tuple(faults), int(seed)), mark
    except ValueError:
        raise ValueError(f"{token!r} is no token: pass the `token` of a RaceFound") from None


def variants_of(kinds: Iterable[str]) -> list[tuple[str, str]]:
    """Return each kind with each way in which it can come, simplest first."""
    chosen = [kinds] if isinstance(kinds, str) else list(kinds)
    for kind in chosen:
        if kind not in KINDS:
            raise ValueError(f"{kind!r} is no kind of fault: choose from {', '.join(KINDS)}")
    if not chosen:
        raise ValueError(f"choose at least one kind of fault, from {', '.join(KINDS)}")
    return [(k, via) for via in WAYS for k in KINDS if k in chosen and (via == "run" or k in STOPS)]
