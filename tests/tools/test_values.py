"""How values become JSON: pydantic's as pydantic says, arrays, and all else as in the release."""

import collections
import dataclasses
import datetime
import enum
import ipaddress
import itertools
import math
import pathlib
import subprocess
import sys
import types
from typing import Annotated, Any

import attrs
import pydantic
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.basics import Gate, finish, scripted, stop_in
from tests.tools.test_tools import outcome
from trioagent import Detach, EffectContext, Runner, ToolContext, effect
from trioagent.records._values import dumps, to_json_value
from trioagent.testing import call

RELEASE = "1cd758595fb9fd4a06391dad0816d84e4a7bed29"
NOON = datetime.datetime(2030, 1, 2, 12, tzinfo=datetime.UTC)
Masked = Annotated[str, pydantic.PlainSerializer(lambda text: "***", when_used="json")]


@pytest.fixture(scope="module")
def released():
    """The release's `to_json_value`."""
    command = ["git", "show", f"{RELEASE}:trioagent/records/_values.py"]
    found = subprocess.run(command, cwd=pathlib.Path(__file__).parent, capture_output=True)
    if found.returncode:
        pytest.skip("this checkout lacks the release's commit: run `git fetch --unshallow`")
    names = {"__package__": "trioagent.records", "__name__": "trioagent.records.released"}
    exec(found.stdout, names)
    return names["to_json_value"]


class Moment(enum.Enum):
    NOON = NOON
    PAIR = (1, 2)


class Level(enum.IntEnum):
    LOW = 1


class Name(str): ...


@dataclasses.dataclass
class Plain:
    item: Any


@attrs.frozen
class Private:
    _item: Any


@pydantic.dataclasses.dataclass
class Checked:
    item: Any


@dataclasses.dataclass
class Child(Checked):
    more: Any = NOON


@pydantic.dataclasses.dataclass
class Typed:
    at: datetime.datetime
    spans: dict[datetime.date, list[datetime.timedelta]]
    tags: frozenset[int]
    share: float
    level: Level | None = pydantic.Field(default=None, serialization_alias="LEVEL")
    rate: float = 1


class Model(pydantic.BaseModel):
    item: Any = pydantic.Field(serialization_alias="ITEM")


Pair = collections.namedtuple("Pair", ["left", "right"])

ZONES = st.sampled_from([None, datetime.UTC, datetime.timezone(datetime.timedelta(hours=-3.5))])
HASHABLE = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=3),
    st.dates(),
    st.datetimes(timezones=ZONES),
    st.times(timezones=ZONES),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.tuples(st.integers(), st.booleans()),
    st.sampled_from(
        [*Moment, *Level, Name("a"), pathlib.PurePath("a/b"), "\ud800", "\ud83d\ude00"]
    ),
)
TYPED = st.builds(
    Typed,
    st.datetimes(timezones=ZONES),
    st.dictionaries(st.dates(), st.lists(st.timedeltas(), max_size=2), max_size=2),
    st.frozensets(st.integers(), max_size=4),
    st.floats(),
    st.sampled_from([None, *Level]),
)
WRAPPERS = [
    Plain,
    Private,
    Checked,
    Child,
    lambda item: Model(item=item),
    lambda item: Pair(item, 1),
    lambda item: types.MappingProxyType({"a": item}),
]
VALUES = st.recursive(
    HASHABLE | TYPED | st.sets(HASHABLE, max_size=3),
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.dictionaries(HASHABLE, inner, max_size=2),
        *(inner.map(wrap) for wrap in WRAPPERS),
    ),
    max_leaves=6,
)


@pytest.mark.parametrize("examples", [20, pytest.param(1000, marks=pytest.mark.slow)])
def test_what_the_release_stored_rightly_is_stored_to_the_same_bytes(released, examples):
    @settings(max_examples=examples, deadline=None, database=None)
    @given(VALUES)
    @example(Model(item=types.MappingProxyType({"a": Private(math.inf)})))
    @example(Checked([Private(math.nan), Child(None)]))
    @example(Checked({math.nan: 1, math.inf: 2}))
    @example(Checked({"\ud800": Model(item=NOON)}))
    def compare(value):
        try:
            before = dumps(released(value, "it"))
        except (TypeError, ValueError):
            return
        assert dumps(to_json_value(value, "it")) == before

    compare()


