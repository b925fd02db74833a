"""The playground: routes a request, and says why each tool is shown or is not. It records nothing."""

import re
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

from fastapi import Query
from starlette.responses import Response

from agent_reach.catalog.context import Caller, Context
from agent_reach.catalog.tool import Tool
from agent_reach.catalog.wire import first_sentence
from agent_reach.reach import Reach
from agent_reach.routing.learning import MAX_CHARACTERS
from agent_reach.routing.route import Route
from agent_reach.routing.wording import matched_words
from agent_reach.server.console.visit import Visiting, pages

router = pages()

Fate = Literal["shown", "shrunk", "left_out", "passed_over"]

_MOST_ROWS = 40  # a ranking that cannot tell wants the whole catalogue


class Candidate(NamedTuple):
    """A tool that is wanted without having been ranked, as a core one may be, has no `confidence`."""

    tool: Tool
    confidence: float | None
    words: list[str]
    fate: Fate

    @property
    def summary(self) -> str:
        return first_sentence(self.tool.description)


@router.get("/console/playground")
def playground(
    visit: Visiting,
    q: str = "",
    user: str = "",
    scopes: str | None = None,
    budget: Annotated[int | None, Query(ge=1, le=10**7)] = None,
) -> Response:
    reach, budget = visit.reach, budget or visit.reach.config.context_budget_tokens
    held = visit.console.inventory.stock.scopes if scopes is None else re.findall(r"[^\s,]+", scopes)
    route = _routed(reach, q, Context(user or None, held), budget) if q.strip() else None
    form = {"q": q, "user": user, "scopes": " ".join(held), "budget": budget, "longest": MAX_CHARACTERS}
    return visit.show("playground", route=route, candidates=_candidates(reach, q, route) if route else [], **form)


def _routed(reach: Reach, request: str, context: Context, budget: int) -> Route:
    route = reach._router.preview(request, Caller.of(context, None))
    if budget == reach.config.context_budget_tokens:
        return route
    config = reach.config.model_copy(update={"context_budget_tokens": budget})
    return replace(reach._router.routes_under([config], request, context)[0], candidates=route.candidates)


def _candidates(reach: Reach, request: str, route: Route) -> list[Candidate]:
    confidences = {match.tool: match.confidence for match in route.candidates}
    ranked = {tool.name for tool in confidences}
    left_out = filter(None, (reach.tools.get(name) for name in route._left_out if name not in ranked))
    tools = list(dict.fromkeys([*confidences, *route.tools, *left_out]))[:_MOST_ROWS]
    return [Candidate(tool, confidences.get(tool), matched_words(request, tool), _fate(tool, route)) for tool in tools]


def _fate(tool: Tool, route: Route) -> Fate:
    if tool in route.tools:
        return "shrunk" if tool.name in route.shrunk else "shown"
    return "left_out" if tool.name in route._left_out else "passed_over"
