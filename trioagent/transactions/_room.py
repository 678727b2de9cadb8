"""The limit on the shared keys in the store, as callers add to them.

Each single change has been checked against the limits before it gets here. Many small ones could
still pile up, so a change is also checked together with the keys that are already stored.
"""

from ..records._errors import RunConflict
from ..records._rows import SessionKey
from ..records._state import Change, is_shared, shared_overflow
from ..stores._store import Transaction


def check_room(tx: Transaction, key: SessionKey, change: Change) -> None:
    """Raise `RunConflict` if `change` would make the shared keys grow beyond a limit."""
    if any(map(is_shared, change.delta)) and (
        problem := shared_overflow(tx.shared(key.app, key.user), change)
    ):
        raise RunConflict(problem)
