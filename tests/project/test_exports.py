"""The public surface, which `public_api.txt` pins. Run this file to rewrite that one.

Each line is one thing that a program can rely on, so a compatible change only adds lines. Type
hints are left out, as they may be widened.
"""

import argparse
import functools
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import attrs

import trioagent
import trioagent.anthropic
import trioagent.mcp
import trioagent.openai
import trioagent.otel
import trioagent.server
import trioagent.testing
import trioagent_bridge
import trioagent_bridge.adk
import trioagent_bridge.server
import trioagent_bridge.temporal
from trioagent.cli._arguments import _parser
from trioagent.cli._outcomes import Exit

PINNED = Path(__file__).parents[1] / "public_api.txt"
MODULES = (
    trioagent,
    trioagent.anthropic,
    trioagent.mcp,
    trioagent.openai,
    trioagent.otel,
    trioagent.server,
    trioagent.testing,
    trioagent_bridge,
    trioagent_bridge.adk,
    trioagent_bridge.server,
    trioagent_bridge.temporal,
)
EXPORTS = {f"{m.__name__}.{name}": getattr(m, name) for m in MODULES for name in sorted(m.__all__)}
NAMES = {export: name for name, export in EXPORTS.items()}
# Users are handed these, and never make one, so their constructors are not public.
HANDED_OUT = """AbortContext App AsyncioRun DurableContext Effect EffectContext EffectRecord
ImportReport MCPToolset NotDone ProcessResult RaceFound Report Run RunContext RunRecord StepContext
StepResult Store ToolContext Violation WorkflowContext"""
PROTOCOLS = ("__aenter__", "__aiter__", "__call__", "__enter__", "__iter__")


def is_ours(cls):
    return cls.__module__.startswith("trioagent")


def is_public(name):
    return not name.startswith("_")


def own_classes(cls):
    """Return `cls`, and those of its private bases that no exported base accounts for."""
    covered = {above for base in cls.__mro__[1:] if base in NAMES for above in base.__mro__}
    return [base for base in cls.__mro__ if is_ours(base) and base not in covered]


def members_of(cls):
    """Return the public members by name, with None for one that `__init__` sets."""
    members = {}
    for base in reversed(own_classes(cls)):
        if "__init__" in vars(base) and not attrs.has(base):
            source = inspect.getsource(base)
            members |= dict.fromkeys(re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", source))
        members |= dict.fromkeys(getattr(base, "__dataclass_fields__", ()))
        members |= vars(base)
    return {name: members[name] for name in sorted(members) if is_public(name) or name in PROTOCOLS}


def is_method(member):
    return inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)


def show_default(owner, parameter):
    value = parameter.default
    if value is attrs.NOTHING:
        [field] = [field for field in attrs.fields(owner) if field.alias == parameter.name]
        value = field.default.factory()
    if inspect.isclass(value):
        return value.__name__
    if attrs.has(type(value)) and value == type(value)():
        return f"{type(value).__name__}()"
    # A prompt may be reworded.
    return "<text>" if isinstance(value, str) and len(value) > 60 else repr(value)


def describe_call(function, *, bound=False):
    """Yield what a call must pass, and then each thing that it may."""
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    needed, optional = [], []
    for place, each in enumerate(parameters, 1):
        if each.kind is each.VAR_POSITIONAL:
            optional.append(f"*{each.name}")
        elif typing.get_origin(each.annotation) is typing.Unpack:
            [options] = typing.get_args(each.annotation)
            names = (typing.get_origin(options) or options).__annotations__
            optional += [f"**{each.name}", *(f"{name}=..." for name in names)]
        elif each.kind is each.VAR_KEYWORD:
            optional.append(f"**{each.name}")
        elif each.default is each.empty:
            mark = {each.KEYWORD_ONLY: "=...", each.POSITIONAL_ONLY: " by position"}
            needed.append(each.name + mark.get(each.kind, ""))
        else:
            where = "" if each.kind is each.KEYWORD_ONLY else f" at position {place}"
            only = " only" if each.kind is each.POSITIONAL_ONLY else ""
            optional.append(f"{each.name}={show_default(function, each)}{where}{only}")
    awaited = ", awaited" if inspect.iscoroutinefunction(function) else ""
    yield f"({', '.join(needed)}){awaited}"
    yield from (f" takes {text}" for text in optional)


def describe_constructor(cls):
    has_init = cls is not trioagent.Model and inspect.isfunction(cls.__init__)
    if cls.__name__ in HANDED_OUT.split() or not has_init:
        return []
    return list(describe_call(cls))


