"""Says which recorded calls a caller may see and decide. The HTTP API and the console both keep to this."""

from dataclasses import replace

from agent_reach.server.auth import Principal
from agent_reach.state.records import CallRecord
from agent_reach.types.approval import Approval, ForUser
from agent_reach.types.call import Outcome, Status
from agent_reach.types.context import Caller

_NOT_SHOWN = "The result is for the user who made the call."
_WITHOUT_RESULT = (Status.NEEDS_APPROVAL, Status.INVALID, Status.REFUSED, Status.UNKNOWN)


def is_own(record: CallRecord, principal: Principal) -> bool:
    """Whether a call is this caller's. The owner counts as everyone."""
    caller = Caller.of(principal.context, principal.conversation())
    return principal.is_owner or record.belongs_to(caller.conversation_key)


def may_decide(record: CallRecord, principal: Principal) -> bool:
    """Whether a caller may decide this call: an approver any of their tenant's, and others at most their own."""
    if principal.approver is not None:
        return principal.tenant in (None, record.caller.tenant)
    return principal.own_approver is not None and is_own(record, principal)


def decidable_by(principal: Principal) -> tuple[str | None, str | None]:
    """Return the tenant and the user whose calls an approver, or a user who approves their own, has. None is all."""
    if principal.approver is not None:
        return principal.tenant, None
    caller = Caller.of(principal.context, None)
    return caller.tenant, caller.user


def approval_by(principal: Principal, arguments: object, *, always: bool) -> Approval:
    """Return a caller's approval. An approver's `always` covers the call's tenant, and a user's only that user."""
    for_user = ForUser() if always and principal.approver is None else None
    return Approval(principal.own_approver, arguments, always and for_user is None, for_user)


def redact(outcome: Outcome, record: CallRecord, principal: Principal) -> Outcome:
    """Hide the result of another user's call. An approver learns only how it ended, or why it did not run."""
    if is_own(record, principal) or outcome.status in _WITHOUT_RESULT:
        return outcome
    arguments = outcome.arguments if record.expires_at else {}
    return replace(outcome, text=_NOT_SHOWN, value=None, result_id=None, images=(), progress=None, arguments=arguments)
