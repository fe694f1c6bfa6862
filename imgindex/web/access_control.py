"""Access control: the token, the allowed hosts and the same-origin check."""

import ipaddress
import re
import secrets
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from imgindex import UsageError
from imgindex.web.peer import is_owner_client

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'self'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

_HOST_HEADER = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def _parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return `host` as an IP address (IPv4 if it is IPv4-mapped), or None if it is not one."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    address = _parse_address(host)
    return address.is_loopback if address else host == "localhost"


@dataclass(frozen=True)
class AccessPolicy:
    """Which requests are accepted. `token`, `hosts`, `public` and `write` are as in `create_app`."""

    token: str | None
    hosts: frozenset[str]  # lower-case names
    public: bool
    exempts_owner: bool  # whether the clients that `is_owner_client` accepts may read without the token
    write: bool = False

    def __post_init__(self) -> None:
        """Raise `UsageError` if `token` or `hosts` is invalid. The message never includes the token."""
        if self.token is not None and not re.fullmatch("[!-~]+", self.token):
            raise UsageError("token must be non-empty printable ASCII without spaces")
        if self.write and self.token is None:
            raise UsageError("write=True requires a token, even with public=True: pass token=")
        if self.hosts and self.is_local_only:
            raise UsageError(
                f"hosts={sorted(self.hosts)} requires a token, or public=True behind your own authentication"
            )
        for host in self.hosts:
            if not (re.fullmatch(r"[\w.-]+", host) or _parse_address(host)):
                raise UsageError(f"hosts must be bare names such as photos.example.org, got {host!r}")

    @property
    def is_local_only(self) -> bool:
        """Whether only loopback clients are accepted: there is no token, and `public` is false."""
        return self.token is None and not self.public

    def get_rejection_reason(self, scope: Scope) -> str | None:
        """Return why the request in `scope` is rejected regardless of its token, or None."""
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        if not self._is_host_allowed(host):
            return "the Host header names another server: allow that name with --allow-host, or hosts="
        if self.is_local_only and scope.get("client") and not is_loopback(scope["client"][0]):
            return "other machines need a token, and this server has none: restart it with one"
        if headers.get("sec-fetch-dest") == "document" and scope["method"] == "GET":
            return None  # a top-level navigation, whose response the linking page cannot read
        fetch_site = headers.get("sec-fetch-site")
        origin = headers.get("origin", f"//{host}").lower().partition("//")[2]
        if fetch_site in ("cross-site", "same-site") or (fetch_site is None and origin != host):
            return "requests from other sites are refused"
        return None

    async def authorize_request(self, request: Request, bearer: _Bearer) -> None:
        """Raise `HTTPException` unless `bearer` is the token, or `request` needs none."""
        if self.token is None and self.public:
            return
        if self.token is not None and bearer:
            if self.has_token(bearer):
                return
        elif self.exempts_owner and await run_in_threadpool(is_owner_client, request.scope):
            return
        if self.token is None:
            raise HTTPException(403, "this client needs a token, and none is set: pass token= to create_app")
        raise HTTPException(401, "the token is missing or wrong", {"WWW-Authenticate": "Bearer"})

    def has_token(self, bearer: HTTPAuthorizationCredentials | None) -> bool:
        """Return whether there is a token, and `bearer` holds it."""
        if self.token is None or bearer is None:
            return False
        return secrets.compare_digest(bearer.credentials.encode(), self.token.encode())

    def _is_host_allowed(self, host_header: str) -> bool:
        """Return whether `host_header` is loopback, in `hosts`, or an IP address (unless `is_local_only`).

        This prevents DNS rebinding, which requires a host name and is impossible with an IP address.
        """
        host_match = _HOST_HEADER.fullmatch(host_header)
        name = (host_match["v6"] or host_match["name"]) if host_match else ""
        return (
            is_loopback(name)
            or name in self.hosts
            or (not self.is_local_only and _parse_address(name) is not None)
        )


async def require_write_access(request: Request, bearer: _Bearer) -> None:
    """Raise `HTTPException` unless `request`'s application accepts writes, and `bearer` is its token.

    It is a dependency of every route that changes the index or a file. No client is exempt.
    """
    access: AccessPolicy = request.app.state.access
    if not access.write:
        raise HTTPException(403, "this server is read-only: start it with --write, or write=True")
    if not access.has_token(bearer):
        raise HTTPException(401, "a write always needs the token", {"WWW-Authenticate": "Bearer"})


class AccessControlMiddleware:
    """Middleware that applies `AccessPolicy.get_rejection_reason`, and adds the security headers."""

    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Respond 403 to a rejected `scope`; otherwise call the application with `receive` and `send`."""

        async def send_with_headers(message: Message) -> None:
            """Send the ASGI `message`, adding the security and cache headers to a response start."""
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(SECURITY_HEADERS)
                headers.setdefault("Cache-Control", "private, no-cache")
            await send(message)

        reason = self._access.get_rejection_reason(scope) if scope["type"] == "http" else None
        app = JSONResponse({"detail": reason}, 403) if reason else self._app
        await app(scope, receive, send_with_headers)
