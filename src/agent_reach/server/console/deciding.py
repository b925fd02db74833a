"""Answers the queue's forms, so that one gesture decides only what the person was looking at.

- A form names one call or batch, and the version of it that was shown. If that has changed, nothing is decided.
- Every decision leads to a page with no button that decides, so a second click has nothing to land on.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import Form
from starlette.background import BackgroundTask
from starlette.responses import Response

from agent_reach.agent.agent import Agent
from agent_reach.errors import ReachError
from agent_reach.guard.approvals import STILL_WAITING
from agent_reach.server.approvers import approval_by, decidable_by, may_decide
from agent_reach.server.console.approvals import review
from agent_reach.server.console.page import CurrentPage, Notice, PageContext, page_router
from agent_reach.server.console.standing import digest_of, version_of, waits_for_approval
from agent_reach.state.records import CallRecord
from agent_reach.text import shorten
from agent_reach.types.call import Outcome, Status

log = logging.getLogger("agent_reach.server")

router = page_router()

SECONDS_TO_ANSWER = 3.0  # after which the call's page shows that it is running
SECONDS_BETWEEN_TRIES = 0.5

_Field = Annotated[str, Form()]
_Flag = Annotated[bool, Form()]
_MAX_DETAIL_CHARACTERS = 2000
_TOO_LATE = Notice("warn", "approvals.too_late")


@router.post("/console/approvals/approve")
async def approve(
    ctx: CurrentPage,
    id: _Field,
    seen: _Field = "",
    arguments: _Field = "",
    is_edited: _Flag = False,
    always: _Flag = False,
) -> Response:
    """Run a waiting call or batch, perhaps with other arguments, and perhaps allow its tools from now on."""
    if isinstance(record := await _waiting(ctx, id, seen, waits_for_approval), Response):
        return record
    if is_edited and not ctx.signed_in.may_edit:
        return _show(ctx, record, Notice("bad", "approvals.may_not_edit"))
    if is_edited and not arguments.strip():
        return await asyncio.to_thread(review, ctx, id, notice=Notice("bad", "approvals.no_arguments"))
    approval = approval_by(ctx.signed_in, arguments if is_edited else None, always=always)
    outcome, rest = await _decide(ctx, record, ctx.engine.approve(id, approval))
    if outcome is None or not outcome.text.endswith(STILL_WAITING) or outcome.status is Status.OK:
        return await _report(ctx, id, rest, lambda after: not after.was_denied)
    notice = Notice("bad", "approvals.did_not_run", record.outcome.name, shorten(outcome.text, _MAX_DETAIL_CHARACTERS))
    if is_edited:  # what was typed must not be lost
        return await asyncio.to_thread(review, ctx, id, notice=notice, typed=arguments)
    return _show(ctx, record, notice)


@router.post("/console/approvals/deny")
async def deny(ctx: CurrentPage, id: _Field, seen: _Field = "", reason: _Field = "") -> Response:
    """Refuse a waiting call or batch, or end an interrupted program."""
    if isinstance(record := await _waiting(ctx, id, seen, waits_for_approval), Response):
        return record
    _, rest = await _decide(ctx, record, ctx.reach.adeny(id, reason.strip(), by=ctx.approver))
    return await _report(ctx, id, rest, lambda after: after.was_denied or after.program is not None)


@router.post("/console/approvals/resolve")
async def resolve(ctx: CurrentPage, id: _Field, happened: _Flag, seen: _Field = "") -> Response:
    """Record whether a call with an unknown outcome happened."""
    if isinstance(record := await _waiting(ctx, id, seen, lambda record: record.waits_for_a_check), Response):
        return record
    _, rest = await _decide(ctx, record, ctx.reach.aresolve(id, happened=happened, by=ctx.approver))
    return await _report(ctx, id, rest, lambda after: after.status is (Status.OK if happened else Status.FAILED))


@router.post("/console/approvals/accept")
def accept(ctx: CurrentPage, id: _Field, tool: _Field = "", seen: _Field = "") -> Response:
    """Accept an MCP server's new definition of a tool."""
    if not ctx.signed_in.is_owner:
        return ctx.error_page(403, "approvals.only_the_owner")
    if ctx.reach.accept(id, by=ctx.approver):
        notice = Notice("good", "approvals.accepted")
    elif (pin := ctx.engine.state.stores.pins.get(tool)) and pin.offered:
        notice = Notice("warn", "approvals.changed_again", tool)
    else:
        was_accepted = pin is not None and digest_of(pin.accepted) == seen
        notice = Notice("warn", "approvals.accepted_before" if was_accepted else "approvals.change_gone", tool)
    return ctx.redirect("approvals/done", notice)


