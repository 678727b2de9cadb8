"""Whole programs for the race kit, drawn by Hypothesis.

A program is plain data, so a failing one can be pasted into a test.
"""

import collections
import functools
from typing import NamedTuple

import trio
from hypothesis import strategies as st

from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Detach,
    Handover,
    Runner,
    ToolContext,
    Toolset,
    cleanup,
    tool,
)
from trioagent.testing import Scenario, ScriptedModel, call

GRACE = 10


class Work(NamedTuple):
    """A call to a tool, which waits as `how` says, and then adds its name to `key`."""

    how: str = "quick"
    seconds: int = 0
    key: str | None = None
    fails: bool = False
    replay: bool = True
    timeout: float | None = None
    background: bool = False
    cleans_up: bool = False


class Nested(NamedTuple):
    """A call that runs a child: as an "AgentTool", "by hand", or by hand and "left" at once."""

    how: str
    rounds: list


class Program(NamedTuple):
    """`rounds` lists each model message's calls. Besides the two kinds above, a call is "unknown"
    or "stop", which stops the background tools that have been started."""

    rounds: list
    handler: str | None = None
    plain_cancel: str = "Detach"
    toolset: bool = False


def rarely(value, otherwise, odds=5):
    return st.sampled_from([otherwise] * odds + [value])


works = st.builds(
    Work,
    how=st.sampled_from(["quick", "slow", "shielded", "slow to unwind"]),
    seconds=st.sampled_from([1, 2, 3, 2 * GRACE + 1]),
    key=st.sampled_from([None, "a", "a", "b", "user:a", "temp:a"]),
    fails=rarely(True, False),
    replay=rarely(False, True),
    timeout=rarely(1.5, None),
    background=rarely(True, False),
    cleans_up=rarely(True, False),
)


@st.composite
def rounds(draw, calls, depth=0):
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
            kind = Nested(how, draw(rounds(inside, depth + 1)))
        if not drawn or draw(st.booleans()):
            drawn.append([])
        drawn[-1].append(draw(works) if kind == "work" else kind)
    return drawn


def programs(sizes=(1, 2, 2, 3, 3, 4, 6)):
    return st.builds(
        Program,
        rounds=st.sampled_from(sizes).flatmap(rounds),
        handler=st.sampled_from([None, None, "refunds", "raises", "overruns"]),
        plain_cancel=st.sampled_from(["Detach", "Handover", "Abort"]),
        toolset=rarely(True, False),
    )


class Counted(Toolset):
    def __init__(self):
        self.open = 0

    async def __aenter__(self):
        self.open += 1
        return self

    async def get_tools(self, ctx):
        await trio.lowlevel.checkpoint()
        return []

    async def aclose(self):
        await trio.sleep(1)
        self.open -= 1


def build_of(program):
    return functools.partial(_build, program)


def _build(program):
    toolset, refunds = Counted(), collections.Counter()

    async def handler(state, ctx):
        await trio.sleep(100 if program.handler == "overruns" else 1)
        if program.handler == "raises":
            raise OSError
        refunds[ctx.record.id] += 1
        return {"refunded": state.get("a")}

    def check(record):
        assert toolset.open == 0, "the toolset was not closed to its end"
        if record.status == "completed":
            assert record.text == "root is done"
        if program.handler and record.status == "aborted":
            assert record.abort_handler == ("completed" if refunds[record.id] else "failed")

    options = {"grace": GRACE, "on_abort": handler if program.handler else None}
    agent = _agent("root", program.rounds, options, [toolset] * program.toolset)
    policy = {"Detach": Detach, "Handover": Handover, "Abort": Abort}[program.plain_cancel]
    # How far a child has got when it is left, or when it shares a key, depends on the timing.
    told = repr(program)
    timed = "'left'" in told or ("Nested" in told and "user:" in told)
    return Scenario(
        agent,
        "go",
        check=check,
        same_outcome=not timed,
        state={"a": []},
        plain_cancel=policy,
        **options,
    )


def _agent(name, rounds, options, tools):
    script, background = [], []
    for calls in rounds:
        script.append(reply := ["So:"] if len(calls) > 1 else [])
        for spec in calls:
            tool_name = f"{name}_{len(tools)}"
            if isinstance(spec, Work):
                tools.append(_work(tool_name, spec))
                background += [tool_name] * spec.background
                reply.append(call(tool_name))
            elif isinstance(spec, Nested):
                tools.append(_nested(tool_name, spec, options))
                reply.append(call(tool_name, request="help"))
            elif spec == "stop":
                reply += [call("stop_streaming", function_name=n) for n in background or ["none"]]
            else:
                reply.append(call("unknown"))
    script.append(f"{name} is done")
    model = ScriptedModel(lambda request: script[min(request.step, len(script) - 1)])
    return Agent(name, model=model, tools=tools)


async def _wait(how, seconds):
    if how == "shielded":
        with cleanup(100):
            await trio.sleep(seconds)
        return
    try:
        await trio.sleep(0 if how == "quick" else seconds)
    except trio.Cancelled:
        if how == "slow to unwind":
            await _wait("shielded", seconds)
        raise


def _work(name, spec):
    async def work(ctx: ToolContext):
        if spec.cleans_up:
            ctx.add_cleanup(functools.partial(trio.sleep, 1))
        if spec.background:
            ctx.emit("begun")
        await _wait(spec.how, spec.seconds)
        if spec.key:
            ctx.state[spec.key] = [*ctx.state.get(spec.key, []), name]
        if spec.fails:
            raise OSError(name)
        return name

    return tool(
        work, name=name, replay=spec.replay, timeout=spec.timeout, background=spec.background
    )


def _nested(name, spec, options):
    child = _agent(name, spec.rounds, options, [])
    if spec.how == "AgentTool":
        return AgentTool(child)

    async def by_hand(request: str):
        async with Runner(child, **options) as runner, runner.start(request) as run:
            await trio.sleep(1) if spec.how == "left" else await run.wait()
        return run.record.status

    return tool(by_hand, name=name)