@pydantic.dataclasses.dataclass
class Card:
    at: datetime.datetime
    number: Masked = "4111"
    pin: str = pydantic.Field(default="1234", exclude=True)

    @pydantic.computed_field
    def year(self) -> int:
        return self.at.year


@dataclasses.dataclass
class PlainCard:
    number: Masked
    pin: Annotated[str, pydantic.Field(exclude=True)]
    code: str = pydantic.Field(exclude=True)


class Wallet(pydantic.BaseModel):
    number: Masked
    other: Any


CARD = {"at": "2030-01-02T12:00:00+00:00", "number": "***", "year": 2030}


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (Card(NOON), CARD),
        (Private({"a": Plain([Card(NOON)])}), {"_item": {"a": {"item": [CARD]}}}),
        (Checked(Private(Card(NOON))), {"item": {"_item": CARD}}),
        (PlainCard("4111", "1234", "999"), {"number": "***"}),
        (Wallet(number="4111", other=Private(1)), {"number": "***", "other": {"_item": 1}}),
        ({"key": pydantic.SecretStr("1234")}, {"key": "**********"}),
        (pydantic.HttpUrl("https://example.com/a"), "https://example.com/a"),
        ({ipaddress.ip_address("127.0.0.1"): 1}, {"127.0.0.1": 1}),
        (collections.deque([{"a": NOON}.values()]), [["2030-01-02T12:00:00+00:00"]]),
    ],
    ids=lambda each: type(each).__name__,
)
async def test_pydantic_serialises_what_is_pydantics(value, stored):
    assert (await outcome(lambda: value))[0].value == stored


def circle(wrap):
    inner = []
    inner.append(value := wrap(Private(inner)))
    return value


@pytest.mark.parametrize(
    ("value", "says"),
    [
        (pydantic.SecretStr("1234"), "is a secret"),
        (itertools.count(), "of type count"),
        (circle(Checked), "contains itself"),
        (circle(lambda item: Model(item=item)), "contains itself"),
        (..., "of type ellipsis"),
        (Checked(object()), "of type object"),
    ],
)
async def test_what_has_no_json_is_still_refused(value, says):
    result, _ = await outcome(lambda: value)
    assert result.error_code == "TOOL_ERROR"
    assert says in result.value


async def test_an_effect_is_never_given_a_mask_for_a_secret():
    @effect
    async def log_in(ctx: EffectContext, form):
        raise AssertionError

    async def enter(ctx: ToolContext):
        await log_in(ctx, {"password": pydantic.SecretStr("1234")})

    agent = scripted(call("enter"), "done", tools=[enter])
    async with Runner(agent, effects=[log_in]) as runner:
        await runner.run("go")
    assert "holds a secret" in agent.model.requests[1].messages[-1].value


async def test_an_effect_that_is_stored_with_every_field_is_not_repeated(released, store):
    charged, gate, forms = [], Gate(), [released(Card(NOON), "it"), Card(NOON)]

    @effect
    async def charge(ctx: EffectContext, card):
        charged.append(card)

    async def pay(ctx: ToolContext):
        await charge(ctx, forms.pop(0))
        await gate.tool(ctx)

    agent = scripted(call("pay"), "done", tools=[pay])
    async with Runner(agent, store=store, effects=[charge]) as runner:
        record = await stop_in(runner, gate, Detach())
        gate.open()
        assert (await finish(runner, record.id)).status == "completed"
    assert (len(charged), forms) == (1, [])


async def test_a_question_that_is_stored_with_every_field_takes_its_answer(released):
    forms = [released(Card(NOON), "it"), Card(NOON)]

    async def pay(ctx: ToolContext):
        return await ctx.ask(forms.pop(0))

    async with Runner(scripted(call("pay"), "done", tools=[pay])) as runner:
        record = await runner.run("go")
        await runner.answer(record.id, {record.questions[0].id: "yes"})
        assert (await finish(runner, record.id)).status == "completed"
    assert forms == []


