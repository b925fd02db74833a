"""Asks the user of an MCP client to approve a call, in the client's own dialog."""

import hashlib
import json
import logging
import secrets
from dataclasses import replace
from typing import Any

from mcp import MCPError, types
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from agent_reach.engine import Engine
from agent_reach.guard.approvals import DECLINED, STILL_WAITING, CallDenial
from agent_reach.programs.tool import RUN_CODE
from agent_reach.server.auth import Principal
from agent_reach.server.mcp_relay import McpRequest
from agent_reach.text import compact_json, visible
from agent_reach.types.approval import Approval, ForUser
from agent_reach.types.call import Outcome, Status
from agent_reach.types.context import Caller

log = logging.getLogger("agent_reach.server")

MAX_QUESTION_CHARACTERS = 20_000  # nobody should approve what a dialog could not show whole

HOURS_IN_A_SESSION = 24
HOURS_WITHOUT_A_SESSION = 1

_PROCESS_SESSION = secrets.token_hex(16)
_INPUT_KEY = "approval"
# Some clients accept a form without showing it, if it has no fields, and some fill in defaults. A boolean is safer than
# a list of choices: left untouched, a checkbox gives false, and a drop-down list may give its first choice.
_FIELD = "approve"
_FORM: dict[str, Any] = {
    "type": "object",
    "properties": {_FIELD: {"type": "boolean", "title": "Approve this call"}},
    "required": [_FIELD],
}
_EXTENT_FIELD = "remember"
_EXTENT = {
    "type": "string",
    "title": "Allow this tool",
    "description": "For you alone, and with any arguments. A session counts for up to {hours} h.",
    "enum": ["once", "session", "always"],
    "enumNames": ["Once", "For this session", "Always"],
}
_FORM_CAPABILITY = types.ClientCapabilities(
    elicitation=types.ElicitationCapability(form=types.FormElicitationCapability())
)


def caller_of(principal: Principal, request: McpRequest) -> Caller:
    """Return who makes a request, and in which session of their client."""
    caller = Caller.of(principal.context, principal.conversation())
    return replace(caller, client_session=_session_of(request).client_session)


async def ask_for_approval(
    engine: Engine, principal: Principal, request: McpRequest, waiting: Outcome
) -> Outcome | types.InputRequiredResult:
    """Ask the client's user about a waiting call. If they cannot be asked, the call goes on waiting.

    From the protocol's 2026 revision on, the question is returned as the result, and the client calls again with the
    answer.
    """
    question = visible(_question_about(waiting, is_batch=engine.config.code_mode and waiting.name == RUN_CODE.name))
    can_ask = principal.own_approver is not None and request.session.check_client_capability(_FORM_CAPABILITY)
    if not can_ask or principal.is_anonymous or len(question) > MAX_QUESTION_CHARACTERS:
        return waiting
    schema = _form_for(engine, request, waiting)
    if request.protocol_version in MODERN_PROTOCOL_VERSIONS:
        form = types.ElicitRequest(params=types.ElicitRequestFormParams(message=question, requested_schema=schema))
        return types.InputRequiredResult(input_requests={_INPUT_KEY: form}, request_state=waiting.id)
    try:
        answer = await request.session.elicit_form(question, schema, request.request_id)
    except (MCPError, ValidationError) as error:
        log.warning("The client could not ask its user about %s: %s", waiting.name, error)
        return waiting
    return await _apply_answer(engine, principal, request, str(waiting.id), answer)


async def resume_with_answer(
    engine: Engine, principal: Principal, request: McpRequest, params: types.CallToolRequestParams
) -> Outcome | types.InputRequiredResult:
    """Apply the answer that a client has sent back. The client supplies the id, so the call must be its own."""
    record = await engine.ledger.get(params.request_state or "")
    caller = Caller.of(principal.context, principal.conversation())
    if record is None or not record.belongs_to(caller.conversation_key):
        return Outcome(Status.INVALID, "No call of yours waits under that id. Make the call again.")
    return await _apply_answer(engine, principal, request, record.id, (params.input_responses or {}).get(_INPUT_KEY))


def _question_about(waiting: Outcome, *, is_batch: bool) -> str:
    if not is_batch:
        return (
            f"Run {waiting.name} with these arguments?\n{json.dumps(waiting.arguments, ensure_ascii=False, indent=2)}"
        )
    lines = [f"{call['name']} {compact_json(call['arguments'])}" for call in waiting.arguments["calls"]]
    return "\n".join([f"Run these {len(lines)} calls?", *lines])


async def _apply_answer(
    engine: Engine, principal: Principal, request: McpRequest, call_id: str, answer: object
) -> Outcome | types.InputRequiredResult:
    """Decide a call. If that lets a program go on until it pauses again, ask about that too."""
    outcome = await _decide(engine, principal, request, call_id, answer)
    has_paused_again = outcome.status is Status.NEEDS_APPROVAL and outcome.id != call_id
    return await ask_for_approval(engine, principal, request, outcome) if has_paused_again else outcome


async def _decide(engine: Engine, principal: Principal, request: McpRequest, call_id: str, answer: object) -> Outcome:
    """Approve or deny the call as the form says. Only its field is a person's word, since clients act on their own too.

    The call goes on waiting if the dialog was dismissed, or accepted without an answer.
    """
    by = principal.own_approver
    if by is None or not isinstance(answer, types.ElicitResult) or answer.action == "cancel":
        return await engine.ledger.outcome_of(call_id)
    if answer.action == "decline":
        return await engine.deny(call_id, DECLINED)
    is_approved = (answer.content or {}).get(_FIELD)
    if not isinstance(is_approved, bool):
        log.warning("The client accepted the dialog about %s without an answer. %s", call_id, STILL_WAITING)
        return await engine.ledger.outcome_of(call_id)
    if is_approved:
        extent = str((answer.content or {}).get(_EXTENT_FIELD))
        for_user = {"session": _session_of(request), "always": ForUser()}.get(extent)
        return await engine.approve(call_id, Approval(by, for_user=for_user))
    return await engine.deny(call_id, CallDenial.by_person(by, ""))


def _form_for(engine: Engine, request: McpRequest, waiting: Outcome) -> dict[str, Any]:
    """A tool with a `needs_approval` function is judged call by call, so nothing more is offered for it."""
    if (tool := engine.catalog.get(waiting.name)) is None or callable(tool.needs_approval):
        return _FORM
    hours = round((_session_of(request).seconds or 0) / 3600)
    extent = _EXTENT | {"description": str(_EXTENT["description"]).format(hours=hours)}
    return _FORM | {"properties": _FORM["properties"] | {_EXTENT_FIELD: extent}}


def _session_of(request: McpRequest) -> ForUser:
    """From the 2026 revision on, HTTP has no sessions. There, the client's name and a shorter time stand for one."""
    if request.request is None:  # on stdio, a process serves one session
        return ForUser(_PROCESS_SESSION, HOURS_IN_A_SESSION * 3600)
    if request.protocol_version in MODERN_PROTOCOL_VERSIONS:
        client = request.session.client_params
        name, hours = f"client {client.client_info.name if client else ''}", HOURS_WITHOUT_A_SESSION
    else:
        name, hours = f"session {request.request.headers.get('mcp-session-id')}", HOURS_IN_A_SESSION
    return ForUser(hashlib.sha256(name.encode(errors="replace")).hexdigest(), hours * 3600)
