"""The ledger: every call with side effects, and every job, written down before it runs.

    needs_approval ─▶ started ─▶ how it ended
          └─▶ refused     └─▶ unknown ─▶ ok or failed, by a late result or a person

Each move is a compare-and-set, so it is made by one process at most.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, select

from agent_reach.catalog.call import Call
from agent_reach.catalog.context import Owner
from agent_reach.catalog.outcome import Outcome, Status, Stop
from agent_reach.errors import StateError
from agent_reach.state.claims import ORPHANED, ORPHANED_BUT_SAFE, settle_lapsed
from agent_reach.state.database import Database
from agent_reach.state.events.event import Kind
from agent_reach.state.events.journal import Journal
from agent_reach.state.ledger_sql import (
    BEGIN_AT_ONCE,
    DOUBTFUL_TWIN,
    FINISH_AT_ONCE,
    INSERT,
    UNSEEN_SUCCESS,
    move,
    records,
    twins,
)
from agent_reach.state.records import Record, ending, new_row, running, written_context
from agent_reach.state.runs import Runs
from agent_reach.state.tables import calls

SECONDS_IN_MEMORY = 86_400
JOBS_LISTED = 100

_OPEN = (Status.NEEDS_APPROVAL, Status.STARTED, Status.UNKNOWN)
_WAITING = (
    "{name} has not run: it needs a person's approval (id {id}). "
    "Tell the user what is waiting. Do not call it again, and do not say that it is done."
)
_UNRECORDED = "It did not run: it could not be recorded."
_RUNNING_AS_JOB = 'The same call is already running. Call get_task(task_id="{id}").'
_IN_DOUBT = (
    "The same call (id {id}) may already have happened, so it is refused until a person has checked. Tell the user."
)
_HAPPENED_LATE = "The same call (id {id}) did happen, so it is refused until a person has checked. {text}"


class Calls:
    """`park`, `begin` and `claim` raise `Stop` while the same call in that conversation is in doubt."""

    def __init__(self, database: Database, journal: Journal, runs: Runs) -> None:
        self._journal = journal
        self._runs = runs
        self._database = database
        self._pruned_at = time.time()

    def park(self, call: Call, seconds: float) -> Record:
        """The same call by the same caller, while it waits, is the same record."""
        same = {"context": written_context(call.caller.context), "fingerprint": call.tool.fingerprint}
        with self._database.transaction(about=_subject(call)) as connection:
            self._refuse_if_in_doubt(connection, call)
            call_id = connection.scalar(
                select(calls.c.id).where(twins(call)).filter_by(status=Status.NEEDS_APPROVAL, **same)
            )
            if call_id is None:
                call_id = self._insert(connection, call, status=Status.NEEDS_APPROVAL, expires_at=time.time() + seconds)
                move(connection, call_id, Status.NEEDS_APPROVAL, text=_WAITING.format(name=call.tool.name, id=call_id))
            return records(connection, calls.c.id == call_id)[0]

    def begin(self, call: Call) -> str:
        """Claim a call that needs no approval. One that is safe to repeat and was cut short keeps its id."""
        with self._claiming(call) as (connection, claimed):
            user, conversation = call.caller.owner
            alike = {"user_id": user, "conversation": conversation, "digest": call.digest}
            if not connection.scalar(DOUBTFUL_TWIN, alike):
                return self._insert(connection, call, **claimed)
            self._refuse_if_in_doubt(connection, call)
            latest = select(calls).where(twins(call)).order_by(calls.c.created_at.desc())
            last = connection.execute(latest.limit(1)).first() if call.tool.idempotent else None
            if last is not None and _is_unsure(last) and move(connection, last.id, last.status, **claimed):
                return str(last.id)
            return self._insert(connection, call, **claimed)

    def begin_at_once(self, call: Call) -> str | None:
        """As `begin`, with no wait for the disk or for another writer. None if it takes `begin`.

        A conversation may go on after a power cut, so its claims must be on the disk first.
        """
        database = self._database
        if call.is_weighty or call.caller.owner.conversation or not database.is_at_hand or self._is_time_to_prune:
            return None
        row = new_row(call) | running(call, claim := database.new_claim())
        with database.errands.on_failure(partial(self._withdraw, call, claim)):
            return row["id"] if database.write_at_once(BEGIN_AT_ONCE, row) else None

    def finish_at_once(self, call_id: str, outcome: Outcome) -> bool:
        """As `finish`, for a short success that need not be synced. False if it takes `finish`."""
        if not self._database.is_at_hand or outcome.status is not Status.OK or outcome.result_id is not None:
            return False
        with suppress(StateError):
            return self._database.write_at_once(FINISH_AT_ONCE, ending(outcome) | {"id": call_id})
        return False

    def first_try(self, call_id: str, call: Call) -> str:
        """The id of the call that this one makes again, because none since has ended for sure. Else its own."""
        others = select(calls).where(
            twins(call), calls.c.id != call_id, calls.c.status.not_in([Status.REFUSED, Status.NEEDS_APPROVAL])
        )
        with self._database.transaction() as connection:
            self._settle_lapsed(connection, twins(call))
            rows = connection.execute(others.order_by(calls.c.created_at.desc()))
            return [call_id, *(row.id for row in takewhile(_is_unsure, rows))][-1]

    def claim(self, call_id: str, call: Call, by: str | None) -> bool:
        """Approve a waiting call, or take up one that was cut short. Only who is told True may run it."""
        with self._claiming(call) as (connection, claimed):
            self._settle_lapsed(connection, twins(call))
            record = records(connection, calls.c.id == call_id)[0]
            if not record.can_be_approved:
                return False
            self._refuse_if_in_doubt(connection, call)
            decision = {} if record.was_cut_short else {"decided_by": by, "decided_at": time.time()}
            return move(connection, call_id, record.status, **claimed, **decision)

    def refuse(self, call_id: str, by: str | None, text: str) -> bool:
        decision = {"decided_by": by, "decided_at": time.time()}
        return self._end(call_id, Status.NEEDS_APPROVAL, status=Status.REFUSED, text=text, **decision)

    def resolve(self, call_id: str, by: str | None, status: Status, text: str) -> bool:
        """False if it was in no doubt. A late result stands, whatever the person found."""
        if self._end(call_id, Status.UNKNOWN, status=status, text=text, resolved_by=by or ""):
            return True
        with self._database.transaction() as connection:
            connection.execute(calls.update().where(UNSEEN_SUCCESS, calls.c.id == call_id).values(resolved_by=by or ""))
        return False

    def finish(
        self, call_id: str, outcome: Outcome, *, late: bool = False, synced: bool = True, if_ours: bool = False
    ) -> bool:
        """An approved call that was refused a start, as by its rate limit, goes back to waiting.

        `if_ours` is for a job that did not begin here, and so may have elsewhere.
        If this raises, the ending is recorded when the state is back.
        """
        record = partial(self._finish, call_id, outcome, late=late, if_ours=if_ours)
        with self._database.errands.on_failure(record):
            return record(synced=synced)

    def get(self, call_id: str) -> Record | None:
        with self._database.transaction() as connection:
            self._settle_lapsed(connection, calls.c.id == call_id)
            return next(iter(records(connection, calls.c.id == call_id)), None)

    def for_a_person(self) -> list[Record]:
        """Those that wait for approval, and those that wait to be resolved."""
        with self._database.transaction() as connection:
            self._settle_lapsed(connection, calls.c.status.in_(_OPEN))
            return records(connection, calls.c.status.in_([Status.NEEDS_APPROVAL, Status.UNKNOWN]) | UNSEEN_SUCCESS)

    def jobs(self, user: str | None = None) -> list[Record]:
        """All that run, and the newest of the others."""
        jobs = calls.c.is_job if user is None else calls.c.is_job & (calls.c.user_id == user)
        newest = select(calls.c.id).where(jobs).order_by(calls.c.created_at.desc()).limit(JOBS_LISTED)
        with self._database.transaction() as connection:
            self._settle_lapsed(connection, calls.c.is_job)
            return records(connection, jobs & ((calls.c.status == Status.STARTED) | calls.c.id.in_(newest)))

    def last_of(self, owner: Owner) -> Record | None:
        own = (calls.c.user_id == owner.user) & (calls.c.conversation == owner.conversation)
        with self._database.transaction() as connection:
            self._settle_lapsed(connection, own)
            return next(reversed(records(connection, own)), None)

    def note(self, kind: Kind, owner: Owner, tool: str, call_id: str, status: str) -> None:
        self._journal.note(kind, owner, tool.partition("@")[0], status, id=call_id)

    @contextmanager
    def _claiming(self, call: Call) -> Iterator[tuple[Connection, dict[str, Any]]]:
        """Gives the columns of a claimed call."""
        claim = self._database.new_claim()
        with self._database.claiming(partial(self._withdraw, call, claim), about=_subject(call)) as connection:
            yield connection, running(call, claim)

    def _withdraw(self, call: Call, claim: str) -> None:
        with self._database.transaction(about=_subject(call)) as connection:
            if call_id := connection.scalar(select(calls.c.id).where(twins(call)).filter_by(runner=claim)):
                _record_ending(connection, call_id, Status.STARTED, call.ended(Status.REFUSED, _UNRECORDED), claim)

    def _finish(self, call_id: str, outcome: Outcome, *, late: bool, if_ours: bool, synced: bool = True) -> bool:
        """A process that was cut off from the state may have been taken for dead, and still knows best."""
        own = self._database.own_id()
        with self._database.transaction(synced=synced) as connection:
            if if_ours and own not in (
                connection.scalar(select(calls.c.runner).filter_by(id=call_id).with_for_update()) or ""
            ):
                return False
            if _record_ending(connection, call_id, Status.UNKNOWN if late else Status.STARTED, outcome, own):
                return True
            mourned = select(calls.c.status).where(calls.c.text.in_([ORPHANED, ORPHANED_BUT_SAFE]))
            origin = connection.scalar(mourned.filter_by(id=call_id))
            return origin is not None and _record_ending(connection, call_id, Status(origin), outcome, own)

    def _insert(self, connection: Connection, call: Call, **state: Any) -> str:
        self._runs.refuse_if_lost(connection, call.caller.owner.run_id)
        connection.execute(INSERT, row := new_row(call) | state)
        if self._is_time_to_prune:
            self._pruned_at = now = time.time()
            connection.execute(
                calls.delete().where(calls.c.status.not_in(_OPEN), calls.c.ended_at < now - SECONDS_IN_MEMORY)
            )
        return str(row["id"])

    @property
    def _is_time_to_prune(self) -> bool:
        return self._database.is_in_memory and time.time() > self._pruned_at + 60

    def _end(self, call_id: str, origin: Status, **changes: Any) -> bool:
        with self._database.transaction() as connection:
            self._settle_lapsed(connection, calls.c.id == call_id)
            return move(connection, call_id, origin, ended_at=time.time(), **changes)

    def _refuse_if_in_doubt(self, connection: Connection, call: Call) -> None:
        self._settle_lapsed(connection, twins(call))
        # Outside a conversation, two like calls at once may well be two orders.
        doubtful = [Status.UNKNOWN, Status.STARTED] if call.caller.owner.conversation else [Status.UNKNOWN]
        for twin in records(connection, twins(call) & (calls.c.status.in_(doubtful) | UNSEEN_SUCCESS)):
            if twin.is_job and twin.status is Status.STARTED:
                raise Stop(Status.REFUSED, _RUNNING_AS_JOB.format(id=twin.id))
            if not call.tool.idempotent:
                why = _HAPPENED_LATE if twin.status is Status.OK else _IN_DOUBT
                raise Stop(Status.REFUSED, why.format(id=twin.id, text=twin.text))

    def _settle_lapsed(self, connection: Connection, among: ColumnElement[bool]) -> None:
        for row, status in settle_lapsed(self._database, connection, among):
            owner = Owner(row.user_id, row.conversation)
            if row.status == Status.NEEDS_APPROVAL:
                self.note("approval", owner, row.tool, row.id, "expired")
            else:
                self.note("lost", owner, row.tool, row.id, status.value)


def _record_ending(connection: Connection, call_id: str, origin: Status, outcome: Outcome, runner: str) -> bool:
    if outcome.status is Status.REFUSED and connection.scalar(select(calls.c.expires_at).filter_by(id=call_id)):
        own = calls.update().filter_by(id=call_id, status=origin).where(calls.c.runner.contains(runner))
        undecided = {"status": Status.NEEDS_APPROVAL, "decided_by": None, "decided_at": None, "runner": None}
        text = _WAITING.format(name=outcome.name, id=call_id)
        return connection.execute(own.values(undecided | {"text": text})).rowcount == 1
    return move(connection, call_id, origin, **ending(outcome), late=origin is Status.UNKNOWN)


def _subject(call: Call) -> object:
    return call.caller.owner, call.digest


def _is_unsure(row: Row[Any]) -> bool:
    return row.status in (Status.CANCELLED, Status.TIMEOUT) and not row.cancel_asked
