"""A timer that lives in its run's scope, so that a stop of the run ends it."""

from collections.abc import Awaitable, Callable

import trio

from ._host import Host


def start_timer(
    host: Host, seconds: float, action: Callable[[], Awaitable[None]], name: str
) -> trio.CancelScope:
    """Have `action` taken in `seconds`, unless the run stops or the scope is cancelled first."""

    @trio.lowlevel.enable_ki_protection
    async def wait() -> None:
        with timer:
            await trio.sleep(seconds)
            if not (host.stopping or timer.cancel_called):
                await action()

    timer = trio.CancelScope()
    host.spawn(wait, name)
    return timer
