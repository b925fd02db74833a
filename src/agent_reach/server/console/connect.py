"""The pages behind the link with which a user connects their account at an MCP server.

    link ─▶ the user shows who they are ─▶ the server's own sign-in ─▶ callback

Unlike the other pages, these are open to every user. A cookie ties the callback to the browser that began.
Signing in to the console with a company account takes the same way through the company's provider.
"""

import asyncio
from typing import Annotated

from fastapi import Form
from mcp.client.oauth import OAuthError
from starlette.responses import RedirectResponse, Response

from agent_reach.accounts.account import Account, explain
from agent_reach.accounts.links import SECONDS_VALID, Ticket
from agent_reach.server.auth import CONNECT, LOGIN, Principal
from agent_reach.server.console.login import login_form, principal_for, sign_in
from agent_reach.server.console.page import CurrentPage, PageContext, page_router
from agent_reach.server.discovery import public_url
from agent_reach.sources.mcp.oauth import OAuthOptions
from agent_reach.types.context import Caller

router = page_router()

_COOKIE = "reach_connect"
_PROVIDER = "_oidc"  # stands where a server's name does


@router.get(CONNECT + "{link}")
async def show_link(ctx: CurrentPage, link: str) -> Response:
    """Ask who the user is. This does not use the link up, since a chat application may fetch it for a preview."""
    ticket = await asyncio.to_thread(ctx.engine.accounts.tickets.find, "link", link)
    return _page(ctx, "ask", ticket) if ticket else _page(ctx, "gone", status=410)


@router.post(CONNECT + "{link}")
async def use_link(
    ctx: CurrentPage, link: str, token: Annotated[str, Form()] = "", by_oidc: Annotated[bool, Form()] = False
) -> Response:
    """Check who the user is, or send them to the company's provider to show that."""
    if (ticket := await asyncio.to_thread(ctx.engine.accounts.tickets.find, "link", link)) is None:
        return _page(ctx, "gone", status=410)
    if by_oidc and ctx.oidc:
        return await _start(ctx, ticket._replace(link=link))
    return await _connect(ctx, link, ticket, ctx.principal or await principal_for(ctx, token))


@router.get(LOGIN + "/oidc")
async def log_in_at_provider(ctx: CurrentPage, next: str = "") -> Response:
    """Send a person to the company's provider. Their ticket names no user, and its link is the page that they want."""
    if ctx.oidc is None:
        return ctx.error_page(404, "problem.nowhere")
    return await _start(ctx, Ticket(_PROVIDER, "", "", link=next or "approvals"))


@router.get(CONNECT + "callback/{issuer}")
async def callback(ctx: CurrentPage, issuer: str) -> Response:
    """Finish a sign-in, at the server or at the company's provider."""
    tickets, cookie = ctx.engine.accounts.tickets, ctx.request.cookies.get(_COOKIE, "")
    ticket = await asyncio.to_thread(tickets.find, "cookie", cookie)
    if ticket is None or (account := _account(ctx, ticket, cookie)) is None:
        return _page(ctx, "gone", status=410)
    url = f"{_callbacks(ctx)}/{issuer}?{ctx.request.url.query}"
    try:
        await account.auth.finish_authorization(url, session_id=cookie)
        if not ticket.link:
            return _page(ctx, "done", ticket)
        tokens = await account.auth.get_tokens()
        await account.auth.delete_tokens(revoke=False)  # revoking could end the user's other sessions there
    except OAuthError as error:
        return _failure(ctx, ticket, 400, error)
    token = tokens.access_token if tokens else ""
    if _is_for_console(ticket):
        return await sign_in(ctx, token, ticket.link)
    return await _connect(ctx, ticket.link, ticket._replace(link=""), await principal_for(ctx, token))


async def _connect(ctx: PageContext, link: str, ticket: Ticket, principal: Principal | None) -> Response:
    person = principal and not principal.is_anonymous and Caller.of(principal.context, None).conversation_key
    if person != ticket.person:
        return _page(ctx, "ask", ticket, 403, link=link, was_wrong=True)
    if not await asyncio.to_thread(ctx.engine.accounts.tickets.use, "link", link, ticket):
        return _page(ctx, "gone", status=410)
    return await _start(ctx, ticket)


async def _start(ctx: PageContext, ticket: Ticket) -> Response:
    cookie = await asyncio.to_thread(ctx.engine.accounts.tickets.issue, "cookie", ticket)
    if (account := _account(ctx, ticket, cookie)) is None:
        return _page(ctx, "gone", status=410)
    try:
        scopes = () if ticket.link else ticket.scopes
        request = await account.auth.start_authorization(session_id=cookie, additional_scopes=scopes)
    except OAuthError as error:
        return _failure(ctx, ticket, 502, error)
    if _is_for_console(ticket):
        response: Response = RedirectResponse(request.url, 303)
    else:  # a link and not a redirect, since the pages' policy lets no form lead to another site
        response = _page(ctx, "identify" if ticket.link else "authorize", ticket, onward=request.url)
    is_secure = _callbacks(ctx).startswith("https:")
    response.set_cookie(_COOKIE, cookie, SECONDS_VALID, path=ctx.link("connect"), secure=is_secure, httponly=True)
    return response


def _account(ctx: PageContext, ticket: Ticket, cookie: str) -> Account | None:
    """To learn who a user is, the gateway signs them in to itself, just as their MCP client does.

    Those tokens are kept by cookie, so that two browsers with one link cannot get each other's.
    """
    if not ticket.link:
        server = ctx.engine.servers.get(ticket.server)
        return server.accounts.account(ticket.person, _callbacks(ctx)) if server and server.accounts else None
    if (oidc := ctx.oidc) is None:
        return None
    setting = oidc.setting
    secret = setting.client_secret.get_secret_value() if setting.client_secret else None
    options = OAuthOptions(setting.client_id, secret, setting.issuer)
    url = public_url(ctx.request, ctx.engine.accounts.console_url) + "/mcp"
    return Account(ctx.engine.accounts.vault, ticket.person, _PROVIDER, url, options, _callbacks(ctx), cookie)


def _is_for_console(ticket: Ticket) -> bool:
    return ticket.server == _PROVIDER and bool(ticket.link)


def _failure(ctx: PageContext, ticket: Ticket, status: int, error: OAuthError) -> Response:
    if _is_for_console(ticket):
        return login_form(ctx, ticket.link, "login.provider_failed", status, explain(error))
    return _page(ctx, "failed", ticket, status, detail=explain(error))


def _callbacks(ctx: PageContext) -> str:
    return f"{public_url(ctx.request, ctx.engine.accounts.console_url)}{CONNECT}callback"


def _page(
    ctx: PageContext,
    step: str,
    ticket: Ticket | None = None,
    status: int = 200,
    *,
    link: str = "",
    onward: str = "",
    detail: str = "",
    was_wrong: bool = False,
) -> Response:
    return ctx.render(
        "connect",
        status,
        step=step,
        server=ticket.server if ticket else "",
        action=ctx.link(f"connect/{link or ctx.request.path_params.get('link', '')}"),
        onward=onward,
        detail=detail,
        was_wrong=was_wrong,
        has_tokens=ctx.console.sessions is not None,
        has_oidc=ctx.oidc is not None,
    )
