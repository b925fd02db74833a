"""Tells the application that a call waits for approval, that a job has ended, or that an outcome is unknown.

A webhook is written in the transaction that changes the ledger, so no crash can leave one without the other. The event
for callbacks is emitted once that transaction is committed. `webhooks.py` does the sending.
"""

import json
import secrets
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, select

from agent_reach.state.database import Database
from agent_reach.state.events.writer import EventWriter
from agent_reach.state.records import CallRecord
from agent_reach.state.tables import calls, outbox, owner_columns
from agent_reach.types.call import Status
from agent_reach.types.context import ConversationKey

SECONDS_CLAIMED = 120

_WORTH_ANNOUNCING = select(calls).where(
    calls.c.id == bindparam("call_id"),
    calls.c.is_job
    | (calls.c.status == Status.UNKNOWN)
    | ((calls.c.status == Status.NEEDS_APPROVAL) & calls.c.program.is_(None)),  # a program announces its own pause
)


class Delivery(NamedTuple):
    """A webhook that this process has claimed, after `failures` attempts that failed."""

    id: str
    type: str
    created_at: float
    key: ConversationKey
    data: dict[str, Any]
    failures: int
    claim: str


class Outbox:
    """The webhooks that have not been delivered yet, one row for each of the `receivers`.

    `on_added` is called when this process has committed new ones.
    """

    def __init__(self, database: Database, events: EventWriter, receivers: Collection[str]) -> None:
        self.on_added: Callable[[], None] = lambda: None
        self._database = database
        self._events = events
        self._receivers = list(receivers)

    # Adding

    def announce_request(self, connection: Connection, record: CallRecord) -> None:
        """Write the webhook of a new call that waits. Its event is emitted when its caller has been remembered."""
        self._add(connection, "approval.waiting", record)

    def announce_change(self, connection: Connection, call_id: str) -> None:
        """Announce a call that has just ended or gone back to waiting, if that is of interest to the application."""
        if (row := connection.execute(_WORTH_ANNOUNCING, {"call_id": call_id}).mappings().first()) is None:
            return
        record = CallRecord.from_row(row)
        key, name = record.caller.conversation_key, record.outcome.name
        emit = partial(self._database.after_commit, connection, self._events.emit)
        if record.status is Status.NEEDS_APPROVAL:
            self._add(connection, "approval.waiting", record)
            emit("approval", key, name, "waiting", id=call_id, arguments=record.arguments)
            return
        if record.is_job:
            self._add(connection, "job.ended", record)
            emit("job", key, name, record.status.value, id=call_id)
        if record.status is Status.UNKNOWN:
            self._add(connection, "call.unknown", record)
            emit("unknown", key, name, record.status.value, id=call_id, arguments=record.arguments, text=record.text)

    # Delivering

    def take(self, receiver: str) -> Delivery | None:
        """Claim the webhook that has been due longest. The claim ends with its process, or after `SECONDS_CLAIMED`."""
        due = select(outbox).where(outbox.c.receiver == receiver, outbox.c.due_at <= time.time())
        with self._database.transaction(about=("outbox", receiver), synced=False) as connection:
            if (row := connection.execute(due.order_by(outbox.c.due_at).limit(1)).first()) is None:
                return None
            claim = self._database.new_claim()
            taken = outbox.update().filter_by(id=row.id).values(runner=claim, due_at=time.time() + SECONDS_CLAIMED)
            connection.execute(taken)
        key = ConversationKey(row.user_id, row.conversation, row.tenant)
        return Delivery(row.id, row.type, row.created_at, key, json.loads(row.data), row.failures, claim)

    def remove(self, delivery: Delivery) -> None:
        """Remove a webhook that was delivered or given up."""
        with self._database.transaction(synced=False) as connection:
            connection.execute(outbox.delete().filter_by(id=delivery.id))

    def retry_later(self, delivery: Delivery, seconds: float) -> None:
        """Count a failed attempt, and let any process make the next one after `seconds`."""
        own = outbox.update().filter_by(id=delivery.id, runner=delivery.claim)
        with self._database.transaction(synced=False) as connection:
            connection.execute(own.values(runner=None, failures=delivery.failures + 1, due_at=time.time() + seconds))

    def recover(self, receiver: str) -> None:
        """Make the webhooks due again whose process died while it sent them."""
        claimed = select(outbox.c.runner).where(outbox.c.receiver == receiver, outbox.c.runner.is_not(None))
        with self._database.transaction(about=("outbox", receiver), synced=False) as connection:
            for claim in connection.scalars(claimed).all():
                if not self._database.is_held(claim, connection):
                    lost = outbox.update().filter_by(receiver=receiver, runner=claim)
                    connection.execute(lost.values(runner=None, due_at=outbox.c.created_at))

    def _add(self, connection: Connection, webhook_type: str, record: CallRecord) -> None:
        if not self._receivers:
            return
        outcome, key, now = record.outcome, record.caller.conversation_key, time.time()
        text = None if record.status is Status.NEEDS_APPROVAL else outcome.text
        texts = self._events.mask(key, {"arguments": record.arguments, "text": text})
        data = {"id": record.id, "tool": outcome.name, "status": record.status.value, **texts}
        row = {"type": webhook_type, "data": json.dumps(data), "created_at": now, "due_at": now, **owner_columns(key)}
        rows = [row | {"id": f"msg_{secrets.token_hex(12)}", "receiver": receiver} for receiver in self._receivers]
        connection.execute(outbox.insert(), rows)
        self._database.after_commit(connection, self.on_added)
