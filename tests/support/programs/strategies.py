"""Whole programs for the race kit, drawn by Hypothesis.

A program is plain data, so a failing one can be pasted into a test.
"""

import collections
import functools
from typing import NamedTuple

from hypothesis import assume
from hypothesis import strategies as st

GRACE = 10


class Work(NamedTuple):
    """A call to a tool, which waits as `how` says, and then adds its name to `key`.

    It `asks` for a "yes" or a "no" first, defers its "result", wants "input" twice, or asks for a
    yes and defers ("both"). It `acts` by a method of its context. Here and below, what is
    `bridged` is asyncio code.
    """

    how: str = "quick"
    seconds: int = 0
    key: str | None = None
    fails: bool = False
    replay: bool = True
    timeout: float | None = None
    background: bool = False
    cleans_up: bool = False
    asks: str | None = None
    acts: str | None = None
    bridged: bool = False


class Hook(NamedTuple):
    """A hook that takes `seconds`, adds to `key`, and then `does` something.

    One that raises around a model or an agent of the root run does so once.
    """

    when: str
    does: str | None = None
    seconds: int = 0
    key: str | None = None
    bridged: bool = False


class Leaf(NamedTuple):
    """An `Agent`. `rounds` lists each model message's calls: a `Work`, a `Nested`, "unknown", or
    "stop", which stops the background tools that have been started.

    It then transfers to the step `then`, or answers. With `misfits` it has an `output_type`, and
    misses it so often. A `flaky` model fails halfway, for a "fallback" or a "hook" to stand in.
    `keep` is that of its compaction. As a sub-agent, it may transfer `back`. Its model may be
    `bridged` by a "call" or by a "stream".
    """

    rounds: list
    hooks: tuple = ()
    then: object = None
    back: bool = False
    misfits: int | None = None
    output_key: str | None = None
    flaky: str | None = None
    keep: int | None = None
    bridged: str | None = None


class Group(NamedTuple):
    """A composed agent. A "Workflow" lists its agents, and an "unlisted" one does not."""

    kind: str
    steps: list
    hooks: tuple = ()


class Nested(NamedTuple):
    """A call that runs a child: as an "AgentTool", "by hand", or by hand and "left" at once."""

    how: str
    step: object
    confirm: bool = False
    background: bool = False
    bridged: bool = False


class Program(NamedTuple):
    """A `step` is a `Group`, a `Leaf`, or just the rounds of one. `hooks` are the runner's.

    With a `bridge`, the handler and the toolset are asyncio code, and calls cross to the loop and
    back "direct", as with trio-asyncio, or "queued", as with a loop in a thread.
    """

    step: object
    handler: str | None = None
    plain_cancel: str = "Detach"
    toolset: bool = False
    hooks: tuple = ()
    cap: int | None = None
    max_tokens: int | None = None
    max_seconds: float | None = None
    bridge: str | None = None


def parts_of(step, depth=0):
    """Yield the steps and calls in a step, each with the depth of its run."""
    step = Leaf(step) if isinstance(step, list) else step
    yield step, depth
    if isinstance(step, Nested):
        yield from parts_of(step.step, depth + 1)
    elif isinstance(step, Group | Leaf):
        calls = [spec for calls in getattr(step, "rounds", ()) for spec in calls]
        for part in step.steps if isinstance(step, Group) else [*calls, step.then]:
            if part is not None:
                yield from parts_of(part, depth)


# Hypothesis takes longer to check a new strategy than to draw from it, so each is made only once.
made_once = functools.lru_cache(maxsize=None, typed=True)


@made_once
def rarely(value, otherwise, odds=5):
    return st.sampled_from([otherwise] * odds + [value])


@made_once
def seldom(*values):
    return st.sampled_from([None] * 4 * len(values) + list(values))


@made_once
def works(composed):
    return st.builds(
        Work,
        how=st.sampled_from(["quick", "slow", "shielded", "slow to unwind"]),
        seconds=st.sampled_from([1, 2, 3, 2 * GRACE + 1]),
        key=st.sampled_from([None, "a", "a", "b", "user:a", "temp:a", *["a"] * 4 * composed]),
        fails=rarely(True, False),
        replay=rarely(False, True),
        timeout=rarely(1.5, None, 5 + 5 * composed),
        background=rarely(True, False, 5 + 5 * composed),
        cleans_up=rarely(True, False),
        asks=st.sampled_from([None] * 7 + ["yes", "no", "result", "input", "both"] * composed),
        acts=seldom("end_turn", "end_loop") if composed else st.none(),
        bridged=st.just(False),
    )


AGENT_HOOKS = ("before_agent", "after_agent")
MODEL_HOOKS = ("before_model", "after_model")
TOOL_HOOKS = ("before_tool", "after_tool", "on_tool_error")
HOOKS = AGENT_HOOKS + MODEL_HOOKS + TOOL_HOOKS


