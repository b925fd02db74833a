"""What the console's pages share: the request's context, rendering, security headers, error pages and pagination."""

import asyncio
import json
import math
import secrets
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from urllib.parse import quote, urlencode, urlsplit

from fastapi import APIRouter, Depends, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, RedirectResponse, Response

from agent_reach.errors import ReachError, StateError
from agent_reach.reach import Reach
from agent_reach.server.auth import CONSOLE, Principal
from agent_reach.server.console.catalog_summary import CatalogInspector
from agent_reach.server.console.formats import FILTERS
from agent_reach.server.console.i18n import LANGUAGES, preferred_language, translate, translate_code
from agent_reach.server.console.messages import translate_message
from agent_reach.server.console.next_step import next_step
from agent_reach.server.console.sessions import ConsoleSessions
from agent_reach.server.oidc import OidcVerifier
from agent_reach.text import encodable
from agent_reach.types.context import Caller

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",  # with no-referrer, a form would send `Origin: null` and be refused
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_LANGUAGE_COOKIE = "reach_language"
_LANGUAGE_COOKIE_SECONDS = 365 * 86_400
_ONE_TIME_PARAMETERS = ("lang", "notice", "token")
_NOTICE_SECONDS = 600

Tone = Literal["good", "warn", "bad"]
Item = TypeVar("Item")
Row = TypeVar("Row")


class Notice(NamedTuple):
    """A banner that reports what a form did.

    `phrase` is the key of a phrase, whose text may include `tool`. `detail` is a message, in English.
    """

    tone: Tone
    phrase: str
    tool: str = ""
    detail: str = ""


@dataclass(frozen=True)
class ListPage(Generic[Item]):
    """One page of a list. `number` and `last` are page numbers from 1, and `total` counts the whole list."""

    rows: Sequence[Item]
    number: int
    last: int
    total: int

    def map(self, convert: Callable[[Item], Row]) -> "ListPage[Row]":
        """Return the same page with each of its rows converted."""
        return ListPage(list(map(convert, self.rows)), self.number, self.last, self.total)


class Sorting(NamedTuple):
    """How a table is sorted: by which `column`, and whether in reverse of that column's most useful order."""

    column: str
    reverse: bool = False

    def apply(self, rows: Iterable[Item], keys: Mapping[Any, Callable[[Item], Any]]) -> list[Item]:
        """Sort rows by their column's function in `keys`. Rows that tie keep their order."""
        return sorted(rows, key=keys[self.column], reverse=self.reverse)


class ConsoleState(NamedTuple):
    """What all requests to the console share."""

    reach: Reach
    sessions: ConsoleSessions | None
    inspector: CatalogInspector


