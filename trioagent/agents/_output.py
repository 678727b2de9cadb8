"""Checking an answer against an agent's `output_type`.

pydantic does the checking. It is slow to import, so it is loaded only by an agent that has a
type. It does not know attrs classes, so those are mirrored as pydantic models.
"""

import contextlib
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import attrs

from ..records._values import dumps, to_json_value, to_readable
from ..tools._validation import explain_misfit

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class Misfit(Exception):
    """An answer does not fit. The message is written for the model."""


class OutputType:
    """A type with its schema, and the words that ask a model for it."""

    def __init__(self, kind: Any, agent: str) -> None:
        import pydantic

        from ..tools._descriptions import WithWords

        try:
            self._adapter = pydantic.TypeAdapter(_without_attrs(kind))
            self.schema = self._adapter.json_schema(schema_generator=WithWords)
        except (pydantic.PydanticUserError, RecursionError, NameError, SyntaxError) as error:
            raise TypeError(
                f"the output_type of {agent} has no JSON Schema: use a pydantic model, a "
                "dataclass, or an attrs class that does not contain itself, of JSON types"
            ) from error
        self.instruction = (
            "Your final answer must be JSON that fits this schema, and nothing else:\n"
            + to_readable(self.schema)
        )

    def parse(self, text: str) -> Any:
        """Return the value in an answer, or raise `Misfit`."""
        try:
            value = self._adapter.validate_json(_unfenced(text.strip()))
            to_json_value(value, "it")  # A value that could not be stored is a misfit too.
        except Exception as error:
            raise Misfit(explain_misfit(error)) from error
        return value

    def to_data(self, value: Any) -> Any:
        """Return an answer as JSON data, with its fields named so that the type reads them back."""
        data = _by_alias(value, to_json_value(value, "it"))
        # Only the adapter knows the aliases of a typed dict, or of a plain dataclass.
        with contextlib.suppress(Exception):
            other = self._dump(value)
            if other != data and self._gives(other, value) and not self._gives(data, value):
                return other
        return data

    def to_text(self, value: object) -> str:
        """Return the text of an answer that the user's code gives, or raise `Misfit`.

        The typed output is always read from that text, so the text has to fit the schema.
        """
        plain = to_json_value(value, "the answer")
        text = value if isinstance(value, str) else to_readable(self.to_data(value))
        texts: list[Callable[[], str]] = [
            lambda: plain if isinstance(plain, str) else text,
            lambda: to_readable(plain),  # A date, a URL or a choice needs its quotes.
            lambda: to_readable(self._dump(value, round_trip=True)),
            # A dict may have the names of the fields, as one from `model_dump()` does.
            lambda: to_readable(self.to_data(self._adapter.validate_json(text, by_name=True))),
        ]
        # That last form goes first if it reads differently. Where a field has an alias and a
        # default, pydantic would silently ignore its name, and the value would be lost.
        with contextlib.suppress(Exception):
            if isinstance(value, dict | list) and self.parse(text) != self.parse(texts[-1]()):
                return texts[-1]()
        for make in texts:
            with contextlib.suppress(Exception):
                self.parse(made := make())
                return made
        self.parse(made := texts[0]())
        return made

    def _dump(self, value: Any, round_trip: bool = False) -> Any:
        dumped = self._adapter.dump_python(
            value, mode="json", by_alias=True, round_trip=round_trip, warnings="error"
        )
        return to_json_value(dumped, "it")

    def _gives(self, data: Any, value: Any) -> bool:
        try:
            return bool(self._adapter.validate_json(dumps(data)) == value)
        except Exception:
            return False


def _by_alias(value: Any, data: Any) -> Any:
    """Return a value's JSON data, with each field under the name by which it is read back.

    pydantic's own `by_alias` gives the name for writing, which may be another.
    """
    if getattr(type(value), "__pydantic_root_model__", False):
        return _by_alias(value.root, data)
    if isinstance(data, list) and isinstance(value, list | tuple) and len(value) == len(data):
        return list(map(_by_alias, value, data))
    if not isinstance(data, dict):
        return data
    if isinstance(value, Mapping) and len(value) == len(data):
        return dict(zip(data, map(_by_alias, value.values(), data.values()), strict=True))
    names, renamed = _field_names(type(value)), {}
    for key, item in data.items():
        name, alias = names.get(key, (key, key))
        renamed[alias] = _by_alias(getattr(value, name, None), item)
    return renamed


def _field_names(kind: Any) -> dict[str, tuple[str, str]]:
    """Return each field's attribute and the name that it is read by, under its key as written."""
    if attrs.has(kind):
        return {each.name: (each.name, each.alias) for each in attrs.fields(kind) if each.init}
    config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
    names = {}
    for name, field in getattr(kind, "__pydantic_fields__", {}).items():
        aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
        aliases = aliases if config.get("validate_by_alias", True) else []
        accepted = [each for each in aliases if isinstance(each, str)]
        if not accepted or config.get("validate_by_name") or config.get("populate_by_name"):
            accepted.append(name)
        key = (config.get("serialize_by_alias") and field.serialization_alias) or name
        # Programs read the state by these keys, so one that the type reads back must stay.
        names[key] = name, key if key in accepted else accepted[0]
    return names


def _unfenced(text: str) -> str:
    """Return what is inside a Markdown code fence, if that is all of `text`."""
    fenced = _FENCED.fullmatch(text)
    return fenced[1].strip() if fenced else text


def _without_attrs(hint: Any) -> Any:
    """Return a type that pydantic takes, and whose values are those of `hint`."""
    import pydantic

    if isinstance(hint, type) and attrs.has(hint):
        hints = typing.get_type_hints(hint, include_extras=True)
        fields: dict[str, Any] = {}
        for number, field in enumerate(field for field in attrs.fields(hint) if field.init):
            given = {} if field.default is attrs.NOTHING else {"default_factory": lambda: None}
            info = pydantic.Field(alias=field.alias, **given)  # type: ignore[call-overload]
            fields[f"field_{number}"] = _without_attrs(hints.get(field.name, Any)), info
        model = pydantic.create_model(hint.__name__, __doc__=hint.__doc__, **fields)

        def make(checked: Any) -> Any:
            aliases = {key: str(model.model_fields[key].alias) for key in checked.model_fields_set}
            return hint(**{alias: getattr(checked, key) for key, alias in aliases.items()})

        return Annotated[model, pydantic.AfterValidator(make)]
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    plain = tuple(map(_without_attrs, args))
    if all(new is old for new, old in zip(plain, args, strict=True)):
        return hint
    return (typing.Union if origin is types.UnionType else origin)[plain]
