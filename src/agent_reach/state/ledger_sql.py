"""The statements that the ledger's moves are made of."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, select

from agent_reach.catalog.call import Call
from agent_reach.catalog.outcome import Status
from agent_reach.state.records import Record
from agent_reach.state.tables import calls

# Whoever was told "unknown" may be trying again for that very reason, so a late success does not lift the refusal.
UNSEEN_SUCCESS = (
    calls.c.late & (calls.c.status == Status.OK) & calls.c.resolved_by.is_(None) & (calls.c.conversation != "")
)

# Building a statement takes longer than running it, so those of every call are built once.
INSERT = calls.insert()
_MOVE = calls.update().filter_by(id=bindparam("call_id"), status=bindparam("origin"))
DOUBTFUL_TWIN = (
    select(calls.c.id)
    .where((calls.c.status != Status.OK) | calls.c.late)
    .filter_by(user_id=bindparam("user_id"), conversation=bindparam("conversation"), digest=bindparam("digest"))
    .limit(1)
)

# For SQLite, on the event loop. However many twins have gone before, only the open calls and the latest twin are read:
# the + keeps it from going through them all by their index.
BEGIN_AT_ONCE = """
    INSERT INTO reach_calls (
        id, user_id, conversation, context, tool, fingerprint, digest, arguments, created_at,
        status, runner, text, repeatable
    )
    SELECT
        :id, :user_id, :conversation, :context, :tool, :fingerprint, :digest, :arguments, :created_at,
        :status, :runner, :text, :repeatable
    WHERE NOT EXISTS (
        SELECT 1 FROM reach_calls WHERE status IN ('started', 'unknown')
        AND +user_id = :user_id AND conversation = :conversation AND digest = :digest
    ) AND coalesce((
        SELECT status = 'ok' FROM reach_calls
        WHERE user_id = :user_id AND conversation = :conversation AND digest = :digest ORDER BY rowid DESC LIMIT 1
    ), 1)
"""
FINISH_AT_ONCE = """
    UPDATE reach_calls SET status = :status, text = :text, value = :value, ended_at = :ended_at
    WHERE id = :id AND status = 'started'
"""


def twins(call: Call) -> ColumnElement[bool]:
    owner = call.caller.owner
    return (
        (calls.c.user_id == owner.user) & (calls.c.conversation == owner.conversation) & (calls.c.digest == call.digest)
    )


def records(connection: Connection, among: ColumnElement[bool]) -> list[Record]:
    return list(
        map(Record.from_row, connection.execute(select(calls).where(among).order_by(calls.c.created_at)).mappings())
    )


def move(connection: Connection, call_id: str, origin: Status, /, **changes: Any) -> bool:
    return connection.execute(_MOVE, {"call_id": call_id, "origin": origin} | changes).rowcount == 1