@made_once
def hooks(kinds):
    one = st.builds(
        Hook,
        when=st.sampled_from(kinds),
        does=st.sampled_from(
            [None] * 4 + ["replace", "replace", "refuse", "raise", "end_turn", "end_loop"]
        ),
        seconds=st.sampled_from([0, 0, 0, 1, 1, 1, 2 * GRACE + 1]),
        key=st.sampled_from([None, None, "a", "a", "a", "user:a"]),
        bridged=st.just(False),
    )
    return st.sampled_from([0, 0, 0, 0, 1, 2]).flatmap(lambda count: st.tuples(*[one] * count))


@st.composite
def rounds(draw, calls, composed, depth=0):
    """Draw the rounds of one agent, with `calls` calls in it and its descendants together."""
    drawn = []
    while calls:
        calls -= 1
        kind = draw(
            st.sampled_from(["work"] * 6 + ["nested"] * 3 * (depth < 3) + ["stop", "unknown"])
        )
        if kind == "nested":
            inside = calls - draw(st.integers(0, calls))
            calls -= inside
            how = draw(st.sampled_from(["AgentTool", "AgentTool", "by hand", "by hand", "left"]))
            if composed:
                confirm, background = draw(rarely(True, False)), draw(rarely(True, False))
                kind = Nested(how, draw(steps(inside, depth + 1, 1)), confirm, background)
            else:
                kind = Nested(how, draw(rounds(inside, False, depth + 1)))
        if not drawn or draw(st.booleans()):
            drawn.append([])
        drawn[-1].append(draw(works(composed)) if kind == "work" else kind)
    return drawn


@st.composite
def steps(draw, calls, depth=0, room=3):
    """Draw an agent with `calls` calls under it, and up to `room` levels of agents."""
    groups = ["Sequential", "Parallel", "Parallel", "Loop", "Workflow", "unlisted", "transfer"]
    kind = draw(st.sampled_from(["leaf"] * (2, 21, 12, 2)[room] + groups * (room > 0)))
    if kind not in ("leaf", "transfer"):
        count = draw(st.sampled_from([1, 2, 2, 2, 3]))
        shares = collections.Counter(draw(st.integers(0, count - 1)) for _ in range(calls))
        inner = [draw(steps(shares[index], depth, room - 1)) for index in range(count)]
        return Group(kind, inner, draw(hooks(AGENT_HOOKS)))
    own = calls if kind == "leaf" else draw(st.integers(0, calls))
    return Leaf(
        draw(rounds(own, True, depth)),
        hooks=draw(hooks(HOOKS + TOOL_HOOKS if own else AGENT_HOOKS + MODEL_HOOKS)),
        then=None if kind == "leaf" else draw(steps(calls - own, depth, room - 1)),
        back=draw(st.booleans()),
        misfits=draw(seldom(0, 1, 3)),
        output_key=draw(seldom("b", "b", "user:b")),
        flaky=draw(seldom("fallback", "hook")),
        keep=draw(seldom(1, 2)),
    )


@made_once
def programs(sizes=(1, 2, 2, 3, 3, 4, 6), *, composed=False):
    more = {
        "hooks": hooks(HOOKS),
        "cap": seldom(1, 1, 2),
        "max_tokens": rarely(35, None, 9),
        "max_seconds": rarely(2.5, None, 9),
    }
    return st.builds(
        Program,
        step=st.sampled_from(sizes).flatmap(
            steps if composed else functools.partial(rounds, composed=False)
        ),
        handler=st.sampled_from([None, None, "refunds", "raises", "overruns"]),
        plain_cancel=st.sampled_from(["Detach", "Handover", "Abort"]),
        toolset=rarely(True, False),
        bridge=st.none(),
        **(more if composed else {**dict.fromkeys(more, st.none()), "hooks": st.just(())}),
    )


@st.composite
def bridged_programs(draw):
    """Draw a plain or a composed program, and move most of its parts to asyncio."""

    def moved(part):
        if type(part) in (list, tuple):
            return type(part)(map(moved, part))
        if not isinstance(part, tuple):
            return part
        part = part._make(map(moved, part))
        if isinstance(part, Program | Nested) and isinstance(part.step, list):
            part = part._replace(step=Leaf(part.step, bridged=draw(models)))
        if isinstance(part, Leaf):
            return part._replace(bridged=draw(models))
        if isinstance(part, Program):
            return part._replace(bridge=draw(st.sampled_from(["direct", "queued"])))
        if isinstance(part, Group) or (isinstance(part, Nested) and part.how == "AgentTool"):
            return part
        return part._replace(bridged=draw(rarely(False, True, 3)))

    models = st.sampled_from([None, None, "call", "stream"])
    program = moved(draw(programs(composed=draw(st.booleans()))))
    assume("bridged=True" in repr(program))
    return program
