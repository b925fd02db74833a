"""The overview page: what needs attention now, and the figures of a period."""

import math
from typing import Any, Literal, NamedTuple

from starlette.responses import Response

from agent_reach.engine import Engine
from agent_reach.errors import StateError
from agent_reach.server.console.charts import CHARTS, chart_of
from agent_reach.server.console.formats import moment, number
from agent_reach.server.console.page import CurrentPage, PageContext, Tone, page_router, paginate
from agent_reach.state.events.reader import StatsReader
from agent_reach.state.events.stats import Figures, Window

router = page_router()

Span = Literal["1h", "6h", "24h", "7d", "30d"]

_STEPS: dict[Span, int] = {"1h": 20, "6h": 18, "24h": 24, "7d": 28, "30d": 30}
_PAGE_SIZE = 15


class Alert(NamedTuple):
    """A banner on the overview. `phrase` is the key of a phrase, which `values` fill in."""

    tone: Tone
    phrase: str
    values: dict[str, object]
    detail: str = ""
    url: str = ""


@router.get("/console")
def overview(ctx: CurrentPage, since: Span = "24h", page: int = 1) -> Response:
    """Show the alerts and figures. Health alerts need no state, so they are shown even if the state is broken."""
    engine = ctx.engine
    figures: dict[str, Any] | None
    try:
        figures = _figures(engine, since, page)
        alerts = _pending_alerts(ctx)
        status = 200
    except StateError as error:
        figures = None
        alerts = [Alert("bad", "problem.state", {}, str(error))]
        status = 503
    return ctx.render("overview", status, since=since, figures=figures, alerts=[*alerts, *_health_alerts(ctx)])


def _figures(engine: Engine, since: Span, page: int) -> dict[str, Any]:
    window = Window.of(since)
    count = _STEPS[since]
    step = (window.until - window.since) / count
    facts = StatsReader(engine.state).aggregates(window)
    overall = facts.overall()
    steps = facts.over_time(window.since, step, count)
    time_format = "%m-%d %H:%M" if since.endswith("d") else "%H:%M"
    return {
        "is_empty": overall == Figures(),
        "charts": [chart_of(spec, overall, steps) for spec in CHARTS],
        "times": [moment(window.since + index * step, time_format) for index in range(count + 1)],
        "tools": paginate(list(facts.by_tool().items()), page, _PAGE_SIZE),
    }


def _pending_alerts(ctx: PageContext) -> list[Alert]:
    engine = ctx.engine
    count = len(engine.ledger.pending()) + len(engine.pins.changes()) if engine.state.exists else 0
    return [Alert("warn", "alert.waiting", {"count": number(count)}, url=ctx.link("approvals"))] if count else []


def _health_alerts(ctx: PageContext) -> list[Alert]:
    engine = ctx.engine
    events = engine.state.events
    alerts = [
        Alert("bad", "alert.breaker", {"tool": key, "seconds": math.ceil(seconds)}, url=ctx.link("tools/one", name=key))
        for key, seconds in engine.executor.open_breakers().items()
    ]
    alerts += [
        Alert("bad", "alert.server", {"server": name}, problem) for name, problem in engine.servers.problems.items()
    ]
    if events.is_failing:
        alerts.append(Alert("bad", "alert.held", {}))
    if events.lost:
        alerts.append(Alert("bad", "alert.lost", {"count": number(events.lost)}))
    if not engine.config.max_events:
        alerts.append(Alert("warn", "alert.unrecorded", {}))
    return alerts
