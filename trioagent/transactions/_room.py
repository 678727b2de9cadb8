"""The check that callers do not pile up shared keys, request by request."""

from ..records._errors import RunConflict
from ..records._rows import SessionKey
from ..records._state import Change, is_shared, shared_overflow
from ..stores._store import Transaction


def check_room(tx: Transaction, key: SessionKey, change: Change) -> None:
    """Raise `RunConflict` if `change` would take the shared keys further over a limit."""
    if any(map(is_shared, change.delta)) and (
        problem := shared_overflow(tx.shared(key.app, key.user), change)
    ):
        raise RunConflict(problem)