@pytest.mark.slow
async def test_arrays_and_frames_become_plain_values():
    import numpy as np
    import pandas as pd

    times = np.array(["2030-01-02T12:00", "NaT"], "M8[ns]")
    sales = pd.DataFrame({"city": ["Oslo", "Oslo", None], "sum": [1.5, np.nan, 2]})
    cases = [
        ({np.int64(1): [np.float32(0.5), np.bool_(True)]}, {"1": [0.5, True]}),
        (np.arange(4, dtype=np.longdouble).reshape(2, 2), [[0.0, 1.0], [2.0, 3.0]]),
        ([times, np.timedelta64(10**9, "ns")], [["2030-01-02T12:00:00", None], 1.0]),
        (np.array([(1, "a")], [("n", "i4"), ("s", "U1")]), [{"n": 1, "s": "a"}]),
        (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
        ([Model(item=np.int8(1)), Checked(np.array([2]))], [{"item": 1}, {"item": [2]}]),
        (sales[:2], [{"city": "Oslo", "sum": 1.5}, {"city": "Oslo", "sum": None}]),
        (sales[2:], [{"index": 2, "city": None, "sum": 2.0}]),
        (sales[:0], []),
        (sales.groupby("city").sum(), [{"city": "Oslo", "sum": 1.5}]),
        (sales.groupby("city").agg(["max"]), [{"city": "Oslo", '["sum","max"]': 1.5}]),
        (sales["city"].value_counts(), {"Oslo": 2}),
        (pd.Series([1, None], dtype="Int64"), [1, None]),
        (pd.Series([1, 2], index=["a", "a"]), [["a", 1], ["a", 2]]),
        (pd.Series(times), ["2030-01-02T12:00:00", None]),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {"columns": ["a", "a"], "data": [[1, 2]]}),
        ([pd.Period("2030-01"), pd.Categorical(["a"]), pd.Index([3])], ["2030-01", ["a"], [3]]),
    ]
    for value, stored in cases:
        assert dumps((await outcome(lambda value=value: value))[0].value) == dumps(stored)

    huge = np.broadcast_to(0, (10**6, 10**6))
    assert "over the limit" in (await outcome(lambda: huge))[0].value

    @effect
    async def measure(ctx: EffectContext) -> dict[str, Any]:
        return {"sizes": np.arange(2)}

    assert (await outcome(measure))[0].value == {"sizes": [0, 1]}


@pytest.mark.slow
def test_plain_values_load_none_of_those_packages():
    program = """if True:
        import dataclasses, datetime, sys, trioagent
        from trioagent.records._values import to_json_value
        to_json_value(dataclasses.make_dataclass("A", ["a"])({datetime.date.today()}), "it")
        sys.exit(sorted({"pydantic", "numpy", "pandas"} & sys.modules.keys()) or 0)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@dataclasses.dataclass
class Postponed:
    pin: "Annotated[str, pydantic.Field(exclude=True)]"
    at: "elsewhere.Times[Zone] | None"  # noqa: F821


async def test_a_name_that_only_a_checker_sees_lets_no_excluded_field_out():
    async def look():
        return Postponed("1234", NOON)

    agent = scripted(call("look"), "done", tools=[look])
    async with Runner(agent) as runner:
        await runner.run("go")
    assert agent.model.requests[1].messages[-1].value == {"at": NOON.isoformat()}


@dataclasses.dataclass
class Labelled(Plain):
    label: str


@dataclasses.dataclass
class Crate:
    first: Plain
    owner: "elsewhere.Owner | None" = None  # noqa: F821


async def test_a_name_that_only_a_checker_sees_costs_no_field_of_a_subclass():
    async def look():
        return Crate(Labelled(1, "tea"))

    agent = scripted(call("look"), "done", tools=[look])
    async with Runner(agent) as runner:
        await runner.run("go")
    seen = agent.model.requests[1].messages[-1].value
    assert seen == {"first": {"item": 1, "label": "tea"}, "owner": None}
