"""Stores programs. Each is a row of the ledger, with a journal of what its calls have given it.

| Status | Meaning | Next |
|---|---|---|
| `started` | A process runs it | Any other |
| `needs_approval` | It is paused | `cancelled` once all its calls are decided, or `refused` if they expire |
| `cancelled` | It was interrupted, or its pause has been decided | `started` |
| `unknown` | It stopped at a call that a person has to check | `started` |
| Any other | It has ended | `cancelled`, if it is a plan's step that stopped halfway and is tried again |

The calls that a program makes have rows of their own, like any others. One that waits for approval is first marked as
approved, and runs when the program goes on. So a crash in the middle of a batch does not lose the decision.

In a program's row, `untold` means that its caller may not have heard how it stands.
"""

import json
import time
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select

from agent_reach.catalog.json import as_json
from agent_reach.errors import StateError
from agent_reach.state.call_rows import (
    IS_PROGRAM,
    MADE_BY_A_PROGRAM,
    calls_of,
    changed_columns,
    claimed_columns,
    end_calls_of,
    holds_program,
    read_record,
    read_records,
    row_id,
    transition,
)
from agent_reach.state.database import Database
from agent_reach.state.idempotency import IdempotencyStore
from agent_reach.state.ledger import LedgerStore, subject_of
from agent_reach.state.outbox import Outbox
from agent_reach.state.records import CallRecord
from agent_reach.state.repeats import duplicates
from agent_reach.state.tables import calls, journal, owned_by, owner_columns
from agent_reach.state.turns import SECONDS_IN_A_TURN
from agent_reach.types.approval import Affinity
from agent_reach.types.call import Call, CallRejected, Outcome, Status
from agent_reach.types.context import ConversationKey, stored_context
from agent_reach.types.program import Answer

SECONDS_READS_KEEP = 3600
"""An interrupted program that has only read starts over after this long, since what it read may be out of date."""
SECONDS_UNTOLD = 86_400
"""For this long after its end, the same code gets the outcome that its caller has missed, and does not run anew."""

_INTERRUPTED = "The program was interrupted."
_DECIDED = "A person has decided, and the program has not gone on yet."
_REOPENED = "Its step is being tried again, and the program has not gone on yet."
_JUST_RUN = "This exact program has just been run, so it was not repeated. If it is wanted again, ask the user.\n"
_UNFINISHED = (Status.NEEDS_APPROVAL, Status.STARTED, Status.CANCELLED, Status.UNKNOWN)
_UNSUCCESSFUL = (Status.FAILED, Status.INVALID, Status.REFUSED, Status.TIMEOUT, Status.CANCELLED)


