"""From an effect's result to the fields of its row, and back, whether or not it holds media."""

from typing import Any

from ..records._effect_media import Places, StoredResult, stored_with_media, with_parts
from ..records._values import dumps
from ..tools._effect import Effect


def to_stored(effect: Effect[..., Any], value: object) -> StoredResult:
    """Raise `TypeError` or `ValueError` for a result that would not come back as its type."""
    from ..tools._effect_signature import _IS_SECRET, _MASK  # It imports pydantic.

    if (stored := stored_with_media(value, f"the result of {effect.name}")) is None:
        return StoredResult(effect._signature.to_stored_result(value))
    back = from_stored(effect, *stored)
    if effect._signature.has_result_type and _MASK in dumps(stored.result) and back != value:
        raise TypeError(f"the result of {effect.name} {_IS_SECRET}")
    return stored


def from_stored(effect: Effect[..., Any], result: Any, media_at: Places) -> Any:
    if not media_at:
        return effect._signature.from_stored_result(result)
    value, kind = with_parts(result, media_at), effect._signature._result
    if kind._adapter is None:
        return value
    try:  # All but the media is still JSON, with its fields under their own names.
        return kind._adapter.validate_python(value, strict=False, by_name=True)
    except Exception as error:
        raise kind._misfit(error) from None
