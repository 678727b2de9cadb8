"""Getting onto Trio's thread.

Stops and tool updates may come from any thread, but only Trio's own may cancel or wake a task.
"""

import contextlib
from collections.abc import Callable

import trio


def call_on_trio(token: trio.lowlevel.TrioToken, function: Callable[[], None]) -> None:
    """Call `function` now if this is the token's thread, and otherwise there, soon."""
    if trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is token:
        function()
        return
    # The call is idempotent, so that a thread which outruns Trio queues it only once.
    with contextlib.suppress(trio.RunFinishedError):
        token.run_sync_soon(function, idempotent=True)
