"""This module finds or creates a store's tables in PostgreSQL, and explains what is wrong there."""

from ...records._errors import StoreError
from ..sql._schema import FORMAT_VERSION, schema
from ..sql._transaction import DamagedRow
from ._connection import Connection, Fault

_CREATION_LOCK = int.from_bytes(b"TRIOAGNT")

_SCHEMA = (
    *schema("BIGINT GENERATED ALWAYS AS IDENTITY"),
    # One row for each open store object that has written, with the number of its latest commit.
    """CREATE TABLE holders (
        id TEXT PRIMARY KEY, commit_number BIGINT NOT NULL, seen_at TIMESTAMPTZ NOT NULL)""",
    "CREATE TABLE store_format (version INTEGER NOT NULL)",
    f"INSERT INTO store_format VALUES ({FORMAT_VERSION})",
)

_SETTINGS = (
    "SET search_path = trioagent",
    # A scan of a whole table, however small, conflicts with every write to it.
    "SET enable_seqscan = off",
    "SET jit = off",
    "SET default_transaction_isolation = 'read committed'",
    "SELECT set_config('synchronous_commit', 'on', false)"
    " WHERE current_setting('synchronous_commit') = 'off'",
)

_DAMAGED = "is damaged", "restore it from a backup, or name another database"
# The cause and the remedy for a fault, by the beginning of its SQLSTATE.
_TROUBLES = {
    "25006": ("is read-only", "name the primary server"),
    "42501": ("is closed to this role", "grant it the rights to the schema trioagent"),
    "53100": ("cannot grow, as the disk is full", "free some space, and try again"),
    "54": ("cannot take this write", "use a shorter id, name or state key, or a smaller value"),
    "22": ("cannot take this write", "check the ids in it, and that the database is in UTF8"),
    "55P03": ("is locked", "end the transaction that holds its tables, and try again"),
    "42": _DAMAGED,
    "23": _DAMAGED,
    "XX": _DAMAGED,
}
_UNREACHABLE = "cannot be reached", "check the URL, the password and that the server is up"


def set_up(db: Connection, url: str, *, create: bool) -> None:
    """Make a new connection ready. Tables that are not ours are left untouched."""
    for setting in _SETTINGS:
        db.execute(setting)
    db.fetchall()
    if not _is_new(db, url):
        return
    if not create:
        raise StoreError(f"there is no store at {url}: check the URL, or start a run there first")
    db.execute("BEGIN").execute("SELECT pg_advisory_xact_lock(?)", (_CREATION_LOCK,))
    if _is_new(db, url):  # Another replica may have been quicker.
        # IF NOT EXISTS would ask for the right to create it, even where it exists.
        if not db.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'trioagent'").fetchall():
            db.execute("CREATE SCHEMA trioagent")
        for statement in _SCHEMA:
            db.execute(statement)
    db.execute("COMMIT").fetchall()


def checked_now(db: Connection, url: str) -> float:
    """Return the server's time, and check that no later release has migrated the store."""
    found = db.execute("SELECT date_part('epoch', clock_timestamp()), version FROM store_format")
    match found.fetchall():
        case [(now, version)] if version == FORMAT_VERSION:
            return float(now)
        case [(_, version)]:
            raise _other_format(url, version)
    raise explain(url, DamagedRow("it does not say which format it has"))


def explain(url: str, error: Exception) -> StoreError:
    if isinstance(error, StoreError):
        return error
    cause, remedy = _DAMAGED
    if isinstance(error, Fault):
        known = (trouble for code, trouble in _TROUBLES.items() if error.code.startswith(code))
        cause, remedy = next(known, _UNREACHABLE)
    explained = StoreError(f"the store {url} {cause} ({error}): {remedy}")
    explained._is_refusal = cause == "cannot take this write"
    return explained


def _is_new(db: Connection, url: str) -> bool:
    tables = db.execute(
        "SELECT relname FROM pg_class JOIN pg_namespace ON relnamespace = pg_namespace.oid"
        " WHERE nspname = 'trioagent'"
    ).fetchall()
    if not tables:
        return True
    versions = []
    if ("store_format",) in tables:
        # The name is qualified, so that a role with no right to the schema is told so.
        versions = db.execute("SELECT * FROM trioagent.store_format").fetchall()
    match versions:
        case [(int(version),)] if version == FORMAT_VERSION:
            return False
        case [(int(version),)]:
            raise _other_format(url, version)
    raise StoreError(
        f"the store {url} is not a trioagent store, as its schema trioagent holds other tables: "
        "it is unchanged; name another database"
    )


def _other_format(url: str, version: int) -> StoreError:
    return StoreError(
        f"the store {url} has format {version}, and this trioagent reads format "
        f"{FORMAT_VERSION}: it is unchanged; upgrade trioagent"
    )
