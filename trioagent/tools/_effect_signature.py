"""From an effect's arguments and its result to JSON, and back to their annotated types.

An effect is always given what comes back from the stored JSON, and so is its caller. That is why a
fresh run and a resumed one see the same. This module imports pydantic, so it is loaded only when an
effect is declared.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import pydantic

from ..records._effect_media import Places, StoredResult, stored_with_media, with_parts
from ..records._limits import MAX_EFFECT_SIZE
from ..records._pydantic_values import is_secret
from ..records._values import copy_json, dumps, to_json_value, with_every_field
from ._annotations import outer_classes, read_signature, resolved_hint
from ._context import ToolContext
from ._threads import innermost
from ._validation import explain_misfit

_Parameter = inspect.Parameter
_BY_POSITION = _Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD
# What pydantic writes in the place of a secret.
_MASK = '"**********"'
_IS_SECRET = "holds a secret, which is never stored: pass it through ctx.deps"


def check_effect_function(function: Callable[..., Any], name: str) -> None:
    """Raise if a function cannot be an effect. Its types are checked later, when they resolve."""
    _check_callable(function, f"the effect {name}")
    parameters = list(read_signature(function).parameters.values())
    if not parameters or parameters[0].kind not in _BY_POSITION:
        raise TypeError(f"the effect {name} must take ctx: EffectContext as its first parameter")
    # This module cannot import the class, so it goes by the name.
    first = parameters[0].annotation
    classes = [first, *outer_classes(function, first)]
    if not any(
        each in (_Parameter.empty, Any, object, "Any") or "EffectContext" in str(each)
        for each in classes
    ):
        raise TypeError(
            f"the effect {name} must take ctx: EffectContext as its first parameter, and takes "
            f"{parameters[0]} there"
        )
    if parameters[0].name == "self":
        raise TypeError(
            f"the effect {name} is a method: make it a function that finds its object in ctx.deps"
        )
    for parameter in parameters[1:]:
        if parameter.kind not in (*_BY_POSITION, _Parameter.KEYWORD_ONLY):
            raise TypeError(f"the effect {name} takes {parameter}: name each parameter")


def how_to_call(
    function: Callable[..., Any], role: str, effect: Callable[..., Any], name: str
) -> tuple[str, ...]:
    """Return those of an effect's parameters that its check or its undo takes by position.

    If the function has the same names for them, it gets them all by name, in any order.
    """
    _check_callable(function, f"the {role} of {name}")
    signature, first = read_signature(function), ["ctx", "result"][: 1 + (role == "undo")]
    parameters = _own_parameters(effect)
    names = [parameter.name for parameter in parameters]
    for positional in ((), tuple(each.name for each in parameters if each.kind in _BY_POSITION)):
        named = {each: each for each in names if each not in positional}
        try:
            given = signature.bind(*first, *positional, **named).arguments
        except TypeError:
            continue
        if all(given.get(each, each) == each for each in names):
            return positional
    raise TypeError(
        f"the {role} of {name} takes ({', '.join(signature.parameters)}), which does not fit that "
        f"effect: have it take ({', '.join([*first, *names])})"
    )


class EffectSignature:
    """The types of one effect's parameters and of its result."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        whole, parameters = read_signature(function), _own_parameters(function)
        self._name, self._signature = name, inspect.Signature(parameters)
        self.context_name = next(iter(whole.parameters))
        self.positional = [each.name for each in parameters if each.kind is each.POSITIONAL_ONLY]
        what = f"the effect {name} cannot be stored"
        hints = {p.name: resolved_hint(function, p.annotation, p.name, what) for p in parameters}
        self._types = {
            p.name: _Type(hints[p.name], f"the argument {p.name} of {name}", p.default is None)
            for p in parameters
        }
        returns = resolved_hint(function, whole.return_annotation, "return", what)
        self._result = _Type(returns, f"the result of {name}")
        # A model gives every argument by name.
        context = _Parameter(self.context_name, _Parameter.KEYWORD_ONLY, annotation=ToolContext)
        named = (p.replace(kind=p.KEYWORD_ONLY, annotation=hints[p.name]) for p in parameters)
        self.of_tool = inspect.Signature([context, *named])

    def to_stored_args(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of a call, with the defaults, as JSON."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"the effect {self._name} was called wrongly: {error}") from None
        bound.apply_defaults()
        stored = {name: self._types[name].to_stored(each) for name, each in bound.arguments.items()}
        what = f"what the effect {self._name} is given"
        stored = to_json_value(stored, what, MAX_EFFECT_SIZE)
        in_full = dict(stored)
        for name, each in bound.arguments.items():
            if not self._types[name].is_annotated and isinstance(stored[name], dict | list):
                in_full[name] = with_every_field(each, otherwise=stored[name])
                if _MASK in dumps(stored[name]) and _holds_a_secret(each):
                    raise TypeError(f"the argument {name} of {self._name} {_IS_SECRET}")
        return stored if in_full == stored else _WithOtherForm(stored, in_full)

    def from_stored_args(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return stored arguments as their types, or raise `TypeError` if they no longer fit."""
        if stored.keys() != self._types.keys():
            raise TypeError(
                f"the effect {self._name} took ({', '.join(stored)}), and now takes "
                f"({', '.join(self._types)})"
            )
        return {name: self._types[name].from_stored(each) for name, each in stored.items()}

    def are_same_args(self, stored: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
        """Return whether two calls have the same arguments.

        Comparing their JSON is not enough, because that can list the items of a set in any order.
        """
        if isinstance(new, _WithOtherForm) and stored == new.other_form:
            return True
        return stored == new or self.from_stored_args(stored) == self.from_stored_args(new)

    def bind(
        self, function: Callable[..., Any], ctx: object, stored: Mapping[str, Any]
    ) -> Callable[[], Any]:
        """Return the effect's function as one of no arguments."""
        values = self.from_stored_args(stored)
        args = [values.pop(name) for name in self.positional]
        return functools.partial(function, ctx, *args, **values)

    @property
    def has_result_type(self) -> bool:
        return self._result.is_annotated

    def to_stored_result(self, value: object) -> StoredResult:
        """Raise `TypeError` or `ValueError` for a result that would not come back as its type."""
        what = f"the result of {self._name}"
        if (stored := stored_with_media(value, what)) is None:
            return StoredResult(self._result.to_stored(value))
        back = self.from_stored_result(*stored)
        if self.has_result_type and _MASK in dumps(stored.result) and back != value:
            raise TypeError(f"{what} {_IS_SECRET}")
        return stored

    def from_stored_result(self, result: Any, media_at: Places) -> Any:
        if media_at:
            return self._result.from_json_with_media(with_parts(result, media_at))
        return self._result.from_stored(result)


class _WithOtherForm(dict[str, Any]):
    """Arguments that a store may hold in another form, with every field of each dataclass."""

    def __init__(self, args: Mapping[str, Any], other_form: Mapping[str, Any]) -> None:
        super().__init__(args)
        self.other_form = other_form


class _Type:
    """One annotation. Errors call a value of it `what`."""

    def __init__(self, hint: Any, what: str, defaults_to_none: bool = False) -> None:
        self._hint, self._what, self.is_annotated = hint, what, hint not in (Any, object)
        self._defaults_to_none = defaults_to_none
        try:
            self._adapter = pydantic.TypeAdapter[Any](hint) if self.is_annotated else None
        except pydantic.PydanticUserError:
            raise TypeError(
                f"{what} has a type that is not JSON: use JSON types, dataclasses or pydantic "
                "models (and for a TypedDict, that of typing_extensions), and pass other objects "
                "through ctx.deps"
            ) from None

    def to_stored(self, value: object) -> Any:
        convert = functools.partial(to_json_value, what=self._what, limit=MAX_EFFECT_SIZE)
        if self._adapter is None or self._is_plain(value):
            return convert(value)
        try:
            checked = self._adapter.validate_python(value)
            plain = self._adapter.dump_python(
                checked, mode="json", by_alias=True, round_trip=True, fallback=convert
            )
        except Exception as error:
            raise self._misfit(error) from None
        back = self.from_stored(stored := convert(plain))
        with contextlib.suppress(ValueError, TypeError):  # An array compares item by item.
            if back == checked:
                return stored
        if _MASK in dumps(stored):
            raise TypeError(f"{self._what} {_IS_SECRET}")
        if changed := _changed_class(checked, back):
            raise TypeError(
                f"{self._what} holds a {changed[0].__name__}, which would come back from JSON as a "
                f"{changed[1].__name__}: give each class of the union a Literal field of its own"
            )
        return stored

    def from_stored(self, stored: Any) -> Any:
        if self._adapter is None or self._is_plain(stored):
            return copy_json(stored)
        try:
            return self._adapter.validate_json(dumps(stored))
        except Exception as error:
            raise self._misfit(error) from None

    def from_json_with_media(self, value: Any) -> Any:
        """Return as its type a value that is JSON apart from its media, and uses no aliases."""
        if self._adapter is None:
            return value
        try:
            return self._adapter.validate_python(value, strict=False, by_name=True)
        except Exception as error:
            raise self._misfit(error) from None

    def _is_plain(self, value: object) -> bool:
        """Return whether a value can skip pydantic, whose JSON would refuse lone surrogates."""
        if value is None and self._defaults_to_none:  # As in `note: str = None`.
            return True
        return type(value) is self._hint and self._hint in (str, int, bool, type(None))

    def _misfit(self, error: Exception) -> TypeError:
        return TypeError(
            f"{self._what} is not JSON of its annotated type ({explain_misfit(error)}): "
            "correct the value or the annotation"
        )


def _holds_a_secret(value: Any) -> bool:
    """Return whether a value has a secret outside any pydantic model. JSON would mask that."""
    if dataclasses.is_dataclass(type(value)) or attrs.has(type(value)):
        fields = getattr(value, "__attrs_attrs__", None) or dataclasses.fields(value)
        value = [getattr(value, field.name) for field in fields]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(_holds_a_secret, value))
    return is_secret(value)


def _changed_class(given: Any, back: Any) -> tuple[type, type] | None:
    """Return a class in `given` that a union has turned into another in `back`, and that other."""
    pairs: Iterable[tuple[Any, Any]] = ()
    if dataclasses.is_dataclass(back) or isinstance(back, pydantic.BaseModel):
        if not isinstance(given, type(back)):
            return type(given), type(back)
        names = getattr(type(back), "model_fields", None) or getattr(
            back, "__dataclass_fields__", ()
        )
        pairs = ((getattr(given, name), getattr(back, name)) for name in names)
    elif isinstance(given, Mapping) and isinstance(back, Mapping):
        pairs = zip(given.values(), back.values(), strict=False)
    elif isinstance(given, list | tuple) and isinstance(back, list | tuple):
        pairs = zip(given, back, strict=False)
    return next(filter(None, itertools.starmap(_changed_class, pairs)), None)


def _own_parameters(effect: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return an effect's parameters after its context. What a partial has filled in is not one."""
    fixed = getattr(effect, "keywords", None) or ()
    parameters = list(read_signature(effect).parameters.values())[1:]
    return [parameter for parameter in parameters if parameter.name not in fixed]


def _check_callable(function: Callable[..., Any], what: str) -> None:
    if not callable(function):
        raise TypeError(f"{what} must be a function, not {type(function).__name__}")
    inner = innermost(function)
    if inspect.isasyncgenfunction(inner) or inspect.isgeneratorfunction(inner):
        raise TypeError(f"{what} is a generator, so to call it does nothing: have it return")
