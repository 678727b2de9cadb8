"""Making the agents and tools of a program with effects and waits, and the scenario around them."""

import functools

import trio

from tests.support.programs.effects.oracle import judge, note_outcomes
from tests.support.programs.effects.strategies import (
    Ask,
    Child,
    Deal,
    Delegate,
    Flow,
    Make,
    Nap,
    Race,
    Take,
    Team,
    Together,
    Within,
    parts_of,
)
from tests.support.programs.effects.world import World
from tests.support.programs.strategies import GRACE
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Decline,
    Deferred,
    Detach,
    EffectContext,
    EffectFailed,
    EffectUncertain,
    Expired,
    Handover,
    Hooks,
    Parallel,
    RunBusy,
    Runner,
    Sequential,
    StoreError,
    ToolContext,
    Workflow,
    effect,
    tool,
)
from trioagent.testing import NO_ANSWER, Scenario, ScriptedModel, call


class Planned(Exception):
    """The error of a "fail" act."""


class Stumbled(Exception):
    """The error of a "stumble" act."""


_PLANNED = (Planned, EffectFailed, Expired, TimeoutError)


def build_of(plan, *, with_oracle=True, lands_late=True):
    """Without the oracle, only the kit's own checks can find a fault.

    A freeze or a clock step moves the store's clock and not Trio's, by which requests land. So
    under those faults no request can be one that `lands_late`.
    """
    is_timed = any(map(_is_timed, parts_of(plan)))
    return functools.partial(_build, plan, with_oracle, lands_late, is_timed)


def _build(plan, with_oracle, lands_late, is_timed):
    async def handler(state, ctx):
        await trio.sleep(1)

    world, options = World(plan.undo_seconds, lands_late=lands_late), {"grace": GRACE}
    has_lanes = any(isinstance(part, Together | Race) for part in parts_of(plan))
    builder = _Builder(world, options, has_lanes)
    agent = builder.agent("root", plan.step)
    return Scenario(
        agent,
        "go",
        check=(lambda record, session: judge(plan, world, record, session))
        if with_oracle
        else None,
        same_outcome=not is_timed,
        answer=builder.answer,
        resume_on=Stumbled,
        effects=[*world.effects.values(), _note_the_way],
        plain_cancel={"Detach": Detach, "Handover": Handover, "Abort": Abort}[plan.plain_cancel],
        max_parallel_calls=plan.cap,
        on_abort=handler if plan.handler else None,
        **options,
    )


def _is_timed(part):
    """Return whether a stop may rightly change what comes of a part."""
    match part:
        case Make():
            return bool(part.troubles) or not (part.check or part.replay)
        case Ask() | Deal() | Take():
            return part.timeout is not None
        case Child():
            return part.leaves
        case Within() | Race():
            return True
        case Together():  # How far the other lanes get is a matter of chance.
            return "fail" in parts_of(part)
    return part == "stumble"  # It stops the other branches.


