"""What became of calls: the page of one call or program, and the list of past decisions."""

from typing import NamedTuple

from starlette.responses import Response

from agent_reach.agent.plans.progress import StepProgress
from agent_reach.server.approvers import decidable_by, is_own, may_decide, redact
from agent_reach.server.console.approvals import allowances
from agent_reach.server.console.page import CurrentPage, PageContext, Sorting, page_router, paginate
from agent_reach.server.console.standing import Standing, standing_of, waits_for_approval
from agent_reach.state.decisions import DecisionOrder, PastDecision
from agent_reach.state.records import CallRecord
from agent_reach.types.call import Status

router = page_router()

_CALLS_PER_PAGE = 50
_DECISIONS_PER_PAGE = 25


class PlanSummary(NamedTuple):
    """The run that a call is a step of. `steps` is empty for a reader who may not see them.

    `next_id` names the first of its calls that waits for a decision, if any does.
    """

    id: str
    status: Status
    steps: list[StepProgress]
    next_id: str


class DecisionRow(NamedTuple):
    """A past decision, one of its calls, and how that call stands. For a batch, it is how its program stands."""

    decision: PastDecision
    record: CallRecord
    standing: Standing

    @property
    def verdict(self) -> str:
        """What was decided, as a key in the phrases' section `status`."""
        if self.decision.is_resolution:
            return "happened" if self.record.status is Status.OK else "did_not_happen"
        return "denied" if self.record.was_denied or self.record.program else "approved"


@router.get("/console/calls/one")
def call(ctx: CurrentPage, id: str, page: int = 1) -> Response:
    """Show how a call stands now, who decided it, and what came of it. For a program, show its code and its calls."""
    record = ctx.engine.ledger.find(id.strip())
    if record is None or not _may_see(ctx, record):
        return ctx.error_page(404, "approvals.no_call", id)
    made = ctx.engine.state.stores.programs.calls_of(record.program.id) if record.program else []
    shown = [(each, standing_of(each)) for each in made if _may_see(ctx, each)]
    position, plan = record.caller.position, _plan_of(ctx, record)
    program = ctx.engine.ledger.find(position.program) if position else None
    going_on = (record.status, plan and plan.status, program and program.status)
    tools = {each.tool for each in [record, *made]}
    return ctx.render(
        "call",
        record=record,
        outcome=redact(record.outcome, record, ctx.signed_in),
        standing=standing_of(record),
        next_id=_next_to_decide(record) or (_next_to_decide(program) if program else ""),
        calls=paginate(shown, page, _CALLS_PER_PAGE),
        program=program and (program, standing_of(program)),
        plan=plan,
        allowed=[
            each
            for each in allowances(ctx)
            if each.tool in tools and each.tenant == record.caller.tenant and each.user in (None, record.caller.user)
        ],
        is_going_on=Status.STARTED in going_on,
    )


@router.get("/console/decisions")
def decisions(
    ctx: CurrentPage, q: str = "", order: DecisionOrder = "at", reverse: bool = False, page: int = 1
) -> Response:
    """List the past decisions on the calls that this person may decide."""
    store, among = ctx.engine.state.stores.decisions, (*decidable_by(ctx.signed_in), q.strip())
    listed = paginate(range(store.count(*among)), page, _DECISIONS_PER_PAGE)
    start = (listed.number - 1) * _DECISIONS_PER_PAGE
    found = store.page(*among, order, reverse=reverse, rows=range(start, start + _DECISIONS_PER_PAGE))
    rows = [row for decision in found if (row := _row_of(ctx, decision))]
    return ctx.render("decisions", q=q, sorting=Sorting(order, reverse), listed=listed, rows=rows)


def _may_see(ctx: PageContext, record: CallRecord) -> bool:
    """An approver sees another user's call only if it is or was for a person to decide."""
    was_for_a_person = record.expires_at or record.resolved_at or record.waits_for_a_check or record.is_stalled
    is_theirs = is_own(record, ctx.signed_in) or bool(was_for_a_person or record.decided_at)
    return is_theirs and may_decide(record, ctx.signed_in)


def _next_to_decide(record: CallRecord) -> str:
    """Return the id by which a call, or whatever its program now waits for, is decided."""
    if record.program is None:
        return record.id if waits_for_approval(record) or record.waits_for_a_check else ""
    if record.is_stalled:
        return record.program.id if record.as_pending() else ""
    return str(record.outcome.id) if record.status in (Status.NEEDS_APPROVAL, Status.UNKNOWN) else ""


def _plan_of(ctx: PageContext, record: CallRecord) -> PlanSummary | None:
    runs, run_id = ctx.engine.state.stores.runs, record.caller.conversation_key.run_id
    if not run_id or (status := runs.status_of(run_id)) is None:
        return None
    steps = [step for step in map(StepProgress.load, runs.steps(run_id)) if not step.replaced]
    ids = [step.outcome.id for step in steps if step.is_waiting and step.outcome and step.outcome.id]
    waiting = map(_next_to_decide, filter(None, map(ctx.engine.ledger.find, ids)))
    return PlanSummary(run_id, status, steps if is_own(record, ctx.signed_in) else [], next(filter(None, waiting), ""))


def _row_of(ctx: PageContext, decision: PastDecision) -> DecisionRow | None:
    if (record := ctx.engine.ledger.find(decision.call_id)) is None:  # erased just now
        return None
    whole = ctx.engine.ledger.find(record.program_id or "") if decision.calls > 1 else record
    return DecisionRow(decision, record, standing_of(whole or record))
