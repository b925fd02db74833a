"""What every page has in common: its language, its headers, and how it answers when something is wrong."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, RedirectResponse, Response

from agent_reach.catalog.encoding import encodable
from agent_reach.errors import ReachError, StateError
from agent_reach.reach import Reach
from agent_reach.server.console.formats import FILTERS
from agent_reach.server.console.inventory import Inventory
from agent_reach.server.console.notices import Notice, Notices
from agent_reach.server.console.phrases import LANGUAGES, name_in, preferred, say
from agent_reach.server.gate import CONSOLE, Keys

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
_A_YEAR = 365 * 86_400
_SAID_ONCE = ("lang", "notice", "token")


class Console(NamedTuple):
    reach: Reach
    keys: Keys
    inventory: Inventory
    notices: Notices


class Visit:
    """One request for a page. Its methods never wait, and a page that does is a plain `def`, run in a thread."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.console: Console = request.app.state.console
        self.reach = self.console.reach
        wishes = request.query_params.get("lang"), request.cookies.get(_LANGUAGE_COOKIE)
        chosen = next((wish for wish in wishes if wish in LANGUAGES), None)
        self.language = chosen or preferred(request.headers.get("accept-language", ""))

    @property
    def approver(self) -> str | None:
        name: str | None = self.request.state.grant.approver
        return name

    def show(self, template: str, status: int = 200, /, **values: Any) -> Response:
        common = {
            "t": partial(say, self.language),
            "named": partial(name_in, self.language),
            "language": self.language,
            "here": self._here,
            "config": self.reach.config,
            "notice": self.console.notices.find(self.request.query_params.get("notice", "")),
        }
        response = HTMLResponse(encodable(_TEMPLATES.get_template(f"{template}.html").render(common | values)), status)
        if self.request.query_params.get("lang") == self.language:
            response.set_cookie(_LANGUAGE_COOKIE, self.language, _A_YEAR, path=CONSOLE, httponly=True)
        return response

    def back_to(self, page: str, notice: Notice) -> Response:
        """The answer to a form, whose own query says where in `page` it stood."""
        query = self._query | {"notice": self.console.notices.keep(notice)}
        return RedirectResponse(link(page, **query), 303)

    def problem(self, status: int, phrase: str, detail: str = "") -> Response:
        return self.show("problem", status, phrase=phrase, detail=detail)

    @property
    def _query(self) -> dict[str, str]:
        return {name: value for name, value in self.request.query_params.items() if name not in _SAID_ONCE}

    def _here(self, **changes: object) -> str:
        """This page with another query. The address of a form is no page, so from there it is the overview."""
        return ("" if self.request.method == "GET" else CONSOLE) + "?" + urlencode(self._query | changes)


def link(page: str = "", /, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value not in ("", None)}, errors="replace")
    return CONSOLE + (page and f"/{page}") + (given and f"?{given}")


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        answer = super().get_route_handler()

        async def answer_with_a_page(request: Request) -> Response:
            try:
                response = await answer(request)
            except StateError as error:
                response = Visit(request).problem(503, "problem.state", str(error))
            except ReachError as error:
                response = Visit(request).problem(422, "problem.failed", str(error))
            except (RequestValidationError, HTTPException):
                response = Visit(request).problem(422, "problem.request")
            response.headers.update(_HEADERS)
            return response

        return answer_with_a_page


def pages() -> APIRouter:
    return APIRouter(route_class=_PageRoute)


async def _visit(request: Request) -> Visit:
    return Visit(request)


Visiting = Annotated[Visit, Depends(_visit)]

_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters.update(FILTERS)
_TEMPLATES.globals["link"] = link
