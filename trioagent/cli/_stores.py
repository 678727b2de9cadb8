"""This module finds the store that a command uses."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from .. import PostgresStore, Runner, SQLiteStore, Store, StoreError
from ._outcomes import checking_arguments
from ._signals import StopRequests

T = TypeVar("T")

DEFAULT_STORE = ".trioagent/runs.db"


def store_named(flag: str | None) -> Store:
    """Return the store that `--store` names. Its path is settled, and nothing is opened."""
    with checking_arguments():
        store = Runner(None, store=DEFAULT_STORE if flag is None else flag).store
    assert isinstance(store, Store)
    return store


def with_store(flag: str | None, stops: StopRequests, work: Callable[[Runner], Awaitable[T]]) -> T:
    """Do `work` with a runner that has no agent, and will not create the store that is named."""

    async def entered() -> T:
        async with existing(Runner(None, store=store_named(flag))) as runner:
            with checking_arguments():
                return await work(runner)

    return stops.run(entered)


def without_password(flag: str) -> str:
    """Return a value of `--store` as a hint may show it."""
    store = store_named(flag)
    return store.url if isinstance(store, PostgresStore) else flag


def existing(runner: Runner) -> Runner:
    """Return `runner`, unless entering it would create its store."""
    if isinstance(store := runner.store, PostgresStore):
        store._create = False  # The store may be the app's own, whose password is not shown.
    elif isinstance(store, SQLiteStore):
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
