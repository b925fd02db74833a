"""`reach tasks`."""

from enum import StrEnum
from typing import Annotated

import typer

from agent_reach.catalog.outcome import Status
from agent_reach.catalog.tokens import shorten
from agent_reach.cli.options import AsJson, StateFile, ToolFiles, opened
from agent_reach.cli.output import print_json, print_table, say
from agent_reach.cli.records import print_record, recorded
from agent_reach.errors import ConfigError
from agent_reach.state.records import Record
from agent_reach.views import moment, record_data


class Action(StrEnum):
    LIST = "list"
    SHOW = "show"
    CANCEL = "cancel"


def tasks(
    action: Annotated[Action, typer.Argument(help="What to do.")] = Action.LIST,
    task_id: Annotated[str, typer.Argument(metavar="[ID]", help="A task's id.")] = "",
    tools: ToolFiles = None,
    state: StateFile = None,
    as_json: AsJson = False,
) -> None:
    """List the jobs that run in the background or did lately, show one, or cancel one."""
    if action is not Action.LIST and not task_id:
        raise ConfigError(f"Say which: reach tasks {action} ID.")
    with opened(tools, state=state, needs_tools=False) as reach:
        if action is Action.LIST:
            records = reach._state.stores.calls.jobs() if reach._state.exists else []
        else:
            was_running = recorded(reach, task_id).status is Status.STARTED
            if action is Action.CANCEL:
                reach.cancel(task_id)
            records = [recorded(reach, task_id)]
    if action is Action.LIST:
        print_json(list(map(record_data, records))) if as_json else _print_tasks(records)
        return
    print_json(record_data(records[0])) if as_json else print_record(records[0])
    if action is Action.CANCEL and not (was_running and records[0].status is Status.CANCELLED):
        raise typer.Exit(1)


def _print_tasks(records: list[Record]) -> None:
    rows = [
        [r.id, r.status.value, r.tool, (moment(r.created_at) or "")[:19], r.caller.owner.user, _progress(r)]
        for r in records
    ]
    print_table(["Id", "Status", "Tool", "Made", "User", "Progress"], rows) if rows else say("There are no tasks.")


def _progress(record: Record) -> str:
    if record.status is not Status.STARTED:
        return ""
    return "waiting for its turn" if record.progress is None else shorten(record.progress, 60)
