"""Calls that wait for a person. Each moves one way, so it is claimed by one process at most once."""

import json
import secrets
import time
from typing import Any

from sqlalchemy import Connection, select

from agent_reach.catalog.call import Call
from agent_reach.catalog.encoding import as_json
from agent_reach.catalog.outcome import Outcome, Status
from agent_reach.state.database import Database
from agent_reach.state.records import Record, written_context
from agent_reach.state.runners import Runners
from agent_reach.state.tables import calls

_WAITING = (
    "{name} has not run: it needs a person's approval (id {id}). "
    "Tell the user what is waiting. Do not call it again, and do not say that it is done."
)
_EXPIRED = "Nobody approved this call in time, so it did not run."
_ORPHANED = (
    "The process that ran this call died, so it may or may not have happened. "
    "Do not call it again. Tell the user that someone has to check."
)


class Calls:
    def __init__(self, database: Database, runners: Runners) -> None:
        self._database = database
        self._runners = runners

    def park(self, call: Call, seconds: float) -> Record:
        """The same call by the same caller, while it waits, is the same record."""
        same = {
            "user_id": call.caller.owner.user,
            "conversation": call.caller.owner.conversation,
            "context": written_context(call.caller.context),
            "digest": call.digest,
            "fingerprint": call.tool.fingerprint,
            "status": Status.NEEDS_APPROVAL,
        }
        now = time.time()
        with self._database.transaction() as connection:
            call_id = connection.scalar(select(calls.c.id).filter_by(**same).where(calls.c.expires_at > now))
            if call_id is None:
                call_id = f"c_{secrets.token_hex(6)}"
                row = {"id": call_id, "tool": call.tool.key, "arguments": json.dumps(call.arguments)}
                row["text"] = _WAITING.format(name=call.tool.name, id=call_id)
                connection.execute(calls.insert(), same | row | {"created_at": now, "expires_at": now + seconds})
            return Record.from_row(connection.execute(select(calls).filter_by(id=call_id)).mappings().one())

    def get(self, call_id: str) -> Record | None:
        with self._database.transaction() as connection:
            self._settle_if_lapsed(connection, call_id)
            row = connection.execute(select(calls).filter_by(id=call_id)).mappings().first()
        return None if row is None else Record.from_row(row)

    def claim(self, call_id: str, by: str | None) -> bool:
        """Approve a waiting call. Only the one caller who is told True may run it."""
        runner = self._runners.own_id()
        return self._decide(call_id, by, status=Status.STARTED, runner=runner, text="It was approved, and is running.")

    def refuse(self, call_id: str, by: str | None, text: str) -> bool:
        return self._decide(call_id, by, status=Status.REFUSED, text=text, ended_at=time.time())

    def finish(self, call_id: str, outcome: Outcome) -> None:
        ending = {"status": outcome.status, "text": outcome.text, "result_id": outcome.result_id}
        with self._database.transaction() as connection:
            _move(connection, call_id, Status.STARTED, **ending, value=as_json(outcome.value), ended_at=time.time())

    def _decide(self, call_id: str, by: str | None, **changes: Any) -> bool:
        with self._database.transaction() as connection:
            self._settle_if_lapsed(connection, call_id)
            return _move(connection, call_id, Status.NEEDS_APPROVAL, decided_by=by, decided_at=time.time(), **changes)

    def _settle_if_lapsed(self, connection: Connection, call_id: str) -> None:
        """Nobody is there to record an expiry or a crash, so the next reader does."""
        row = connection.execute(
            select(calls.c.status, calls.c.expires_at, calls.c.runner).filter_by(id=call_id)
        ).first()
        now = time.time()
        if row and row.status == Status.NEEDS_APPROVAL and row.expires_at <= now:
            _move(connection, call_id, Status.NEEDS_APPROVAL, status=Status.REFUSED, text=_EXPIRED, ended_at=now)
        elif row and row.status == Status.STARTED and not self._runners.is_alive(row.runner):
            _move(connection, call_id, Status.STARTED, status=Status.UNKNOWN, text=_ORPHANED, ended_at=now)


def _move(connection: Connection, call_id: str, origin: Status, /, **changes: Any) -> bool:
    return connection.execute(calls.update().filter_by(id=call_id, status=origin).values(changes)).rowcount == 1
