"""Writes and reads the rows of the ledger's table, within a transaction of `ledger.py` or `programs.py`."""

import secrets
import time
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, bindparam, select

from agent_reach.catalog.tool import is_safe_to_retry
from agent_reach.state.records import CallRecord
from agent_reach.state.tables import calls, journal, owner_columns, runs
from agent_reach.types.call import Call, Status
from agent_reach.types.context import stored_context
from agent_reach.types.references import stored_arguments

IS_PROGRAM = and_(calls.c.program.is_not(None), calls.c.program == calls.c.id)
MADE_BY_A_PROGRAM = and_(calls.c.program.is_not(None), calls.c.program != calls.c.id)
TRANSITION = calls.update().filter_by(id=bindparam("call_id"), status=bindparam("origin"))

_PROGRAM_ENDED = "This call did not run: its program has ended."


def new_row(call: Call) -> dict[str, Any]:
    """Return the row of a call with a new id, and no status yet."""
    return {
        "id": f"c_{secrets.token_hex(8)}",
        "created_at": time.time(),
        **owner_columns(call.caller.conversation_key),
        "tool": call.tool.key,
        "fingerprint": call.tool.fingerprint,
        "digest": call.digest,
        **content_columns(call),
    }


def content_columns(call: Call) -> dict[str, Any]:
    """Return the columns that say what was called, in which context and by which program."""
    program, position, _ = call.caller.position or (None, None, None)
    given = {
        "context": stored_context(call.caller.context),
        "arguments": stored_arguments(call.arguments, call.written),
        "erased": False,
    }
    return given | {"program": program, "position": position} | changed_columns(call)


def changed_columns(call: Call) -> dict[str, Any]:
    """Return both versions of a call whose arguments the approver has changed."""
    if call.asked is None:
        return {}
    asked = {"asked_arguments": stored_arguments(call.asked, call.written), "asked_digest": call.asked_digest}
    return {"arguments": stored_arguments(call.arguments, call.written), "digest": call.digest, **asked}


def claimed_columns(call: Call, claim: str) -> dict[str, Any]:
    """Return the columns that mark a call as claimed. A job first waits for its turn, so it counts as repeatable."""
    is_job = call.tool.asynchronous
    job = {
        "is_job": is_job,
        "repeatable": is_job or is_safe_to_retry(call.tool),
        "cancel_asked": False,
        "progress": None,
    }
    return {"status": Status.STARTED, "runner": claim, "text": "It is running.", "ended_at": None, **job}


def transition(connection: Connection, call_id: str, origin: Status, /, **changes: Any) -> bool:
    """Change a call if its status is still `origin`."""
    return connection.execute(TRANSITION, {"call_id": call_id, "origin": origin} | changes).rowcount == 1


def read_records(connection: Connection, among: ColumnElement[bool]) -> list[CallRecord]:
    """Return the records that match, oldest first. That of a program which has not ended comes with its calls."""
    rows = connection.execute(select(calls).where(among).order_by(calls.c.created_at)).mappings().all()
    records = map(CallRecord.from_row, rows)
    return [each.with_calls(calls_of(connection, each.id)) if each.needs_its_calls else each for each in records]


def read_record(connection: Connection, call_id: str) -> CallRecord | None:
    """Return the record with this id. The id of any pause of a program gives that program, under that id."""
    record = next(iter(read_records(connection, calls.c.id == row_id(call_id))), None)
    if record is None or (record.program is None and record.id != call_id):
        return None
    return replace(record, id=call_id) if record.program else record


def row_id(call_id: str) -> str:
    """Return the id of the row that an id names. A pause's id is that of its program, a hyphen and a number."""
    return call_id.partition("-")[0]


def calls_of(connection: Connection, program_id: str) -> list[CallRecord]:
    """Return the recorded calls of a program, in order. Of one that was made again, only the last try is returned."""
    tries = read_records(connection, MADE_BY_A_PROGRAM & (calls.c.program == program_id))
    latest = {record.caller.position: record for record in tries}
    return [latest[position] for position in sorted(filter(None, latest))]


def end_calls_of(connection: Connection, program_id: str) -> None:
    """Withdraw the waiting calls of a program that has ended, and delete its journal.

    A plan's step that stopped halfway keeps its journal, since the step may be tried again.
    """
    waiting = calls.update().where(MADE_BY_A_PROGRAM).filter_by(program=program_id, status=Status.NEEDS_APPROVAL)
    connection.execute(waiting.values(status=Status.REFUSED, text=_PROGRAM_ENDED, ended_at=time.time()))
    ended = connection.execute(select(calls.c.status, calls.c.conversation).filter_by(id=program_id)).one()
    is_a_step = select(runs.c.id).filter_by(id=ended.conversation.partition("/")[0])
    made_a_call = select(calls.c.id).where(MADE_BY_A_PROGRAM).filter_by(program=program_id).limit(1)
    if ended.status == Status.OK or not (connection.scalar(is_a_step) and connection.scalar(made_a_call)):
        connection.execute(journal.delete().filter_by(program=program_id))


def holds_program(connection: Connection, program_id: str, claim: str) -> bool:
    """Whether a program still runs under this claim. If so, nobody can take it over until the transaction ends."""
    running = select(calls.c.runner).filter_by(id=program_id, status=Status.STARTED, erased=False)
    return bool(connection.scalar(running.with_for_update(read=True)) == claim)
