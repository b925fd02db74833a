"""The endpoints for approvals and tasks. Only an approver or the owner can see or decide another user's call.

An approver who belongs to a tenant sees only that tenant's calls.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path
from starlette.responses import Response

from agent_reach.engine import Engine
from agent_reach.serialization import OutcomeData, RecordData, outcome_data, record_data
from agent_reach.server.api import schemas
from agent_reach.server.api.deps import AgentDep, CurrentPrincipal, JsonResponse
from agent_reach.server.approvers import approval_by, decidable_by, is_own, may_decide, redact
from agent_reach.server.auth import APPROVE_SCOPE, EDIT_SCOPE, Principal
from agent_reach.state.records import CallRecord
from agent_reach.types.call import Outcome
from agent_reach.types.context import Caller

router = APIRouter()

_Id = Annotated[str, Path(max_length=64, pattern=r"^[0-9A-Za-z_-]+$")]


@router.get("/approvals", response_model=list[RecordData])
def list_approvals(agent: AgentDep, principal: CurrentPrincipal) -> Response:
    """The calls that wait to be approved or resolved: all of your tenant's for an approver, else your own."""
    records = agent.reach.engine.ledger.pending(tenant=principal.tenant)
    shown = [record for record in records if principal.approver is not None or is_own(record, principal)]
    return JsonResponse([record_data(record, redact(record.outcome, record, principal)) for record in shown])


@router.post("/approvals/{id}/approve", response_model=OutcomeData)
async def approve(
    id: _Id, agent: AgentDep, principal: CurrentPrincipal, body: schemas.ApprovalRequest | None = None
) -> Response:
    """Run a call that waits. Approving it again gives the first outcome."""
    body = body or schemas.ApprovalRequest()
    if body.arguments is not None and not principal.may_edit:
        raise HTTPException(403, f"The caller lacks the scope {EDIT_SCOPE}, which changing the arguments needs.")
    decide = partial(agent.reach.engine.approve, id, approval_by(principal, body.arguments, always=body.always))
    return await _run_decision(agent.reach.engine, id, principal, decide)


@router.post("/approvals/{id}/deny", response_model=OutcomeData)
async def deny(id: _Id, agent: AgentDep, principal: CurrentPrincipal, body: schemas.Denial | None = None) -> Response:
    """Refuse a call that waits."""
    decide = partial(agent.reach.adeny, id, body.reason if body else "", by=principal.own_approver)
    return await _run_decision(agent.reach.engine, id, principal, decide)


@router.post("/approvals/{id}/resolve", response_model=OutcomeData)
async def resolve(id: _Id, body: schemas.Resolution, agent: AgentDep, principal: CurrentPrincipal) -> Response:
    """Settle a call whose outcome is unknown, once a person has checked."""
    decide = partial(agent.reach.aresolve, id, happened=body.happened, by=principal.own_approver)
    return await _run_decision(agent.reach.engine, id, principal, decide)


@router.get("/allowed", response_model=list[schemas.Allowed])
def list_allowed(agent: AgentDep, principal: CurrentPrincipal) -> Response:
    """The tools that single users may call without asking: all of your tenant's for an approver, else your own."""
    found = agent.reach.engine.state.stores.user_approvals.find(*_whose(principal, None))
    return JsonResponse(
        [
            {"tool": tool, "user": owner.user or None, "tenant": owner.tenant or None, "by": by, "expires_at": expiry}
            for tool, owner, by, expiry in found
        ]
    )


@router.delete("/allowed/{tool}", status_code=204)
def revoke_allowed(tool: str, agent: AgentDep, principal: CurrentPrincipal, user: str | None = None) -> None:
    """Make a tool ask again: for you, or if you are an approver, for `user` or else for each user of your tenant."""
    if not agent.reach.engine.state.stores.user_approvals.remove(tool, *_whose(principal, user)):
        raise HTTPException(404, "That tool is not allowed without asking.")


@router.get("/tasks", response_model=list[RecordData])
def list_tasks(agent: AgentDep, principal: CurrentPrincipal) -> Response:
    """Your jobs that run, and the newest of the others."""
    ledger, caller = agent.reach.engine.state.stores.ledger, Caller.of(principal.context, None)
    jobs = ledger.jobs() if principal.is_owner else ledger.jobs(caller.user, caller.tenant)
    return JsonResponse([record_data(job) for job in jobs if is_own(job, principal)])


@router.get("/tasks/{id}", response_model=RecordData)
async def get_task(id: _Id, agent: AgentDep, principal: CurrentPrincipal) -> Response:
    """How a job stands, or a call that waited for approval."""
    return JsonResponse(record_data(await _get_record(agent.reach.engine, id, principal)))


@router.post("/tasks/{id}/cancel", response_model=OutcomeData)
async def cancel_task(id: _Id, agent: AgentDep, principal: CurrentPrincipal) -> Response:
    """Stop a job, and say how it ended."""
    await _get_record(agent.reach.engine, id, principal)
    return JsonResponse(outcome_data(await agent.reach.acancel(id)))


async def _run_decision(
    engine: Engine, call_id: str, principal: Principal, decide: Callable[[], Awaitable[Outcome]]
) -> Response:
    if principal.own_approver is None:
        raise HTTPException(403, f"The caller lacks the scope {APPROVE_SCOPE}.")
    record = await _get_record(engine, call_id, principal, to_decide=True)
    return JsonResponse(outcome_data(redact(await asyncio.shield(decide()), record, principal)))


async def _get_record(engine: Engine, call_id: str, principal: Principal, *, to_decide: bool = False) -> CallRecord:
    record = await engine.ledger.get(call_id)
    if record and (may_decide if to_decide else is_own)(record, principal):
        return record
    raise HTTPException(404, "There is no call with that id.")


def _whose(principal: Principal, user: str | None) -> tuple[str | None, str | None]:
    """The tenant and the user whose approvals a request may see or revoke. None matches all."""
    tenant, only_user = decidable_by(principal)
    if only_user is None:
        return tenant, user
    if not only_user or user not in (None, only_user):
        raise HTTPException(403, f"The caller lacks the scope {APPROVE_SCOPE}.")
    return tenant, only_user
