"""The ledger's table: every call with side effects, and every job, is written down here before it runs.

    needs_approval ─▶ started ─▶ how it ended
          └─▶ refused     └─▶ unknown ─▶ ok or failed, by a late result or a person

Each change of status is a compare-and-set, so at most one process makes it. When an approval expires or a process dies,
nobody is there to record that, so the next reader does. `repeats.py` says when the same call may be made again.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, bindparam, func, or_, select

from agent_reach.catalog.fingerprint import has_fingerprint
from agent_reach.catalog.json import as_json
from agent_reach.errors import StateError
from agent_reach.state.call_rows import (
    IS_PROGRAM,
    MADE_BY_A_PROGRAM,
    TRANSITION,
    changed_columns,
    claimed_columns,
    content_columns,
    end_calls_of,
    holds_program,
    new_row,
    read_record,
    read_records,
    row_id,
    transition,
)
from agent_reach.state.database import Database
from agent_reach.state.erasure import ERASED_COLUMNS
from agent_reach.state.events.writer import EventKind, EventWriter
from agent_reach.state.idempotency import IdempotencyStore
from agent_reach.state.outbox import Outbox
from agent_reach.state.records import NOT_RECORDED, CallRecord, Claim
from agent_reach.state.repeats import UNSEEN_SUCCESS, duplicates, may_be_repeat, refuse_if_blocked, refuse_if_in_doubt
from agent_reach.state.results import keep_images, kept_images
from agent_reach.state.runs import RunStore
from agent_reach.state.tables import calls, journal, matching, owned_by, results
from agent_reach.types.approval import Affinity
from agent_reach.types.call import Call, CallRejected, Outcome, Status
from agent_reach.types.context import ConversationKey, context_json, stored_context
from agent_reach.types.idempotency import IdempotencyKey

SECONDS_IN_MEMORY = 86_400
JOBS_LISTED = 100

# A claim that begins with this belongs to the queue: its workers see to the job, also if one of them dies.
IN_THE_QUEUE = "queue:"

ORPHANED = (
    "The process that ran this call died, so it may or may not have happened. "
    "Do not call it again. Tell the user that someone has to check."
)
_ORPHANED_BUT_SAFE = "The process that ran this call died. It is safe to make it again."
_EXPIRED = "Nobody approved this call in time, so it did not run."
_PROGRAM_ORPHANED = "The process that ran the program died."
_PROGRAM_EXPIRED = "Nobody approved the program's next calls in time, so it has ended."
_WAITING = (
    "{name} has not run: it needs a person's approval (id {id}). "
    "Tell the user what is waiting. Do not call it again, and do not say that it is done."
)
_APPROVED_ALREADY = "This call was approved and then interrupted, so it can run again only with the same arguments."

_OPEN = (Status.NEEDS_APPROVAL, Status.STARTED, Status.UNKNOWN)

_AS_ASKED = {
    "arguments": func.coalesce(calls.c.asked_arguments, calls.c.arguments),
    "digest": func.coalesce(calls.c.asked_digest, calls.c.digest),
    "asked_arguments": None,
    "asked_digest": None,
}

# Building a statement takes longer than running it, so the statements of every call are built once.
_INSERT = calls.insert()
_PLAIN_TRANSITION = TRANSITION.where(~calls.c.erased, ~calls.c.is_job)
_ERASE_AGAIN = calls.update().where(calls.c.id == bindparam("call_id"), calls.c.erased).values(ERASED_COLUMNS)


class LedgerStore:
    """The transactions on the ledger.

    `request_approval` and `claim_new` raise `CallRejected` for a repeat. `claim_approved` does so only while a
    duplicate may have happened.
    """

    def __init__(
        self,
        database: Database,
        events: EventWriter,
        outbox: Outbox,
        runs: RunStore,
        keys: IdempotencyStore,
        repeat_window: float,
    ) -> None:
        self._keys = keys
        self._repeat_window = repeat_window
        self._database = database
        self._events = events
        self._outbox = outbox
        self._runs = runs
        self._pruned_at = time.time()

    # Before a call runs

    def request_approval(self, call: Call, seconds: float, affinity: Affinity | None = None) -> tuple[CallRecord, bool]:
        """Record that a call waits for up to `seconds`, unless the same caller's same call waits already.

        Return the record, and whether it is new. A call that is made again takes on the new `affinity`.
        """
        # Earlier releases did not store which entries were left out.
        same = calls.c.context.in_([stored_context(call.caller.context), context_json(call.caller.context)])
        with _committing_refusal(self._database.transaction(about=subject_of(call))) as connection:
            if call.client_key and (holder := self._keys.call_of(connection, call.client_key)):
                return holder, False
            self._refuse_repeat(connection, call)
            waiting = connection.execute(
                select(calls).where(duplicates(call), same).filter_by(status=Status.NEEDS_APPROVAL)
            ).all()
            call_id = next((row.id for row in waiting if has_fingerprint(call.tool, row.fingerprint)), None)
            if position := call.caller.position:  # each call of a program has a row of its own
                if other := next((row.id for row in waiting if row.program != position.program), None):
                    raise CallRejected(Status.REFUSED, f"The same call already waits for approval (id {other}).")
                call_id = None
            if is_new := call_id is None:
                call_id = self.insert(connection, call, status=Status.NEEDS_APPROVAL, expires_at=time.time() + seconds)
                text = _WAITING.format(name=call.tool.name, id=call_id)
                transition(connection, call_id, Status.NEEDS_APPROVAL, text=text)
            if affinity is not None:
                transition(connection, str(call_id), Status.NEEDS_APPROVAL, **affinity._asdict())
            if call.client_key:
                self._keys.give_to_call(connection, call.client_key, str(call_id))
            record = read_records(connection, calls.c.id == call_id)[0]
            if is_new and not call.caller.position:
                self._outbox.announce_request(connection, record)
            return record, is_new

    def claim_new(self, call: Call) -> Claim:
        """Claim a call that needs no approval, unless an earlier try with the same idempotency key has."""
        with self._claiming(call) as (connection, claimed):
            if call.client_key and (holder := self._keys.call_of(connection, call.client_key)):
                return Claim(holder.id, is_ours=False)
            call_id = self._claim_unless_repeated(connection, call, claimed)
            if call.client_key:
                self._keys.give_to_call(connection, call.client_key, call_id)
            return Claim(call_id, is_ours=True)

    def check_repeat(self, call: Call) -> None:
        """Raise `CallRejected` if a new call would be refused as a repeat. Its caller does not count as told."""
        with self._database.transaction() as connection:
            self._refuse_repeat(connection, call)

    def claim_approved(self, call_id: str, call: Call, by: str | None) -> bool:
        """Claim a waiting call, or an approved one that was interrupted. Only the caller who gets True may run it."""
        with self._claiming(call) as (connection, claimed):
            self.end_abandoned_among(connection, duplicates(call))
            record = read_record(connection, call_id)
            if record is None or not record.can_be_approved:
                return False
            if record.was_interrupted and call.asked is not None and call.digest != record.digest:
                raise CallRejected(Status.INVALID, _APPROVED_ALREADY)
            refuse_if_in_doubt(connection, call)
            decision = {} if record.decided_at is not None else {"decided_by": by, "decided_at": time.time()}
            return transition(connection, call_id, record.status, **claimed, **decision, **changed_columns(call))

    def first_try(self, call_id: str, call: Call) -> str:
        """Return the id of the first of the interrupted duplicates just before this call. If none, `call_id`."""
        others = select(calls).where(
            duplicates(call),
            calls.c.digest.in_(call.digests),
            calls.c.id != call_id,
            calls.c.status.not_in([Status.REFUSED, Status.NEEDS_APPROVAL]),
        )
        with self._database.transaction() as connection:
            self.end_abandoned_among(connection, duplicates(call))
            rows = connection.execute(others.order_by(calls.c.created_at.desc()))
            return [call_id, *(row.id for row in takewhile(_was_interrupted, rows))][-1]

    # Ending a call

    def refuse(self, call_id: str, by: str | None, text: str) -> bool:
        """End a waiting call as refused. False if it no longer waits."""
        decision = {"decided_by": by, "decided_at": (now := time.time()), "blocked_at": now}
        return self._end(call_id, Status.NEEDS_APPROVAL, status=Status.REFUSED, text=text, **decision)

    def expire(self, call_id: str, text: str) -> bool:
        """End a waiting call that can no longer run, though nobody has denied it. False if it no longer waits."""
        return self._end(call_id, Status.NEEDS_APPROVAL, status=Status.REFUSED, text=text)

    def resolve(self, call_id: str, by: str | None, status: Status, text: str) -> bool:
        """End an unknown call as a person found it. False if it is not unknown, as when its result has come since."""
        happened, resolved = status is Status.OK, {"resolved_by": by or "", "resolved_at": time.time()}
        if self._end(call_id, Status.UNKNOWN, status=status, text=text, **resolved, untold=happened):
            return True
        if happened:  # whoever says otherwise has not seen the late result
            unseen = calls.update().where(UNSEEN_SUCCESS, calls.c.id == call_id)
            with self._database.transaction() as connection:
                connection.execute(unseen.values(resolved))
        return False

    def lift_blocks(self, key: ConversationKey, before: float) -> None:
        """Let the writes that a conversation blocked before a new turn be made again."""
        blocked = owned_by(calls, key) & (calls.c.blocked_at <= before)
        with self._database.transaction(writing=False) as connection:
            if not connection.scalar(select(calls.c.id).where(blocked).limit(1)):
                return
        with self._database.transaction(synced=False) as connection:
            connection.execute(calls.update().where(blocked).values(blocked_at=None))

    def finish(
        self,
        call_id: str,
        outcome: Outcome,
        *,
        late: bool = False,
        synced: bool = True,
        if_ours: bool = False,
        blocks: bool = False,
    ) -> bool:
        """Record a claimed call's outcome. An approved call that was refused a start goes back to waiting.

        `late` is for a call that had been given up as unknown. `if_ours` is for a job that did not begin here, and so
        may have begun elsewhere. `blocks` blocks its duplicates. If this raises `StateError`, the outcome is recorded
        once the state is back.
        """
        record = partial(self._finish, call_id, outcome, late=late, if_ours=if_ours, blocks=blocks)
        with self._database.retry_queue.on_failure(record):
            return record(synced=synced)

    def end_abandoned(self) -> None:
        """End the approvals that have expired and the calls whose process has died, without waiting for a reader."""
        with self._database.transaction() as connection:
            self.end_abandoned_among(connection, calls.c.status.in_(_OPEN))

    # Reading

    def get(self, call_id: str) -> CallRecord | None:
        """Return the record with this id."""
        with self._database.transaction() as connection:
            self.end_abandoned_among(connection, calls.c.id == row_id(call_id))
            record = read_record(connection, call_id)
            if record is None or record.status is not Status.OK:
                return record
            return replace(record, images=kept_images(connection, call_id))

    def holder_of(self, key: IdempotencyKey) -> CallRecord | None:
        """Return the call that holds an idempotency key, for its caller. Raises `IdempotencyError`."""
        with self._database.transaction() as connection:
            if (holder := self._keys.call_of(connection, key)) and holder.status is Status.OK:
                connection.execute(calls.update().filter_by(id=holder.id, untold=True).values(untold=False))
            return holder

    def pending(self, user: str | None = None, tenant: str | None = None) -> list[CallRecord]:
        """Return the calls that wait to be approved or resolved, oldest first. A filter that is None matches all.

        A paused program stands for its waiting calls. One that was interrupted halfway waits for approval to go on.
        """
        waiting = or_(
            (calls.c.status == Status.NEEDS_APPROVAL) & ~MADE_BY_A_PROGRAM,
            calls.c.status == Status.UNKNOWN,
            UNSEEN_SUCCESS,
            (calls.c.status == Status.CANCELLED) & IS_PROGRAM & calls.c.repeatable & ~calls.c.erased,
        )
        with self._database.transaction() as connection:
            self.end_abandoned_among(connection, calls.c.status.in_(_OPEN))
            records = read_records(connection, waiting & matching(calls, user_id=user, tenant=tenant))
        return [shown for record in records if (shown := record.as_pending())]

    def jobs(self, user: str | None = None, tenant: str | None = None) -> list[CallRecord]:
        """Return all jobs that run, and the newest of the others. A filter that is None matches all."""
        jobs = calls.c.is_job & matching(calls, user_id=user, tenant=tenant)
        newest = select(calls.c.id).where(jobs).order_by(calls.c.created_at.desc()).limit(JOBS_LISTED)
        with self._database.transaction() as connection:
            self.end_abandoned_among(connection, calls.c.is_job)
            return read_records(connection, jobs & ((calls.c.status == Status.STARTED) | calls.c.id.in_(newest)))

    def last_of(self, key: ConversationKey) -> CallRecord | None:
        """Return the newest call of a conversation, other than those that a program made."""
        with self._database.transaction() as connection:
            self.end_abandoned_among(connection, owned_by(calls, key))
            return next(reversed(read_records(connection, owned_by(calls, key) & ~MADE_BY_A_PROGRAM)), None)

    def emit(self, kind: EventKind, key: ConversationKey, tool_key: str, call_id: str, status: str) -> None:
        """Emit an event about a recorded call."""
        self._events.emit(kind, key, tool_key.partition("@")[0], status, id=call_id)

    @contextmanager
    def _claiming(self, call: Call) -> Iterator[tuple[Connection, dict[str, Any]]]:
        """A transaction, and the columns that mark a call as claimed by this process."""
        claim = self._database.new_claim()
        claiming = self._database.claiming(partial(self._withdraw, call, claim), about=subject_of(call))
        with _committing_refusal(claiming) as connection:
            yield connection, claimed_columns(call, claim)

    def _claim_unless_repeated(self, connection: Connection, call: Call, claimed: dict[str, Any]) -> str:
        """An idempotent call that was interrupted and is made again keeps its id, and so its tool's key."""
        if not may_be_repeat(connection, call):
            return self.insert(connection, call, **claimed)
        self._refuse_repeat(connection, call)
        same = select(calls).where(duplicates(call), calls.c.digest.in_(call.digests))
        latest = same.order_by(calls.c.created_at.desc()).limit(1)
        last = connection.execute(latest).first() if call.tool.idempotent else None
        claimed = claimed | content_columns(call)  # it may have been erased
        if last is not None and _was_interrupted(last) and transition(connection, last.id, last.status, **claimed):
            return str(last.id)
        return self.insert(connection, call, **claimed)

    def _withdraw(self, call: Call, claim: str) -> None:
        with self._database.transaction(about=subject_of(call)) as connection:
            if call_id := connection.scalar(select(calls.c.id).where(duplicates(call)).filter_by(runner=claim)):
                self._record_outcome(
                    connection, call_id, Status.STARTED, call.outcome(Status.REFUSED, NOT_RECORDED), claim
                )

    def _finish(
        self, call_id: str, outcome: Outcome, *, late: bool, if_ours: bool, blocks: bool, synced: bool = True
    ) -> bool:
        own = self._database.own_id()
        with self._database.transaction(synced=synced) as connection:
            if if_ours:
                claim = connection.scalar(select(calls.c.runner).filter_by(id=call_id).with_for_update())
                if own not in (claim or ""):
                    return False
            if self._record_outcome(
                connection, call_id, Status.UNKNOWN if late else Status.STARTED, outcome, own, blocks=blocks
            ):
                return True
            # A process that was cut off from the state may have been taken for dead. It still knows best.
            orphaned = select(calls.c.status).where(calls.c.text.in_([ORPHANED, _ORPHANED_BUT_SAFE]))
            origin = connection.scalar(orphaned.filter_by(id=call_id))
            return origin is not None and self._record_outcome(
                connection, call_id, Status(origin), outcome, own, blocks=blocks
            )

    def _record_outcome(
        self,
        connection: Connection,
        call_id: str,
        origin: Status,
        outcome: Outcome,
        runner: str,
        *,
        blocks: bool = False,
    ) -> bool:
        needed_approval = select(calls.c.expires_at.is_not(None) & ~calls.c.erased).filter_by(id=call_id)
        if outcome.status is Status.REFUSED and connection.scalar(needed_approval):
            own = calls.update().filter_by(id=call_id, status=origin).where(calls.c.runner.contains(runner))
            undecided = {"status": Status.NEEDS_APPROVAL, "decided_by": None, "decided_at": None, "runner": None}
            text = _WAITING.format(name=outcome.name, id=call_id)
            if waits := connection.execute(own.values(undecided | _AS_ASKED | {"text": text})).rowcount == 1:
                self._outbox.announce_change(connection, call_id)
            return waits
        result = {"text": outcome.text, "value": as_json(outcome.value), "result_id": outcome.result_id}
        is_late, now = origin is Status.UNKNOWN, time.time()
        ending = {"status": outcome.status, "ended_at": now, "late": is_late, "blocked_at": now if blocks else None}
        # Most calls are no job and have not been erased while they ran, and this one statement is all that they need.
        change = {"call_id": call_id, "origin": origin, **ending, **result}
        is_plain = connection.execute(_PLAIN_TRANSITION, change).rowcount == 1
        if not is_plain and not connection.execute(TRANSITION, change).rowcount:
            return False
        if not is_plain and connection.execute(_ERASE_AGAIN, {"call_id": call_id}).rowcount:
            connection.execute(results.delete().filter_by(id=outcome.result_id or outcome.stored_id))
        elif outcome.images and outcome.status is Status.OK:
            keep_images(connection, call_id, outcome.images)
        if is_late:
            connection.execute(calls.update().where(calls.c.id == call_id, UNSEEN_SUCCESS).values(untold=True))
        if not is_plain or outcome.status is Status.UNKNOWN:
            self._outbox.announce_change(connection, call_id)
        return True

    def insert(self, connection: Connection, call: Call, **columns: Any) -> str:
        """Add a call's row and return its id. Raises `StateError` if its plan or program has been taken over."""
        if run_id := call.caller.conversation_key.run_id:
            self._runs.refuse_if_lost(connection, run_id)
        if (position := call.caller.position) and not holds_program(connection, position.program, position.claim):
            raise StateError(f"The program {position.program} no longer runs in this process.")
        connection.execute(_INSERT, row := new_row(call) | columns)
        if self._database.is_in_memory and (now := time.time()) > self._pruned_at + 60:
            self._pruned_at = now
            may_go_on = select(journal.c.program).where(journal.c.program == calls.c.program).exists()
            is_old = calls.c.status.not_in(_OPEN) & (calls.c.ended_at < now - SECONDS_IN_MEMORY)
            connection.execute(calls.delete().where(is_old, ~may_go_on))
        return str(row["id"])

    def _end(self, call_id: str, origin: Status, **changes: Any) -> bool:
        with self._database.transaction() as connection:
            self.end_abandoned_among(connection, calls.c.id == call_id)
            return transition(connection, call_id, origin, ended_at=time.time(), **changes)

    def _refuse_repeat(self, connection: Connection, call: Call) -> None:
        self.end_abandoned_among(connection, duplicates(call))
        refuse_if_in_doubt(connection, call)
        refuse_if_blocked(connection, call, self._repeat_window)

    def end_abandoned_among(self, connection: Connection, among: ColumnElement[bool]) -> None:
        """End the approvals that have expired, and the calls whose process has died."""
        now = time.time()
        # The waiting calls of a program end with it.
        is_expired = (calls.c.status == Status.NEEDS_APPROVAL) & (calls.c.expires_at <= now) & ~MADE_BY_A_PROGRAM
        is_claimed = (calls.c.status == Status.STARTED) & ~calls.c.runner.startswith(IN_THE_QUEUE)
        columns = ("id", "status", "runner", "repeatable", "user_id", "conversation", "tenant", "tool", "program")
        candidates = select(*(calls.c[name] for name in columns)).where(among, is_expired | is_claimed)
        for row in connection.execute(candidates.order_by(calls.c.id)).all():  # one order, so readers cannot deadlock
            is_program = row.program == row.id
            if row.status == Status.NEEDS_APPROVAL:
                status, text = Status.REFUSED, _PROGRAM_EXPIRED if is_program else _EXPIRED
            elif self._database.is_held(row.runner, connection):
                continue
            elif is_program:
                status, text = Status.CANCELLED, _PROGRAM_ORPHANED
            else:
                status, text = (Status.CANCELLED, _ORPHANED_BUT_SAFE) if row.repeatable else (Status.UNKNOWN, ORPHANED)
            same = calls.update().filter_by(id=row.id, status=row.status, runner=row.runner, repeatable=row.repeatable)
            untold = {"untold": status is Status.CANCELLED} if is_program else {}
            if connection.execute(same.values(status=status, text=text, ended_at=now, **untold)).rowcount:
                key = ConversationKey(row.user_id, row.conversation, row.tenant)
                if status is Status.REFUSED:
                    end_calls_of(connection, row.id)
                    self.emit("approval", key, row.tool, row.id, "expired")
                else:
                    self.emit("lost", key, row.tool, row.id, status.value)
                    self._outbox.announce_change(connection, row.id)


@contextmanager
def _committing_refusal(transaction: AbstractContextManager[Connection]) -> Iterator[Connection]:
    """Commit the transaction also if it raises `CallRejected`, since a refusal records what its caller is told."""
    with transaction as connection:
        try:
            yield connection
            return
        except CallRejected as error:
            rejection = error
    raise rejection


def subject_of(call: Call) -> object:
    """Return what the transactions of a call and of its duplicates are about, so that they exclude each other."""
    return call.caller.conversation_key, call.digest


def _was_interrupted(row: Row[Any]) -> bool:
    return row.status in (Status.CANCELLED, Status.TIMEOUT) and not row.cancel_asked
