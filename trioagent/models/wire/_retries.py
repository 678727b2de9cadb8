"""This module makes a request to a model again, for as long as that may help.

A request is never made again once any of its reply has been shown, because readers would see the
text twice. No error or log line holds a secret.
"""

import logging
import random
from collections.abc import Awaitable, Callable

import trio

from ...records._request import ModelReply
from ._failures import Failure
from ._server import Server

logger = logging.getLogger("trioagent")

FIRST_BACKOFF = 0.5
MAX_BACKOFF = 8.0
MAX_RETRY_AFTER = 60.0


def check_timeout_and_retries(idle_timeout: object, max_retries: object) -> None:
    """Check the two options that every model takes."""
    if not (isinstance(idle_timeout, int | float) and idle_timeout > 0):
        raise ValueError(f"idle_timeout must be over 0 seconds, or math.inf: {idle_timeout!r}")
    if not (isinstance(max_retries, int) and max_retries >= 0):
        raise ValueError(f"max_retries must be a whole number, 0 or more: {max_retries!r}")


async def with_retries(
    attempt: Callable[[], Awaitable[ModelReply]],
    *,
    server: Callable[[], Server],
    shown: Callable[[], bool],
    max_retries: int,
    adapt: Callable[[Failure], bool] = lambda failure: False,
) -> ModelReply:
    """Call `attempt` until it returns, or raise its last `Failure` as a `ModelError`.

    After a failure, `server` gives the server with the secrets that the attempt has used, and
    `shown` says whether it has emitted anything. `adapt` may change the request so that the server
    takes it. If it returns true, the next attempt is made at once and is not counted.
    """
    retries = 0
    while True:
        try:
            return await attempt()
        except Failure as caught:
            failure = caught

        if not shown() and adapt(failure):
            continue
        if (
            shown()
            or retries >= min(failure.retries, max_retries)
            or failure.retry_after > MAX_RETRY_AFTER
        ):
            # This is raised outside `except`, because a context could hold a secret.
            raise failure.kind(failure.describe(server()))
        backoff = min(FIRST_BACKOFF * 2 ** min(retries, 10), MAX_BACKOFF)
        delay = failure.retry_after + backoff * random.uniform(0.5, 1)
        logger.info("retrying in %.1f s: %s", delay, failure.describe(server()))
        await trio.sleep(delay)
        retries += 1
