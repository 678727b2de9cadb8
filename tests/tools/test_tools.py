"""Tools: their schemas, arguments, results, errors and timeouts."""

import dataclasses
import datetime
import decimal
import enum
import functools
import math
import socket
import threading
import uuid
from typing import Annotated, Literal

import attrs
import pydantic
import pytest
import trio

from tests.support.basics import Gate, finish, gist, receipts, results, scripted
from trioagent import (
    Abort,
    Agent,
    Detach,
    Runner,
    ToolCall,
    ToolContext,
    Toolset,
    cleanup,
    tool,
)
from trioagent.testing import call


async def outcome(function, /, store=None, **args):
    """Have a model call `function` once; return the result and the receipt's status."""
    made = tool(function, name="it")
    async with Runner(scripted(call("it", **args), "done", tools=[made]), store=store) as runner:
        record = await runner.run("go")
        [result] = await results(runner, record.id)
    assert record.status == "completed"
    return result, record.receipts[0].status


class Address(pydantic.BaseModel):
    city: str


async def test_the_schema_comes_from_the_signature_and_the_docstring():
    async def ship(
        to: Address,
        ctx: "ToolContext",
        /,
        weight: Annotated[float, pydantic.Field(gt=0)],
        *,
        schema: Literal["air", "sea"] = "sea",
        _on: datetime.date | None = None,
    ):
        """Ship a parcel.

        It takes a while.

        Args:
            weight: In kilograms.
        """
        return [to.city, weight, schema, _on.year, ctx.attempt]

    args = {"to": {"city": "Oslo"}, "weight": "2", "_on": "2030-01-02"}
    agent = scripted(call("ship", **args), "done", tools=[ship])
    async with Runner(agent) as runner:
        await runner.run("go")
    [spec] = agent.model.requests[0].tools
    assert spec.description == "Ship a parcel.\n\nIt takes a while."
    assert list(spec.parameters["properties"]) == ["to", "weight", "schema", "_on"]
    assert spec.parameters["required"] == ["to", "weight"]
    assert spec.parameters["properties"]["weight"] == {
        "type": "number",
        "exclusiveMinimum": 0,
        "description": "In kilograms.",
    }
    assert agent.model.requests[1].messages[-1].value == ["Oslo", 2.0, "sea", 2030, 1]


class Shop:
    @tool(timeout=5)
    async def price(self, n: int):
        return n * 2

    async def __call__(self, n: int):
        return n * 2


async def times(n: int, by: int):
    return n * by


