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
_BEGUN = (
    *("id", "user_id", "conversation", "context", "tool", "fingerprint", "digest", "arguments", "created_at"),
    *("status", "runner", "text", "repeatable"),
)
BEGIN = INSERT.from_select(_BEGUN, select(*map(bindparam, _BEGUN)).where(~DOUBTFUL_TWIN.exists()))
FINISH = _MOVE.values({name: bindparam(name) for name in ("status", "text", "value", "ended_at")})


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
