"""Lets a request in only with a token, for one of our own host names, and from no other site's page."""

import hmac
import ipaddress
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agent_reach.server.grant import Grant


class Gate:
    """`grants` are by token. It leaves the caller's in `request.state.grant`."""

    def __init__(self, app: ASGIApp, grants: Mapping[str, Grant], hosts: Collection[str]) -> None:
        self._app = app
        self._grants = grants
        self._hosts = {"localhost", *(host.lower() for host in hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        if scope["path"] == "/health":
            return None
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        if not self._is_ours(host):
            return _refused(421, "This server does not answer to that name. Start it with --allow-host NAME.")
        if "origin" in headers and headers["origin"].lower().partition("://")[2] != host:
            return _refused(403, "Requests from the pages of another site are refused.")
        if (grant := self._grant_for(headers.get("authorization", ""))) is None:
            return _refused(401, "Send the header Authorization: Bearer TOKEN.", {"WWW-Authenticate": "Bearer"})
        scope.setdefault("state", {})["grant"] = grant
        return None

    def _is_ours(self, host: str) -> bool:
        """Another site can point a name of its own at us, but cannot pose as an address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def _grant_for(self, authorization: str) -> Grant | None:
        scheme, _, given = authorization.partition(" ")
        offered = given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        return next(
            (grant for token, grant in self._grants.items() if hmac.compare_digest(token.encode(), offered)), None
        )


def _refused(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    return JSONResponse({"detail": detail}, status, headers)