def wrapped(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize(
    "function",
    [
        Shop().price,
        Shop(),
        functools.partial(times, by=2),
        lambda n: n * 2,
        wrapped(Shop().__call__),
    ],
    ids=["method", "object", "partial", "lambda", "sync wrapper"],
)
async def test_any_callable_is_a_tool(function):
    assert (await outcome(function, n=21))[0].value == 42


async def test_a_model_cannot_override_what_a_partial_fixes():
    result, _ = await outcome(functools.partial(times, by=2), n=1, by=100)
    assert result.error_code == "INVALID_ARGUMENTS"


async def test_a_decorated_function_can_still_be_called():
    assert await tool(timeout=1)(times)(2, by=3) == 6


async def takes_socket(fine: int, connection: socket.socket): ...
async def takes_anything(**kwargs): ...
async def takes_unknown(x: "Missing"): ...  # noqa: F821
async def generates():
    yield


@pytest.mark.parametrize(
    ("tools", "error", "says"),
    [
        ([takes_socket], TypeError, "takes_socket has no schema.*'connection'.*ctx.deps"),
        ([takes_anything], TypeError, r"takes \*\*kwargs"),
        ([takes_unknown], TypeError, "'x' cannot be resolved"),
        ([generates], TypeError, r"is a generator.*ctx\.emit"),
        ([times, tool(Shop(), name="times")], ValueError, "two tools named times"),
        ([lambda: 1], ValueError, "cannot name a tool"),
        ([scripted()], TypeError, r"AgentTool\(agent\)"),
        (times, TypeError, "must be a list"),
    ],
)
def test_bad_tools_are_refused_when_the_agent_is_made(tools, error, says):
    with pytest.raises(error, match=says):
        scripted(tools=tools)


def test_a_model_name_is_not_a_model():
    with pytest.raises(TypeError, match="OpenAIChat"):
        Agent("a", model="some-model")


async def test_failed_calls_become_results_and_the_run_goes_on(store):
    async def broken():
        raise LookupError("no such invoice")

    cut = ToolCall(name="times", error="they were cut off")
    calls = [call("broken"), call("nope"), call("times", n="x", z=1), cut]
    agent = scripted(calls, "sorry", tools=[broken, times])
    async with Runner(agent, store=store) as runner:
        record = await runner.run("go")
    seen = agent.model.requests[1].messages[2:]
    assert [r.error_code for r in seen] == [
        "TOOL_ERROR",
        "UNKNOWN_TOOL",
        *["INVALID_ARGUMENTS"] * 2,
    ]
    assert seen[0].value == "LookupError: no such invoice"
    assert "broken, times" in seen[1].value
    assert all(f"{name}: " in seen[2].value for name in ("n", "by", "z"))
    assert [status for _, status in receipts(record)] == ["completed", *["not_started"] * 3]


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Line:
    day: datetime.date


@attrs.frozen
class Total:
    amount: decimal.Decimal


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (None, None),
        ("\0\udfff", "\0\udfff"),
        ((1, {2}), [1, [2]]),
        ({1: Colour.RED, datetime.date(2030, 1, 2): 0}, {"1": "red", "2030-01-02": 0}),
        (Line(datetime.date(2030, 1, 2)), {"day": "2030-01-02"}),
        (Total(decimal.Decimal("1.10")), {"amount": "1.10"}),
        ([Address(city="\ud800")], [{"city": "\ud800"}]),
        (uuid.UUID(int=0), "00000000-0000-0000-0000-000000000000"),
    ],
    ids=lambda value: ascii(value),
)
async def test_awkward_results_are_no_error(store, value, stored):
    result, _ = await outcome(lambda: value, store)
    assert (result.value, result.error_code) == (stored, None)


async def test_nan_stays_nan(store):
    assert math.isnan((await outcome(lambda: math.nan, store))[0].value)


def circle():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("function", "says"),
    [
        (lambda: {"x": [object()]}, "not JSON, because it holds a value of type object"),
        (circle, "contains itself"),
        (lambda: "x" * (17 << 20), "limit of 16 MiB"),
    ],
)
async def test_a_result_that_cannot_be_stored_is_an_error_but_the_tool_ran(function, says, caplog):
    result, status = await outcome(function)
    assert (result.error_code, status) == ("TOOL_ERROR", "completed")
    assert result.value.startswith("The tool ran")
    assert says in result.value
    assert says in caplog.text


async def test_a_tool_cannot_change_the_history_through_its_arguments():
    async def spoil(items):
        items.clear()

    agent = scripted(call("spoil", items=[1]), "done", tools=[spoil])
    async with Runner(agent) as runner:
        await runner.run("go")
    assert agent.model.requests[1].messages[1].calls[0].args == {"items": [1]}


async def test_calls_run_side_by_side_and_are_seen_in_call_order(autojump_clock):
    async def wait(seconds: int):
        await trio.sleep(seconds)
        return seconds

    agent = scripted([call("wait", seconds=n) for n in (3, 1, 2)], "done", tools=[wait])
    async with Runner(agent) as runner:
        record = await runner.run("go")
        assert [result.value for result in await results(runner, record.id)] == [1, 2, 3]
    assert trio.current_time() == 3
    assert gist(agent.model.requests[1].messages[2:]) == [("wait", 3), ("wait", 1), ("wait", 2)]


