"""Asks the person behind an MCP client to approve a call. Where nobody can be asked, the call stays parked."""

import json
import logging
from typing import Any

from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from agent_reach.catalog.context import Caller
from agent_reach.catalog.encoding import visible
from agent_reach.catalog.outcome import Outcome, Status
from agent_reach.reach import Reach
from agent_reach.server.grant import Grant

log = logging.getLogger("agent_reach.server")

MAX_QUESTION_CHARACTERS = 20_000  # nobody should approve what a dialog could not show whole

_KEY = "approval"
_NO_FIELDS: dict[str, Any] = {"type": "object", "properties": {}}
_FORMS = types.ClientCapabilities(elicitation=types.ElicitationCapability(form=types.FormElicitationCapability()))


async def ask(
    reach: Reach, grant: Grant, request: ServerRequestContext[Any, Any], waiting: Outcome
) -> Outcome | types.InputRequiredResult:
    """From the revision of 2026 on the question is the result, and the client calls again with the answer."""
    arguments = json.dumps(waiting.arguments, ensure_ascii=False, indent=2)
    question = visible(f"Run {waiting.name} with these arguments?\n{arguments}")
    can_ask = grant.approver is not None and request.session.check_client_capability(_FORMS)
    if not can_ask or len(question) > MAX_QUESTION_CHARACTERS:
        return waiting
    if request.protocol_version in MODERN_PROTOCOL_VERSIONS:
        form = types.ElicitRequest(params=types.ElicitRequestFormParams(message=question, requested_schema=_NO_FIELDS))
        return types.InputRequiredResult(input_requests={_KEY: form}, request_state=waiting.id)
    try:
        answer = await request.session.elicit_form(question, _NO_FIELDS, request.request_id)
    except (MCPError, ValidationError) as error:
        log.warning("The client could not ask its user about %s: %s", waiting.name, error)
        return waiting
    return await _decided(reach, grant, waiting, answer)


async def answered(reach: Reach, grant: Grant, params: types.CallToolRequestParams) -> Outcome:
    """The id comes from the client, so it counts only for the caller's own call."""
    record = await reach._approvals.record(params.request_state or "")
    if record is None or record.caller.owner != Caller.of(grant.context, None).owner:
        return Outcome(Status.INVALID, "No call of yours waits under that id. Make the call again.")
    return await _decided(reach, grant, record.outcome, (params.input_responses or {}).get(_KEY))


async def _decided(reach: Reach, grant: Grant, waiting: Outcome, answer: object) -> Outcome:
    """A dialog that was only dismissed decides nothing."""
    if grant.approver is None or not isinstance(answer, types.ElicitResult) or answer.action == "cancel":
        return waiting
    decide = reach.aapprove if answer.action == "accept" else reach.adeny
    return await decide(str(waiting.id), by=grant.approver)
