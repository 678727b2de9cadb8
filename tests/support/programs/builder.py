"""Making a program's agents, and the scenario around them."""

import collections
import functools
import json
import zlib

import trio

from tests.support.programs import bridged
from tests.support.programs.bridged import BridgedModel, Held, Queued, on_the_loop, witnessed
from tests.support.programs.pieces import Counted, Flaky, Metered, flow, hooks_of, sleep_of, tool_of
from tests.support.programs.strategies import GRACE, Group, Leaf, Nested, Work, parts_of
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Compaction,
    Detach,
    Handover,
    Hooks,
    InvalidOutput,
    Loop,
    Parallel,
    Runner,
    Sequential,
    ToolContext,
    Workflow,
    tool,
)
from trioagent.testing import Scenario, ScriptedModel, call
from trioagent_bridge import asyncio_tool


def build_of(program):
    told = repr(program)
    ends_early = program.hooks or "end_turn" in told or not _is_plain(program.step)
    hooks_end_turns = "does='end_turn'" in told
    return functools.partial(_build, program, ends_early, _is_timed(program, told), hooks_end_turns)


def _build(program, ends_early, timed, hooks_end_turns):
    toolset, held, refunds = Counted(), Held(), collections.Counter()

    async def handler(state, ctx):
        await sleep_of(program.bridge)(100 if program.handler == "overruns" else 1)
        if program.handler == "raises":
            raise OSError
        refunds[ctx.record.id] += 1
        return {"refunded": state.get("a")}

    def check(record):
        assert toolset.open == 0, "the toolset was not closed to its end"
        assert held.open == 0, "a stream or a resource on the loop was not closed to its end"
        if record.status == "completed" and not ends_early:
            assert record.text == "root is done"
        if program.handler and record.status == "aborted":
            assert record.abort_handler == ("completed" if refunds[record.id] else "failed")

    on_abort = on_the_loop(handler) if program.bridge else handler
    options = {"grace": GRACE, "on_abort": on_abort if program.handler else None}
    toolsets = [Queued()] * (program.bridge == "queued")
    if program.toolset:
        toolsets.append(held.resource() if program.bridge else toolset)
    builder = _Builder(options, toolsets, held, hooks_end_turns, typed=set())
    agent = builder.agent("root", program.step)
    policy = {"Detach": Detach, "Handover": Handover, "Abort": Abort}[program.plain_cancel]
    limits = {"max_tokens": program.max_tokens, "max_seconds": program.max_seconds}
    return Scenario(
        agent,
        "go",
        check=check,
        same_outcome=not timed,
        answer=_answer,
        resume_on=(Flaky, InvalidOutput),
        tolerate=OSError,  # Some handlers raise it, and some overrun their time.
        state={"a": []},
        plain_cancel=policy,
        hooks=[hooks_of("runner", hook, builder.typed) for hook in program.hooks],
        max_parallel_calls=program.cap,
        **{name: most for name, most in limits.items() if most},
        **options,
    )


def _is_plain(step):
    if isinstance(step, Leaf):
        return step == Leaf(step.rounds, bridged=step.bridged)
    return isinstance(step, list)


def _is_timed(program, told):
    """How far a child has got when it is left, fails or shares a key depends on the timing. So
    does whether a slow hook keeps its tool's result."""
    parts = list(parts_of(program.step))
    hooks = [(hook, 1) for hook in program.hooks]
    hooks += [(hook, depth) for part, depth in parts for hook in getattr(part, "hooks", ())]
    return (
        "'left'" in told
        or ("Nested" in told and "user:" in told)
        or any(depth and getattr(part, "misfits", 0) == 3 for part, depth in parts)
        or any(h.seconds > GRACE and h.when in ("after_tool", "on_tool_error") for h, _ in hooks)
    )


def _answer(question):
    if question.kind == "confirm":
        return question.args.get("ok", True)
    return {"attempt": question.attempt}


async def _answer_if_missing(ctx, text):
    return None if text else {"by": "after_agent"}


