"""The code of the stored runs with effects and waits. It may be added to, and never changed."""

import contextlib
import dataclasses
from datetime import date

import attrs
import trio

from tests.stored.agents import AWKWARD, Failing, Script, parent
from trioagent import (
    NOT_DONE,
    Agent,
    Deferred,
    EffectContext,
    EffectUncertain,
    Expired,
    NotDone,
    Retry,
    Runner,
    ToolContext,
    Workflow,
    effect,
    tool,
)
from trioagent.testing import call

HOUR = 3600
LIFETIME = 99 * 365 * 24 * HOUR


@dataclasses.dataclass
class Slip:
    what: str
    day: date


@attrs.define
class World:
    """The deps of every run. While the store is `making`, what is bought chooses the trouble."""

    making: bool = False
    # For each entry into an effect, a check or an undo: which of them, what is bought, and the key.
    entered: list = attrs.Factory(list)
    stuck: trio.Semaphore = attrs.Factory(lambda: trio.Semaphore(0))

    async def enter(self, role, what, key):
        self.entered.append((role, what, key))
        if self.making and (role, what) in FAILS:
            raise ConnectionError(f"no line {AWKWARD}")
        if self.making and (role, what) in STICKS:
            self.stuck.release()
            await trio.sleep_forever()

    def runner(self, name, store, **options):
        options |= {"make_deps": lambda record: self, "effects": [buy, mail]}
        return Runner(AGENTS[name], store=store, **options)


FAILS = {("buy", "refused"), ("mail", "unsure"), ("undo", "stubborn")}
STICKS = {("buy", "lost"), ("buy", "landed"), ("undo", "slow")}


@effect(retry=Retry(attempts=2, delay=0), timeout=HOUR)
async def buy(ctx: EffectContext, what: str, day: date = date(2030, 1, 2)) -> Slip:
    await ctx.deps.enter("buy", what, ctx.key)
    return Slip(what, day)


@buy.check
async def find(ctx: EffectContext, what: str, day: date) -> Slip | NotDone:
    await ctx.deps.enter("check", what, ctx.key)
    return Slip(what, day) if what == "landed" else NOT_DONE


@buy.undo
async def give_back(ctx: EffectContext, slip: Slip | None, what: str, day: date) -> None:
    assert slip == (None if what == "lost" else Slip(what, date(2030, 1, 2)))
    await ctx.deps.enter("undo", what, ctx.key)


@effect
async def mail(ctx: EffectContext, what: str) -> None:
    await ctx.deps.enter("mail", what, ctx.key)


async def do(steps: list[str], ctx: ToolContext) -> str:
    """Take some steps, and tell what came of them. A word that is no step is a thing to buy."""
    told = []
    for step in steps:
        match step:
            case "keep":
                await ctx.keep_effects()
            case "fail":
                raise LookupError("sold out")
            case "unsure":
                await mail.keyed(AWKWARD)(ctx, AWKWARD)
                with contextlib.suppress(EffectUncertain):
                    await mail(ctx, step)
            case "nap" | "sleep" | "hibernate":
                await ctx.sleep({"nap": 0, "sleep": HOUR, "hibernate": LIFETIME}[step], key=step)
            case "ask" | "hurry":
                try:
                    timeout = HOUR if step == "hurry" else None
                    told.append(str(await ctx.ask({AWKWARD: [1]}, timeout, key=step)))
                except Expired:
                    told.append("expired")
            case "give up":
                with trio.move_on_after(0.2):
                    await buy.keyed(step)(ctx, "lost")
                with trio.move_on_after(0.05):
                    await ctx.ask("Anyone?", key=step)
            case _:
                slip = await buy.keyed(step)(ctx, step)
                told.append(f"{slip.what}@{slip.day.year}")
    return " ".join(told)


@tool(confirm=True, confirm_timeout=HOUR)
async def pay(cents: int, currency: str = "EUR") -> str:
    return f"{cents} {currency}"


async def order(ctx: ToolContext) -> Deferred:
    await buy(ctx, "ordered")
    return Deferred({"job": 7}, timeout=HOUR)


def scripted(name, *replies):
    return Agent(name, model=Script(*replies), tools=[do, pay, order])


def doing(*steps):
    return call("do", steps=list(steps))


def workflow(name, what):
    """A workflow with an effect of its own, a step that buys `what` and fails, and two waits."""

    class BuysAndFails:
        async def generate(self, request, emit):
            model = Failing() if request.step else Script(doing(what))
            return await model.generate(request, emit)

    buyer = Agent("buyer", model=BuysAndFails(), tools=[do])

    async def flow(ctx):
        slip = await buy(ctx, "own")
        failed = await ctx.run(buyer, "Buy it.", timeout=HOUR, on_error="return")
        await ctx.sleep(0)
        return [slip.what, failed.error.partition(":")[0], await ctx.ask("And now?")]

    return Workflow(name, flow, [buyer])


AGENTS = {
    agent.name: agent
    for agent in (
        scripted("booked", doing("kept", "keep", "a", "unsure", "nap")),
        scripted("refused", doing("a", "refused")),
        scripted("undo_due", doing("stubborn", "a", "fail")),
        scripted("dismissed", doing("stubborn", "fail")),
        scripted("told", doing("a", "ask")),
        parent("aborted_elsewhere", scripted("child", doing("a"), doing("b", "ask"))),
        scripted("cut_off", doing("a", "lost", "b")),
        scripted("held_back", doing("a", "slow", "b", "fail")),
        parent("sleeping", scripted("child", doing("a", "sleep", "b"))),
        scripted("hibernating", doing("a", "hibernate")),
        scripted("asking", doing("a", "hurry", "ask", "b")),
        parent("answered", scripted("child", [doing("a", "hurry"), call("pay", cents=1)])),
        scripted("declined", [doing("ask"), call("pay", cents=2)]),
        scripted("expiring", [doing("hurry"), call("pay", cents=3), call("order")]),
        scripted("withdrawn", doing("give up", "ask")),
        workflow("workflow", "a"),
        scripted("crashed", doing("a", "landed", "b")),
        scripted("undoing", doing("a", "slow", "b", "ask")),
        workflow("step_undoing", "slow"),
    )
}
