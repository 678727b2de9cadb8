"""This module finds or creates a store's tables in PostgreSQL, and explains what is wrong there."""

from ...records._errors import StoreError
from ..sql._schema import FORMAT_VERSION, schema
from ..sql._transaction import DamagedRow
from ._connection import DUPLICATE, LOCKED, READ_ONLY, UNREACHABLE, Connection, Fault

_CREATION_LOCK = int.from_bytes(b"TRIOAGNT")

_SCHEMA = (
    *schema("BIGINT GENERATED ALWAYS AS IDENTITY"),
    # One row for each open store object that has written, with the number of its latest commit.
    """CREATE TABLE holders (
        id TEXT PRIMARY KEY, commit_number BIGINT NOT NULL, seen_at TIMESTAMPTZ NOT NULL)""",
    "CREATE TABLE store_format (version INTEGER NOT NULL)",
    f"INSERT INTO store_format VALUES ({FORMAT_VERSION})",
)

_DAMAGED = "is damaged", "restore it from a backup, or name another database"
_REFUSED = "cannot take this write"
# The cause and the remedy for a fault, by the beginning of its SQLSTATE.
_TROUBLES: dict[str | tuple[str, ...], tuple[str, str]] = {
    "57014": ("has cancelled a statement", "raise the role's statement_timeout, and try again"),
    UNREACHABLE: ("cannot be reached", "check the URL, the password and that the server is up"),
    READ_ONLY: ("is read-only", "name the primary server"),
    "42501": ("is closed to this role", "grant it the rights to the schema trioagent"),
    "53100": ("cannot grow, as the disk is full", "free some space, and try again"),
    "54": (_REFUSED, "use a shorter id, name or state key, or a smaller value"),
    "22": (_REFUSED, "check the ids in it, and that the database is in UTF8"),
    LOCKED: ("is locked", "end the transaction that holds its tables, and try again"),
    # A table or a column is gone, the tables contradict each other, or their files are corrupt.
    ("42P01", "42703", DUPLICATE, "XX001", "XX002"): _DAMAGED,
}
_OTHER = "has reported an error", "see the log of the server, and of any pooler in front of it"


def set_up(db: Connection, url: str, *, create: bool) -> None:
    """Check or create the tables. Tables that are not ours are left untouched."""
    if not _is_new(db, url):
        return
    if not create:
        raise StoreError(f"there is no store at {url}: check the URL, or start a run there first")
    db.begin("READ COMMITTED")
    db.execute("SET LOCAL search_path = trioagent")
    db.execute("SELECT pg_advisory_xact_lock(?)", (_CREATION_LOCK,))
    if _is_new(db, url):  # Another replica may have been quicker.
        # IF NOT EXISTS would ask for the right to create it, even where it exists.
        if not db.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'trioagent'").fetchall():
            db.execute("CREATE SCHEMA trioagent")
        for statement in _SCHEMA:
            db.execute(statement)
    db.execute("COMMIT").fetchall()


def check_format(url: str, versions: list[int]) -> None:
    """Check, by the rows of `store_format`, that no later release has migrated the store."""
    if len(versions) != 1:
        raise explain(url, DamagedRow("it does not say which format it has"))
    if versions != [FORMAT_VERSION]:
        raise _other_format(url, versions[0])


def explain(url: str, error: Fault | StoreError | DamagedRow) -> StoreError:
    if isinstance(error, StoreError):
        return error
    cause, remedy = _DAMAGED
    if isinstance(error, Fault):
        known = (trouble for code, trouble in _TROUBLES.items() if error.code.startswith(code))
        cause, remedy = next(known, _OTHER)
    explained = StoreError(f"the store {url} {cause} ({error}): {remedy}")
    explained._is_refusal = cause == _REFUSED or isinstance(error, DamagedRow)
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
