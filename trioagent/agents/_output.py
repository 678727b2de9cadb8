"""Checking an answer against an agent's `output_type`.

pydantic does the checking. It is slow to import, so it is loaded only by an agent that has a
type. It does not know attrs classes, so those are mirrored as pydantic models.
"""

import re
import types
import typing
from typing import Annotated, Any

import attrs

from ..records._values import to_json_value, to_readable
from ..tools._validation import explain_misfit

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class Misfit(Exception):
    """An answer does not fit. The message is written for the model."""


class OutputType:
    """A type with its schema, and the words that ask a model for it."""

    def __init__(self, kind: Any, agent: str) -> None:
        import pydantic

        try:
            self._adapter = pydantic.TypeAdapter(_without_attrs(kind))
            self.schema = self._adapter.json_schema()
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
