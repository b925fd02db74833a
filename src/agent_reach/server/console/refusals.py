"""Turns whatever refuses or fails a request to the console into a page, since a person will read it."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import Message, Receive, Scope, Send

from agent_reach.errors import StateError
from agent_reach.server.auth import has_bearer_token
from agent_reach.server.console.login import login_form, wanted_page
from agent_reach.server.console.page import SECURITY_HEADERS, PageContext

_SECONDS_TO_DISCARD = 10
_PHRASES = {
    401: "problem.signed_out",
    403: "problem.refused",
    404: "problem.nowhere",
    405: "problem.nowhere",
    413: "problem.too_large",
    421: "problem.host",
    429: "problem.too_many",
    503: "problem.unavailable",
}


class _ErrorCatcher:
    """Passes a response on, unless it is an error that is not a page. That one is kept."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.has_passed_on = False
        self.status = 0
        self.headers = Headers()
        self.body = b""

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = Headers(raw=list(message.get("headers", ())))
            if message["status"] >= 400 and not headers.get("content-type", "").startswith("text/html"):
                self.status, self.headers = message["status"], headers
        if self.status:
            self.body += message.get("body", b"")
        else:
            self.has_passed_on = True
            await self._send(message)

    @property
    def detail(self) -> str:
        with suppress(ValueError, KeyError, TypeError):
            return detail if isinstance(detail := json.loads(self.body)["detail"], str) else ""
        return ""


@asynccontextmanager
async def errors_as_pages(app: FastAPI, scope: Scope, receive: Receive, send: Send) -> AsyncIterator[Send]:
    """Yield a `send` that replaces an error with a page of the console in `app`. An exception gets one too."""
    caught, ctx = _ErrorCatcher(send), PageContext(Request({**scope, "app": app}, receive))
    page = None
    try:
        yield caught
        if caught.status == 401 and ctx.console.sessions:
            await _discard_body(ctx.request)
            page = _ask_to_sign_in(ctx)
        elif caught.status:
            page = _error_page(ctx, caught.status, caught.detail)
            page.raw_headers += [each for each in caught.headers.raw if not each[0].startswith(b"content-")]
    except Exception as error:
        if not (isinstance(error, StateError) and ctx.console.sessions):
            page = _error_page(ctx, 500)
            raise  # for the server to log
        await _discard_body(ctx.request)
        page = login_form(ctx, wanted_page(ctx), "login.unchecked" if _is_form(ctx) else "login.no_state", 503)
    finally:
        if page and not caught.has_passed_on:
            page.headers.update(SECURITY_HEADERS)
            await page(scope, receive, send)


def _ask_to_sign_in(ctx: PageContext) -> Response:
    """A form is answered with a redirect, so that neither a reload nor going back can send it again."""
    if not _is_form(ctx):
        return login_form(ctx, wanted_page(ctx))
    if has_bearer_token(ctx.request):  # a program would take a redirect for success
        return login_form(ctx, wanted_page(ctx), "login.unsent")
    return RedirectResponse(ctx.link("login", next=wanted_page(ctx), unsent=1), 303)


def _error_page(ctx: PageContext, status: int, detail: str = "") -> Response:
    phrase = _PHRASES.get(status, "problem.server" if status >= 500 else "problem.request")
    if status == 403 and ctx.principal:
        phrase, detail = "problem.owner_only" if ctx.principal.may_use_console else "problem.no_console", ""
    outcome = "problem.unsent" if status < 500 or status == 503 else "problem.in_doubt"
    return ctx.error_page(status, phrase, "" if status in (404, 405) else detail, outcome if _is_form(ctx) else "")


def _is_form(ctx: PageContext) -> bool:
    return ctx.request.method not in ("GET", "HEAD")


async def _discard_body(request: Request) -> None:
    """A proxy that is cut off while it sends a large form shows its own error instead of our answer."""
    with suppress(TimeoutError, ClientDisconnect):
        async with asyncio.timeout(_SECONDS_TO_DISCARD if request.method == "POST" else 0):
            async for _ in request.stream():
                pass
