"""Defines faults and schedules, and the tokens that name a schedule in a failure's message.

Users keep schedules and tokens in their tests, so the meaning of one must never change.
"""

import re
from collections.abc import Iterable

import attrs

from .._service import NETWORK_FAULTS

STOPS = ("detach", "handover", "abort", "rollback")
# What can befall any worker at any step.
WORKER_KINDS = (*STOPS, "cancel", "leave", "lease", "crash", "write")
# These are only armed at their step. Each strikes the next request, check, undo or open question,
# so a scenario that has none of those is not tried with them.
ARMED_KINDS = (*NETWORK_FAULTS, "fail_check", "fail_undo", "answer", "expire")
DEFAULT_KINDS = (*WORKER_KINDS, *ARMED_KINDS)
# A living worker must come through these. They need leases that can lapse, and renewing a lease
# takes scheduler steps. So only a schedule with one of these faults has such leases, and the steps
# of all other schedules keep their numbers.
TROUBLES = ("outage", "freeze", "clock")
KINDS = (*DEFAULT_KINDS, *TROUBLES)
# The ways in which a fault can come, besides "run" and "message", with the kinds that have them.
_OTHER_VIAS = {
    "scope": STOPS,
    "store": (*STOPS, "clock"),
    "back": ("clock",),
    "writes": ("outage",),
    "taken": ("freeze",),
    "aborted": ("freeze",),
    "deadline": ("answer",),
}
_FAULT = re.compile(r"^([a-z_]+)(?:\.([a-z]+))?@(\d+)(?:~([\d.]+))?$")


@attrs.frozen
class Fault:
    """One disturbance of a run, which lands at a given scheduler step.

    Args:
        kind: What happens, such as "abort" or "crash".
        step: How many scheduler steps after the fault before it, or after the start, it lands.
        via: The way in which it comes. A stop comes by the handle of the "run", by an enclosing
            "scope", or through the "store". An outage may hit only the "writes". The run of a
            frozen worker may be "taken" or "aborted" meanwhile. A clock step may move only the
            clock of the "store", or move that clock "back". An answer may wait until just before
            the "deadline". With "message", a fault of any kind lands as it does with "run", and the
            next worker then gets a new message in the session instead of resuming the run.
        delay: In real time, how many seconds after its step it lands.
    """

    kind: str = attrs.field(validator=attrs.validators.in_(KINDS))
    step: int = attrs.field(validator=[attrs.validators.instance_of(int), attrs.validators.ge(0)])
    via: str = attrs.field(
        default="run", validator=attrs.validators.in_(("run", *_OTHER_VIAS, "message"))
    )
    delay: float = attrs.field(default=0.0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.kind not in (kinds := _OTHER_VIAS.get(self.via, KINDS)):
            raise ValueError(
                f"only {', '.join(kinds)} can take a `via` of {self.via!r}, and {self.kind} cannot"
            )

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


def has_trouble(schedule: Schedule) -> bool:
    return any(fault.kind in TROUBLES for fault in schedule.faults)


def to_token(schedule: Schedule, fingerprint: str) -> str:
    return "/".join([fingerprint, str(schedule.seed), *map(str, schedule.faults)])


def from_token(token: str) -> tuple[Schedule, str]:
    """Return the schedule, and the fingerprint of the scenario that it is for."""
    try:
        fingerprint, seed, *words = token.strip().split("/")
        faults = []
        for word in words:
            [(kind, via, step, delay)] = _FAULT.findall(word)
            faults.append(Fault(kind, int(step), via or "run", delay=float(delay or 0)))
        return Schedule(tuple(faults), int(seed)), fingerprint
    except ValueError:
        raise ValueError(f"{token!r} is no token: pass the `token` of a RaceFound") from None


def allows_message(variants: Iterable[tuple[str, str]]) -> bool:
    """Return whether a new message may follow these faults.

    A message aborts the run, so a scenario's check expects its outcome only if Aborts are tried.
    """
    return any(kind == "abort" for kind, _ in variants)


def variants_of(kinds: Iterable[str]) -> list[tuple[str, str]]:
    """Return each kind with each way in which it can come, simplest first."""
    chosen = [kinds] if isinstance(kinds, str) else list(kinds)
    for kind in chosen:
        if kind not in KINDS:
            raise ValueError(f"{kind!r} is no kind of fault: choose from {', '.join(KINDS)}")
    if not chosen:
        raise ValueError(f"choose at least one kind of fault, from {', '.join(KINDS)}")
    return [
        (kind, via)
        for via, have_it in {"run": KINDS, **_OTHER_VIAS}.items()
        for kind in have_it
        # A scenario's check expects an aborted run only if Aborts are tried.
        if kind in chosen and (via != "aborted" or "abort" in chosen)
    ]
