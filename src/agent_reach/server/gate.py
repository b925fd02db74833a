"""Lets a request in only with a token, for one of our own host names, and from no other site's page."""

import hmac
import ipaddress
from collections.abc import Collection, Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agent_reach.server.grant import Grant

CONSOLE, LOGIN, STATIC = "/console", "/console/login", "/console/static/"


class Keys:
    """Tokens, and the cookie that stands for the owner's in a browser."""

    def __init__(self, grants: Mapping[str, Grant]) -> None:
        self._grants = grants
        token, self.owner = next((token, grant) for token, grant in grants.items() if grant.is_owner)
        # A browser sends a cookie to every port of a host, so it is not the token, and opens the console alone.
        self.cookie_name = "reach_" + hmac.digest(token.encode(), b"name", "sha256").hex()[:8]
        self.cookie = hmac.digest(token.encode(), b"console", "sha256").hex()

    def grant_for(self, offered: str) -> Grant | None:
        return next((grant for token, grant in self._grants.items() if _same(token, offered.strip())), None)

    def grant_of(self, request: Request, *, by_cookie: bool) -> Grant | None:
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self.grant_for(offered)
        return self.owner if by_cookie and _same(self.cookie, request.cookies.get(self.cookie_name, "")) else None


class Gate:
    """It leaves the caller's grant in `request.state.grant`. The console is the owner's alone."""

    def __init__(self, app: ASGIApp, keys: Keys, hosts: Collection[str]) -> None:
        self._app = app
        self._keys = keys
        self._hosts = frozenset(["localhost", *(host.lower() for host in hosts)])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, request: Request) -> Response | None:
        path, headers = request.scope["path"], request.headers
        if path == "/health":
            return None
        if not _is_among(self._hosts, host := headers.get("host", "").lower()):
            return refused(421, "This server does not answer to that name. Start it with --allow-host NAME.")
        if "origin" in headers and headers["origin"].lower().partition("://")[2] != host:
            return refused(403, "Requests from the pages of another site are refused.")
        if path == LOGIN or path.startswith(STATIC):
            return None
        is_page, reads = path in ("/", CONSOLE) or path.startswith(f"{CONSOLE}/"), request.method in ("GET", "HEAD")
        grant = request.state.grant = self._keys.grant_of(request, by_cookie=is_page and (reads or "origin" in headers))
        if grant is None and is_page and reads:
            request.scope.update(path=LOGIN, raw_path=LOGIN.encode())
        elif grant is None:
            return refused(401, "Send the header Authorization: Bearer TOKEN.", {"WWW-Authenticate": "Bearer"})
        elif is_page and not grant.is_owner:
            return refused(403, "The console takes the server's own token.")
        return None


@lru_cache(maxsize=16)
def _is_among(ours: frozenset[str], host: str) -> bool:
    """Another site can point a name of its own at us, but cannot pose as an address."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in ours or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def refused(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    return JSONResponse({"detail": detail}, status, headers)


def _same(secret: str, offered: str) -> bool:
    return hmac.compare_digest(secret.encode(), offered.encode(errors="replace"))
