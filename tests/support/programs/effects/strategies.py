"""Programs with effects and waits, drawn by Hypothesis.

A program is plain data, so a failing one can be pasted into a test. A *step* is a `Flow`, a `Team`,
or a list of an agent's rounds of calls. A *call* is a `Deal`, a `Delegate`, or a `Make` that stands
in the agent's tools. The code of a `Deal` or a `Flow` is a list of *acts*.

Every part runs at most once, so its place in the program names it in every attempt.
"""

from typing import NamedTuple

from hypothesis import strategies as st

from tests.support.programs.strategies import rarely, seldom


class Make(NamedTuple):
    """An effect that takes `seconds`, and whose first requests meet the `troubles`.

    Those are "request lost", "reply lost", "late" and "hangs". The last two need a `timeout`.
    Here and below, the code goes on after an error that is `caught`.
    """

    check: bool = True
    undo: bool = True
    attempts: int = 1
    timeout: float | None = None
    replay: bool = True
    seconds: float = 0
    troubles: tuple = ()
    caught: bool = False


class Nap(NamedTuple):
    """A `ctx.sleep`, or one that is not `stored`."""

    seconds: float
    stored: bool = True


class Ask(NamedTuple):
    """A question whose `answer` is "yes", "no", or "never" given."""

    answer: str = "yes"
    timeout: float | None = None
    caught: bool = False


class Together(NamedTuple):
    """Lists of acts, side by side in a nursery."""

    lanes: list
    caught: bool = False


class Within(NamedTuple):
    """Effects and waits, which the code cancels itself after `seconds`."""

    acts: list
    seconds: float


class Race(NamedTuple):
    """Waits side by side, of which the first to end cancels the others."""

    acts: list


class Child(NamedTuple):
    """A tool's nested run, which it may leave unfinished after a second."""

    step: object
    leaves: bool = False
    caught: bool = False


class Take(NamedTuple):
    """A workflow's `ctx.run`."""

    step: object
    message: str | None = None
    timeout: float | None = None
    on_error: str = "fail"


class Deal(NamedTuple):
    """A call to a tool. Besides the classes above, its acts are "keep" and "fail".

    It may `confirm` first and `defer` its result, each by an `Ask`. If it is `rescued`, a hook
    gives a result in place of its error.
    """

    acts: list
    timeout: float | None = None
    background: bool = False
    replay: bool = True
    confirm: Ask | None = None
    defer: Ask | None = None
    rescued: bool = False
    cleans_up: bool = False


class Delegate(NamedTuple):
    """A call to an `AgentTool`."""

    step: object
    background: bool = False


class Flow(NamedTuple):
    """A `Workflow`. In the root run it may also "stumble": fail that run once, to be resumed."""

    acts: list


class Team(NamedTuple):
    """A "Sequential" or a "Parallel" agent."""

    kind: str
    steps: list


class Plan(NamedTuple):
    """A whole program. Each undo takes `undo_seconds`."""

    step: object
    handler: bool = False
    plain_cancel: str = "Detach"
    cap: int | None = None
    undo_seconds: float = 0


def parts_of(part):
    """Yield a part of a program, and all that is in it."""
    yield part
    if isinstance(part, list | tuple):
        for inner in part:
            yield from parts_of(inner)


@st.composite
def makes(draw, caught):
    check, timeout = draw(rarely(False, True, 2)), draw(st.sampled_from([None, 3]))
    replay = draw(rarely(False, True))
    kinds = ["request lost", "reply lost"] + ["late", "hangs"] * bool(timeout)
    return Make(
        check=check,
        undo=draw(rarely(False, True, 7)),
        attempts=draw(st.sampled_from([1, 1, 2, 3])) if check or replay else 1,
        timeout=timeout,
        replay=replay,
        seconds=draw(st.sampled_from([0, 1, 1, 2])),
        troubles=tuple(
            draw(st.sampled_from(kinds)) for _ in range(draw(st.sampled_from([0, 0, 0, 0, 1, 2])))
        ),
        caught=draw(caught),
    )


@st.composite
def asks(draw, caught):
    answer = draw(st.sampled_from(["yes", "yes", "no", "never"]))
    timeout = draw(st.sampled_from([None] * 2 * (answer != "never") + [2, 60]))
    return Ask(answer, timeout, draw(caught))


class _Room(NamedTuple):
    """What may be drawn at some place."""

    depth: int = 0
    # An error that nothing catches would fail the root run on each of its resumes.
    may_fail: bool = False
    may_wait: bool = True
    in_flow: bool = False
    in_lane: bool = False
    # A workflow takes one step at a time.
    may_nest: bool = True

    @property
    def inside(self):
        return _Room(self.depth + 1, self.may_fail)


def _shares(draw, size, most=3):
    """Split `size` into up to `most` parts, none of them empty."""
    shares = []
    while size and len(shares) < most - 1:
        shares.append(size + 1 - draw(st.integers(1, size)))
        size -= shares[-1]
    return shares + [size] * bool(size)


