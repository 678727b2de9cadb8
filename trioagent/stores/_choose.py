"""This module turns a `store=` argument into a store."""

import os
import re
from typing import TypeAlias

from ..records._errors import StoreError
from ._memory import MemoryStore
from ._store import Store
from .postgres._store import PostgresStore
from .postgres._url import SCHEMES
from .sqlite._store import SQLiteStore

StoreSpec: TypeAlias = Store | str | os.PathLike[str]


def to_store(spec: StoreSpec) -> Store:
    if isinstance(spec, Store):
        return spec
    if isinstance(spec, os.PathLike):
        return SQLiteStore(spec)
    if not isinstance(spec, str):
        raise TypeError(f"store must be a store object, a path or a URL, not {type(spec).__name__}")
    if spec in (":memory:", "sqlite:///:memory:"):
        return MemoryStore()
    if spec.startswith("sqlite:///"):
        return SQLiteStore(spec.removeprefix("sqlite:///"))
    if spec.startswith(SCHEMES):
        return PostgresStore(spec)
    # Only the scheme is quoted, since the rest may hold a password.
    if url := re.match(r"([A-Za-z][\w+.-]*)://", spec):
        raise StoreError(
            f"this {url[1]}:// URL names no store that trioagent has: "
            "give the path of a SQLite file, sqlite:///PATH, or a postgresql:// URL"
        )
    return SQLiteStore(spec)
