"""What a model is told of a function: its docstring, and its annotations however they are made."""

import dataclasses
import importlib
import sys
import textwrap
from typing import Annotated

import pydantic
import pytest
from typing_extensions import Doc, TypedDict

from tests.support.basics import results, scripted
from trioagent import Runner, tool
from trioagent.testing import call

DOCSTRINGS = {
    "google": """Pay a bill.

        Args:
            cents (int): The amount,
                never negative.
            ctx: The context.

        Never pay twice.

        Returns:
            The receipt's number.

        Note:
            It takes a day.
        """,
    "numpy": """Pay a bill.

        Parameters
        ----------
        cents : int
            The amount,
            never negative.
        ctx
            The context.

        Never pay twice.

        Returns
        -------
        str
            The receipt's number.

        Notes
        -----
        It takes a day.
        """,
    "rest": """Pay a bill.

        :param int cents: The amount,
            never negative.
        :type cents: int
        :param ctx: The context.
        :returns: The receipt's number.

        Never pay twice.

        .. note:: It takes a day.
        """,
    "epydoc": """Pay a bill.

        @param cents: The amount,
        never negative.
        @param ctx: The context.
        @return: The receipt's number.

        Never pay twice.

        Note: It takes a day.
        """,
}


def documented(docstring):
    def pay(cents: int): ...

    pay.__doc__ = docstring
    return tool(pay)


@pytest.mark.parametrize("style", DOCSTRINGS)
def test_the_model_sees_every_word_of_a_docstring_once(style):
    made = documented(DOCSTRINGS[style])
    assert made.parameters["properties"]["cents"]["description"] == "The amount,\nnever negative."
    assert made.description.startswith("Pay a bill.\n\n")
    for words in "Never pay twice.", "The receipt's number.", "It takes a day.":
        assert made.description.count(words) == 1
    for words in "cents", "never negative", "The context":
        assert words not in made.description


@pytest.mark.parametrize(
    "entries", ["    just the amount", "    cents: Some.\n    cents.sign: just the amount"]
)
def test_what_is_no_entry_of_a_parameter_stays_in_the_description(entries):
    assert "just the amount" in documented(f"Pay.\n\nArgs:\n{entries}\n").description


class Price(pydantic.BaseModel):
    net: Annotated[int, "in cents"] = pydantic.Field(alias="netPrice")


@dataclasses.dataclass
class Weight:
    net: Annotated[int, "in grams"] | None


class Length(TypedDict):
    net: Annotated[int, "in metres"]


def test_the_model_sees_the_words_of_annotations():
    def ship(
        fee: Annotated[int, "in cents", pydantic.Field(description="Never 0.")],
        days: list[Annotated[int, Doc("from Monday")]] | None,
        parcel: Price | Weight | Length,
    ):
        """Ship.

        Args:
            fee: What it costs.
        """

    schema = tool(ship).parameters
    assert schema["properties"]["fee"]["description"] == "Never 0.\nin cents\nWhat it costs."
    assert schema["properties"]["days"]["description"] == "from Monday"
    fields = [field for each in schema["$defs"].values() for field in each["properties"].values()]
    assert [field["description"] for field in fields] == ["in metres", "in cents", "in grams"]


POSTPONED = "from __future__ import annotations\n"
LAZY = pytest.param(
    "", marks=pytest.mark.skipif(sys.version_info < (3, 14), reason="needs 3.14"), id="lazy"
)


@pytest.fixture(params=[pytest.param(POSTPONED, id="postponed"), LAZY])
def load(request, tmp_path, monkeypatch):
    """Import a module of a package, whose sibling `heavy` must never be imported."""
    (package := tmp_path / "typed_shop").mkdir()
    (package / "heavy.py").write_text("raise SystemError('a type of deps was imported')")
    (package / "money.py").write_text("from decimal import Decimal as Money")
    monkeypatch.syspath_prepend(tmp_path)

    def load(source):
        head = f"{request.param}from typing import TYPE_CHECKING, Annotated, Optional\n"
        (package / "tools.py").write_text(head + textwrap.dedent(source))
        return importlib.import_module("typed_shop.tools")

    yield load
    for name in [name for name in sys.modules if name.startswith("typed_shop")]:
        del sys.modules[name]