@router.post("/console/approvals/revoke")
def revoke(ctx: CurrentPage, tool: _Field, tenant: _Field = "", user: _Field = "", for_all: _Flag = False) -> Response:
    """Make a tool ask again, for one user or `for_all` users of a tenant."""
    stores, (own_tenant, own_user) = ctx.engine.state.stores, decidable_by(ctx.signed_in)
    if own_tenant not in (None, tenant) or own_user not in (None, None if for_all else user):
        return ctx.error_page(403, "approvals.not_yours")
    if for_all:
        was_allowed = stores.auto_approved.remove(tool, tenant, exact=True)
    else:
        was_allowed = stores.user_approvals.remove(tool, tenant, user, exact=True)
    notice = Notice("good", "approvals.revoked", tool) if was_allowed else Notice("warn", "approvals.not_allowed", tool)
    return ctx.redirect("approvals/done", notice)


async def _waiting(
    ctx: PageContext, call_id: str, seen: str, waits: Callable[[CallRecord], bool]
) -> CallRecord | Response:
    """Return the call if this person can decide it as they saw it, and otherwise the page that says why not."""
    record: CallRecord | None = await ctx.engine.ledger.get(call_id)
    if record is None or not may_decide(record, ctx.signed_in):
        return ctx.redirect("approvals/done", Notice("bad", "approvals.no_call"))
    if not waits(record):
        return _show(ctx, record, _TOO_LATE)
    if seen and seen != version_of(record):
        return _show(ctx, record, Notice("warn", "approvals.changed"))
    return record


async def _decide(
    ctx: PageContext, record: CallRecord, decision: Coroutine[Any, Any, Outcome]
) -> tuple[Outcome | None, asyncio.Task[None]]:
    """Return a decision's outcome if it comes soon, and the task that sees it and its plan to the end.

    A closed tab cuts neither short.
    """
    deciding = asyncio.create_task(decision)
    rest = asyncio.create_task(_then_resume_plan(ctx.request.app.state.agent, record, deciding))
    await asyncio.wait([rest], timeout=SECONDS_TO_ANSWER)
    return deciding.result() if deciding.done() else None, rest


async def _then_resume_plan(agent: Agent, record: CallRecord, deciding: asyncio.Task[Outcome]) -> None:
    engine, run_id = agent.reach.engine, record.caller.conversation_key.run_id
    try:
        await deciding
        if not run_id or await asyncio.to_thread(engine.state.stores.runs.status_of, run_id) is None:
            return
        if await asyncio.to_thread(engine.handovers.is_held_elsewhere, record):  # its later steps need that session
            return
        # If it is being run elsewhere, it may have gone past this step before the decision.
        while (await agent.plan_runner(None).resume(run_id, None, retry=False)).status is Status.STARTED:  # noqa: ASYNC110
            await asyncio.sleep(SECONDS_BETWEEN_TRIES)
    except ReachError as error:
        log.error("What waited for %s could not go on. %s", record.id, error)


async def _report(
    ctx: PageContext, call_id: str, rest: asyncio.Task[None], is_as_decided: Callable[[CallRecord], bool]
) -> Response:
    """Lead to the call's page. The request stays open until the `rest` is done, so that a shutdown waits for it."""
    after = await ctx.engine.ledger.get(call_id)
    was_beaten = rest.done() and after is not None and not is_as_decided(after)
    response = ctx.redirect("calls/one", _TOO_LATE if was_beaten else None, id=call_id)
    response.background = BackgroundTask(asyncio.wait, [rest])
    return response


def _show(ctx: PageContext, record: CallRecord, notice: Notice) -> Response:
    return ctx.redirect("calls/one", notice, id=record.id)
