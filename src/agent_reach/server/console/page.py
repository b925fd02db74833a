"""What the console's pages share: the request's context, rendering, security headers, error pages and pagination."""

import math
import secrets
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Depends, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, RedirectResponse, Response

from agent_reach.errors import ReachError, StateError
from agent_reach.reach import Reach
from agent_reach.server.auth import CONSOLE, TokenStore
from agent_reach.server.console.catalog_summary import CatalogInspector
from agent_reach.server.console.formats import FILTERS
from agent_reach.server.console.i18n import LANGUAGES, preferred_language, translate, translate_code
from agent_reach.server.console.messages import translate_message
from agent_reach.text import encodable

_HEADERS = {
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
_ONE_TIME_PARAMETERS = ("lang", "notice", "token")  # not carried over to links and redirects
_MAX_NOTICES = 100

Tone = Literal["good", "warn", "bad"]
Item = TypeVar("Item")


class Notice(NamedTuple):
    """A banner that reports what a form did.

    `phrase` is the key of a phrase, whose text may include `tool`. `detail` is shown untranslated.
    """

    tone: Tone
    phrase: str
    tool: str = ""
    detail: str = ""


class Notices:
    """Keeps the newest notices in memory, so that a redirect needs to carry only an id."""

    def __init__(self) -> None:
        self._newest = deque[tuple[str, Notice]](maxlen=_MAX_NOTICES)

    def add(self, notice: Notice) -> str:
        """Store a notice, and return its id."""
        notice_id = secrets.token_hex(6)
        self._newest.append((notice_id, notice))
        return notice_id

    def find(self, notice_id: str) -> Notice | None:
        """Return the notice with this id, if it is still kept."""
        return dict(self._newest.copy()).get(notice_id)


@dataclass(frozen=True)
class ListPage(Generic[Item]):
    """One page of a list. `number` and `last` are page numbers from 1, and `total` counts the whole list."""

    rows: Sequence[Item]
    number: int
    last: int
    total: int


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
    tokens: TokenStore | None
    inspector: CatalogInspector
    notices: Notices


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

    @property
    def approver(self) -> str | None:
        """The name under which the signed-in owner's decisions are recorded."""
        name: str | None = self.request.state.principal.approver
        return name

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
            "can_sign_out": self.console.tokens is not None,
            "config": self.reach.config,
            "notice": self.console.notices.find(self.request.query_params.get("notice", "")),
        }
        response = HTMLResponse(encodable(_TEMPLATES.get_template(f"{template}.html").render(common | values)), status)
        if self.request.query_params.get("lang") == self.language:
            path = self.link()
            response.set_cookie(_LANGUAGE_COOKIE, self.language, _LANGUAGE_COOKIE_SECONDS, path=path, httponly=True)
        return response

    def redirect(self, page: str, notice: Notice) -> Response:
        """Answer a form by redirecting to `page` with a notice. The form's query keeps the reader's place there."""
        query = self._query | {"notice": self.console.notices.add(notice)}
        return RedirectResponse(self.link(page, **query), 303)

    def error_page(self, status: int, phrase: str, detail: str = "") -> Response:
        """Render an error page whose title is the phrase with this key."""
        return self.render("problem", status, phrase=phrase, detail=detail)

    @property
    def _query(self) -> dict[str, str]:
        return {name: value for name, value in self.request.query_params.items() if name not in _ONE_TIME_PARAMETERS}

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
            try:
                response = await handler(request)
            except StateError as error:
                response = PageContext(request).error_page(503, "problem.state", str(error))
            except ReachError as error:
                response = PageContext(request).error_page(422, "problem.failed", str(error))
            except (RequestValidationError, HTTPException):
                response = PageContext(request).error_page(422, "problem.request")
            response.headers.update(_HEADERS)
            return response

        return handle


def paginate(items: Sequence[Item], number: int, size: int) -> ListPage[Item]:
    """Return one page of `items`. A number past the end gives the last page, since a list may have shrunk."""
    last = max(1, math.ceil(len(items) / size))
    number = min(max(number, 1), last)
    return ListPage(items[(number - 1) * size : number * size], number, last, len(items))


async def _page_context(request: Request) -> PageContext:
    return PageContext(request)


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
