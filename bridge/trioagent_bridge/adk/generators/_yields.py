"""This module reads an async generator's code, to tell a stream of values from a single result.

The answer is needed before the tool is called, because a background call is stored as one. ADK's
own runner allows a generator any number of events and one value, so where there is doubt the answer
is one value. It runs none of the code that it reads.
"""

import ast
import contextlib
import functools
import inspect
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from google.adk.events import Event, RequestInput
from google.genai.types import Content

_Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
# For each way out of some statements, the most values that can have been yielded by then.
_Exits: TypeAlias = dict[Literal["end", "break", "continue", "return"], int]

_NOT_VALUES = (Event, RequestInput, Content)
_EVENT_NAMES = re.compile(r"\b(Event|RequestInput|run_async)\b")
_LITERALS = (ast.Constant, ast.JoinedStr, ast.Dict, ast.List, ast.DictComp, ast.ListComp)


def function_behind(target: Any) -> types.FunctionType | None:
    """Return the function whose code a partial, a method or a callable object runs."""
    if isinstance(target, functools.partial):
        return function_behind(target.func)
    if inspect.ismethod(target):
        return function_behind(target.__func__)
    if inspect.isfunction(target):
        return target
    method = inspect.getattr_static(type(target), "__call__", None)
    return function_behind(method) if inspect.isfunction(method) else None


def yields_many_values(function: types.FunctionType) -> bool:
    """Return whether some path through the function yields two things that are not events."""
    if (tree := _parse(function.__code__)) is None:
        return False
    # A decorator can pass on many values only if the function inside it has them.
    inner = function_behind(getattr(function, "__wrapped__", None))
    if inner is not None and not yields_many_values(inner):
        return False
    return any(count > 1 for count in _Counter(function, tree).block(tree.body, 0).values())


def does_nothing(function: types.FunctionType) -> bool:
    """Return whether its body is only a docstring, `pass` or `...`."""
    tree = _parse(function.__code__)
    return tree is not None and all(
        isinstance(each, ast.Pass)
        or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        for each in tree.body
    )


@functools.lru_cache(maxsize=256)  # A toolset's tools are wrapped anew for each request.
def _parse(code: types.CodeType) -> _Function | None:
    try:
        source = inspect.getsource(code)
        # An indented function is put in a block, as its strings may have lines with no indent.
        tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return None
    return next((node for node in ast.walk(tree) if isinstance(node, _Function)), None)


class _Counter:
    """Counts the values that one function yields, path by path."""

    def __init__(self, function: types.FunctionType, tree: _Function) -> None:
        self._names = _names_of(function)
        self._uses_events = _uses_events(tree, self._names) or any(
            _uses_events(helper, names) for helper, names in _helpers(tree, self._names)
        )

    def block(self, statements: Sequence[ast.stmt], before: int) -> _Exits:
        exits: _Exits = {"end": before}
        for statement in statements:
            if "end" in exits:
                count = exits.pop("end")
                exits = _either(exits, self._statement(statement, count))
        return exits

    def _statement(self, node: ast.stmt, before: int) -> _Exits:
        match node:
            case ast.If():
                return _either(self.block(node.body, before), self.block(node.orelse, before))
            case ast.Match():
                return _either({"end": before}, *(self.block(c.body, before) for c in node.cases))
            case ast.With() | ast.AsyncWith():
                return self.block(node.body, before)
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._loop(node, before)
            case ast.Try() | ast.TryStar():
                # A handler counts as the other way, since it mostly yields in place of the result.
                handlers = (self.block(each.body, before) for each in node.handlers)
                exits = _either(self.block([*node.body, *node.orelse], before), *handlers)
                more = max(self.block(node.finalbody, 0).values())
                return {way: count + more for way, count in exits.items()}
            case ast.Return() | ast.Raise():
                return {"return": before}
            case ast.Break():
                return {"break": before}
            case ast.Continue():
                return {"continue": before}
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return {"end": before}
        yields = (each for each in ast.walk(node) if isinstance(each, ast.Yield))
        return {"end": before + sum(self._is_value(each.value) for each in yields)}

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While, before: int) -> _Exits:
        exits: _Exits = {}
        for _ in range(2):  # Two rounds show whether a second value can come.
            exits = _either(exits, self.block(node.body, before))
            before = max(before, exits.pop("end", 0), exits.pop("continue", 0))
        if "break" in exits:
            exits["end"] = exits.pop("break")
        return _either(exits, self.block(node.orelse, before))

    def _is_value(self, node: ast.expr | None) -> bool:
        if node is None or (isinstance(node, ast.Constant) and node.value is None):
            return False
        if isinstance(node, ast.Call) and _is_class(node.func, self._names, _NOT_VALUES):
            return any(keyword.arg == "output" for keyword in node.keywords)
        # A name or a call may well stand for an event, in a function that has to do with them.
        return isinstance(node, _LITERALS) or not self._uses_events


def _either(*ways: _Exits) -> _Exits:
    return {way: max(each.get(way, 0) for each in ways) for exits in ways for way in exits}


def _uses_events(tree: _Function, names: Mapping[str, object]) -> bool:
    if tree.returns and re.search(
        r"\b(Event|RequestInput|\w*Content)\b", ast.unparse(tree.returns)
    ):
        return True
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute):
            # What cannot be looked up, as it is imported or made inside the function, goes by name.
            unknown = _look_up(node, names) is None
            name = node.id if isinstance(node, ast.Name) else node.attr
            if _is_class(node, names, (Event, RequestInput)) or (
                unknown and _EVENT_NAMES.fullmatch(name)
            ):
                return True
    return False


def _helpers(
    tree: _Function, names: Mapping[str, object]
) -> Iterator[tuple[_Function, Mapping[str, object]]]:
    """Yield the code of each function that this one calls by name, and the names that it sees."""
    for node in ast.walk(tree):
        found = _look_up(node.func, names) if isinstance(node, ast.Call) else None
        helper = inspect.unwrap(found) if inspect.isfunction(found) else None
        if inspect.isfunction(helper) and (code := _parse(helper.__code__)) is not None:
            yield code, _names_of(helper)


def _names_of(function: types.FunctionType) -> dict[str, object]:
    names = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            names[name] = cell.cell_contents
    return names


def _look_up(node: ast.expr, names: Mapping[str, object]) -> object:
    if isinstance(node, ast.Attribute):
        owner = _look_up(node.value, names)
        return None if owner is None else inspect.getattr_static(owner, node.attr, None)
    return names.get(node.id) if isinstance(node, ast.Name) else None


def _is_class(node: ast.expr, names: Mapping[str, object], kinds: tuple[type, ...]) -> bool:
    found = _look_up(node, names)
    return isinstance(found, type) and issubclass(found, kinds)
