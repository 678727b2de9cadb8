"""From a function's signature and docstring to a JSON Schema, and back to its arguments.

This module imports pydantic, so it is loaded only when a tool is made.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import pydantic

from ..records._values import dumps
from ._annotations import outer_classes, read_signature, resolved_hint
from ._context import DurableContext, RunContext, StepContext, ToolContext
from ._descriptions import WithWords, describe
from ._docstrings import read_docstring
from ._threads import innermost
from ._tool import InvalidArguments
from ._validation import explain_misfit

_CONFIG = pydantic.ConfigDict(extra="forbid")

# A function's parameters, each with its resolved annotation.
_Parameters = tuple[tuple[inspect.Parameter, Any], ...]


def signature_of(function: Callable[..., Any], name: str) -> "Signature":
    """Return a function's signature. One takes a millisecond, so look-alike closures share it."""
    inner = innermost(function)
    key = name, inner.__doc__ or inspect.getdoc(inner) or "", tuple(_parameters(function, name))
    try:
        hash(key)
    except TypeError:
        return Signature(*key)
    # The reprs are part of the key, because defaults such as 1 and True differ but compare equal.
    return _shared_signature(key, tuple(repr(parameter.default) for parameter, _ in key[2]))


@functools.lru_cache(maxsize=1024)
def _shared_signature(key: tuple[str, str, _Parameters], defaults: object) -> "Signature":
    return Signature(*key)


class Signature:
    """What a model is told of a function, and how its arguments reach that function."""

    def __init__(self, name: str, docstring: str, parameters: _Parameters) -> None:
        self.description, notes = read_docstring(docstring)
        self._contexts: list[str] = []
        self._positional: list[str] = []
        # Fields are numbered, since a parameter may have a name that pydantic keeps for itself.
        self._fields: dict[str, str] = {}
        fields: dict[str, Any] = {}
        for parameter, hint in parameters:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(parameter.name)
            if hint is ToolContext:
                self._contexts.append(parameter.name)
                continue
            key = self._fields[parameter.name] = f"field_{len(fields)}"
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[key] = (Annotated[hint, pydantic.Field(alias=parameter.name)], default)
        try:
            self._model, self.schema = _build(name, fields)
        except pydantic.PydanticUserError:
            raise _blame(name, {p: fields[key] for p, key in self._fields.items()}) from None
        for each, schema in self.schema["properties"].items():
            describe(schema, [notes.get(each)])

    def bind(
        self, function: Callable[..., Any], args: Mapping[str, Any]
    ) -> Callable[[ToolContext], Any]:
        return functools.partial(self._call, function, self.values(args))

    def values(self, args: Mapping[str, Any]) -> dict[str, Any]:
        try:
            checked = self._validate(dict(args))
        except Exception as error:
            raise InvalidArguments(explain_misfit(error)) from error
        return {name: getattr(checked, key) for name, key in self._fields.items()}

    def _validate(self, args: dict[str, Any]) -> pydantic.BaseModel:
        try:
            return self._model.model_validate(args)
        except pydantic.ValidationError as error:
            refusal = error
        # A strict type takes a date, a tuple or an enum's value only from JSON text. That is the
        # second try, because pydantic's parser refuses lone surrogates and very deep values.
        try:
            return self._model.model_validate_json(dumps(args))
        except pydantic.ValidationError as error:
            raise refusal if error.errors()[0]["type"] == "json_invalid" else error from None
        except TypeError:  # A hook has put something in them that is not JSON.
            raise refusal from None

    def _call(self, function: Callable[..., Any], values: dict[str, Any], ctx: ToolContext) -> Any:
        for name in self._contexts:
            values[name] = ctx
        positional = [values.pop(name) for name in self._positional]
        return function(*positional, **values)


def _parameters(function: Callable[..., Any], name: str) -> list[tuple[inspect.Parameter, Any]]:
    try:
        parameters = dict(read_signature(function).parameters)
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
        if _is_context(function, parameter.annotation):
            found.append((parameter.replace(annotation=ToolContext), ToolContext))
            continue
        what = f"the tool {name} has no schema"
        hint = resolved_hint(function, parameter.annotation, parameter.name, what)
        found.append((parameter, hint))
    return found


def _is_context(function: Callable[..., Any], annotation: Any) -> bool:
    return any(
        each is context or (isinstance(each, str) and each == context.__name__)
        for each in outer_classes(function, annotation)
        for context in (ToolContext, DurableContext, StepContext, RunContext)
    )


class _WithoutTitles(WithWords):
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
    """Return an error that names the first parameter for which pydantic can make no schema."""
    culprit = "one of its parameters"
    for parameter, field in fields.items():
        try:
            _build(name, {"field": field})
        except pydantic.PydanticUserError as error:
            if error.code == "class-not-fully-defined":
                return TypeError(
                    f"the tool {name} has no schema, because a field in the type of {parameter!r} "
                    "names a class that is not defined as the program runs: import that outside "
                    "of `if TYPE_CHECKING:`"
                )
            culprit = f"its parameter {parameter!r}"
            break
    return TypeError(
        f"the tool {name} has no schema, because a model cannot write {culprit} as JSON: use "
        "JSON types, dataclasses or pydantic models, and pass other objects through ctx.deps"
    )
