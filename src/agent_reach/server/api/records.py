"""Approvals and tasks. Another user's call looks like none, except to those who are to decide it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path
from starlette.responses import Response

from agent_reach.catalog.outcome import Outcome, Status
from agent_reach.reach import Reach
from agent_reach.server.api import bodies
from agent_reach.server.api.answering import Asker, Data, Served
from agent_reach.server.grant import APPROVE, Grant
from agent_reach.state.records import Record
from agent_reach.views import outcome_data, record_data

router = APIRouter()

_Id = Annotated[str, Path(max_length=64, pattern=r"^[0-9A-Za-z_-]+$")]
_NOT_SHOWN = "The result is for the user who made the call."


@router.get("/approvals", response_model=list[bodies.Record])
def list_approvals(agent: Served, asker: Asker) -> Response:
    """The calls that wait to be approved or resolved: everyone's for an approver, else your own."""
    records = agent.reach._state.stores.calls.for_a_person()
    shown = [record for record in records if asker.approver is not None or _is_own(record, asker)]
    return Data([record_data(record) | outcome_data(_as_seen(record.outcome, record, asker)) for record in shown])


@router.post("/approvals/{id}/approve", response_model=bodies.Outcome)
async def approve(id: _Id, agent: Served, asker: Asker) -> Response:
    """Run a call that waits. Approving it again gives the first outcome."""
    return await _decided(agent.reach, id, asker, lambda: agent.reach.aapprove(id, by=asker.approver))


@router.post("/approvals/{id}/deny", response_model=bodies.Outcome)
async def deny(id: _Id, agent: Served, asker: Asker, body: bodies.Denial | None = None) -> Response:
    """Refuse a call that waits."""
    reason = body.reason if body else ""
    return await _decided(agent.reach, id, asker, lambda: agent.reach.adeny(id, reason, by=asker.approver))


@router.post("/approvals/{id}/resolve", response_model=bodies.Outcome)
async def resolve(id: _Id, body: bodies.Resolution, agent: Served, asker: Asker) -> Response:
    """Settle a call whose outcome is unknown, once a person has checked."""
    reach, by = agent.reach, asker.approver
    return await _decided(reach, id, asker, lambda: reach.aresolve(id, happened=body.happened, by=by))


@router.get("/tasks", response_model=list[bodies.Record])
def list_tasks(agent: Served, asker: Asker) -> Response:
    """Your jobs that run, and the newest of the others."""
    jobs = agent.reach._state.stores.calls.jobs(None if asker.is_owner else asker.context.user)
    return Data(list(map(record_data, jobs)))


@router.get("/tasks/{id}", response_model=bodies.Record)
async def get_task(id: _Id, agent: Served, asker: Asker) -> Response:
    """How a job stands, or a call that waited for approval."""
    return Data(record_data(await _recorded(agent.reach, id, asker)))


@router.post("/tasks/{id}/cancel", response_model=bodies.Outcome)
async def cancel_task(id: _Id, agent: Served, asker: Asker) -> Response:
    """Stop a job, and say how it ended."""
    await _recorded(agent.reach, id, asker)
    return Data(outcome_data(await agent.reach.acancel(id)))


async def _decided(reach: Reach, call_id: str, asker: Grant, decide: Callable[[], Awaitable[Outcome]]) -> Response:
    if asker.approver is None:
        raise HTTPException(403, f"This token lacks the scope {APPROVE}.")
    record = await _recorded(reach, call_id, None)
    return Data(outcome_data(_as_seen(await asyncio.shield(decide()), record, asker)))


async def _recorded(reach: Reach, call_id: str, asker: Grant | None) -> Record:
    record = await reach._approvals.record(call_id)
    if record is None or (asker is not None and not _is_own(record, asker)):
        raise HTTPException(404, "There is no call with that id.")
    return record


def _as_seen(outcome: Outcome, record: Record, asker: Grant) -> Outcome:
    """An approver learns how another's call ended, or why it did not run, and not what it gave."""
    if _is_own(record, asker) or outcome.status in (Status.NEEDS_APPROVAL, Status.REFUSED, Status.UNKNOWN):
        return outcome
    arguments = outcome.arguments if record.expires_at else {}
    return replace(outcome, text=_NOT_SHOWN, value=None, result_id=None, arguments=arguments)


def _is_own(record: Record, asker: Grant) -> bool:
    return asker.is_owner or record.caller.owner.user == asker.context.user