def describe_class(cls):
    bases = [base for base in cls.__mro__[1:] if base in NAMES]
    yield " is a class"
    yield from (f" derives from {NAMES[base]}" for base in bases)
    for base in cls.__bases__:
        if not is_ours(base) and base.__module__ not in ("abc", "typing") and base is not object:
            yield f" derives from {base.__name__}"
    # Only a hand-written constructor can leave out what its bases take.
    by_hand = "__init__" in vars(cls) and not attrs.has(cls)
    inherited = {line for base in bases if not by_hand for line in describe_constructor(base)}
    yield from (line for line in describe_constructor(cls) if line not in inherited)
    for name, member in members_of(cls).items():
        if name in PROTOCOLS or not is_method(member):
            yield f".{name}"
        else:
            lines = describe_call(getattr(cls, name), bound=inspect.isfunction(member))
            yield from (f".{name}{line}" for line in lines)
    yield from (
        f" needs .{name}"
        for name in sorted(getattr(cls, "__abstractmethods__", ()))
        if is_public(name)
    )


def describe_exports():
    for name, export in EXPORTS.items():
        if typing.get_origin(export) is typing.Literal:
            yield from (f"{name} may be {value!r}" for value in typing.get_args(export))
            continue
        if not callable(export):
            yield f"{name} is a value"
            continue
        describe = describe_class if inspect.isclass(export) else describe_call
        yield from (name + line for line in describe(export))


def describe_command(parser):
    places = [action for action in parser._actions if not action.option_strings]
    words = [each.metavar if each.required else f"[{each.metavar}]" for each in places]
    yield " ".join(["$", parser.prog, *words])
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from describe_command(command)
        for flag in action.option_strings:
            if action.dest != "help":
                value = "" if action.nargs == 0 else " VALUE"
                has_default = action.default not in (None, False, [], argparse.SUPPRESS)
                default = f", by default {action.default}" if has_default else ""
                yield f"$ {parser.prog} {flag}{value}{default}{', required' * action.required}"


def describe_routes():
    agent = trioagent.Agent("agent", model=trioagent.testing.ScriptedModel([]))
    app = trioagent.server.create_app(trioagent.Runner(agent))
    for route in (*app._public.routes, *app._private.routes):
        only_refuses = re.search(r"\b(_refuse|_needs_post)\b", repr(route.endpoint))
        if not (only_refuses or route.path.startswith("/page/")):
            yield from (f"HTTP {method} {route.path_format}" for method in route.methods - {"HEAD"})


@functools.cache
def surface():
    exits = [f"$ trioagent exits with {code.value} for {code.name}" for code in Exit]
    routes = sorted(describe_routes(), key=lambda line: line.split()[::-1])
    return [*describe_exports(), *describe_command(_parser()), *exits, *routes]


def test_nothing_public_is_changed_or_removed():
    now = set(surface())
    lost = [line for line in PINNED.read_text().splitlines() if line not in now]
    assert not lost, (
        f"Lines may be added to {PINNED.name}, but never changed or removed, as programs rely on "
        "them. These no longer hold:\n" + "\n".join(lost)
    )


def test_all_that_is_public_is_pinned():
    pinned = set(PINNED.read_text().splitlines())
    new = [line for line in surface() if line not in pinned]
    assert not new, (
        "Make these private, or run `python tests/project/test_exports.py` to keep them for good. "
        f"Lines may be added to {PINNED.name}, but never changed or removed:\n" + "\n".join(new)
    )


def test_every_export_is_documented():
    docs = Path(__file__).parents[2] / "docs"
    manual = "".join(page.read_text() for page in docs.rglob("*.md"))
    for name, export in EXPORTS.items():
        # Neither a value nor a `Literal` can have a docstring.
        is_value = not callable(export) or typing.get_origin(export) is typing.Literal
        assert export.__doc__ or is_value, name
        assert re.search(rf"\b{name.rpartition('.')[2]}\b", manual), name


def test_every_method_and_property_has_a_docstring():
    bare = [
        f"{NAMES[cls]}.{name}"
        for cls in filter(inspect.isclass, NAMES)
        for name, member in members_of(cls).items()
        if is_public(name) and (is_method(member) or isinstance(member, property))
        # An override may leave it to what it overrides.
        if not any(getattr(base, name).__doc__ for base in cls.__mro__ if name in vars(base))
    ]
    assert not bare, "\n".join(bare)


def test_the_import_loads_nothing_heavy():
    program = "import sys, trioagent; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = """asyncio google httpx2 hypercorn hypothesis mcp opentelemetry psycopg pydantic
    starlette temporalio trioagent_bridge"""
    assert not set(heavy.split()) & set(loaded)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