async def test_stuck_sync_tools_starve_neither_trio_nor_the_store(tmp_path):
    everyone = threading.Barrier(51)

    def stuck():
        everyone.wait()

    async def other():
        await runner.runs()
        await trio.to_thread.run_sync(everyone.wait)

    agent = scripted([call("stuck")] * 50 + [call("other")], "done", tools=[stuck, other])
    async with Runner(agent, store=tmp_path / "runs.db") as runner:
        record = await runner.run("go")
        assert [r.error_code for r in await results(runner, record.id)] == [None] * 51


async def test_a_timeout_aborts_only_that_call(autojump_clock):
    gate = Gate(timeout=5)
    agent = scripted([call("gate"), call("times", n=2, by=2)], "done", tools=[gate.tool, times])
    async with Runner(agent) as runner:
        record = await runner.run("go")
    result = agent.model.requests[1].messages[2]
    assert (trio.current_time(), result.error_code) == (5, "TOOL_TIMEOUT")
    assert "may have taken effect" in result.value
    assert isinstance(gate.reasons[0], Abort)
    assert receipts(record) == [("gate", "cancelled"), ("times", "completed")]


@pytest.mark.parametrize(
    ("takes", "ends_at", "code", "status"),
    [(7, 7, None, "completed"), (50, 15, "TOOL_TIMEOUT", "pending")],
)
async def test_a_timed_out_call_has_one_grace(autojump_clock, takes, ends_at, code, status):
    @tool(timeout=5)
    async def pay():
        with cleanup(100):
            await trio.sleep(takes)

    async with Runner(scripted(call("pay"), "done", tools=[pay]), grace=10) as runner:
        async with runner.start("go") as run:
            record = await run.wait()
            assert trio.current_time() == ends_at
        assert [result.error_code for result in await results(runner, run.id)] == [code]
    assert (record.status, receipts(record)) == ("completed", [("pay", status)])


@pytest.mark.parametrize(("stop_at", "codes"), [(4, []), (6, ["TOOL_TIMEOUT"])])
async def test_of_a_timeout_and_a_detach_the_first_counts(autojump_clock, stop_at, codes):
    @tool(timeout=5)
    async def slow_to_unwind():
        try:
            await trio.sleep_forever()
        finally:
            with cleanup(10):
                await trio.sleep(3)

    async with Runner(scripted(call("slow_to_unwind"), tools=[slow_to_unwind])) as runner:
        async with runner.start("go") as run:
            await trio.sleep(stop_at)
        assert [result.error_code for result in await results(runner, run.id)] == codes


class Changing(Toolset):
    def __init__(self, *tools):
        self.tools = tools

    async def get_tools(self, ctx):
        return self.tools if ctx.state.get("unlocked") else []

    async def aclose(self): ...


async def test_a_toolset_is_asked_before_each_request_and_on_a_resume():
    async def unlock(ctx: ToolContext):
        ctx.state["unlocked"] = True

    async def secret(ctx: ToolContext):
        if ctx.attempt == 1:
            run.stop(Detach())
            await trio.sleep_forever()

    agent = scripted(call("unlock"), call("secret"), "done", tools=[unlock, Changing(secret)])
    async with Runner(agent) as runner:
        async with runner.start("go") as run:
            await run.wait()
        assert receipts(await finish(runner, run.id))[1] == ("secret", "completed")
    assert [len(request.tools) for request in agent.model.requests] == [1, 2, 2]


async def test_a_toolset_that_repeats_a_name_fails_the_run():
    async with Runner(scripted("done", tools=[times, Changing(times)])) as runner:
        with pytest.raises(ValueError, match="two tools named times"):
            await runner.run("go", state={"unlocked": True})
        assert [record.status for record in await runner.runs()] == ["failed"]


async def test_renaming_a_tool_keeps_its_options():
    renamed = tool(tool(times, replay=False, timeout=3), name="again")
    assert (renamed.name, renamed.replay, renamed.timeout) == ("again", False, 3)
    assert tool(renamed, replay=True).replay
