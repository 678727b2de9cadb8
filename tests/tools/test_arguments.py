"""Which arguments a tool takes from a model, and that everyone sees those that it gets."""

import argparse
import datetime
import enum
import sys
from typing import Literal

import pydantic
import pytest

from tests.support.basics import finish, results, scripted
from tests.tools.test_tools import outcome
from trioagent import EffectContext, Hooks, Refused, Runner, ToolContext, effect, tool
from trioagent.testing import call


class Unit(enum.Enum):
    CELSIUS = "celsius"


class Stay(pydantic.BaseModel, strict=True):
    day: datetime.date
    room: tuple[int, Unit] = (1, Unit.CELSIUS)
    nights: int = 1


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    tag: str


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    tag: int


DAY, REQUIRED, REFUSED = datetime.date(2030, 1, 2), object(), object()


@pytest.mark.parametrize(
    ("hint", "default", "given", "received"),
    [
        (str, None, None, None),
        (int, 10, None, 10),
        (int | None, 10, None, None),
        (Stay, REQUIRED, {"day": "2030-01-02", "room": [1, "celsius"]}, Stay(day=DAY)),
        (Stay, REQUIRED, {"day": "2030-01-02", "nights": 2.0}, Stay(day=DAY, nights=2)),
        (list[Stay], REQUIRED, '[{"day": "2030-01-02", "nights": null}]', [Stay(day=DAY)]),
        (dict[str, list[int]], REQUIRED, {"a": "[1]"}, {"a": [1]}),
        (list[str] | None, REQUIRED, "null", None),
        (list[str] | str, REQUIRED, '["a"]', '["a"]'),
        (str, REQUIRED, 90210, "90210"),
        (tuple[str, int], REQUIRED, [1, 1], ("1", 1)),
        (Unit, REQUIRED, "Celsius", Unit.CELSIUS),
        (Literal[1, 2], REQUIRED, "2", 2),
        (Cat | Dog, REQUIRED, {"kind": "Cat", "tag": 7}, Cat(kind="cat", tag="7")),
        # These have no reading, or more than one.
        (int, REQUIRED, None, REFUSED),
        (str, REQUIRED, 1.10, REFUSED),
        (str, REQUIRED, True, REFUSED),
        (list[str], REQUIRED, "a, b", REFUSED),
        (list[int], REQUIRED, "[1,", REFUSED),
        (list[int], REQUIRED, "[" * 5000, REFUSED),
        (dict[str, int], REQUIRED, {"a": None}, REFUSED),
        (dict[str, int], REQUIRED, '{"a": 1, "a": 2}', REFUSED),
        (Literal["mb", "Mb"], REQUIRED, "MB", REFUSED),
        (Stay, REQUIRED, {"day": "2030-01-02", "nights": "2"}, REFUSED),
    ],
    ids=lambda each: "" if type(each) is object else str(each)[:20],
)
async def test_what_has_one_reading_is_accepted(hint, default, given, received):
    seen = []

    async def take(x=default):
        seen.append(x)

    take.__annotations__["x"] = hint
    take.__defaults__ = None if default is REQUIRED else (default,)
    result, _ = await outcome(take, x=given)
    expected = ([], "INVALID_ARGUMENTS") if received is REFUSED else ([received], None)
    assert (seen, result.error_code) == expected


async def test_the_model_is_told_only_of_what_is_still_wrong():
    async def book(stay: Stay, guests: list[str], beds: int): ...

    result, _ = await outcome(book, stay={"day": "2030-01-02"}, guests='["Ann"]', beds="many")
    assert result.value.startswith("Invalid arguments for it: beds: ")
    assert ";" not in result.value


async def test_a_person_confirms_the_arguments_that_the_tool_gets(store):
    paid = []

    @tool(confirm=True)
    async def pay(to: list[str], cents: int = 900):
        paid.append({"to": to, "cents": cents})

    agent = scripted(call("pay", to="[4711]", cents=None), "done", tools=[pay])
    async with Runner(agent, store=store) as runner:
        [question] = (record := await runner.run("go")).questions
        record = await finish(runner, record.id, answers={question.id: True})
    assert paid == [question.full_args] == [{"to": ["4711"], "cents": 900}]
    assert (question.args, record.status) == ({"to": ["4711"]}, "completed")


async def test_a_slip_is_no_way_around_a_hook():
    async def grant(role: Literal["guest", "admin"]): ...

    async def guard(ctx, call):
        if call.args["role"] == "admin":
            raise Refused("No.")

    hooks = [Hooks(before_tool=guard)]
    agent = scripted(call("grant", role="ADMIN"), "done", tools=[grant], hooks=hooks)
    async with Runner(agent) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert result.error_code == "REFUSED"


async def test_an_effect_may_default_to_none_without_saying_so():
    @effect
    async def note(ctx: EffectContext, text: str = None):  # noqa: RUF013
        return [text]

    assert (await outcome(note, text=None))[0].value == [None]


def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--count", type=int)
    parser.parse_args(["--count", "many"])


def leave_together():
    raise BaseExceptionGroup("tasks", [SystemExit(3), ValueError()])


@effect
def leave(ctx: EffectContext):
    sys.exit("no config")


@pytest.mark.parametrize(
    ("function", "says"),
    [(parse, "invalid int value: 'many'"), (leave_together, "sys.exit(3)"), (leave, "no config")],
)
async def test_sys_exit_in_a_thread_fails_only_that_call(function, says):
    result, _ = await outcome(function)
    assert result.error_code == "TOOL_ERROR"
    assert says in result.value


async def test_sys_exit_in_a_sync_cleanup_is_logged(caplog):
    def work(ctx: ToolContext):
        ctx.add_cleanup(sys.exit)
        return "done"

    assert (await outcome(work))[0].value == "done"
    assert "sys.exit(None)" in caplog.text
