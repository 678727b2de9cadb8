"""Which store a command uses."""

from .. import PostgresStore, Runner, SQLiteStore, StoreError
from ._outcomes import checking_arguments

DEFAULT_STORE = ".trioagent/runs.db"


def reader_of(store: str | None) -> Runner:
    """Return a runner with no agent, on the store that `--store` names."""
    with checking_arguments():
        return Runner(None, store=DEFAULT_STORE if store is None else store)


def inspector_of(store: str | None) -> Runner:
    """Return a `reader_of` that will not create its store."""
    runner = reader_of(store)
    if store is not None and isinstance(runner.store, PostgresStore):
        return runner.with_store(PostgresStore(store, create=False))
    return existing(runner)


def without_password(store: str) -> str:
    """Return a value of `--store` as a hint may show it."""
    found = reader_of(store).store
    return found.url if isinstance(found, PostgresStore) else store


def existing(runner: Runner) -> Runner:
    """Return `runner`, unless entering it would create its store."""
    if isinstance(store := runner.store, SQLiteStore):
        try:
            missing = store.path.stat().st_size == 0 and store.path.is_file()
        except OSError as error:  # The store itself explains any other trouble.
            missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        if missing:
            raise StoreError(
                f"there is no store at {store.path}: name one with --store, "
                "or begin one with `trioagent run`"
            )
    return runner