async def result_of(function, effects=(), **args):
    agent = scripted(call("it", **args), "done", tools=[tool(function, name="it")])
    async with Runner(agent, effects=effects) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    return result.value


@pytest.mark.parametrize(
    "context",
    [
        "ToolContext",
        "ToolContext[Deps]",
        "Optional[ToolContext[Deps]]",
        "Annotated[Loaded[Deps], 'x']",
        "Loaded[Deps] | None",
        "ta.ToolContext[Deps]",
        "Alias",
    ],
)
async def test_names_that_only_a_type_checker_imports(load, context):
    module = load(f"""
        from trioagent import ToolContext as Loaded
        if TYPE_CHECKING:
            from collections.abc import Sequence
            import trioagent as ta
            from trioagent import ToolContext
            from .heavy import Deps, Report
            from .money import Money
            Alias = ToolContext[Deps]
            Amounts = Sequence[Money]

        def add(ctx: {context}, amounts: Amounts, tip: Optional[Money] = None) -> Report:
            return [repr(sum(amounts) + tip), ctx.attempt]
    """)
    assert await result_of(module.add, amounts=["0.1"], tip="0.2") == ["Decimal('0.3')", 1]
    assert "Money" not in vars(module)


async def test_an_effect_and_a_predicate_with_such_names(load):
    module = load("""
        from trioagent import effect, tool
        if TYPE_CHECKING:
            from trioagent import EffectContext, RunContext
            from .heavy import Deps
            from .money import Money
            Ctx = EffectContext[Deps]

        @effect
        async def charge(ctx: Ctx, amount: Money) -> Money:
            return amount * 2

        @charge.undo
        async def refund(ctx: Ctx, result: Money, amount: Money) -> None: ...

        def is_large(ctx: RunContext[Deps], amount: Money):
            return amount > 5

        pay = tool(charge, confirm=is_large)
    """)
    assert await result_of(module.pay, amount="1.10") == "2.20"


async def test_names_of_the_class_or_the_function_around(load):
    module = load("""
        import dataclasses
        from decimal import Decimal
        from trioagent import tool

        class Shop:
            @dataclasses.dataclass
            class Item:
                name: str

            def sell(self, item: Item):
                return item.name

        @dataclasses.dataclass
        class Quote:
            price: Decimal

        def make():
            @dataclasses.dataclass
            class Local:
                name: str

            def sell(item: Local):
                return item.name

            made = tool(sell)
            return made.parameters
    """)
    assert await result_of(module.Shop().sell, item={"name": "tea"}) == "tea"
    assert await result_of(module.Quote, price=2) == {"price": "2"}
    assert list(module.make()["$defs"]) == ["Local"]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs 3.12")
async def test_type_parameters_and_type_statements(load):
    module = load("""
        from trioagent import ToolContext
        if TYPE_CHECKING:
            from .heavy import Deps
        type Ctx = ToolContext[Deps]

        def first[T: int](ctx: Ctx, items: list[T]) -> T:
            return items[0] + ctx.attempt
    """)
    assert await result_of(module.first, items=["1"]) == 2


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("Nowhere", "'x' cannot be resolved .name 'Nowhere'"),
        ("Stub", "'x' cannot be resolved .ModuleNotFoundError.*only_stubs"),
        ("Circle", "'x' cannot be resolved"),
        ("Order", "type of 'x' names a class that is not defined.*TYPE_CHECKING"),
    ],
)
def test_a_name_that_cannot_be_found_is_an_error(load, name, says):
    module = load(f"""
        import pydantic
        if TYPE_CHECKING:
            from only_stubs import Stub
            Circle = Circle

        class Order(pydantic.BaseModel):
            part: Stub

        def take(x: {name}): ...
    """)
    with pytest.raises(TypeError, match=says):
        scripted(tools=[module.take])