class PageContext:
    """One request for a page, with its language and the ways to respond to it.

    These methods never block. An endpoint that does block is a plain `def`, so that FastAPI runs it in a thread.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.console: ConsoleState = request.app.state.console
        self.reach = self.console.reach
        self.engine = self.reach.engine
        requested = request.query_params.get("lang"), request.cookies.get(_LANGUAGE_COOKIE)
        chosen = next((code for code in requested if code in LANGUAGES), None)
        self.language = chosen or preferred_language(request.headers.get("accept-language", ""))
        self._shown_notice: Notice | None = None
        self._new_notice: tuple[str, Notice] | None = None

    @property
    def principal(self) -> Principal | None:
        """Who is signed in. This is None only on the pages for signing in, and on those that refuse a request."""
        principal: Principal | None = self.request.state.principal
        return principal

    @property
    def signed_in(self) -> Principal:
        """Who is signed in, on a page that nobody else can open."""
        assert self.principal is not None
        return self.principal

    @property
    def approver(self) -> str | None:
        """The name under which the decisions of the person who is signed in are recorded."""
        return self.principal.own_approver if self.principal else None

    @property
    def oidc(self) -> OidcVerifier | None:
        """The verifier of the company's tokens, if a provider is set."""
        oidc: OidcVerifier | None = self.request.app.state.oidc
        return oidc

    @property
    def is_secure(self) -> bool:
        """Whether the browser uses HTTPS, perhaps as far as a proxy. A false claim only makes its own cookie Secure."""
        headers, public = self.request.headers, urlsplit(self.reach.config.console_url or "")
        schemes = [self.request.scope["scheme"], headers.get("x-forwarded-proto", ""), headers.get("origin", "")]
        schemes += [public.scheme] if public.netloc == headers.get("host") else []
        return any(scheme.startswith("https") for scheme in schemes)

    def link(self, page: str = "", /, **query: object) -> str:
        """Return the URL of a console page under the application's root path, without empty query parameters."""
        encoded = urlencode({name: value for name, value in query.items() if value not in ("", None)}, errors="replace")
        path = quote(self.request.scope["root_path"]) + (f"{CONSOLE}/{page}" if page else CONSOLE)
        return f"{path}?{encoded}" if encoded else path

    def render(self, template: str, status: int = 200, /, **values: Any) -> Response:
        """Render a template. If the query chooses a language, remember it in a cookie."""
        common = {
            "t": partial(translate, self.language),
            "named": partial(translate_code, self.language),
            "message": partial(translate_message, self.language),
            "language": self.language,
            "link": self.link,
            "here": self._here,
            "principal": self.principal,
            "is_owner": self.principal is not None and self.principal.is_owner,
            "can_sign_out": self.console.sessions is not None and self.principal is not None,
            "find_next_step": partial(next_step, self.engine, self.request),
            "config": self.reach.config,
            "notice": self._shown_notice,
        }
        response = HTMLResponse(encodable(_TEMPLATES.get_template(f"{template}.html").render(common | values)), status)
        if self.request.query_params.get("lang") == self.language:
            path = self.link()
            response.set_cookie(_LANGUAGE_COOKIE, self.language, _LANGUAGE_COOKIE_SECONDS, path=path, httponly=True)
        return response

    def redirect(self, page: str, notice: Notice | None = None, **query: str) -> Response:
        """Answer a form by redirecting to `page` with a notice. The form's query keeps the reader's place there."""
        if notice is not None:
            self._new_notice = secrets.token_hex(8), notice
            query["notice"] = self._new_notice[0]
        return RedirectResponse(self.link(page, **self._query | query), 303)

    def error_page(self, status: int, phrase: str, detail: str = "", outcome: str = "") -> Response:
        """Render an error page. `phrase` is the key of its title, and `outcome` that of what became of a form."""
        return self.render("problem", status, phrase=phrase, detail=detail, outcome=outcome)

    async def load_notice(self) -> None:
        """Fetch the notice that the query names, if this person's form made it."""
        if self.principal and (notice_id := self.request.query_params.get("notice")):
            name = _notice_name(self.principal, notice_id)
            with suppress(StateError):
                stored = await asyncio.to_thread(lambda: self.engine.state.stores.console.notice(name))
                self._shown_notice = Notice(*json.loads(stored)) if stored else None

    async def save_notice(self, response: Response) -> Response:
        """Store the notice of `redirect` for any replica to show. If that fails, return a page that shows it now."""
        if self.principal and self._new_notice:
            notice_id, notice = self._new_notice
            row = _notice_name(self.principal, notice_id), json.dumps(notice), time.time() + _NOTICE_SECONDS
            try:
                await asyncio.to_thread(lambda: self.engine.state.stores.console.add_notice(*row))
            except StateError:
                self._shown_notice = notice
                return self.error_page(503, "problem.state")
        return response

    @property
    def _query(self) -> dict[str, str]:
        return without_one_time_parameters(self.request.query_params)

    def _here(self, **changes: object) -> str:
        """Link to this page with a changed query. A form's URL is not a page, so after a POST link to the overview."""
        return ("" if self.request.method == "GET" else self.link()) + "?" + urlencode(self._query | changes)


def page_router() -> APIRouter:
    """Return a router for console pages."""
    return APIRouter(route_class=_PageRoute)


class _PageRoute(APIRoute):
    """A route that renders errors as pages, and adds the security headers to each response."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            ctx = request.state.page = PageContext(request)
            try:
                await ctx.load_notice()
                response = await ctx.save_notice(await handler(request))
            except StateError as error:
                response = ctx.error_page(503, "problem.state", str(error) if ctx.principal else "")
            except ReachError as error:
                response = ctx.error_page(422, "problem.failed", str(error))
            except (RequestValidationError, HTTPException):
                response = ctx.error_page(422, "problem.request")
            response.headers.update(SECURITY_HEADERS)
            return response

        return handle


def paginate(items: Sequence[Item], number: int, size: int) -> ListPage[Item]:
    """Return one page of `items`. A number past the end gives the last page, since a list may have shrunk."""
    last = max(1, math.ceil(len(items) / size))
    number = min(max(number, 1), last)
    return ListPage(items[(number - 1) * size : number * size], number, last, len(items))


def without_one_time_parameters(query: Mapping[str, str]) -> dict[str, str]:
    """Return the part of a query that is carried over to links and redirects."""
    return {name: value for name, value in query.items() if name not in _ONE_TIME_PARAMETERS}


def _notice_name(reader: Principal, notice_id: str) -> str:
    return json.dumps([reader.is_owner, *Caller.of(reader.context, None).conversation_key, notice_id])


async def _page_context(request: Request) -> PageContext:
    ctx: PageContext = request.state.page
    return ctx


CurrentPage = Annotated[PageContext, Depends(_page_context)]

_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters.update(FILTERS)
