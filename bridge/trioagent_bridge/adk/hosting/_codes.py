"""This module sees to it that the one-time code of a sign-in is exchanged only once.

Code that runs again after a stop is given the same answer again, and a provider that gets a code
twice refuses it, and may revoke the tokens. ADK exchanges a code deep inside a tool, where only the
tool knows its client secret, and offers no hook there. So its exchanger is wrapped: the tokens go
into an encrypted note at once, and a later exchange of that code is given those. Outside a guest
the wrappers change nothing.
"""

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from typing import Any

import attrs
from google.adk.auth.auth_credential import AuthCredential

from trioagent._sealing import seal
from trioagent.engine._guest import Guest, Lane, Report

from .._running import finish_despite_stop
from ..context._invocation import loop_of_adk
from ..context._notes import opened
from ._recorder import check_not_stopping, current_unit

_TOKEN_FIELDS = {"access_token", "refresh_token", "id_token", "expires_at", "expires_in"}

_of_the_call = contextvars.ContextVar["_Exchanges | None"]("trioagent.exchanges", default=None)
# The writes that sync code has asked for, until they have ended.
_writes: dict[Future[None], Guest] = {}


@functools.cache
def wrap_exchanger() -> None:
    """Call this before ADK is given a code. It is not done sooner because it loads authlib."""
    from google.adk.auth.exchanger.oauth2_credential_exchanger import OAuth2CredentialExchanger

    exchanger: Any = OAuth2CredentialExchanger
    exchanger.exchange = _once(exchanger.exchange)
    exchanger._exchange_sync = _once_in_sync_code(exchanger._exchange_sync)


@contextlib.asynccontextmanager
async def exchanging_once(guest: Guest, author: str) -> AsyncIterator[None]:
    """Have each code exchanged only once in a converted call. A pass needs no such block."""
    wrap_exchanger()
    token = _of_the_call.set(exchanges := _Exchanges(guest, author))
    try:
        yield
    finally:
        _of_the_call.reset(token)
        await finish_despite_stop(exchanges.written())


@attrs.frozen
class _Exchanges:
    """The codes that one guest has exchanged."""

    _guest: Guest
    _author: str

    def recall(self, credential: AuthCredential) -> bool:
        """Give a credential the tokens that its code has had, and return whether it has had any."""
        for data in map(opened, self._guest.notes):
            if "exchanged" in data and data["exchanged"] == _code_of(credential):
                for field, value in data.get("tokens", {}).items():
                    setattr(credential.oauth2, field, value)
                return True
        return False

    async def store(self, code: list[str | None], credential: AuthCredential) -> None:
        assert credential.oauth2 is not None
        tokens = credential.oauth2.model_dump(mode="json", include=_TOKEN_FIELDS)
        data = {"sealed": seal({"exchanged": code, "tokens": tokens})}
        await self._guest.store(Lane("", self._author), Report(data))

    def store_soon(self, code: list[str | None], credential: AuthCredential) -> None:
        """Begin to store from sync code. That code may be blocking the loop, so it cannot wait."""
        if (loop := loop_of_adk.get()) is not None:
            write = asyncio.run_coroutine_threadsafe(self.store(code, credential), loop)
            _writes[write] = self._guest
            write.add_done_callback(_writes.pop)

    async def written(self) -> None:
        """Wait for what `store_soon` was given. A cancel does not reach those writes."""
        for write, guest in _writes.copy().items():
            if guest is self._guest:
                await asyncio.shield(asyncio.wrap_future(write))


def _code_of(credential: AuthCredential) -> list[str | None]:
    """Return the fields that identify a credential's unexchanged code, or else an empty list."""
    oauth2 = credential.oauth2
    if oauth2 is None or oauth2.access_token or not (oauth2.auth_code or oauth2.auth_response_uri):
        return []
    return [oauth2.client_id, oauth2.auth_code, oauth2.auth_response_uri]


def _exchanges_here() -> _Exchanges | None:
    found = current_unit.get()
    return _of_the_call.get() or (_Exchanges(found[0].guest, found[1].author) if found else None)


def _once(exchange: Callable[..., Awaitable[Any]]) -> Any:
    @functools.wraps(exchange)
    async def once(self: object, auth_credential: AuthCredential, auth_scheme: Any = None) -> Any:
        exchanges, code = _exchanges_here(), _code_of(auth_credential)
        if exchanges is None or not code:
            if exchanges is not None:  # ADK 2.14 comes here just after an exchange in sync code.
                await exchanges.written()
            return await exchange(self, auth_credential, auth_scheme)
        if exchanges.recall(auth_credential):
            return _recalled(auth_credential)

        async def exchange_and_store() -> Any:
            result = await exchange(self, auth_credential, auth_scheme)
            if result.was_exchanged:
                await exchanges.store(code, result.credential)
            return result

        result = await finish_despite_stop(exchange_and_store())
        await check_not_stopping()  # The tool must not go on after a stop that was put off.
        return result

    return once


def _once_in_sync_code(exchange: Callable[..., Any]) -> Any:
    @functools.wraps(exchange)
    def once(self: object, auth_credential: AuthCredential, auth_scheme: Any = None) -> Any:
        exchanges, code = _exchanges_here(), _code_of(auth_credential)
        if exchanges and code and exchanges.recall(auth_credential):
            return _recalled(auth_credential)
        # This calls the async method in a thread that has none of our context.
        result = exchange(self, auth_credential, auth_scheme)
        if exchanges and code and result.was_exchanged:
            exchanges.store_soon(code, result.credential.model_copy(deep=True))
        return result

    return once


def _recalled(credential: AuthCredential) -> Any:
    from google.adk.auth.exchanger.base_credential_exchanger import ExchangeResult

    return ExchangeResult(credential, True)
