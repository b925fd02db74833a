"""Finds and prints a call that the state remembers."""

import json

from agent_reach.catalog.outcome import Status
from agent_reach.cli.output import say
from agent_reach.errors import ConfigError
from agent_reach.reach import Reach
from agent_reach.state.records import Record
from agent_reach.views import record_data


def recorded(reach: Reach, call_id: str) -> Record:
    record = reach._state.stores.calls.get(call_id) if reach._state.exists else None
    if record is None:
        raise ConfigError(f"There is no call with the id {call_id!r} in {reach._state.location}.")
    return record


def print_record(record: Record) -> None:
    data = record_data(record)
    say(f"{record.tool}: {record.status}", "bold")
    say(json.dumps(record.arguments, ensure_ascii=False, indent=2))
    for key in ("user", "conversation", "created_at", "expires_at", "decided_by", "resolved_by", "progress"):
        if data[key]:
            say(f"{key.replace('_', ' ')}: {data[key]}", "dim")
    if record.status not in (Status.NEEDS_APPROVAL, Status.STARTED):
        say(record.text)
