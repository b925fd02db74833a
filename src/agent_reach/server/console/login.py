"""Signing in and out, and the way back to the page that the person wanted."""

import asyncio
import re
from contextlib import suppress
from functools import partial
from typing import Annotated
from urllib.parse import parse_qsl, urlsplit

from fastapi import Form
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse, Response

from agent_reach.errors import StateError
from agent_reach.server.auth import CONSOLE, LOGIN, LOGOUT, Principal
from agent_reach.server.console.page import CurrentPage, PageContext, page_router, without_one_time_parameters
from agent_reach.server.console.sessions import ConsoleSessions, cookie_name
from agent_reach.server.oidc import TokenRefused

router = page_router()

_PAGE = re.compile(r"(?!login|logout|connect|static)[a-z]+(/[a-z]+)*")


@router.api_route(LOGIN, methods=["GET", "HEAD"])
async def login(ctx: CurrentPage, token: str = "", next: str = "", unsent: bool = False) -> Response:
    """Sign in with a token in the URL, or show the form. `unsent` says that a refused form has led here."""
    if token:
        return await sign_in(ctx, token, next)
    if unsent:
        return login_form(ctx, next, "login.unsent")
    with suppress(StateError):
        principal = await asyncio.to_thread(_sessions(ctx).principal_of, ctx.request, LOGIN)
        if principal and principal.may_use_console:
            return RedirectResponse(_destination(ctx, principal, next), 303)
    return login_form(ctx, next)


@router.post(LOGIN)
async def log_in(ctx: CurrentPage, token: Annotated[str, Form()] = "", next: str = "") -> Response:
    """Sign in with the token from the form."""
    return await sign_in(ctx, token, next)


@router.post(LOGOUT)
def log_out(ctx: CurrentPage) -> Response:
    """End the session, and go to the login page."""
    response: Response = RedirectResponse(ctx.link("login"), 303)
    try:
        _sessions(ctx).end(ctx.request)
    except StateError:
        response = login_form(ctx, "", "login.not_ended", 503)
    response.delete_cookie(cookie_name(ctx.request), path=ctx.link())
    return response


async def sign_in(ctx: PageContext, token: str, next_page: str) -> Response:
    """Begin a session if this token may use the console. The redirect takes the token out of the address bar."""
    if (principal := await principal_for(ctx, token)) is None:
        return login_form(ctx, next_page, "login.wrong")
    if not principal.may_use_console:
        return login_form(ctx, next_page, "problem.no_console", 403)
    sessions = _sessions(ctx)
    with suppress(StateError):
        await asyncio.to_thread(sessions.end, ctx.request)
    try:
        cookie = await asyncio.to_thread(sessions.begin, token.strip(), principal)
    except StateError:
        return login_form(ctx, next_page, "login.no_state", 503)
    response = RedirectResponse(_destination(ctx, principal, next_page), 303)
    response.set_cookie(cookie_name(ctx.request), cookie, path=ctx.link(), secure=ctx.is_secure, httponly=True)
    return response


async def principal_for(ctx: PageContext, token: str) -> Principal | None:
    """Return whom a static token or one of the OIDC provider stands for, or None."""
    if ctx.console.sessions and (principal := ctx.console.sessions.tokens.principal_for(token)):
        return principal
    try:
        return await ctx.oidc.principal_for(token.strip()) if ctx.oidc else None
    except (TokenRefused, HTTPException):
        return None


def login_form(ctx: PageContext, next_page: str, phrase: str = "", status: int = 401, detail: str = "") -> Response:
    """Render the login page. `next_page` is a URL below the console's, and `phrase` is the key of a banner's text."""
    response = ctx.render(
        "login",
        status,
        next=next_page,
        phrase=phrase,
        detail=detail,
        has_oidc=ctx.oidc is not None,
        here=partial(ctx.link, "login", next=next_page, unsent=1 if phrase == "login.unsent" else None),
    )
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def wanted_page(ctx: PageContext) -> str:
    """Return the page that a refused request was for, or that its form was on, as a URL below the console's."""
    request = ctx.request
    page = request.scope["path"].removeprefix(request.scope["root_path"]).removeprefix(CONSOLE).strip("/")
    query = request.scope["query_string"].decode("latin-1")
    if request.method not in ("GET", "HEAD"):
        page = page.partition("/")[0]
        with suppress(ValueError):
            referrer = urlsplit(request.headers.get("referer", ""))
            if f"{referrer.path}/".startswith(f"{ctx.link()}/"):
                page, query = referrer.path.removeprefix(ctx.link()).strip("/"), referrer.query
    return _checked_link(ctx, f"{page}?{query}").removeprefix(ctx.link()).removeprefix("/")


def _destination(ctx: PageContext, principal: Principal, next_page: str) -> str:
    may_open = principal.may_open(f"{CONSOLE}/{next_page.partition('?')[0]}")
    return _checked_link(ctx, next_page if may_open else "approvals")


def _checked_link(ctx: PageContext, url: str) -> str:
    """The link is built anew from a page's name and a query, so it cannot lead out of the console."""
    page, _, query = url.partition("?")
    if page and not _PAGE.fullmatch(page):
        return ctx.link()
    return ctx.link(page, **without_one_time_parameters(dict(parse_qsl(query))))


def _sessions(ctx: PageContext) -> ConsoleSessions:
    assert ctx.console.sessions is not None  # or nobody would be asked to sign in
    return ctx.console.sessions
