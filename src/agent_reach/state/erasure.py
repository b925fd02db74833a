"""Removes what is stored of a user, a tenant or a conversation, except what keeps a side effect from repeating."""

import json
import time

from sqlalchemy import ColumnElement, Connection, Table, case, or_, select

from agent_reach.state import tables
from agent_reach.state.database import Database
from agent_reach.state.events.search_index import purge_index
from agent_reach.state.records import ERASED
from agent_reach.state.tables import calls, erasures, events, examples, idempotency_keys, matching, runs, steps
from agent_reach.types.call import Status
from agent_reach.types.context import ConversationKey, Owners

SECONDS_ANNOUNCED = 30 * 86_400

ERASED_COLUMNS = {
    "erased": True,
    "context": "{}",
    "arguments": "{}",
    "asked_arguments": None,
    "text": ERASED,
    "value": None,
    "result_id": None,
    "progress": case((calls.c.progress.is_not(None), "")),
}
"""What the ledger's row of an erased call is set to."""

_DELETED_WHOLE = (
    tables.messages,
    tables.results,
    tables.journal,
    tables.outbox,
    events,
    examples,
    runs,
    tables.handovers,
    tables.user_approvals,
    tables.credentials,
    tables.console_sessions,
)
_ERASED_REPLY = json.dumps(
    {"text": "This reply has been erased.", "stopped": False, "usage": {}, "calls": [], "pending": []}
)
_WITHDRAWN = "This call did not run: it was withdrawn when the history of its conversation was deleted or replaced."
_PREVENTS_A_REPEAT = or_(
    calls.c.status.in_([Status.STARTED, Status.UNKNOWN]),
    calls.c.late | calls.c.untold | calls.c.blocked_at.is_not(None),
    calls.c.repeatable & calls.c.status.in_([Status.CANCELLED, Status.TIMEOUT]),  # a retry gets the same key
    select(idempotency_keys).where(idempotency_keys.c.call_id == calls.c.id).exists(),
    select(tables.approval_tokens).where(tables.approval_tokens.c.call_id == calls.c.id).exists(),
)


class ErasureStore:
    """Erases rows from all tables in one transaction, and announces that to the other processes."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def erase(self, owners: Owners) -> None:
        """Erase what these owners have stored, including the steps of their plans."""
        with self._database.transaction(about="events") as connection:
            run_ids = connection.scalars(select(runs.c.id).where(_owned(runs, owners))).all()
            plans = run_ids if owners.conversation is not None else []  # otherwise their steps are included anyway
            erased_events = _erase_rows(connection, owners)
            for run_id in plans:
                for conversation in _conversations_of(connection, run_id):
                    erased_events += _erase_rows(connection, owners._replace(conversation=conversation))
            if owners.user is None and owners.conversation is None:
                connection.execute(tables.auto_approved.delete().filter_by(tenant=owners.tenant))
            connection.execute(tables.console_notices.delete())  # anyone's may quote what is erased
            _announce(connection, [owners, *(owners._replace(conversation=run_id) for run_id in plans)])
        purge_index(self._database, erased_events)
        self._database.discard_old_content()

    def since(self, moment: float) -> set[tuple[float, str]]:
        """Return the time and the `Owners.digest` of each erasure since this moment."""
        with self._database.transaction(writing=False) as connection:
            return {(at, digest) for at, digest in connection.execute(select(erasures).where(erasures.c.at > moment))}


def delete_history(connection: Connection, key: ConversationKey) -> None:
    """Delete a conversation's messages, stored results and replies. The ledger and the events keep its calls.

    Its waiting calls are withdrawn. The model would not hear how they ended, and might make them again.
    """
    owners = Owners(key.tenant, key.user, key.conversation)
    for table in (tables.messages, tables.results):
        connection.execute(table.delete().where(_owned(table, owners)))
    _erase_replies(connection, owners)
    waiting = calls.update().where(_owned(calls, owners)).filter_by(status=Status.NEEDS_APPROVAL)
    connection.execute(waiting.values(status=Status.REFUSED, text=_WITHDRAWN, ended_at=time.time()))


def _erase_rows(connection: Connection, owners: Owners) -> int:
    """Return the number of events among the rows."""
    _erase_examples_from_misses(connection, owners)
    connection.execute(steps.delete().where(steps.c.run_id.in_(select(runs.c.id).where(_owned(runs, owners)))))
    deleted = {
        table: connection.execute(table.delete().where(_owned(table, owners))).rowcount for table in _DELETED_WHOLE
    }
    _erase_replies(connection, owners)
    _erase_calls(connection, _owned(calls, owners))
    return deleted[events]


def _erase_replies(connection: Connection, owners: Owners) -> None:
    """An interrupted turn gets a reply too. Without its messages, a further try would start it over."""
    of_turns = idempotency_keys.update().where(_owned(idempotency_keys, owners), idempotency_keys.c.call_id.is_(None))
    connection.execute(of_turns.values(reply=_ERASED_REPLY))


def _erase_calls(connection: Connection, among: ColumnElement[bool]) -> None:
    own, now = calls.update().where(among), time.time()
    connection.execute(own.filter_by(status=Status.NEEDS_APPROVAL).values(status=Status.REFUSED, ended_at=now))
    jobs = own.filter_by(status=Status.STARTED, is_job=True)
    connection.execute(jobs.values(cancel_asked=True))
    connection.execute(jobs.filter_by(progress=None).values(status=Status.CANCELLED, ended_at=now))
    connection.execute(calls.delete().where(among, ~_PREVENTS_A_REPEAT))
    connection.execute(own.values(ERASED_COLUMNS))


def _erase_examples_from_misses(connection: Connection, owners: Owners) -> None:
    """A missed request may have been taught for everyone, or learned before examples named their conversation."""
    misses = select(events.c.user_id, events.c.data).where(_owned(events, owners), events.c.kind == "miss")
    for user, data in connection.execute(misses).all():
        same = examples.delete().filter_by(query=" ".join(json.loads(data).get("query", "").split()), tenant="")
        connection.execute(same.filter_by(user_id="", source="taught"))
        if not owners.tenant:
            connection.execute(same.filter_by(user_id=user, conversation=""))


def _conversations_of(connection: Connection, run_id: str) -> set[str]:
    """Each attempt at a step of a run has a conversation of its own."""
    of_steps = (
        select(table.c.conversation).where(table.c.conversation.startswith(f"{run_id}/", autoescape=True)).distinct()
        for table in (calls, *_DELETED_WHOLE)
    )
    return {conversation for query in of_steps for conversation in connection.scalars(query)}


def _announce(connection: Connection, erased: list[Owners]) -> None:
    now = time.time()
    connection.execute(erasures.delete().where(erasures.c.at < now - SECONDS_ANNOUNCED))
    connection.execute(erasures.insert(), [{"at": now, "digest": owners.digest} for owners in erased])


def _owned(table: Table, owners: Owners) -> ColumnElement[bool]:
    return matching(table, tenant=owners.tenant, user_id=owners.user, conversation=owners.conversation)
