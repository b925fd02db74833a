"""Signing in and out."""

from typing import Annotated

from fastapi import Form
from starlette.responses import RedirectResponse, Response

from agent_reach.server.auth import LOGIN, TokenStore
from agent_reach.server.console.page import CurrentPage, PageContext, page_router

router = page_router()


@router.api_route(LOGIN, methods=["GET", "HEAD"])
def login(ctx: CurrentPage, token: str = "") -> Response:
    """Sign in with a token in the URL, or show the form. `AuthMiddleware` sends anyone not signed in here."""
    if token:
        return _sign_in(ctx, token)
    principal = _tokens(ctx).principal_of(ctx.request, by_cookie=True)
    return RedirectResponse(ctx.link(), 303) if principal and principal.is_owner else _login_form(ctx, was_wrong=False)


@router.post(LOGIN)
def log_in(ctx: CurrentPage, token: Annotated[str, Form()] = "") -> Response:
    """Sign in with the token from the form."""
    return _sign_in(ctx, token)


@router.post("/console/logout")
def log_out(ctx: CurrentPage) -> Response:
    """Delete the cookie, and go to the login page."""
    response = RedirectResponse(ctx.link("login"), 303)
    response.delete_cookie(_tokens(ctx).cookie_name, path=ctx.link())
    return response


def _tokens(ctx: PageContext) -> TokenStore:
    assert ctx.console.tokens is not None  # or `router` would not be served
    return ctx.console.tokens


def _sign_in(ctx: PageContext, token: str) -> Response:
    """Set the cookie if this is the owner's token. The redirect takes the token out of the address bar."""
    tokens = _tokens(ctx)
    is_secure = ctx.request.url.scheme == "https"
    if tokens.principal_for(token) is not tokens.owner:
        return _login_form(ctx, was_wrong=True)
    response = RedirectResponse(ctx.link(), 303)
    response.set_cookie(
        tokens.cookie_name, tokens.cookie, path=ctx.link(), secure=is_secure, httponly=True, samesite="lax"
    )
    return response


def _login_form(ctx: PageContext, *, was_wrong: bool) -> Response:
    response = ctx.render("login", 401, was_wrong=was_wrong)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response
