"""Reading a function's annotations, however they are written.

An annotation may be a string, or from Python 3.14 on be evaluated late, and so it may name what
does not exist when the program runs. Such a name is looked for where a type checker would find it:
among the type parameters, in the class or the function around, and under `if TYPE_CHECKING:`.

An import that is written there is made only if its name is needed, because it may be slow or
circular. What is in the brackets of `ToolContext[Deps]` is never needed.
"""

import ast
import contextlib
import copy
import functools
import inspect
import linecache
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, ForwardRef

import attrs

from ..records._values import describe_error
from ._threads import innermost

_UNIONS = (typing.Union, types.UnionType, typing.Optional)


def read_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return a function's signature, even if an annotation names what is not defined."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def resolved_hint(function: Callable[..., Any], annotation: Any, name: str, what: str) -> Any:
    """Return one of a function's annotations as a type. An error begins with `what`."""
    if annotation is inspect.Parameter.empty:
        return Any
    if type(annotation) is type:
        return annotation
    try:
        return _Scope(function).resolve(annotation)
    except (NameError, AttributeError, SyntaxError, ImportError) as error:
        why = describe_error(error) if isinstance(error, ImportError) else error
        raise TypeError(
            f"{what}, because the annotation of {name!r} cannot be resolved ({why}): "
            "define or import that name at module level"
        ) from None


def outer_classes(function: Callable[..., Any], annotation: Any) -> list[Any]:
    """Return the class that an annotation names, or those of a union, without their brackets.

    One that cannot be found is given as its name.
    """
    if type(annotation) is type:
        return [annotation]
    return list(_Scope(function).outer_classes(annotation, depth=20))


class _Scope:
    """The names that the annotations of one function can use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = inspect.unwrap(innermost(function))
        module = sys.modules.get(getattr(self._function, "__module__", None) or "")
        self._globals: dict[str, Any] = getattr(self._function, "__globals__", None) or getattr(
            module, "__dict__", {}
        )
        self._found: dict[str, Any] = {}
        self._sought: set[str] = set()

    def resolve(self, annotation: Any) -> Any:
        holder = types.SimpleNamespace(__annotations__={"hint": annotation})
        return self._with_missing_names(
            lambda: typing.get_type_hints(holder, self._globals, self._found, include_extras=True)
        )["hint"]

    def outer_classes(self, hint: Any, depth: int) -> Iterator[Any]:
        """Yield the classes that an annotation names, be it an object, a text or a syntax tree."""
        if depth < 0:  # An alias may name itself.
            return
        inner: list[Any] = []
        match hint:
            case ForwardRef(__forward_arg__=text) | (str() as text):
                with contextlib.suppress(SyntaxError):
                    inner = [ast.parse(text.strip(), mode="eval").body]
            case ast.Constant(value=value):
                inner = [value]
            case ast.BinOp(left=left, right=right):
                inner = [left, right]
            case ast.Subscript(value=head, slice=within):
                items = within.elts if isinstance(within, ast.Tuple) else [within]
                inner = _outermost(self._look_up(head), items)
            case ast.Name() | ast.Attribute():
                inner = [self._look_up(hint)]
            case _Unknown():
                yield hint.name
            case _ if (origin := typing.get_origin(hint)) is not None:
                inner = _outermost(origin, list(typing.get_args(hint)))
            case _ if type(hint).__name__ == "TypeAliasType":
                try:
                    inner = [hint.__value__]
                except NameError:
                    inner = [self._alias_in_source(hint.__name__)]
            case _:
                yield hint
        for each in inner:
            yield from self.outer_classes(each, depth - 1)

    def _look_up(self, node: ast.expr) -> Any:
        """Return what a name stands for, or the syntax of an alias that only checkers see."""
        text = ast.unparse(node)
        with contextlib.suppress(NameError, AttributeError):
            return eval(text, self._globals, self._found)
        if (alias := self._alias_in_source(text)) is not None:
            return alias
        try:
            return self._with_missing_names(lambda: eval(text, self._globals, self._found))
        except (NameError, AttributeError, ImportError):
            return _Unknown(text.rpartition(".")[2])

    def _with_missing_names(self, evaluate: Callable[[], Any]) -> Any:
        while True:
            try:
                return evaluate()
            except NameError as error:
                if not error.name or error.name in self._sought:
                    raise
                self._sought.add(error.name)
                self._find(error.name)

    def _find(self, name: str) -> None:
        for names in self._scopes_around():
            if name in names:
                self._found[name] = names[name]
                return
        if (statement := self._statement_for(name)) is not None:
            code = compile(ast.Module([statement], []), "<TYPE_CHECKING>", "exec")
            self._with_missing_names(lambda: exec(code, self._globals, self._found))

    def _scopes_around(self) -> Iterator[Mapping[str, Any]]:
        """Yield the namespaces around the function: its classes, and outer functions that run."""
        path = getattr(self._function, "__qualname__", "").split(".")
        owners, names = [self._function], self._globals
        for step in path[:-1]:
            if inspect.isclass(owner := names.get(step)):
                owners.insert(1, owner)
            names = getattr(owner, "__dict__", {})
        for owner in owners:
            yield {each.__name__: each for each in getattr(owner, "__type_params__", ())}
            if inspect.isclass(owner):
                yield vars(owner)
        frame = inspect.currentframe() if "<locals>" in path else None
        while frame is not None:
            is_around = ".".join(path).startswith(f"{frame.f_code.co_qualname}.<locals>.")
            if is_around and frame.f_globals is self._globals:
                yield frame.f_locals
            frame = frame.f_back

    def _alias_in_source(self, name: str) -> ast.expr | None:
        return getattr(self._statement_for(name), "value", None)

    def _statement_for(self, name: str) -> ast.stmt | None:
        """Return the import or the alias that gives a type checker this name, and no other."""
        for statement in _statements_for_checkers(self._source()):
            match statement:
                case ast.Import(names=names) | ast.ImportFrom(names=names):
                    for each in names:
                        if (each.asname or each.name.partition(".")[0]) == name:
                            alone = copy.copy(statement)
                            alone.names = [each]
                            return alone
                case _ if _alias_name(statement) == name:
                    return statement
        return None

    def _source(self) -> str:
        return "".join(linecache.getlines(self._globals.get("__file__") or "", self._globals))


@attrs.frozen
class _Unknown:
    """A class that cannot be found."""

    name: str


def _outermost(head: Any, items: list[Any]) -> list[Any]:
    """Return the parts of `head[items]` that say which class it is."""
    if head is Annotated:
        return items[:1]
    return items if any(head is each for each in _UNIONS) else [head]


def _statements_for_checkers(source: str) -> Iterator[ast.stmt]:
    """Yield a module's statements under `if TYPE_CHECKING:`, and its `type` statements."""
    for node in _parsed(source).body:
        if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            yield from node.body
        elif type(node).__name__ == "TypeAlias":
            yield node


@functools.lru_cache(maxsize=4)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # The file has been edited since it was loaded.
        return ast.Module([], [])


def _alias_name(statement: ast.stmt) -> str | None:
    """Return the name that `A = ...`, `A: TypeAlias = ...` or `type A = ...` defines."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return getattr(getattr(statement, "name", None), "id", None)
