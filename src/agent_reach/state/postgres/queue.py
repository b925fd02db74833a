"""Jobs on Procrastinate's queue. The queue only delivers a call's id, perhaps twice: the ledger says what may run."""

import time
from enum import Enum, auto
from functools import partial

import procrastinate
from sqlalchemy import Connection, func, select, text

from agent_reach.catalog.outcome import Status
from agent_reach.state.calls import Calls
from agent_reach.state.claims import IN_THE_QUEUE, ORPHANED
from agent_reach.state.postgres.database import Postgres, driver_of
from agent_reach.state.records import Record
from agent_reach.state.tables import calls

QUEUE, TASK = "agent_reach", "agent_reach.run"
MAX_QUEUED = 100_000
MAX_WORKERS_LOST = 10

_SECONDS_BETWEEN_COUNTS = 1.0
_ANY_WORKER = text("SELECT 1 FROM procrastinate_workers WHERE last_heartbeat > now() - interval '1 minute' LIMIT 1")
_GIVEN_UP = "Each worker that took this task died. Do not start it again; tell the user."
_CANCELLED = "The task was cancelled, and its worker has died."


class Untaken(Enum):
    OVER = auto()
    HELD = auto()  # by a worker that is alive, however late its heartbeat


class Queue:
    def __init__(self, database: Postgres, ledger: Calls) -> None:
        self.conninfo = database.conninfo
        self._database = database
        self._ledger = ledger
        self._app = procrastinate.App(connector=procrastinate.SyncPsycopgConnector())  # on our connections alone
        self._counted = 0, 0.0

    def is_full(self) -> bool:
        if time.monotonic() > self._counted[1]:
            with self._database.transaction(writing=False) as connection:
                count = connection.scalar(select(func.count()).where(calls.c.status == Status.STARTED))
            self._counted = count or 0, time.monotonic() + _SECONDS_BETWEEN_COUNTS
        return self._counted[0] > MAX_QUEUED

    def has_workers(self) -> bool:
        with self._database.transaction(writing=False) as connection:
            return bool(connection.scalar(_ANY_WORKER))

    def hand_over(self, call_id: str) -> None:
        """For a job that this process has claimed. If the server is away, that happens when it is back."""
        self._database.errands.insist(partial(self._defer, call_id, self._database.own_id()))

    def new_claim(self) -> str:
        return IN_THE_QUEUE + self._database.new_claim()

    def take(self, call_id: str, claim: str) -> Record | Untaken:
        """Asked again with the same `claim`, it gives the same answer."""
        with self._database.transaction() as connection:
            row = connection.execute(select(calls).filter_by(id=call_id).with_for_update()).mappings().first()
            if row is None or row["status"] != Status.STARTED or not row["runner"].startswith(IN_THE_QUEUE):
                return Untaken.OVER
            record, holder, lost = Record.from_row(row), row["runner"].removeprefix(IN_THE_QUEUE), row["workers_lost"]
            if holder and row["runner"] != claim:
                if self._database.holds(holder, connection):
                    return Untaken.HELD
                lost += 1
                if self._ends_with_its_worker(connection, record, is_last_try=lost >= MAX_WORKERS_LOST):
                    return Untaken.OVER
            connection.execute(calls.update().filter_by(id=call_id).values(runner=claim, workers_lost=lost))
            return record

    def _defer(self, call_id: str, runner: str) -> None:
        own = calls.update().filter_by(id=call_id, status=Status.STARTED).where(calls.c.runner.startswith(runner))
        with self._database.transaction() as connection:
            if connection.execute(own.values(runner=IN_THE_QUEUE)).rowcount:
                self._app.configure_task(TASK, queue=QUEUE, connection=driver_of(connection)).defer(call_id=call_id)

    def _ends_with_its_worker(self, connection: Connection, record: Record, *, is_last_try: bool) -> bool:
        if not record.repeatable:
            status, said = Status.UNKNOWN, ORPHANED
        elif record.cancel_asked or is_last_try:
            status, said = (Status.CANCELLED, _CANCELLED) if record.cancel_asked else (Status.FAILED, _GIVEN_UP)
        else:
            self._ledger.note("lost", record.caller.owner, record.tool, record.id, "retried")
            return False
        connection.execute(
            calls.update().filter_by(id=record.id).values(status=status, text=said, ended_at=time.time())
        )
        self._ledger.note("lost", record.caller.owner, record.tool, record.id, status.value)
        return True
