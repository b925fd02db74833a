"""`reach approvals` lists and decides the calls that wait for a person."""

import sys
from contextlib import redirect_stdout
from enum import StrEnum
from typing import Annotated

import typer

from agent_reach.agent.agent import DEFAULT_CONVERSATION, Agent
from agent_reach.agent.results import Run
from agent_reach.cli.options import (
    AsJson,
    BaseUrl,
    ConfigFile,
    ModelName,
    StateFile,
    TenantFilter,
    ToolFiles,
    load_callbacks,
    load_tools,
    open_agent,
)
from agent_reach.cli.output import echo, print_error, print_json, print_outcome, print_table, user_label
from agent_reach.cli.records import follow_job, get_record, login_name, print_record
from agent_reach.cli.run import print_run, resume_run, run_data
from agent_reach.engine import Engine
from agent_reach.errors import ConfigError, ModelError
from agent_reach.serialization import outcome_data, record_data
from agent_reach.state.records import CallRecord
from agent_reach.text import compact_json, shorten
from agent_reach.types.call import Outcome, Status

_WENT_ON = (Status.OK, Status.NEEDS_APPROVAL)  # how a program may stand after any decision


class ApprovalAction(StrEnum):
    """What `reach approvals` is asked to do."""

    LIST = "list"
    SHOW = "show"
    APPROVE = "approve"
    DENY = "deny"
    RESOLVE = "resolve"
    REVOKE = "revoke"


def approvals(
    action: Annotated[ApprovalAction, typer.Argument(help="What to do.")] = ApprovalAction.LIST,
    target: Annotated[str, typer.Argument(metavar="[ID]", help="A call's id; for revoke, a tool's name.")] = "",
    always: Annotated[bool, typer.Option("--always", help="Approve: and ask no more for this tool.")] = False,
    arguments: Annotated[str | None, typer.Option(help="Approve: with all these arguments instead, as JSON.")] = None,
    reason: Annotated[str, typer.Option(help="Deny: what the model is told.")] = "",
    happened: Annotated[bool | None, typer.Option("--happened/--not-happened", help="Resolve: what you found.")] = None,
    user: Annotated[str | None, typer.Option(help="Revoke: only what this user was allowed.")] = None,
    tenant: TenantFilter = None,
    tools: ToolFiles = None,
    state: StateFile = None,
    model: ModelName = None,
    base_url: BaseUrl = None,
    as_json: AsJson = False,
    _: ConfigFile = None,
) -> None:
    """List and decide the calls that wait for a person: for approval, or because their outcome is unknown."""
    if action is not ApprovalAction.LIST and not target:
        raise ConfigError(f"Say which: reach approvals {action} {'TOOL' if action is ApprovalAction.REVOKE else 'ID'}.")
    if action is ApprovalAction.RESOLVE and happened is None:
        raise ConfigError("Say what you found: --happened or --not-happened.")
    if arguments is not None and action is not ApprovalAction.APPROVE:
        raise ConfigError("--arguments goes only with approve.")
    if user is not None and action is not ApprovalAction.REVOKE:
        raise ConfigError("--user goes only with revoke.")
    with open_agent(
        tools, state=state, model=model, base_url=base_url, needs_tools=action is ApprovalAction.APPROVE
    ) as agent:
        reach = agent.reach
        engine = reach.engine
        by = login_name()
        if action is ApprovalAction.LIST:
            return _list(engine, tenant, as_json=as_json)
        if action is ApprovalAction.REVOKE:
            return _revoke(engine, target, tenant, user)
        record = get_record(engine, target)
        if tenant not in (None, record.caller.tenant):
            raise ConfigError(f"The call {target} does not belong to the tenant {tenant!r}.")
        if action is ApprovalAction.SHOW:
            return print_record(record, as_json=as_json)
        with redirect_stdout(sys.stderr):
            if action is not ApprovalAction.APPROVE:
                (load_tools if record.program_id else load_callbacks)(reach, tools)  # a program goes on
            if action is ApprovalAction.APPROVE:
                outcome = follow_job(engine, reach.approve(target, by=by, always=always, arguments=arguments))
                expected = Status.OK
            elif action is ApprovalAction.DENY:
                outcome = reach.deny(target, reason, by=by)
                expected = Status.REFUSED
            else:
                outcome = reach.resolve(target, happened=bool(happened), by=by)
                expected = Status.OK if happened else Status.FAILED
            has_run = action is ApprovalAction.APPROVE and outcome.status is Status.OK
            if record.program_id:  # it goes on after any decision, and `resolve` tells only of the one call
                has_run = get_record(engine, record.program_id).status is Status.OK
            run = _resume_plan(agent, record) if has_run else None
    _print_decision(outcome, run, as_json=as_json)
    is_as_decided = outcome.status is expected or (record.is_part_of_a_pause and outcome.status in _WENT_ON)
    raise typer.Exit(int(not is_as_decided or (run is not None and run.status is not Status.OK)))


def _resume_plan(agent: Agent, record: CallRecord) -> Run | None:
    """Resume the plan that an approved call belongs to, if any. A conversation is left for its user to resume."""
    conversation_key = record.caller.conversation_key
    if (run_id := conversation_key.run_id) and agent.reach.engine.state.stores.runs.get(run_id):
        if agent.reach.engine.handovers.is_held_elsewhere(record):  # its later steps need the same session
            echo(
                f"The rest of the plan {run_id} runs when the application that started it resumes it.", "dim", err=True
            )
            return None
        try:
            return resume_run(agent, run_id)
        except ModelError as error:
            print_error(f"{error}\nThe call has run. For the rest of its plan: reach run --resume {run_id}")
    elif conversation_key.conversation not in ("", DEFAULT_CONVERSATION):
        echo(f"The model is told when the conversation {conversation_key.conversation} goes on.", "dim", err=True)
    return None


def _print_decision(outcome: Outcome, run: Run | None, *, as_json: bool) -> None:
    if as_json:
        print_json(outcome_data(outcome) | ({"run": run_data(run)} if run else {}))
        return
    print_outcome(outcome)
    if run is not None and run.text != outcome.text:
        print_run(run)


def _revoke(engine: Engine, name: str, tenant: str | None, user: str | None) -> None:
    state = engine.state
    for_tenants = state.exists and user is None and state.stores.auto_approved.remove(name, tenant)
    for_users = state.exists and state.stores.user_approvals.remove(name, tenant, user)
    if not (for_tenants or for_users):
        raise ConfigError(f"{name!r} was not allowed for good.")
    echo(f"{name} needs approval again.")


def _list(engine: Engine, tenant: str | None, *, as_json: bool) -> None:
    records = engine.ledger.pending(tenant=tenant)
    allowed = engine.approvals.allowed(tenant)
    if as_json:
        print_json(list(map(record_data, records)))
        return
    rows = [
        [
            r.id,
            r.status.value,
            r.tool,
            shorten(compact_json(r.arguments), 60),
            user_label(r.caller.user, r.caller.tenant),
        ]
        for r in records
    ]
    if rows:
        print_table(["Id", "Status", "Tool", "Arguments", "User"], rows)
    else:
        echo("Nothing is waiting.")
    if allowed:
        echo(f"\nAllowed without asking: {', '.join(allowed)}.")
