"""How the pictures and files in an effect's result are stored.

Each picture or file is stored inside the result as a JSON object, and the row lists the places of
those objects. Because of that list, a text or a dict that an effect returns is never mistaken for
media. The media does not count against the size limit of the rest of the result.
"""

import uuid
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from ._limits import MAX_EFFECT_SIZE, MAX_MESSAGE_SIZE, MIB
from ._media import label_of, replace_media, size_of
from ._parts import File, Image, Media, media_from_json, media_to_json
from ._values import copy_json, to_json_value

Places: TypeAlias = list[list[str | int]] | None


class StoredResult(NamedTuple):
    """The two fields of an `EffectRow` that hold its result."""

    result: Any
    media_at: Places = None


def stored_with_media(value: object, what: str) -> StoredResult | None:
    """Return the stored form of a result, if it holds media. Errors call it `what`."""
    parts: dict[str, Media] = {}
    places: list[list[str | int]] = []

    def take(given: object) -> object:
        if not isinstance(given, Image | File):
            return given
        parts[mark := uuid.uuid4().hex] = given
        return mark

    def put_in(item: Any, place: list[str | int]) -> Any:
        if isinstance(item, dict):
            return {key: put_in(each, [*place, key]) for key, each in item.items()}
        if isinstance(item, list):
            return [put_in(each, [*place, index]) for index, each in enumerate(item)]
        if item not in parts:
            return item
        places.append(place)
        return media_to_json(parts[item])

    marked = replace_media(value, take)
    if not parts:
        return None
    if (size := sum(map(size_of, parts.values()))) > MAX_MESSAGE_SIZE:
        raise ValueError(
            f"{what} has {size:,} bytes of media, over the limit of {MAX_MESSAGE_SIZE // MIB} MiB: "
            "keep the data elsewhere and pass a reference to it"
        )
    return StoredResult(put_in(to_json_value(marked, what, MAX_EFFECT_SIZE), []), places)


def with_parts(result: Any, places: Places) -> Any:
    """Return a copy of a stored result, with its `Image`s and `File`s."""
    return _converted(result, places, media_from_json)


def with_labels(result: Any, places: Places) -> Any:
    """Return a copy of a stored result, as readers are shown it."""
    return _converted(result, places, lambda fields: label_of(media_from_json(fields)))


def _converted(result: Any, places: Places, convert: Callable[[Any], object]) -> Any:
    top = [copy_json(result)]
    for place in places or ():
        holder: Any = top
        *way, last = [0, *place]
        for key in way:
            holder = holder[key]
        holder[last] = convert(holder[last])
    return top[0]
