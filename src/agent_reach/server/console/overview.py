"""The overview page: what needs attention now, and the figures of a period."""

import math
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from starlette.responses import Response

from agent_reach.engine import Engine
from agent_reach.errors import StateError
from agent_reach.server.console.charts import CHARTS, chart_of
from agent_reach.server.console.formats import moment, number
from agent_reach.server.console.page import CurrentPage, PageContext, Sorting, Tone, page_router, paginate
from agent_reach.server.console.servers import masked_health
from agent_reach.sources.mcp.health import ServerHealth
from agent_reach.state.events.reader import StatsReader
from agent_reach.state.events.stats import Figures, Window

router = page_router()

Span = Literal["1h", "6h", "24h", "7d", "30d"]
Column = Literal[
    "calls", "failure_rate", "retry_rate", "refusals", "mean_ms", "p95_ms", "hit_rate", "trim_rate", "tokens_saved"
]

_STEPS: dict[Span, int] = {"1h": 20, "6h": 18, "24h": 24, "7d": 28, "30d": 30}
_PAGE_SIZE = 25
_HIGH_FAILURE_RATE = 0.1


class Alert(NamedTuple):
    """A banner on the overview. `phrase` is the key of a phrase, which `values` fill in."""

    tone: Tone
    phrase: str
    values: dict[str, object]
    detail: str = ""
    url: str = ""


@router.get("/console")
def overview(
    ctx: CurrentPage,
    since: Span = "24h",
    tenant: str = "",
    order: Column | Literal["name"] = "failure_rate",
    reverse: bool = False,
    page: int = 1,
) -> Response:
    """Show the alerts and figures. Health alerts need no state, so they are shown even if the state is broken."""
    sorting, tenant = Sorting(order, reverse), tenant.strip()
    figures: dict[str, Any] | None
    try:
        figures = _figures(ctx.engine, since, tenant, sorting, page)
        alerts = _pending_alerts(ctx)
        status = 200
    except StateError as error:
        figures = None
        alerts = [Alert("bad", "problem.state", {}, str(error))]
        status = 503
    choices = {"since": since, "tenant": tenant, "sorting": sorting}
    return ctx.render("overview", status, figures=figures, alerts=[*alerts, *_health_alerts(ctx)], **choices)


def _figures(engine: Engine, since: Span, tenant: str, sorting: Sorting, page: int) -> dict[str, Any]:
    window = Window.of(since)
    count = _STEPS[since]
    step = (window.until - window.since) / count
    facts = StatsReader(engine.state, tenant or None).aggregates(window)
    overall, by_tool = facts.overall(), facts.by_tool()
    worst_first = _sorted(by_tool, Sorting("failure_rate"))
    steps = facts.over_time(window.since, step, count)
    time_format = "%H:%M" if since in ("1h", "6h") else "%m-%d %H:%M"
    return {
        "is_empty": overall == Figures(),
        "charts": [chart_of(spec, overall, steps) for spec in CHARTS],
        "times": [moment(window.since + index * step, time_format) for index in range(count + 1)],
        "failing": [name for name, row in worst_first if (row.failure_rate or 0) >= _HIGH_FAILURE_RATE],
        "tools": paginate(_sorted(by_tool, sorting), page, _PAGE_SIZE),
    }


def _sorted(by_tool: dict[str, Figures], sorting: Sorting) -> list[tuple[str, Figures]]:
    """The lowest hit rate comes first, and the highest of any other figure. Tools that lack it are always last."""
    if sorting.column == "name":
        return sorted(by_tool.items(), key=lambda row: row[0].casefold(), reverse=sorting.reverse)
    sign = 1 if (sorting.column == "hit_rate") != sorting.reverse else -1

    def place(row: tuple[str, Figures]) -> float:
        value: float | None = getattr(row[1], sorting.column)
        return math.inf if value is None else sign * value

    return sorted(by_tool.items(), key=place)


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
    alerts += [_server_alert(ctx, server) for server in masked_health(engine) if server.state != "up"]
    if events.is_failing:
        alerts.append(Alert("bad", "alert.held", {}))
    if events.lost:
        alerts.append(Alert("bad", "alert.lost", {"count": number(events.lost)}))
    if not engine.config.max_events:
        alerts.append(Alert("warn", "alert.unrecorded", {}))
    return alerts


def _server_alert(ctx: PageContext, server: ServerHealth) -> Alert:
    values: dict[str, object] = {"server": server.name}
    url = f"{ctx.link('servers')}#{quote(server.name)}"
    if server.cause == "sign_in":
        return Alert("bad", "alert.server_sign_in", values, url=url)
    return Alert("bad" if server.is_failing else "warn", f"alert.server_{server.state}", values, server.problem, url)
