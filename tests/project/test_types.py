"""What type checkers make of programs, and what subscripted names do at run time."""

import ast
import copy
import functools
import inspect
import json
import pickle
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import attrs
import pytest

import trioagent
from trioagent import (
    Agent,
    Effect,
    EffectContext,
    Hooks,
    Loop,
    RunContext,
    Runner,
    RunRecord,
    Sequential,
    StepContext,
    ToolContext,
    Workflow,
    WorkflowContext,
    effect,
    tool,
)
from trioagent.agents._agent import _Options
from trioagent.testing import ScriptedModel, call
from trioagent_bridge import AsyncioRun, AsyncioRunner, asyncio_tool

ROOT = Path(__file__).parents[2]
SAMPLES = sorted(Path(__file__).with_name("typed").glob("*.py"))


def check_with(*command):
    done = subprocess.run(
        [sys.executable, "-m", *command, *SAMPLES], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return done.stdout


def mypy():
    # With the project's own settings, which are strict, it can use the cache of that run.
    found = re.findall(r"^(.+?):(\d+): error: (.*)", check_with("mypy"), re.MULTILINE)
    return [(Path(file).name, int(line), message) for file, line, message in found]


def pyright():
    # With --outputjson it does not ask PyPI for its newest version.
    report = json.loads(check_with("pyright", "--outputjson", "--pythonpath", sys.executable))
    return [
        (Path(each["file"]).name, each["range"]["start"]["line"] + 1, each["message"])
        for each in report["generalDiagnostics"]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("checker", [mypy, pyright])
def test_a_checker_finds_each_planted_bug_and_nothing_else(checker):
    planted = {
        (sample.name, number)
        for sample in SAMPLES
        for number, line in enumerate(sample.read_text().splitlines(), 1)
        if line.endswith("# bug")
    }
    found = checker()
    assert planted
    assert [each for each in found if each[:2] not in planted] == []
    assert {each[:2] for each in found} == planted


@dataclass
class Shop:
    price: int


@dataclass
class Invoice:
    cents: int


async def test_a_program_with_type_arguments_runs():
    seen = []

    @effect
    async def charge(ctx: EffectContext[Shop], count: int) -> int:
        return count * ctx.deps.price

    async def buy(ctx: ToolContext[Shop], count: int) -> int:
        seen.append(await charge(ctx, count))
        return seen[-1]

    def instruction(ctx: RunContext[Shop]) -> str:
        return f"Tea is {ctx.deps.price}."

    def before_agent(ctx: StepContext[Shop]) -> None:
        seen.append(ctx.deps)

    async def steps(ctx: WorkflowContext[Shop]) -> None:
        seen.append((await ctx.run(clerk)).output)

    clerk = Agent[Shop, Invoice](
        "clerk",
        model=ScriptedModel([call("buy", count=2), '{"cents": 6}']),
        instruction=instruction,
        tools=[buy, charge],
        hooks=Hooks(before_agent=before_agent),
        output_type=Invoice,
    )
    root = Sequential[Shop, Invoice]("root", [Workflow[Shop]("steps", steps, [clerk])])
    async with Runner[Shop, Invoice](root).with_store(trioagent.MemoryStore()) as runner:
        record = await runner.run("Two teas.", deps=Shop(3))
    assert seen == [Shop(3), 6, Invoice(6)]
    assert [list(each.parameters["properties"]) for each in clerk.tools] == [["count"]] * 2
    assert (type(clerk), type(runner), type(record)) == (Agent, Runner, RunRecord)
    assert record.output == Invoice(6)
    assert pickle.loads(pickle.dumps(record)) == copy.deepcopy(record) == record
    assert not hasattr(clerk, "__dict__")
    assert not hasattr(record, "__dict__")


@pytest.mark.parametrize(
    "name",
    """AbortContext Agent BaseAgent DurableContext EffectContext Loop Parallel Run RunContext
    RunRecord Runner Sequential StepContext StepResult ToolContext Workflow WorkflowContext
    """.split(),  # noqa: SIM905
)
def test_a_name_takes_a_type_argument(name):
    cls = getattr(trioagent, name)
    assert cls[Shop].__origin__ is cls
    assert pickle.loads(pickle.dumps(cls[Shop] | None)) == cls[Shop] | None


def test_the_last_type_arguments_may_be_left_out():
    assert Agent[Shop] == Agent[Shop, Any]
    assert AsyncioRunner[Shop] == AsyncioRunner[Shop, Any]
    assert Effect[..., int] == Effect[..., int, Any]
    assert Effect[[int], str] == Effect[[int], str, Any]
    assert AsyncioRun[Invoice].__origin__ is AsyncioRun


def test_an_agent_has_subclasses_and_copies():
    model, Answer = ScriptedModel([]), TypeVar("Answer")

    class Preset(Agent[Shop, Answer]):
        def __init__(self, kind):
            super().__init__("preset", model=model, output_type=kind)

    @attrs.frozen(eq=False, kw_only=True)
    class Tagged(Agent[Shop]):
        tag: str

    assert Preset[Invoice](Invoice).output_type is Invoice
    tagged = attrs.evolve(Tagged("tagged", model=model, tag="old"), tag="new")
    assert (tagged.name, tagged.tag) == ("tagged", "new")
    assert attrs.evolve(Agent[Shop]("a", model=model), name="b").name == "b"


@pytest.mark.parametrize("cls", [Agent, Loop, Sequential.__base__, Workflow])
def test_checkers_are_told_of_each_argument_of_an_agent(cls):
    # That of `Agent` is in a base that only checkers see, and is the first in its module.
    nodes = ast.walk(ast.parse(inspect.getsource(inspect.getmodule(cls) if cls is Agent else cls)))
    declared = next(node.args for node in nodes if getattr(node, "name", "") == "__init__")
    names = {each.arg for each in (*declared.args, *declared.kwonlyargs)}
    assert names == {"self", *inspect.signature(cls).parameters}
    if cls is Agent:
        assert names - _Options.__annotations__.keys() == {"self", "name", "model", "output_type"}
    with pytest.raises(TypeError, match=rf"^{cls.__name__}\.__init__\(\) missing"):
        cls()


def test_an_asyncio_runner_names_the_options_of_a_runner():
    [options] = inspect.signature(AsyncioRunner).parameters["options"].annotation.__args__
    assert ["agent", *options.__origin__.__annotations__] == [*inspect.signature(Runner).parameters]


@pytest.mark.parametrize("name", ["start", "resume", "run", "stop", "try_undos", "recover"])
def test_an_asyncio_runner_has_the_parameters_of_a_runner(name):
    def parameters(cls):
        found = inspect.signature(getattr(cls, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in found]

    assert parameters(AsyncioRunner) == parameters(Runner)


@pytest.mark.parametrize("decorate", [tool, tool(timeout=5), asyncio_tool])
def test_a_tool_shows_its_functions_signature(decorate):
    async def price(ctx: ToolContext[Shop], item: str = "tea") -> int: ...

    class Till:
        @decorate
        async def pay(self, cents: int) -> bool: ...

    assert inspect.signature(decorate(price)) == inspect.signature(price)
    assert str(inspect.signature(Till().pay)) == "(cents: int) -> bool"


def test_a_tool_inside_a_wrapper_is_refused_since_it_would_not_be_confirmed():
    @tool(confirm=True)
    def pay(cents: int, to: str) -> None: ...

    @functools.wraps(pay)
    def logged(*args, **kwargs): ...

    for wrapper in (logged, functools.partial(pay, to="us"), functools.partial(logged, to="us")):
        with pytest.raises(TypeError, match=r"the tool pay is inside .* apply tool\(...\) last"):
            Agent("a", model=ScriptedModel([]), tools=[wrapper])
