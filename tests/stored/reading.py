"""All that the public API tells of a store, as JSON data."""

import math
from collections.abc import Mapping
from datetime import datetime

import attrs

from trioagent import Answer, Question, Runner


async def read(store):
    """Return a list of records, each followed by its events, and then of sessions."""
    found, sessions = [], {}
    async with Runner(None, store=store) as runner:
        for record in await runner.runs(limit=None):
            found += [record, *[event async for event in runner.events(record.id, follow=False)]]
            sessions[record.app, record.user, record.session_id] = None
        for app, user, session_id in sessions:
            async with Runner(None, store=runner.store, app=app) as reader:
                session = await reader.session(session_id, user=user)
            found.append(attrs.evolve(session, events=[(e.run_id, e.seq) for e in session.events]))
    return plain(found)


def plain(value):
    """Return `value` as JSON data, in which "@" names the class of an object."""
    if attrs.has(type(value)):
        names = [field.name for field in attrs.fields(type(value)) if field.name[0] != "_"]
        names += ["id"] * isinstance(value, Question | Answer)
        return {"@": type(value).__name__} | {name: plain(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return {"@": "bytes", "hex": value.hex()}
    if isinstance(value, datetime):
        return {"@": "datetime", "iso": value.isoformat()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"@": "float", "repr": repr(value)}
    return value


def as_known(found, known):
    """Return `found` without the fields that its objects have gained since `known` was read."""
    if isinstance(found, dict) and isinstance(known, dict):
        keys = [key for key in found if key in known or "@" not in known]
        return {key: as_known(found[key], known.get(key)) for key in keys}
    if isinstance(found, list) and isinstance(known, list) and len(found) == len(known):
        return list(map(as_known, found, known))
    return found
