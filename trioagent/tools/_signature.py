"""From a function's signature and docstring to a JSON Schema, and back to its arguments.

This module imports pydantic, so it is loaded only when a tool is made.
"""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from ._context import DurableContext, RunContext, StepContext, ToolContext
from ._threads import innermost
from ._tool import InvalidArguments
from ._validation import explain_misfit

_CONFIG = pydantic.ConfigDict(extra="forbid")

# Each with its resolved annotation.
_Parameters = tuple[tuple[inspect.Parameter, Any], ...]


def signature_of(function: Callable[..., Any], name: str) -> "Signature":
    """A schema takes a millisecond to build, so closures that look alike share one."""
    inner = innermost(function)
    key = name, inner.__doc__ or inspect.getdoc(inner) or "", tuple(_parameters(function, name))
    try:
        hash(key)
    except TypeError:
        return Signature(*key)
    # Defaults such as 1 and True are equal, and still differ.
    return _shared_signature(key, tuple(repr(parameter.default) for parameter, _ in key[2]))


@functools.lru_cache(maxsize=1024)
def _shared_signature(key: tuple[str, str, _Parameters], defaults: object) -> "Signature":
    return Signature(*key)


class Signature:
    """What a model is told of a function, and how its arguments reach that function."""

    def __init__(self, name: str, docstring: str, parameters: _Parameters) -> None:
        self.description, notes = _read_docstring(docstring)
        self._contexts: list[str] = []
        self._positional: list[str] = []
        # Fields are numbered, since a parameter may have a name that pydantic keeps for itself.
        self._fields: dict[str, str] = {}
        fields: dict[str, Any] = {}
        for parameter, hint in parameters:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(parameter.name)
            if _is_context(hint):
                self._contexts.append(parameter.name)
                continue
            key = self._fields[parameter.name] = f"field_{len(fields)}"
            if note := notes.get(parameter.name):
                hint = Annotated[hint, pydantic.Field(description=note)]
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[key] = (Annotated[hint, pydantic.Field(alias=parameter.name)], default)
        try:
            self._model, self.schema = _build(name, fields)
        except pydantic.PydanticUserError:
            raise _blame(name, {p: fields[key] for p, key in self._fields.items()}) from None

    def bind(
        self, function: Callable[..., Any], args: Mapping[str, Any]
    ) -> Callable[[ToolContext], Any]:
        return functools.partial(self._call, function, self.values(args))

    def values(self, args: Mapping[str, Any]) -> dict[str, Any]:
        try:
            checked = self._model.model_validate(dict(args))
        except Exception as error:
            raise InvalidArguments(explain_misfit(error)) from error
        return {name: getattr(checked, key) for name, key in self._fields.items()}

    def _call(self, function: Callable[..., Any], values: dict[str, Any], ctx: ToolContext) -> Any:
        for name in self._contexts:
            values[name] = ctx
        positional = [values.pop(name) for name in self._positional]
        return function(*positional, **values)


def _read_docstring(docstring: str) -> tuple[str, dict[str, str | None]]:
    """Return the description, and what is said of each parameter."""
    # Every style marks a section with a colon or a second line, and the parser is slow to load.
    if ":" not in docstring and "\n" not in docstring:
        return docstring.strip(), {}
    import docstring_parser

    doc = docstring_parser.parse(docstring)
    return (doc.description or "").strip(), {p.arg_name: p.description for p in doc.params}


def _parameters(function: Callable[..., Any], name: str) -> list[tuple[inspect.Parameter, Any]]:
    try:
        parameters = dict(inspect.signature(function).parameters)
    except ValueError:
        raise TypeError(f"the tool {name} has no signature: wrap it in a function") from None
    # What a partial has filled in is the application's business, and may be a secret.
    for fixed in getattr(function, "keywords", None) or ():
        parameters.pop(fixed, None)
    found = []
    for parameter in parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(
                f"the tool {name} has no schema, because it takes {parameter}: name each parameter"
            )
        what = f"the tool {name} has no schema"
        hint = resolved_hint(function, parameter.annotation, parameter.name, what)
        found.append((parameter, hint))
    return found


def resolved_hint(function: Callable[..., Any], annotation: Any, name: str, what: str) -> Any:
    """Return one of a function's annotations as a type. An error begins with `what`."""
    if annotation is inspect.Parameter.empty:
        return Any
    if type(annotation) is type:
        return annotation
    namespace = getattr(inspect.unwrap(innermost(function)), "__globals__", {})
    holder = types.SimpleNamespace(__annotations__={"hint": annotation})
    try:
        return typing.get_type_hints(holder, namespace, include_extras=True)["hint"]
    except (NameError, AttributeError, SyntaxError) as error:
        raise TypeError(
            f"{what}, because the annotation of {name!r} cannot be resolved ({error}): "
            "define or import that name at module level"
        ) from None


def _is_context(hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return any(map(_is_context, typing.get_args(hint)))
    if origin is Annotated:
        return _is_context(typing.get_args(hint)[0])
    kind = origin or hint
    return any(kind is each for each in (ToolContext, DurableContext, StepContext, RunContext))


class _WithoutTitles(GenerateJsonSchema):
    """Leaves out the titles of fields, which cost tokens and only repeat their names."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _build(name: str, fields: dict[str, Any]) -> tuple[type[pydantic.BaseModel], dict[str, Any]]:
    model = pydantic.create_model(name, __config__=_CONFIG, **fields)
    schema = model.model_json_schema(schema_generator=_WithoutTitles)
    schema.pop("title", None)
    return model, schema


def _blame(name: str, fields: dict[str, Any]) -> TypeError:
    culprit = "one of its parameters"
    for parameter, field in fields.items():
        try:
            _build(name, {"field": field})
        except pydantic.PydanticUserError:
            culprit = f"its parameter {parameter!r}"
            break
    return TypeError(
        f"the tool {name} has no schema, because a model cannot write {culprit} as JSON: use "
        "JSON types, dataclasses or pydantic models, and pass other objects through ctx.deps"
    )
