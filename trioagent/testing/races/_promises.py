"""Names the promises, and the violation that reports a broken one."""

import attrs

# The statuses of a run that will never go on, and of one that an Abort has reached.
OVER = ("completed", "aborted", "rolled_back")
SEALED = ("stopping", "aborted", "rolled_back")

_PROMISES = (
    "No dangling call",
    "Finished work is kept",
    "Nothing starts",
    "Abort is final",
    "Detach is invisible",
    "One reason for the whole tree",
    "Cleanup runs once",
    "One writer",
    "Stored before seen",
    "Receipts are true",
    "No effect is repeated",
    "No effect is orphaned",
    "A wait ends once",
)


@attrs.frozen(kw_only=True)
class Violation:
    """A broken promise, by its number from 1 to 13."""

    promise: int
    run_id: str
    text: str

    def __str__(self) -> str:
        return f"promise {self.promise} ({_PROMISES[self.promise - 1]}) is broken: {self.text}"
