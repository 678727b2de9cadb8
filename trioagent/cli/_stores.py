"""Which store a command uses."""

from .. import Runner, SQLiteStore, StoreError
from ._outcomes import checking_arguments

DEFAULT_STORE = ".trioagent/runs.db"


def reader_of(store: str | None) -> Runner:
    """Return a runner with no agent, on the store that `--store` names."""
    with checking_arguments():
        return Runner(None, store=DEFAULT_STORE if store is None else store)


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