class _Builder:
    def __init__(self, world, options, has_lanes):
        self._world, self._options, self._has_lanes = world, options, has_lanes
        self._asks = {}

    def answer(self, question):
        is_own = question.kind != "confirm"
        spec = self._asks[question.details if is_own else f"confirm {question.tool}"]
        if spec.answer == "never":
            return NO_ANSWER
        return Decline("no") if spec.answer == "no" else "yes" if is_own else True

    def agent(self, place, step):
        match step:
            case Flow():
                return Workflow(place, self._code(place, step.acts))
            case Team():
                agents = [self.agent(f"{place}_{n}", each) for n, each in enumerate(step.steps)]
                return (Parallel if step.kind == "Parallel" else Sequential)(place, agents)
        tools, script, rescued = [], [], set()
        for row, calls in enumerate(step):
            script.append([])
            for column, spec in enumerate(calls):
                made, args = self._tool(name := f"{place}_{row}_{column}", spec)
                tools.append(made)
                script[-1].append(call(name, **args))
                rescued |= {name} if isinstance(spec, Deal) and spec.rescued else set()

        def reply(request):
            note_outcomes(self._world, request.messages)
            return script[request.step] if request.step < len(script) else f"{place} is done"

        async def rescue(ctx, call, error):
            return "rescued" if call.name in rescued else None

        hooks = [Hooks(on_tool_error=rescue)] * bool(rescued)
        return Agent(place, model=ScriptedModel(reply), tools=tools, hooks=hooks)

    def _tool(self, place, spec):
        """Return the tool of a call, and its arguments."""
        if isinstance(spec, Make):
            return self._world.effect_for(place, spec, name=place), {"place": place}
        if isinstance(spec, Delegate):
            made = AgentTool(self.agent(place, spec.step), background=spec.background)
            return made, {"request": "help"}
        code = self._code(place, spec.acts)
        self._asks |= {place: spec.defer, f"confirm {place}": spec.confirm}

        async def deal(ctx: ToolContext):
            if spec.cleans_up:
                ctx.add_cleanup(functools.partial(trio.sleep, 1))
            await code(ctx)
            return Deferred(place, timeout=spec.defer.timeout) if spec.defer else "dealt"

        options = {"timeout": spec.timeout, "background": spec.background, "replay": spec.replay}
        if spec.confirm:
            options |= {"confirm": True, "confirm_timeout": spec.confirm.timeout}
        return tool(deal, name=place, **options), {}

    def _code(self, place, acts):
        """Return the function of a context that carries out some acts."""
        return functools.partial(_in_turn, self._functions(place, acts))

    def _functions(self, place, acts):
        return [
            functools.partial(self._carry_out, act, self._act(f"{place}_{n}", act))
            for n, act in enumerate(acts)
        ]

    async def _carry_out(self, act, function, ctx):
        try:
            await function(ctx)
        except Exception as error:
            if not (getattr(act, "caught", False) and _is_planned(error)):
                self._world.surprises += [error] * _is_surprise(error)
                raise

    def _act(self, place, act):
        seen = self._world.seen[place]
        match act:
            case Make():
                made = self._world.effect_for(place, act).keyed(place)
                return functools.partial(_make, made, place, seen)
            case Nap():
                return functools.partial(_nap, act, place)
            case Ask():
                self._asks[place] = act
                return functools.partial(_ask, act, place, seen)
            case Together():
                lanes = [self._code(f"{place}_{n}", lane) for n, lane in enumerate(act.lanes)]
                return functools.partial(_side_by_side, lanes)
            case Within():
                return functools.partial(_within, act, self._code(place, act.acts), place)
            case Race():
                return functools.partial(_race, self._functions(place, act.acts), place)
            case Child():
                agent = self.agent(place, act.step)
                return functools.partial(_run_child, act, agent, self._options, seen)
            case Take():
                return functools.partial(_take, act, self.agent(f"{place}_s", act.step), seen)
            case "keep":
                # The manual asks for a key only where other tasks make effects beside the point.
                return functools.partial(_keep, place if self._has_lanes else "", seen)
        return functools.partial({"fail": _fail, "stumble": _stumble}[act], seen)


def _is_planned(error):
    if isinstance(error, ExceptionGroup):
        return all(map(_is_planned, error.exceptions))
    return isinstance(error, _PLANNED)


def _is_surprise(error):
    """Return whether an error is a bug, which would pass for that of a failing tool."""
    if isinstance(error, ExceptionGroup):
        return any(map(_is_surprise, error.exceptions))
    return not isinstance(error, (*_PLANNED, Stumbled, StoreError, RunBusy))


async def _make(made, place, seen, ctx):
    try:
        result = await made(ctx, place)
    except EffectFailed as error:
        seen.add("uncertain" if isinstance(error, EffectUncertain) else "failed")
        raise
    seen.add("done" if result == f"made {place}" else result)


async def _nap(act, place, ctx):
    await ctx.sleep(act.seconds, key=place) if act.stored else await trio.sleep(act.seconds)


async def _ask(act, place, seen, ctx):
    try:
        seen.add("yes" if await ctx.ask(place, act.timeout, key=place) else "no")
    except Expired:
        seen.add("never")
        raise


async def _in_turn(functions, ctx):
    for function in functions:
        await function(ctx)


@effect
async def _note_the_way(ctx: EffectContext, way: int) -> None:
    """If a later pass goes another way, its arguments differ, and the run is incompatible."""


async def _within(act, code, place, ctx):
    with trio.move_on_after(act.seconds) as limit:
        await code(ctx)
    await _note_the_way.keyed(place)(ctx, int(limit.cancelled_caught))


async def _race(functions, place, ctx):
    async def run(number):
        await functions[number](ctx)
        winners.append(number)
        nursery.cancel_scope.cancel()

    winners = []
    async with trio.open_nursery() as nursery:
        for number in range(len(functions)):
            nursery.start_soon(run, number)
    await _note_the_way.keyed(place)(ctx, winners[0])


async def _side_by_side(lanes, ctx):
    async with trio.open_nursery() as nursery:
        for lane in lanes:
            nursery.start_soon(lane, ctx)


async def _run_child(act, agent, options, seen, ctx):
    try:
        async with Runner(agent, **options) as runner, runner.start("help") as run:
            await trio.sleep(1) if act.leaves else await run.wait()
    except* _PLANNED:
        seen.add("failed")
        raise
    seen.add(run.record.status)


async def _take(act, agent, seen, ctx):
    result = await ctx.run(agent, act.message, timeout=act.timeout, on_error=act.on_error)
    seen.add("stands" if result.error is None else "given up")


async def _keep(key, seen, ctx):
    seen.add("begun")
    await ctx.keep_effects(key)
    seen.add("passed")


async def _fail(seen, ctx):
    raise Planned


async def _stumble(seen, ctx):
    if not seen:
        seen.add("raised")
        raise Stumbled
