"""Decides which HTTP requests get in: by their host, the site that sent them, and their caller."""

import asyncio
import ipaddress
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import lru_cache
from urllib.parse import quote, unquote, urlsplit

from fastapi import FastAPI
from fastapi.exception_handlers import http_exception_handler
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agent_reach.server.auth import (
    CONNECT,
    CONSOLE,
    LOGIN,
    LOGOUT,
    STATIC,
    Authenticator,
    Principal,
    TokenStore,
    has_bearer_token,
)
from agent_reach.server.console.refusals import errors_as_pages
from agent_reach.server.console.sessions import ConsoleSessions
from agent_reach.server.discovery import METADATA_PATHS, challenge
from agent_reach.server.oidc import OidcVerifier, TokenRefused

_READS = ("GET", "HEAD")
_HOME = ("/", CONSOLE, f"{CONSOLE}/")


class AuthMiddleware:
    """Checks a request's host, origin and caller, and puts the caller in `request.state.principal`.

    `app` serves what gets in, and `api` is the application within it, whose console shows each refusal of a page.
    `hosts` are the names that the server may be reached by. If it is None, an outer application checks the host, and
    its CORS policy says which other sites may use the API.
    """

    def __init__(
        self, app: ASGIApp, api: FastAPI, callers: TokenStore | Authenticator, hosts: Collection[str] | None
    ) -> None:
        self._app = app
        self._api = api
        self._callers = callers
        self._hosts = None if hosts is None else frozenset(["localhost", *(host.lower() for host in hosts)])
        self._oidc: OidcVerifier | None = api.state.oidc
        self._sessions: ConsoleSessions | None = api.state.console.sessions
        self._console_url: str | None = api.state.agent.reach.config.console_url
        public = urlsplit(self._console_url or "")
        self._public_origin = f"{public.scheme}://{public.netloc}".lower()
        self._public_root = unquote(public.path).rstrip("/").removesuffix(CONSOLE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass the request on, or answer it with a refusal."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, (path, inner) = Request(scope), self._locate(scope)
        async with self._showing_errors(path, inner, receive, send) as send:
            try:
                principal = await self._identify(request, path)
                inner["state"].update(scope.get("state", {}), principal=principal)
                app = self._app_for(principal, path, inner["root_path"])
            except HTTPException as refusal:
                app = await http_exception_handler(request, refusal)
            await app(inner, receive, send)
        return None

    async def refuse(self, error: Response, scope: Scope, receive: Receive, send: Send) -> None:
        """Send an error on behalf of an outer middleware. A request to the console gets it as a page."""
        path, inner = self._locate(scope)
        async with self._showing_errors(path, inner, receive, send) as send:
            await error(inner, receive, send)

    def _locate(self, scope: Scope) -> tuple[str, Scope]:
        """Return the path within this application, and the scope to pass on.

        Without a root path, the console's is that of `console_url`, whether or not a proxy has stripped it.
        """
        root, path = scope.get("root_path", "").rstrip("/"), _path_below_root(scope)
        if not root and f"{path}/".startswith(f"{self._public_root}{CONSOLE}/"):
            path = path.removeprefix(self._public_root)
        if not root and _is_page(path):
            root = self._public_root
        state = {"principal": None}  # of our own, since an outer application shares its state
        return path, {**scope, "root_path": root, "path": root + path, "state": state}

    def _showing_errors(
        self, path: str, scope: Scope, receive: Receive, send: Send
    ) -> AbstractAsyncContextManager[Send]:
        return errors_as_pages(self._api, scope, receive, send) if _is_page(path) else nullcontext(send)

    def _app_for(self, principal: Principal | None, path: str, root: str) -> ASGIApp:
        if principal is None or not _is_page(path) or path.startswith(CONNECT) or principal.may_open(path):
            return self._app
        if principal.may_use_console and path in _HOME:
            return RedirectResponse(f"{quote(root)}{CONSOLE}/approvals", 303)
        raise HTTPException(403)

    def _check_site(self, request: Request, path: str) -> None:
        if self._hosts is not None and not _is_allowed_host(self._hosts, request.headers.get("host", "").lower()):
            raise HTTPException(421, "This server does not answer to that name. Start it with --allow-host NAME.")
        is_left_to_cors = self._hosts is None and not _is_page(path) and _is_subject_to_cors(request)
        if _is_from_another_site(request, self._public_origin) and not is_left_to_cors:
            raise HTTPException(403, "Requests from the pages of another site are refused.")

    async def _identify(self, request: Request, path: str) -> Principal | None:
        """Return the caller, who is None on a public page. Raises `HTTPException`."""
        if path == "/health" or path.startswith(STATIC):
            return None
        self._check_site(request, path)
        if self._oidc and path in METADATA_PATHS:
            return None
        if isinstance(self._callers, TokenStore):
            return await self._identify_by_token(self._callers, request, path)
        principal = await self._callers.principal_of(request)
        if principal is None:
            raise HTTPException(401, "The request is not authenticated.", {"WWW-Authenticate": "Bearer"})
        if _is_page(path) and request.cookies and not (has_bearer_token(request) or _may_use_cookie(request)):
            raise HTTPException(403, "A form that is sent with cookies needs the header Origin.")
        return principal

    async def _identify_by_token(self, tokens: TokenStore, request: Request, path: str) -> Principal | None:
        if path in (LOGIN, LOGOUT) or path.startswith((f"{LOGIN}/", CONNECT)):  # those pages ask who it is themselves
            return None
        if principal := tokens.principal_of(request):
            return principal
        if not _is_page(path):
            if self._oidc:
                return await self._verify(self._oidc, request)
        elif self._sessions and _may_use_cookie(request) and not has_bearer_token(request):
            principal = await asyncio.to_thread(self._sessions.principal_of, request, path)
        if principal is None:
            raise HTTPException(401, "Send the header Authorization: Bearer TOKEN.", {"WWW-Authenticate": "Bearer"})
        return principal

    async def _verify(self, oidc: OidcVerifier, request: Request) -> Principal:
        detail = "Send the header Authorization: Bearer TOKEN."
        if was_sent := has_bearer_token(request):
            try:
                return await oidc.principal_for(request.headers["authorization"].partition(" ")[2].strip())
            except TokenRefused as refusal:
                detail = f"The token is refused: {refusal}."
        raise HTTPException(401, detail, challenge(request, self._console_url, was_refused=was_sent))


def _path_below_root(scope: Scope) -> str:
    """The request's path within this application.

    The path normally starts with the whole root path. Under `FastAPI(root_path=...)`, it lacks the part that the proxy
    has stripped.
    """
    path: str = scope["path"]
    root = scope.get("root_path", "")
    for prefix in (root, root.removeprefix(scope.get("app_root_path", root))):
        if f"{path}/".startswith(f"{prefix}/"):
            return path.removeprefix(prefix) or "/"
    return path


def _is_page(path: str) -> bool:
    return path in ("/", CONSOLE) or path.startswith(f"{CONSOLE}/")


def _may_use_cookie(request: Request) -> bool:
    return request.method in _READS or "origin" in request.headers


def _is_from_another_site(request: Request, public_origin: str) -> bool:
    """The browser's own verdict comes first, since a proxy may have changed the header Host."""
    headers = request.headers
    if "origin" not in headers or headers.get("sec-fetch-site") == "same-origin":
        return False
    origin = headers["origin"].lower()
    return origin != public_origin and origin.partition("://")[2] != headers.get("host", "").lower()


def _is_subject_to_cors(request: Request) -> bool:
    """False for a POST that any site can make a browser send, with its cookies and without a preflight."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    return request.method != "POST" or media_type == "application/json" or has_bearer_token(request)


@lru_cache(maxsize=16)
def _is_allowed_host(allowed: frozenset[str], host: str) -> bool:
    """Any IP address is allowed, since DNS rebinding needs a name that another site controls."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in allowed or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
