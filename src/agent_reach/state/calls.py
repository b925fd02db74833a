"""The ledger: every call with side effects, and every job, written down before it runs.

    needs_approval ─▶ started ─▶ how it ended
          └─▶ refused     └─▶ unknown ─▶ ok or failed, by a late result or a person

Each move is a compare-and-set, so it is made by one process at most.
"""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, bindparam, select

from agent_reach.catalog.call import Call
from agent_reach.catalog.context import Owner
from agent_reach.catalog.encoding import as_json
from agent_reach.catalog.outcome import Outcome, Status, Stop
from agent_reach.state.claims import ORPHANED, ORPHANED_BUT_SAFE, settle_lapsed
from agent_reach.state.database import Database
from agent_reach.state.events.event import Kind
from agent_reach.state.events.journal import Journal
from agent_reach.state.records import Record, written_context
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
_RUNNING = "It is running."
_RUNNING_AS_JOB = 'The same call is already running. Call get_task(task_id="{id}").'
_IN_DOUBT = (
    "The same call (id {id}) may already have happened, so it is refused until a person has checked. Tell the user."
)
_HAPPENED_LATE = "The same call (id {id}) did happen, so it is refused until a person has checked. {text}"

# Whoever was told "unknown" may be trying again for that very reason, so a late success does not lift the refusal.
_UNSEEN_SUCCESS = (
    calls.c.late & (calls.c.status == Status.OK) & calls.c.resolved_by.is_(None) & (calls.c.conversation != "")
)