class ProgramStore:
    """The transactions on programs. One that takes a `claim` raises `StateError` if the claim no longer holds."""

    def __init__(self, database: Database, ledger: LedgerStore, keys: IdempotencyStore, outbox: Outbox) -> None:
        self._database = database
        self._ledger = ledger
        self._keys = keys
        self._outbox = outbox

    # Running

    def new_claim(self) -> str:
        """Return a claim for `start` or `take`."""
        return self._database.new_claim()

    def start(self, call: Call, tools: Collection[str], claim: str) -> tuple[str, bool]:
        """Record a program under a claim, unless its caller has it already. Return its id, and whether it is new.

        Raises `CallRejected` if it has just been run, and had side effects.
        """
        with self._database.claiming(partial(self.release, claim), about=subject_of(call)) as connection:
            if call.client_key and (holder := self._keys.call_of(connection, call.client_key)):
                return row_id(holder.id), False
            if is_new := (program_id := self._earlier(connection, call)) is None:
                arguments = json.dumps(call.arguments | {"tools": sorted(tools)})
                program_id = self._ledger.insert(connection, call, **claimed_columns(call, claim), arguments=arguments)
                transition(connection, program_id, Status.STARTED, program=program_id, position=0)
            if call.client_key:
                self._keys.give_to_call(connection, call.client_key, str(program_id))
            return str(program_id), is_new

    def take(self, program_id: str, claim: str) -> bool:
        """Claim a program that can go on. Only the caller who gets True may run it."""
        with self._database.claiming(partial(self.release, claim), about=program_id) as connection:
            record = read_record(connection, program_id)
            claimed = {"status": Status.STARTED, "runner": claim, "text": "It is running.", "ended_at": None}
            return bool(record and record.can_go_on and transition(connection, program_id, record.status, **claimed))

    def progress(self, program_id: str) -> tuple[dict[int, Answer], dict[int, CallRecord]]:
        """Return a program's journal and its recorded calls, each by the call's number."""
        with self._database.transaction() as connection:
            self._ledger.end_abandoned_among(connection, calls.c.program == program_id)
            rows = connection.execute(select(journal.c.position, journal.c.answer).filter_by(program=program_id)).all()
            made = {
                each.caller.position.number: each for each in calls_of(connection, program_id) if each.caller.position
            }
        return {number: Answer(**json.loads(answer)) for number, answer in rows}, made

    def calls_of(self, program_id: str) -> list[CallRecord]:
        """Return a program's recorded calls, in order."""
        with self._database.transaction() as connection:
            self._ledger.end_abandoned_among(connection, calls.c.program == program_id)
            return calls_of(connection, program_id)

    def record(self, program_id: str, claim: str, key: ConversationKey, answers: Mapping[int, Answer]) -> None:
        """Add answers to the journal. They reach the disk no later than the claim of the next side effect."""
        own = {"program": program_id, **owner_columns(key)}
        rows = [own | {"position": number, "answer": json.dumps(each._asdict())} for number, each in answers.items()]
        with self._database.transaction(synced=False) as connection:
            _require_claim(connection, program_id, claim)
            connection.execute(journal.insert(), rows)

    def pause(self, program_id: str, claim: str, text: str, seconds: float, affinity: Affinity | None) -> CallRecord:
        """Record that a program's next calls wait for up to `seconds`, and return the program's record.

        Those that had been approved could not run, so they need a new decision. The row's `position` counts the pauses,
        so that a decision on an earlier one never applies to this one.
        """
        paused: dict[str, Any] = {"status": Status.NEEDS_APPROVAL, "expires_at": time.time() + seconds}
        undecided = {"decided_by": None, "decided_at": None}
        tied = affinity._asdict() if affinity else {"holder": None}
        with self._database.transaction(about=program_id) as connection:
            _require_claim(connection, program_id, claim)
            paused["position"] = connection.scalar(select(calls.c.position + 1).filter_by(id=program_id))
            transition(connection, program_id, Status.STARTED, **paused, **tied, text=text, runner=None)
            waiting = calls.update().filter_by(program=program_id, status=Status.NEEDS_APPROVAL)
            connection.execute(waiting.values(undecided))
            (record,) = read_records(connection, calls.c.id == program_id)
            self._outbox.announce_request(connection, record)
            return record

    def finish(
        self, program_id: str, claim: str, outcome: Outcome, last_errors: Collection[int], *, blocks: bool
    ) -> CallRecord:
        """Record how a program ended or why it stopped, and return its record. `blocks` refuses it for this turn.

        `last_errors` numbers the calls that failed in its last round. No later call depends on them, so they leave the
        journal, and `reopen` can have them made again.
        """
        now = time.time()
        result = {"text": outcome.text, "value": as_json(outcome.value), "result_id": outcome.result_id}
        ending: dict[str, Any] = {"status": outcome.status, "ended_at": now, "blocked_at": now if blocks else None}
        with self._database.transaction(about=program_id) as connection:
            _require_claim(connection, program_id, claim)
            if outcome.status in _UNFINISHED:
                ending["untold"] = True
            transition(connection, program_id, Status.STARTED, **ending, **result)
            if outcome.status not in _UNFINISHED:
                end_calls_of(connection, program_id)
                forgotten = journal.delete().filter_by(program=program_id).where(journal.c.position.in_(last_errors))
                connection.execute(forgotten)
            return read_records(connection, calls.c.id == program_id)[0]

    def reopen(self, program_id: str) -> None:
        """Let a plan's step that stopped halfway go on, unless a person ended it. The calls it stopped at run anew."""
        answered = select(journal.c.position).filter_by(program=program_id)
        stopped_at = MADE_BY_A_PROGRAM & calls.c.status.in_(_UNSUCCESSFUL) & calls.c.position.not_in(answered)
        ended = calls.update().filter_by(id=program_id, cancel_asked=False, erased=False)
        ended = ended.where(calls.c.status.in_([Status.FAILED, Status.REFUSED]))
        with self._database.transaction(about=program_id) as connection:
            if connection.execute(ended.values(status=Status.CANCELLED, text=_REOPENED, result_id=None)).rowcount:
                retried = calls.update().filter_by(program=program_id).where(stopped_at)
                connection.execute(retried.values(resolved_by=func.coalesce(calls.c.resolved_by, ""), blocked_at=None))

    def calls_in(self, key: ConversationKey, conversations: Collection[str]) -> list[CallRecord]:
        """Return the calls in some conversations of this user, with those that programs made but without programs."""
        own = (calls.c.user_id == key.user) & (calls.c.tenant == key.tenant) & calls.c.conversation.in_(conversations)
        with self._database.transaction(writing=False) as connection:
            return read_records(connection, own & ~IS_PROGRAM)

    def release(self, claim: str) -> None:
        """Leave the program that still runs under this claim, if any, as interrupted. This is retried if it fails."""

        def release() -> None:
            running = calls.update().where(IS_PROGRAM).filter_by(status=Status.STARTED, runner=claim)
            with self._database.transaction() as connection:
                connection.execute(
                    running.values(status=Status.CANCELLED, text=_INTERRUPTED, ended_at=time.time(), untold=True)
                )

        self._database.retry_queue.run_or_retry(release)

    # Deciding

    def approve(self, record: CallRecord, by: str | None, changed: Call | None) -> bool:
        """Approve the waiting calls of a pause, or one of them, perhaps `changed`. False if none still waits."""
        return self._decide(record, {"decided_by": by} | (changed_columns(changed) if changed else {}))

    def deny(self, record: CallRecord, by: str | None, text: str) -> bool:
        """Deny the waiting calls of a pause, or one of them. False if none of them still waits."""
        now = time.time()
        denied = {"status": Status.REFUSED, "text": text, "ended_at": now, "blocked_at": now}
        return self._decide(record, denied | {"decided_by": by})

    def abandon(self, record: CallRecord, by: str | None, text: str) -> bool:
        """End a program that could have gone on. False if it has gone on since."""
        now = time.time()
        ended = {"status": Status.REFUSED, "text": text, "decided_by": by, "decided_at": now, "ended_at": now}
        with self._database.transaction(about=record.id) as connection:
            if is_ended := transition(connection, record.id, record.status, **ended, cancel_asked=True):
                end_calls_of(connection, record.id)
            return is_ended

    # Telling the caller

    def untold(self, key: ConversationKey) -> list[CallRecord]:
        """Return the programs of a conversation whose caller may not have heard how they stand."""
        own = owned_by(calls, key) & IS_PROGRAM & ~calls.c.erased
        with self._database.transaction(writing=False) as connection:
            if not connection.scalar(select(calls.c.id).where(own).limit(1)):
                return []
        with self._database.transaction() as connection:
            self._ledger.end_abandoned_among(connection, own)
            return read_records(connection, own & calls.c.untold)

    def mark_told(self, program_id: str) -> None:
        """Record that a program's caller has heard of its end or of its pause."""
        told = calls.update().filter_by(id=program_id, untold=True)
        told = told.where(calls.c.status.not_in([Status.STARTED, Status.CANCELLED, Status.UNKNOWN]))
        with self._database.transaction(synced=False) as connection:
            connection.execute(told.values(untold=False))

    def _earlier(self, connection: Connection, call: Call) -> str | None:
        """Return the program that this call goes on with, or whose end its caller has yet to hear."""
        caller, same = call.caller, duplicates(call) & IS_PROGRAM & ~calls.c.erased
        if call.client_key and not caller.conversation:  # a new key is a new order
            return None
        self._ledger.end_abandoned_among(connection, same)
        is_blocked = calls.c.blocked_at > time.time() - SECONDS_IN_A_TURN
        is_untold = calls.c.untold & (calls.c.ended_at > time.time() - SECONDS_UNTOLD)
        of_interest = calls.c.status.in_(_UNFINISHED) | is_untold | is_blocked
        for record in reversed(read_records(connection, same & of_interest)):
            if not set(record.caller.context.scopes) <= set(caller.context.scopes):
                continue  # it has read what this caller may not
            if record.status in _UNFINISHED:
                if _is_same_order(record, call):
                    return row_id(record.id)
            elif connection.scalar(select(calls.c.untold).filter_by(id=record.id)):
                return record.id
            else:
                raise CallRejected(Status.REFUSED, _JUST_RUN + record.text)
        return None

    def _decide(self, record: CallRecord, changes: dict[str, Any]) -> bool:
        position = record.caller.position
        program_id = position.program if position else row_id(record.id)
        undecided: ColumnElement[bool] = (
            (calls.c.program == program_id)
            & ~IS_PROGRAM
            & (calls.c.status == Status.NEEDS_APPROVAL)
            & calls.c.decided_at.is_(None)
        )
        with self._database.transaction(about=program_id) as connection:
            self._ledger.end_abandoned_among(connection, calls.c.id == program_id)
            status, paused_at = connection.execute(
                select(calls.c.status, calls.c.position).filter_by(id=program_id)
            ).one()
            if status != Status.NEEDS_APPROVAL or not (position or record.id == f"{program_id}-{paused_at}"):
                return False
            decided = calls.update().where(undecided & (calls.c.id == record.id) if position else undecided)
            if not connection.execute(decided.values(changes | {"decided_at": (now := time.time())})).rowcount:
                return False
            if not connection.scalar(select(calls.c.id).where(undecided).limit(1)):
                ready = {"status": Status.CANCELLED, "text": _DECIDED, "decided_by": changes["decided_by"]}
                transition(connection, program_id, Status.NEEDS_APPROVAL, **ready, decided_at=now)
            return True


def _is_same_order(record: CallRecord, call: Call) -> bool:
    """Outside a conversation, two equal calls at the same time, or with different contexts, may well be two orders."""
    assert record.program is not None
    if record.can_go_on and not record.program.calls and record.created_at < time.time() - SECONDS_READS_KEEP:
        return False
    if call.caller.conversation:
        return True
    is_same_context = stored_context(record.caller.context) == stored_context(call.caller.context)
    return record.can_go_on or (record.status is Status.NEEDS_APPROVAL and is_same_context)


def _require_claim(connection: Connection, program_id: str, claim: str) -> None:
    if not holds_program(connection, program_id, claim):
        raise StateError(f"The program {program_id} was erased, or another process has taken it over.")