@st.composite
def acts(draw, size, room):
    drawn, caught = [], rarely(True, False, 2) if room.may_fail else st.just(True)
    while size:
        kinds = ["make"] * 7 + ["keep", "pause"] + ["nap", "nap", "ask", "ask"] * room.may_wait
        kinds += ["together"] * 4 * (size > 1 and not room.in_lane)
        kinds += ["nest"] * (2 + 8 * room.in_flow) * (room.may_nest and room.depth < 3)
        kinds += ["within", *["race"] * (size > 1)] * room.may_wait
        kinds += ["stumble"] * (room.in_flow and not (room.may_fail or room.in_lane))
        kind = draw(st.sampled_from(kinds))
        least = {"together": 2, "race": 2, "nest": 1, "within": 1}.get(kind)
        used = draw(st.integers(least, size)) if least else 1
        drawn.append(_act(draw, kind, used, room, caught))
        size -= used
    return drawn + ["fail"] * (room.may_fail and draw(rarely(True, False, 3 + 4 * room.in_lane)))


def _act(draw, kind, size, room, caught):
    match kind:
        case "make":
            return draw(makes(caught))
        case "pause":
            return Nap(draw(st.sampled_from([1, 3, 8])), stored=False)
        case "nap":
            return Nap(draw(st.sampled_from([0, 1, 2, 6, 6, 60])))
        case "ask":
            return draw(asks(caught))
        case "within" | "race":
            kinds = st.sampled_from(["nap", "ask", *["make"] * 2 * (kind == "within")])
            inner = [_act(draw, draw(kinds), 1, room, st.just(True)) for _ in range(size)]
            limits = st.sampled_from([0.5, 1.5, 2, 7])
            return Race(inner) if kind == "race" else Within(inner, draw(limits))
        case "together":
            first = draw(st.integers(1, size - 1))
            # In a workflow the error of one lane would cancel the step of another.
            room = room._replace(in_lane=True, may_fail=room.may_fail and not room.in_flow)
            others = room._replace(may_nest=room.may_nest and not room.in_flow)
            lanes = [draw(acts(share, others)) for share in _shares(draw, size - first, 2)]
            return Together([draw(acts(first, room)), *lanes], draw(caught))
        case "nest" if room.in_flow:
            on_error = draw(st.sampled_from(["fail", "return", "return"]))
            inside = room.inside._replace(may_fail=room.may_fail or on_error == "return")
            timeout = draw(st.sampled_from([None, 1.5, 4.5])) if inside.may_fail else None
            return Take(draw(steps(size, inside)), draw(seldom("do it")), timeout, on_error)
        case "nest":
            return Child(draw(steps(size, room.inside)), draw(rarely(True, False)), draw(caught))
    return kind


@st.composite
def calls(draw, size, room):
    room, background = room._replace(may_fail=True), draw(rarely(True, False, 7))
    kinds = ["deal"] * 6 + ["effect"] * (size == 1) + ["delegate"] * (room.depth < 3)
    match draw(st.sampled_from(kinds)):
        case "effect":
            return draw(makes(st.just(False)))
        case "delegate":
            return Delegate(draw(steps(size, room.inside)), background)
    replay = draw(rarely(False, True, 9))
    questions = rarely(True, False, 7).flatmap(lambda has: asks(st.none()) if has else st.none())
    return Deal(
        draw(acts(size, room._replace(may_wait=replay, may_nest=replay))),
        timeout=draw(seldom(1.5, 4.5)),
        background=background,
        replay=replay,
        confirm=None if background else draw(questions),
        defer=draw(questions),
        rescued=draw(rarely(True, False)),
        cleans_up=draw(rarely(True, False)),
    )


@st.composite
def steps(draw, size, room):
    kinds = ["agent"] * 4 + ["flow", "flow"] * (room.depth < 3)
    kinds += ["Parallel", "Parallel", "Sequential"] * (size > 1 and room.depth < 2)
    kind = draw(st.sampled_from(kinds))
    if kind == "flow":
        return Flow(draw(acts(size, room._replace(in_flow=True))))
    if kind != "agent":
        first = draw(st.integers(1, size - 1))
        return Team(kind, [draw(steps(share, room.inside)) for share in (first, size - first)])
    rounds = []
    for share in _shares(draw, size):
        if not rounds or draw(st.booleans()):
            rounds.append([])
        rounds[-1].append(draw(calls(share, room)))
    return rounds


def plans(sizes=(1, 2, 2, 3, 3, 4, 4, 6)):
    return st.builds(
        Plan,
        step=st.sampled_from(sizes).flatmap(lambda size: steps(size, _Room())),
        handler=rarely(True, False, 2),
        plain_cancel=st.sampled_from(["Detach", "Handover", "Abort"]),
        cap=seldom(1),
        undo_seconds=st.sampled_from([0, 1]),
    )
