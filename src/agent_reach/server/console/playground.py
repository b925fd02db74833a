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
from agent_reach.routing.documents import texts_of
from agent_reach.routing.hints import NO_HINT
from agent_reach.routing.keywords import matched_words
from agent_reach.routing.learning import MAX_CHARACTERS
from agent_reach.routing.route import Reason, Route, selection_of
from agent_reach.server.console.visit import Visiting, pages

router = pages()

Fate = Literal["shown", "shrunk", "left_out", "passed_over"]

_MOST_ROWS = 40  # a ranking that cannot tell wants the whole catalogue


class Candidate(NamedTuple):
    """A tool that is wanted without having been ranked, as a core one or a prerequisite may be, has no `confidence`."""

    tool: Tool
    confidence: float | None
    words: list[str]
    fate: Fate
    reason: Reason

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
    candidates, left_out = (_candidates(reach, q, route), selection_of(route).left_out) if route else ([], [])
    return visit.show("playground", route=route, candidates=candidates, left_out=left_out, **form)


def _routed(reach: Reach, request: str, context: Context, budget: int) -> Route:
    route = reach._router.preview(request, Caller.of(context, None))
    if budget == reach.config.context_budget_tokens:
        return route
    config = reach.config.model_copy(update={"context_budget_tokens": budget})
    return replace(reach._router.routes_under([config], request, context)[0], candidates=route.candidates)


def _candidates(reach: Reach, request: str, route: Route) -> list[Candidate]:
    confidences, selection = {match.tool: match.confidence for match in route.candidates}, selection_of(route)
    left_out = selection.choice.visible.called(selection.left_out)
    candidates = []
    for tool in list(dict.fromkeys([*route.tools, *confidences, *left_out]))[:_MOST_ROWS]:
        words = matched_words(request, texts_of(tool, reach._router.index.hints.get(tool.name, NO_HINT)).everything)
        candidates.append(Candidate(tool, confidences.get(tool), words, _fate(tool, route), selection.reason_for(tool)))
    return candidates


def _fate(tool: Tool, route: Route) -> Fate:
    if tool in route.tools:
        return "shrunk" if tool.name in route.shrunk else "shown"
    return "left_out" if tool.name in selection_of(route).left_out else "passed_over"
