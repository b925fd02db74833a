"""The queue: calls to approve, calls whose outcome is unknown, changed MCP definitions, and what is always allowed.

Only this page has buttons that decide. `deciding.py` answers its forms.
"""

from collections.abc import Sequence
from typing import NamedTuple

from starlette.responses import Response

from agent_reach.guard.pins import Change
from agent_reach.server.approvers import decidable_by, may_decide, redact
from agent_reach.server.console.diffs import DiffPart, marked
from agent_reach.server.console.page import CurrentPage, Notice, PageContext, page_router, paginate
from agent_reach.server.console.standing import digest_of, version_of, waits_for_approval
from agent_reach.state.records import CallRecord
from agent_reach.types.call import Status

router = page_router()

_PAGE_SIZE = 10


class Card(NamedTuple):
    """A call, a batch or an interrupted program, as the queue shows it.

    `calls` are the calls that approving it would run. `code` is that of their program, `run_id` names their plan, and
    `allowable` has the tools that can be allowed for always.
    """

    record: CallRecord
    version: str
    text: str
    calls: Sequence[CallRecord]
    code: str
    run_id: str
    allowable: list[str]


class HeldChange(NamedTuple):
    """A changed definition, with its words marked and a hash of what would be accepted."""

    change: Change
    parts: list[DiffPart]
    version: str


class Allowance(NamedTuple):
    """A tool that runs without asking, for one `user` or else for the whole tenant."""

    tool: str
    tenant: str
    user: str | None
    by: str | None
    expires_at: float | None = None


@router.get("/console/approvals")
def approvals(ctx: CurrentPage, page: int = 1, doubt_page: int = 1, change_page: int = 1, id: str = "") -> Response:
    """List what waits for this person, with a page number for each list. With an `id`, show only that call."""
    if id:
        return review(ctx, id)
    tenant, user = decidable_by(ctx.signed_in)
    changes = ctx.reach.changes() if ctx.signed_in.is_owner else []
    values = _queue(ctx, ctx.engine.ledger.pending(user, tenant), changes, (page, doubt_page, change_page))
    return ctx.render("approvals", **values | {"allowed": allowances(ctx)})


@router.get("/console/approvals/done")
def done(ctx: CurrentPage) -> Response:
    """Show only the notice of a decision that is about no call."""
    return ctx.render("done")


def review(ctx: PageContext, call_id: str, *, notice: Notice | None = None, typed: str = "") -> Response:
    """Show one waiting call by itself, perhaps with arguments that were `typed` for it and are not valid."""
    record = ctx.engine.ledger.find(call_id)
    if not (record and may_decide(record, ctx.signed_in) and (waits_for_approval(record) or record.waits_for_a_check)):
        return ctx.redirect("calls/one", id=call_id)
    values = _queue(ctx, [record.as_pending() or record]) | {"is_alone": True, "typed": typed}
    return ctx.render("approvals", 422, **values, notice=notice) if notice else ctx.render("approvals", **values)


def allowances(ctx: PageContext) -> list[Allowance]:
    """Return the tools that run without asking, as far as this person may take that back."""
    if not ctx.engine.state.exists:
        return []
    stores, (tenant, user) = ctx.engine.state.stores, decidable_by(ctx.signed_in)
    for_all = stores.auto_approved.find(tenant) if user is None else []
    return [Allowance(each.tool, each.tenant, None, each.decided_by) for each in for_all] + [
        Allowance(each.tool, each.owner.tenant, each.owner.user, each.decided_by, each.expires_at)
        for each in stores.user_approvals.find(tenant, user)
    ]


def _queue(
    ctx: PageContext, records: list[CallRecord], changes: Sequence[Change] = (), pages: Sequence[int] = (1, 1, 1)
) -> dict[str, object]:
    waiting = [record for record in records if record.status is Status.NEEDS_APPROVAL]
    in_doubt = [record for record in records if record.status is not Status.NEEDS_APPROVAL]
    return {
        "waiting": paginate(waiting, pages[0], _PAGE_SIZE).map(lambda record: _card(ctx, record)),
        "in_doubt": paginate(in_doubt, pages[1], _PAGE_SIZE).map(lambda record: _card(ctx, record)),
        "changes": paginate(changes, pages[2], _PAGE_SIZE).map(lambda change: _held(ctx, change)),
        "tools": ctx.reach.tools,
        # Only a page that was opened by a click can get the second click of a double click.
        "is_guarded": ctx.request.headers.get("sec-fetch-site") != "none",
        "allowed": [],
        "is_alone": False,
        "typed": "",
    }


def _card(ctx: PageContext, record: CallRecord) -> Card:
    engine, position = ctx.engine, record.caller.position
    holder = engine.ledger.find(position.program) if position else record
    code = holder.program.code if holder and holder.program else ""
    calls = [record] if record.program is None else record.program.undecided if record.expires_at else []
    tools = filter(None, map(engine.catalog.get, dict.fromkeys(call.tool for call in calls)))
    allowable = [tool.name for tool in tools if not callable(tool.needs_approval)]
    run_id = record.caller.conversation_key.run_id
    text = redact(record.outcome, record, ctx.signed_in).text
    is_a_step = run_id and engine.state.stores.runs.get(run_id)
    return Card(record, version_of(record), text, calls, code, run_id if is_a_step else "", allowable)


def _held(ctx: PageContext, change: Change) -> HeldChange:
    pin = ctx.engine.state.stores.pins.get(change.tool)
    return HeldChange(change, marked(change.diff), digest_of(pin and pin.offered))
