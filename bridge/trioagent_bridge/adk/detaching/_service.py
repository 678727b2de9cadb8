"""This module wraps a session service so that ADK's own runners follow the reason of a stop.

ADK seals an invocation at any cancel. The wrapper drops those seals under a Detach, so that the
invocation can be resumed, and under an Abort it adds any that ADK missed.
"""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Coroutine
from typing import Any, Self, TypeVar, cast

from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import ListSessionsResponse
from google.genai import types

from trioagent import Abort, current_stop_reason

from ...into_asyncio._crossing import Crossing, current_crossing
from .._releases import append_events, flush_session
from ._seals import (
    ABORTED_CODE,
    SessionAddress,
    events_of,
    invocation_of,
    seal_invocation,
    seals_for,
)

logger = logging.getLogger("trioagent")

T = TypeVar("T")

_SHIELD_SECONDS = 10.0


def detachable(session_service: BaseSessionService) -> "DetachableSessionService":
    """Wrap an ADK session service, for ADK runners that are started in bridged code.

    A Detach leaves their invocations open, to be resumed, and an Abort seals them. A cancel waits
    up to 10 s for a read or write that has begun. Outside bridged code nothing changes.

    The wrapper has the methods of the service, and also the async method `seal`. That takes the
    keywords `app_name`, `user_id`, `session_id` and `invocation_id`, which by default is the
    session's latest. It seals that invocation, which must not be running, and returns its sealed
    calls. An abort handler needs it for a run that was detached first.
    """
    if isinstance(session_service, DetachableSessionService):
        return session_service
    if not isinstance(session_service, BaseSessionService):
        raise TypeError(
            "detachable takes an ADK session service, such as InMemorySessionService(), "
            f"not a {type(session_service).__name__} object"
        )
    return DetachableSessionService(session_service)


class DetachableSessionService(BaseSessionService):
    """The session service that `detachable` returns. It adds `seal` to the one that it wraps."""

    def __init__(self, service: BaseSessionService) -> None:
        self._service = service
        self._uses = weakref.WeakKeyDictionary[Crossing, _ServiceUse]()

    async def seal(
        self, *, app_name: str, user_id: str, session_id: str, invocation_id: str | None = None
    ) -> list[types.FunctionCall]:
        """Seal an invocation that is not running, by default the session's latest.

        It is for the abort handler of a run that was detached first. It returns all the sealed
        calls of the invocation, whoever sealed them, so after a cancel it can be called again.
        """
        address = SessionAddress(app_name, user_id, session_id)
        return await self._shielded(seal_invocation(self._service, address, invocation_id))

    async def append_event(self, session: Session, event: Event) -> Event:
        use = self._current_use()
        if use is None or use.admits(session, event):
            event = await self._shielded(self._service.append_event(session=session, event=event))
            if use is not None:
                use.stored(session, event)
        return event

    async def append_events(self, session: Session, events: list[Event]) -> list[Event]:
        use = self._current_use()
        admitted = [use is None or use.admits(session, event) for event in events]
        batch = [event for event, kept in zip(events, admitted, strict=True) if kept]
        stored = iter(await self._shielded(append_events(self._service, session, batch)))
        return [next(stored) if kept else e for e, kept in zip(events, admitted, strict=True)]

    async def create_session(self, **arguments: Any) -> Session:
        return await self._shielded(self._service.create_session(**arguments))

    async def get_session(self, **arguments: Any) -> Session | None:
        return await self._shielded(self._service.get_session(**arguments))

    async def list_sessions(self, **arguments: Any) -> ListSessionsResponse:
        return await self._shielded(self._service.list_sessions(**arguments))

    async def delete_session(self, **arguments: Any) -> None:
        await self._shielded(self._service.delete_session(**arguments))

    async def get_user_state(self, **arguments: Any) -> dict[str, Any]:
        return await self._shielded(self._service.get_user_state(**arguments))

    async def flush(self) -> None:
        await self._shielded(self._service.flush())

    async def flush_session(self, **arguments: Any) -> None:
        await self._shielded(flush_session(self._service, **arguments))

    async def __aenter__(self) -> Self:
        await cast(Any, self._service).__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> Any:
        return await cast(Any, self._service).__aexit__(*exception)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._service, name)

    def _current_use(self) -> "_ServiceUse | None":
        if (crossing := current_crossing.get()) is None:
            return None
        if crossing not in self._uses and not crossing.finished:
            use = self._uses[crossing] = _ServiceUse(self._service)
            crossing.at_end(use.end)
        return self._uses.get(crossing)

    async def _shielded(self, work: Coroutine[Any, Any, T]) -> T:
        use = self._current_use()
        return await (work if use is None else use.shielded(work))


class _ServiceUse:
    """One bridged call's use of a service. It ends by sealing what an Abort has left open.

    ADK seals nothing when the cancel finds its runner parked at a `yield`, and does not come back
    to a runner that had unwound before a Detach became an Abort.
    """

    def __init__(self, service: BaseSessionService) -> None:
        self._service = service
        self._open: set[tuple[SessionAddress, str]] = set()
        self._sealing = False
        self._busy: set[asyncio.Task[Any]] = set()

    def admits(self, session: Session, event: Event) -> bool:
        """Return whether to store the event. ADK's seals are dropped under a Detach."""
        if self._sealing:  # A runner that was not closed may still be unwinding.
            return invocation_of(session, event) not in self._open
        self._open.add(invocation_of(session, event))
        return event.error_code != ABORTED_CODE or isinstance(current_stop_reason(), Abort | None)

    def stored(self, session: Session, event: Event) -> None:
        may_be_last = event.is_final_response() or event.error_code == ABORTED_CODE
        if self._sealing or not may_be_last:
            return
        if not seals_for(events_of(session, event.invocation_id)):
            self._open.discard(invocation_of(session, event))

    async def shielded(self, work: Coroutine[Any, Any, T]) -> T:
        # The work is shielded because a write that is cut off may be stored without ADK knowing,
        # and ADK's seal is then refused as stale. A read that is cut off can leave its connection
        # open.
        loop, task = asyncio.get_running_loop(), asyncio.create_task(work)
        self._busy.add(task)
        task.add_done_callback(self._busy.discard)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            task.add_done_callback(_log_failure)
            deadline = loop.time() + _SHIELD_SECONDS
            while not task.done() and (left := deadline - loop.time()) > 0:
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([task], timeout=left)
            if task.cancel():
                logger.warning("an ADK session service overran its %g s", _SHIELD_SECONDS)
            raise
        return task.result()

    async def end(self) -> None:
        if self._busy and current_stop_reason() is not None:
            await asyncio.wait(self._busy, timeout=_SHIELD_SECONDS)
        self._sealing = isinstance(current_stop_reason(), Abort)
        for address, invocation_id in self._open if self._sealing else ():
            try:
                await seal_invocation(self._service, address, invocation_id)
            except Exception:
                logger.exception("the ADK session %s could not be sealed", address.session_id)


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()) is not None:
        logger.warning("an ADK session service failed during a stop", exc_info=error)