class _Builder:
    def __init__(self, options, toolsets, held, hooks_end_turns, typed):
        self.options = options
        self.toolsets = toolsets
        self.held = held
        self.hooks_end_turns = hooks_end_turns
        self.typed = typed

    def agent(self, name, step, times=1, parent=None):
        """`times` is how often the agent is expected to have a turn."""
        step = Leaf(step) if isinstance(step, list) else step
        hooks = [hooks_of(name, hook, self.typed) for hook in step.hooks]
        if not isinstance(step, Group):
            if step.misfits is not None:
                self.typed.add(name)
                hooks += [Hooks(after_agent=_answer_if_missing)] * self.hooks_end_turns
            return self.leaf(name, step, times, parent, hooks)
        times = times if step.kind in ("Sequential", "Parallel") else 2
        agents = [self.agent(f"{name}{n}", each, times) for n, each in enumerate(step.steps)]
        if step.kind in ("Workflow", "unlisted"):
            listed = agents if step.kind == "Workflow" else []
            return Workflow(name, functools.partial(flow, name, agents), listed, hooks=hooks)
        if step.kind == "Loop":
            return Loop(name, agents, max_iterations=2, hooks=hooks)
        return (Parallel if step.kind == "Parallel" else Sequential)(name, agents, hooks=hooks)

    def leaf(self, name, leaf, times, parent, hooks):
        tools = list(self.toolsets)
        script = self.script(name, leaf.rounds, tools)
        subs = [] if leaf.then is None else [self.agent(f"{name}t", leaf.then, times, name)]
        script += [call("transfer_to_agent", agent_name=sub.name) for sub in subs]
        script += ["not JSON"] * (leaf.misfits or 0)
        answer = f"{name} is done" if leaf.misfits is None else json.dumps({"by": name})
        script += [call("transfer_to_agent", agent_name=parent)] * bool(parent and leaf.back)
        script += [answer]
        script *= times

        def reply(request):
            return script[min(request.step, len(script) - 1)]

        def summary(request):
            return str(zlib.crc32(request.messages[0].text.encode()))

        if leaf.flaky == "hook":
            stand_in = ScriptedModel(reply)
            hooks += [Hooks(on_model_error=lambda c, request, e: stand_in.generate(request, id))]
        model = Metered(reply, leaf.flaky)
        return Agent(
            name,
            model=BridgedModel(model, leaf.bridged, self.held) if leaf.bridged else model,
            fallback=Metered(reply) if leaf.flaky == "fallback" else None,
            instruction=lambda ctx: f"Mind {ctx.state.get('a')} and {ctx.state.get('user:a')}.",
            tools=tools,
            sub_agents=subs,
            hooks=hooks,
            output_type=None if leaf.misfits is None else dict,
            output_key=leaf.output_key,
            compaction=leaf.keep
            and Compaction(after_messages=leaf.keep + 1, keep=leaf.keep, model=Metered(summary)),
        )

    def script(self, name, rounds, tools):
        script, background = [], []
        for calls in rounds:
            script.append(reply := ["So:"] if len(calls) > 1 else [])
            for spec in calls:
                tool_name = f"{name}_{len(tools)}"
                if isinstance(spec, Work):
                    tools.append(tool_of(tool_name, spec))
                    reply.append(call(tool_name, **({"ok": False} if spec.asks == "no" else {})))
                elif isinstance(spec, Nested):
                    tools.append(self.nested(tool_name, spec))
                    reply.append(call(tool_name, request="help"))
                elif spec == "stop":
                    reply += [call("stop_streaming", function_name=n) for n in background or ["x"]]
                else:
                    reply.append(call("unknown"))
                background += [tool_name] * getattr(spec, "background", False)
        return script

    def nested(self, name, spec):
        child = _Builder(self.options, [], self.held, self.hooks_end_turns, self.typed).agent(
            name, spec.step
        )
        options = {"background": spec.background, "confirm": spec.confirm and not spec.background}
        if spec.how == "AgentTool":
            return AgentTool(child, **options)

        leaves = spec.how == "left"

        async def by_hand(request: str):
            async with Runner(child, **self.options) as runner, runner.start(request) as run:
                await trio.sleep(1) if leaves else await run.wait()
            return run.record.status

        async def from_asyncio(ctx: ToolContext, request: str):
            return await bridged.run_child(child, request, self.options, leave=leaves)

        if spec.bridged:
            return asyncio_tool(witnessed(from_asyncio), name=name, **options)
        return tool(by_hand, name=name, **options)