# Building a statement takes longer than running it, so those of every call are built once.
_INSERT = calls.insert()
_MOVE = calls.update().filter_by(id=bindparam("call_id"), status=bindparam("origin"))
_DOUBTFUL_TWIN = (
    select(calls.c.id)
    .where((calls.c.status != Status.OK) | calls.c.late)
    .filter_by(user_id=bindparam("user"), conversation=bindparam("conversation"), digest=bindparam("digest"))
    .limit(1)
)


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
                select(calls.c.id).where(_twins(call)).filter_by(status=Status.NEEDS_APPROVAL, **same)
            )
            if call_id is None:
                call_id = self._insert(connection, call, status=Status.NEEDS_APPROVAL, expires_at=time.time() + seconds)
                _move(connection, call_id, Status.NEEDS_APPROVAL, text=_WAITING.format(name=call.tool.name, id=call_id))
            return _records(connection, calls.c.id == call_id)[0]

    def begin(self, call: Call) -> str:
        """Claim a call that needs no approval. One that is safe to repeat and was cut short keeps its id."""
        with self._claiming(call) as (connection, running):
            user, conversation = call.caller.owner
            alike = {"user": user, "conversation": conversation, "digest": call.digest}
            if not connection.scalar(_DOUBTFUL_TWIN, alike):
                return self._insert(connection, call, **running)
            self._refuse_if_in_doubt(connection, call)
            latest = select(calls).where(_twins(call)).order_by(calls.c.created_at.desc())
            last = connection.execute(latest.limit(1)).first() if call.tool.idempotent else None
            if last is not None and _is_unsure(last) and _move(connection, last.id, last.status, **running):
                return str(last.id)
            return self._insert(connection, call, **running)

    def first_try(self, call_id: str, call: Call) -> str:
        """The id of the call that this one makes again, because none since has ended for sure. Else its own."""
        others = select(calls).where(
            _twins(call), calls.c.id != call_id, calls.c.status.not_in([Status.REFUSED, Status.NEEDS_APPROVAL])
        )
        with self._database.transaction() as connection:
            self._settle_lapsed(connection, _twins(call))
            rows = connection.execute(others.order_by(calls.c.created_at.desc()))
            return [call_id, *(row.id for row in takewhile(_is_unsure, rows))][-1]

    def claim(self, call_id: str, call: Call, by: str | None) -> bool:
        """Approve a waiting call, or take up one that was cut short. Only who is told True may run it."""
        with self._claiming(call) as (connection, running):
            self._settle_lapsed(connection, _twins(call))
            record = _records(connection, calls.c.id == call_id)[0]
            if not record.can_be_approved:
                return False
            self._refuse_if_in_doubt(connection, call)
            decision = {} if record.was_cut_short else {"decided_by": by, "decided_at": time.time()}
            return _move(connection, call_id, record.status, **running, **decision)

    def refuse(self, call_id: str, by: str | None, text: str) -> bool:
        decision = {"decided_by": by, "decided_at": time.time()}
        return self._end(call_id, Status.NEEDS_APPROVAL, status=Status.REFUSED, text=text, **decision)

    def resolve(self, call_id: str, by: str | None, status: Status, text: str) -> bool:
        """False if it was in no doubt. A late result stands, whatever the person found."""
        if self._end(call_id, Status.UNKNOWN, status=status, text=text, resolved_by=by or ""):
            return True
        with self._database.transaction() as connection:
            connection.execute(
                calls.update().where(_UNSEEN_SUCCESS, calls.c.id == call_id).values(resolved_by=by or "")
            )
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
            return next(iter(_records(connection, calls.c.id == call_id)), None)

    def for_a_person(self) -> list[Record]:
        """Those that wait for approval, and those that wait to be resolved."""
        with self._database.transaction() as connection:
            self._settle_lapsed(connection, calls.c.status.in_(_OPEN))
            return _records(connection, calls.c.status.in_([Status.NEEDS_APPROVAL, Status.UNKNOWN]) | _UNSEEN_SUCCESS)

    def jobs(self, user: str | None = None) -> list[Record]:
        """All that run, and the newest of the others."""
        jobs = calls.c.is_job if user is None else calls.c.is_job & (calls.c.user_id == user)
        newest = select(calls.c.id).where(jobs).order_by(calls.c.created_at.desc()).limit(JOBS_LISTED)
        with self._database.transaction() as connection:
            self._settle_lapsed(connection, calls.c.is_job)
            return _records(connection, jobs & ((calls.c.status == Status.STARTED) | calls.c.id.in_(newest)))

    def last_of(self, owner: Owner) -> Record | None:
        own = (calls.c.user_id == owner.user) & (calls.c.conversation == owner.conversation)
        with self._database.transaction() as connection:
            self._settle_lapsed(connection, own)
            return next(reversed(_records(connection, own)), None)

    def note(self, kind: Kind, owner: Owner, tool: str, call_id: str, status: str) -> None:
        self._journal.note(kind, owner, tool.partition("@")[0], status, id=call_id)

    @contextmanager
    def _claiming(self, call: Call) -> Iterator[tuple[Connection, dict[str, Any]]]:
        """Gives the columns of a running call. A job first waits for its turn, and until then nothing has happened."""
        is_job, claim = call.tool.asynchronous, self._database.new_claim()
        job = {"is_job": is_job, "repeatable": is_job or call.tool.idempotent, "cancel_asked": False, "progress": None}
        with self._database.claiming(partial(self._withdraw, call, claim), about=_subject(call)) as connection:
            yield connection, {"status": Status.STARTED, "runner": claim, "text": _RUNNING, "ended_at": None} | job

    def _withdraw(self, call: Call, claim: str) -> None:
        with self._database.transaction(about=_subject(call)) as connection:
            if call_id := connection.scalar(select(calls.c.id).where(_twins(call)).filter_by(runner=claim)):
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
        call_id, now, owner, tool = f"c_{secrets.token_hex(8)}", time.time(), call.caller.owner, call.tool
        self._runs.refuse_if_lost(connection, owner.run_id)
        who = {
            "user_id": owner.user,
            "conversation": owner.conversation,
            "context": written_context(call.caller.context),
        }
        what = {"tool": tool.key, "fingerprint": tool.fingerprint, "digest": call.digest}
        row = {"id": call_id, "arguments": json.dumps(call.arguments), "created_at": now}
        connection.execute(_INSERT, row | who | what | state)
        if self._database.is_in_memory and now > self._pruned_at + 60:
            connection.execute(
                calls.delete().where(calls.c.status.not_in(_OPEN), calls.c.ended_at < now - SECONDS_IN_MEMORY)
            )
            self._pruned_at = now
        return call_id

    def _end(self, call_id: str, origin: Status, **changes: Any) -> bool:
        with self._database.transaction() as connection:
            self._settle_lapsed(connection, calls.c.id == call_id)
            return _move(connection, call_id, origin, ended_at=time.time(), **changes)

    def _refuse_if_in_doubt(self, connection: Connection, call: Call) -> None:
        self._settle_lapsed(connection, _twins(call))
        # Outside a conversation, two like calls at once may well be two orders.
        doubtful = [Status.UNKNOWN, Status.STARTED] if call.caller.owner.conversation else [Status.UNKNOWN]
        for twin in _records(connection, _twins(call) & (calls.c.status.in_(doubtful) | _UNSEEN_SUCCESS)):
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
    ending = {"status": outcome.status, "text": outcome.text, "result_id": outcome.result_id, "ended_at": time.time()}
    return _move(connection, call_id, origin, **ending, value=as_json(outcome.value), late=origin is Status.UNKNOWN)


def _subject(call: Call) -> object:
    return call.caller.owner, call.digest


def _is_unsure(row: Row[Any]) -> bool:
    return row.status in (Status.CANCELLED, Status.TIMEOUT) and not row.cancel_asked


def _twins(call: Call) -> ColumnElement[bool]:
    owner = call.caller.owner
    return (
        (calls.c.user_id == owner.user) & (calls.c.conversation == owner.conversation) & (calls.c.digest == call.digest)
    )


def _records(connection: Connection, among: ColumnElement[bool]) -> list[Record]:
    return list(
        map(Record.from_row, connection.execute(select(calls).where(among).order_by(calls.c.created_at)).mappings())
    )


def _move(connection: Connection, call_id: str, origin: Status, /, **changes: Any) -> bool:
    return connection.execute(_MOVE, {"call_id": call_id, "origin": origin} | changes).rowcount == 1
