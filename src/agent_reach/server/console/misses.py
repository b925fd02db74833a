"""Misses: see them, teach the router, take that back, and export them for `reach eval`."""

from typing import Annotated, Literal

from fastapi import Form
from starlette.responses import Response

from agent_reach.catalog.encoding import encodable
from agent_reach.errors import nearest
from agent_reach.evals.queries import Query, as_csv, as_json_lines
from agent_reach.server.console.cases import cases_of, tried
from agent_reach.server.console.notices import Notice
from agent_reach.server.console.overview import Span
from agent_reach.server.console.paging import page_of
from agent_reach.server.console.visit import Visiting, pages
from agent_reach.state.events.health import Health
from agent_reach.state.events.misses import gathered, suggested
from agent_reach.state.events.window import Window

router = pages()

_Field = Annotated[str, Form()]
_ON_A_PAGE = 10  # each is routed anew
_EXPORTS = {"jsonl": (as_json_lines, "application/x-ndjson"), "csv": (as_csv, "text/csv")}


@router.get("/console/misses")
def misses(visit: Visiting, since: Span = "7d", q: str = "", page: int = 1) -> Response:
    reach, words = visit.reach, q.strip().casefold()
    events = Health(reach._state).missed(Window.of(since))
    cases = [
        case for case in cases_of(reach, gathered(events)) if words in " ".join([case.query, *case.used]).casefold()
    ]
    listed = page_of(cases, page, _ON_A_PAGE)
    on_this_page = {tool for case in listed.rows for tool in case.used}
    return visit.show(
        "misses",
        since=since,
        q=q,
        cases=listed,
        trials=[tried(reach, case) for case in listed.rows],
        suggestions={tool: own for tool, own in suggested(events).items() if tool in on_this_page},
        unlisted=sum("query" not in event.data for event in events),
        tools=reach.tools,
    )


@router.post("/console/misses/teach")
def teach(visit: Visiting, query: _Field, tool: _Field) -> Response:
    reach, name = visit.reach, tool.strip()
    if reach.config.learning == "off":
        return visit.back_to("misses", Notice("bad", "misses.learning_off"))
    if name not in reach.tools:
        near = nearest(name, reach.tools)
        return visit.back_to("misses", Notice("bad", "misses.did_you_mean" if near else "misses.no_tool", near or name))
    reach.learn(query, name)
    return visit.back_to("misses", Notice("good", "misses.taught_notice", name, query))


@router.post("/console/misses/undo")
def undo(visit: Visiting, query: _Field, tool: _Field) -> Response:
    visit.reach.forget(tool, user="", query=query)  # what named users have shown stays
    return visit.back_to("misses", Notice("good", "misses.undone_notice", tool, query))


@router.get("/console/misses/export")
def export(visit: Visiting, form: Literal["jsonl", "csv"], since: Span = "7d") -> Response:
    """Without the requests whose tools are gone, for which `reach eval` would refuse the whole file."""
    cases = cases_of(visit.reach, gathered(Health(visit.reach._state).missed(Window.of(since))))
    write, media_type = _EXPORTS[form]
    text = encodable(write([Query(case.query, tuple(case.wanted)) for case in cases if case.wanted]))
    return Response(
        text, headers={"Content-Disposition": f'attachment; filename="misses.{form}"'}, media_type=media_type
    )
