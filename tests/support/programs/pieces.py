"""The tools, hooks, models and toolsets that a generated program is made of."""

import asyncio
import functools
import json

import attrs
import trio

from tests.support.programs import bridged
from tests.support.programs.bridged import on_the_loop, witnessed
from trioagent import (
    Deferred,
    Hooks,
    ModelError,
    Refused,
    Text,
    ToolContext,
    Toolset,
    Usage,
    cleanup,
    tool,
)
from trioagent.testing import ScriptedModel
from trioagent_bridge import asyncio_tool


class Flaky(Exception):
    pass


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


class Metered(ScriptedModel):
    def __init__(self, replies, flaky=False):
        super().__init__(replies)
        self.flaky = flaky

    async def generate(self, request, emit):
        if self.flaky and request.step % 2 == 0:
            emit(Text("Well"))
            await trio.lowlevel.checkpoint()
            raise ModelError("down")
        reply = await super().generate(request, emit)
        return attrs.evolve(reply, usage=Usage(input_tokens=9, output_tokens=1))


async def flow(name, agents, ctx):
    """Take each step, and the first once more or not, by state that the steps may change."""
    for agent in agents:
        await trio.sleep(len(agents) - 1)
        _add(ctx, "b", name)
        if (await ctx.run(agent)).ends_loop:
            return None
    if len([*ctx.state.get("a", []), *ctx.state.get("user:a", [])]) % 2:
        return (await ctx.run(agents[0])).text + " again"
    _add(ctx, "a", name)
    return None


def sleep_of(bridged):
    return asyncio.sleep if bridged else trio.sleep


def _add(ctx, key, name):
    if key:
        before = ctx.state.get(key, [])
        ctx.state[key] = [*before, name] if isinstance(before, list) else [before, name]


def hooks_of(name, spec, typed):
    """`typed` names the agents with an `output_type`, whose run cannot end with no answer."""
    raised = []

    async def hook(ctx, *args):
        if spec.seconds:
            await sleep_of(spec.bridged)(spec.seconds)
        _add(ctx, spec.key, f"{spec.when} of {name}")
        if spec.does in ("end_turn", "end_loop"):
            getattr(ctx, spec.does)()
            if (spec.when, spec.does) == ("before_agent", "end_turn") and ctx.agent in typed:
                return json.dumps({"by": spec.when})
        elif spec.does in ("raise", "refuse") and "tool" in spec.when:
            raise (Flaky if spec.does == "raise" else Refused)(name)
        elif spec.does == "raise" and not (raised and ctx.run_id == "run"):
            raised.extend([None] * (ctx.run_id == "run"))
            raise Flaky(name)
        elif spec.does == "replace" and (spec.when != "after_model" or not _calls_in(args[1])):
            return json.dumps({"by": spec.when})
        return None

    return Hooks(**{spec.when: on_the_loop(hook) if spec.bridged else hook})


def _calls_in(reply):
    return [part for part in reply.parts if not isinstance(part, Text)]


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


def tool_of(name, spec):
    async def work(ctx: ToolContext, ok: bool = True):
        if spec.cleans_up:
            ctx.add_cleanup(functools.partial(sleep_of(spec.bridged), 1))
        if spec.background:
            ctx.emit("begun")
        if spec.bridged:
            await bridged.wait(ctx, spec.how, spec.seconds)
        else:
            await _wait(spec.how, spec.seconds)
        _add(ctx, spec.key, name)
        if spec.fails:
            raise OSError(name)
        if spec.acts:
            getattr(ctx, spec.acts)()
        if spec.asks == "input" and ctx.answer != {"attempt": 2}:
            return Deferred(name, call_again=True)
        return Deferred(name) if spec.asks in ("result", "both") else name

    # A predicate for one of them, as the kit can see `confirm=True` for itself.
    confirm = {"yes": True, "no": lambda ok: True, "both": True}.get(spec.asks, False)
    return (asyncio_tool if spec.bridged else tool)(
        witnessed(work) if spec.bridged else work,
        name=name,
        replay=spec.replay,
        timeout=spec.timeout,
        background=spec.background,
        confirm=False if spec.background else confirm,
    )
