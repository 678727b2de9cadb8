"""This module decides who may send requests.

It checks `Host`, `Origin` and the token, and calls the hook that names the user.
"""

import hmac
import http.client
import inspect
import ipaddress
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeAlias
from urllib.parse import urlsplit

import attrs
from starlette.exceptions import HTTPException
from starlette.requests import Request

from ._errors import HTTPError

UserHook: TypeAlias = Callable[[Request], Awaitable[str | None] | str | None]


def _names(names: Iterable[str]) -> frozenset[str]:
    if isinstance(names, str):
        raise TypeError(f"hosts and origins are lists: write [{names!r}]")
    return frozenset(name.lower().rstrip("/") for name in names)


def _hosts(names: Iterable[str]) -> frozenset[str]:
    return frozenset(_host_of(name) or name for name in _names(names))


@attrs.frozen(kw_only=True)
class Guard:
    """The access options of `create_app`, and the checks that apply them to a request."""

    token: str | None = attrs.field(repr=False)
    user: UserHook | None
    hosts: frozenset[str] = attrs.field(converter=_hosts)
    origins: frozenset[str] = attrs.field(converter=_names)

    def __attrs_post_init__(self) -> None:
        if self.token is not None and not (self.token and all("!" <= c <= "~" for c in self.token)):
            raise ValueError("the token must be printable ASCII, with no spaces, and not empty")

    def check_source(self, request: Request) -> None:
        """Refuse what a page of another site has made a browser send."""
        authority = request.headers.get("host", "").lower()
        host = _host_of(authority)
        # No other site can have the very address that the connection came to.
        own_address = (request.scope.get("server") or [None])[0]
        if not (is_loopback(host) or host == own_address or self.hosts & {host, "*"}):
            raise HTTPError(
                403,
                "ForeignHost",
                f"this server does not answer to the host {authority!r}: "
                "allow it with --allow-host, or with hosts= in create_app",
            )
        own = f"http://{authority}", f"https://{authority}"
        for origin in request.headers.getlist("origin"):
            if origin.lower() not in (*own, *self.origins):
                raise HTTPError(
                    403,
                    "ForeignOrigin",
                    f"pages of {origin!r} may not use this server: "
                    "allow them with --allow-origin, or with origins= in create_app",
                )

    async def identify(self, request: Request) -> str | None:
        """Return the one user that the caller may act as, or None for any."""
        if self.token is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode(), self.token.encode())
            if not matches or scheme.lower() != "bearer":
                raise HTTPError(
                    401, "Unauthorized", "send the server's token, as Authorization: Bearer TOKEN"
                )
        if self.user is None:
            return None
        try:
            user = self.user(request)
            if inspect.isawaitable(user):
                user = await user
        except HTTPException as refusal:  # This is how code that was written for FastAPI refuses.
            status = refusal.status_code
            kind = http.client.responses.get(status, "Refused").replace(" ", "")
            raise HTTPError(status, kind, str(refusal.detail), refusal.headers) from None
        if not user:
            raise HTTPError(401, "Unauthorized", "the request is from no known user: sign in")
        if not isinstance(user, str):
            raise TypeError(f"the user hook must return a string, not {type(user).__name__}")
        return user


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _host_of(authority: str) -> str:
    try:
        return "" if set(authority) & set("@/?#") else urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""
