"""The tools pages: a searchable list of the catalogue, and a page for each tool."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from starlette.responses import Response

from agent_reach.catalog.definitions import describe_type, first_sentence
from agent_reach.catalog.registry import qualified_name
from agent_reach.catalog.returns import return_type
from agent_reach.catalog.tool import Tool, wire_name
from agent_reach.evals.lint import Finding
from agent_reach.guard.policies import may_need_approval
from agent_reach.routing.hints import NO_HINT
from agent_reach.server.console.catalog_summary import CatalogSummary, Findings
from agent_reach.server.console.page import CurrentPage, PageContext, Sorting, page_router, paginate
from agent_reach.server.console.tool_search import search_tools

router = page_router()

Order = Literal["name", "risk", "tokens", "findings"]

_PAGE_SIZE = 50


class ToolRow(NamedTuple):
    """A tool, with the tokens that its definition costs and its lint findings.

    A held tool is not in the catalogue, so it has neither.
    """

    tool: Tool
    tokens: int | None
    findings: list[Finding]
    is_held: bool = False

    @property
    def summary(self) -> str:
        """The first sentence of the tool's description."""
        return first_sentence(self.tool.description)

    @property
    def errors(self) -> int:
        """The number of findings that are errors."""
        return sum(finding.level == "error" for finding in self.findings)


class ParameterRow(NamedTuple):
    """One parameter on a tool's page. `kind` describes its type."""

    name: str
    kind: str
    is_required: bool
    description: str


_SORT_KEYS: dict[Order, Callable[[ToolRow], Any]] = {
    "name": lambda entry: entry.tool.name.casefold(),
    "risk": lambda entry: (not entry.is_held, ("high", "medium", "low").index(entry.tool.risk)),
    "tokens": lambda entry: -(entry.tokens or 0),
    "findings": lambda entry: (-entry.errors, -len(entry.findings)),
}


@router.get("/console/tools")
def tools(
    ctx: CurrentPage, q: str = "", server: str = "", order: Order | None = None, reverse: bool = False, page: int = 1
) -> Response:
    """List the tools in every version, and those that are held. A search lists its best match first."""
    summary, findings = ctx.console.inspector.summary, ctx.console.inspector.findings()
    held = ctx.engine.servers.held_tools()
    found = [tool for tool in [*summary.tools, *held] if not server or _source(tool) == server]
    found = search_tools(found, q) if q.strip() else sorted(found, key=lambda tool: tool.name.casefold())
    entries = [_tool_row(tool, summary, findings) for tool in found]
    sorting = Sorting(order or ("" if q.strip() else "name"), reverse)
    return ctx.render(
        "tools",
        q=q,
        server=server,
        sorting=sorting,
        entries=paginate(sorting.apply(entries, _SORT_KEYS) if sorting.column else entries, page, _PAGE_SIZE),
        findings=findings,
        count=len(summary.tools),
        tokens=sum(summary.costs.values()),
        held=len(held),
        failing=[health.name for health in ctx.engine.servers.health() if health.is_failing],
    )


@router.get("/console/tools/one")
def tool(ctx: CurrentPage, name: str) -> Response:
    """Show one tool: what it takes and returns, what must come before a call, and its lint findings."""
    engine, summary = ctx.engine, ctx.console.inspector.summary
    if (found := _find(ctx, summary, name)) is None:
        is_absent = any(name.startswith(qualified_name(server, "")) for server in engine.servers.absent)
        return ctx.error_page(404, "tools.server_absent" if is_absent else "problem.no_tool", name)
    findings = ctx.console.inspector.findings()
    entry = _tool_row(found, summary, findings)
    return ctx.render(
        "tool",
        entry=entry,
        is_linted=findings is not None,
        parameters=_parameters(found),
        versions=summary.snapshot.families.get(found.name, []),
        source=_source(found),
        server=next((health for health in engine.servers.health() if health.name == _source(found)), None),
        approval=_approval_rule(found),
        prerequisites=[] if entry.is_held else [link for link in summary.prerequisites.links(found) if link.providers],
        hint=engine.router.index.hints.get(found.name, NO_HINT),
        returns=return_type(found),
    )


def _find(ctx: PageContext, summary: CatalogSummary, name: str) -> Tool | None:
    """To a model, a bare name means the newest version. Here it means the tool without a version, if there is one."""
    held = [tool for tool in ctx.engine.servers.held_tools() if name in (tool.name, wire_name(tool.name))]
    return min(summary.snapshot.versions(name) or held, key=lambda tool: tool.key != name, default=None)


def _tool_row(tool: Tool, summary: CatalogSummary, findings: Findings | None) -> ToolRow:
    if tool not in summary.costs:
        return ToolRow(tool, None, [], is_held=True)
    return ToolRow(tool, summary.costs[tool], (findings or {}).get(tool.key, []))


def _source(tool: Tool) -> str:
    return tool.handler.source if tool.handler else ""


def _approval_rule(tool: Tool) -> str:
    """Return the name of the phrase that says which calls wait for a person, and why."""
    if callable(tool.needs_approval):
        return "by_function"
    if tool.needs_approval is None:
        return "by_risk" if may_need_approval(tool) else "not_by_risk"
    return "declared" if tool.needs_approval else "waived"


def _parameters(tool: Tool) -> list[ParameterRow]:
    schema = tool.parameters
    return [
        ParameterRow(
            name,
            describe_type(subschema, schema),
            name in schema.get("required", ()),
            subschema.get("description", "") if isinstance(subschema, dict) else "",
        )
        for name, subschema in schema.get("properties", {}).items()
    ]
