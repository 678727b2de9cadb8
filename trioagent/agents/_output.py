"""Checking an answer against an agent's `output_type`."""

import re
import types
import typing
from typing import Annotated, Any

import attrs

from ..records._values import describe_error, to_json_value, to_readable

_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL | re.IGNORECASE)
_MAX_PROBLEMS = 10


class Misfit(Exception):
    """An answer does not fit. The message is written for the model."""


class OutputType:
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
        import pydantic

        fenced = _FENCED.fullmatch(text := text.strip())
        try:
            value = self._adapter.validate_json(fenced[1] if fenced else text)
            to_json_value(value, "it")
        except pydantic.ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS]
            lines = (f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in problems)
            raise Misfit("; ".join(line.removeprefix(": ") for line in lines)) from None
        except Exception as error:  # From a validator of the user's.
            raise Misfit(describe_error(error)) from error
        return value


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
