"""Stores idempotency keys: a call's key with the id of its entry in the ledger, and a turn's key with its reply."""

import math
import time
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, func, or_, select

from agent_reach.errors import IdempotencyError
from agent_reach.state.call_rows import MADE_BY_A_PROGRAM, read_record, read_records
from agent_reach.state.database import Database
from agent_reach.state.records import CallRecord
from agent_reach.state.tables import calls, idempotency_keys, messages, owned_by, owner_columns
from agent_reach.types.call import Status
from agent_reach.types.idempotency import IdempotencyKey

SECONDS_KEPT = 86_400

_SECONDS_BETWEEN_PRUNINGS = 60


class EarlierTry(NamedTuple):
    """What became of an earlier try at a turn. One that was interrupted has no `reply`, but may have made `calls`.

    `is_latest` says that no other turn has added a message since.
    """

    reply: str | None
    calls: list[CallRecord]
    is_latest: bool = False


class IdempotencyStore:
    """The transactions on the table of keys. A key that comes with a different request raises `IdempotencyError`.

    A key is kept for `SECONDS_KEPT` after its call has ended, or after its turn.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._pruned_at = 0.0

    def call_of(self, connection: Connection, key: IdempotencyKey) -> CallRecord | None:
        """Return the call that holds this key. One that left nothing does not hold it."""
        if (row := _row(connection, key)) is None:
            return None
        record = None if row.call_id is None else read_record(connection, row.call_id)
        if row.call_id is not None and (record is None or record.left_nothing):
            return None
        _check_request(row, key)
        return record

    def give_to_call(self, connection: Connection, key: IdempotencyKey, call_id: str) -> None:
        """Give a call a key that no other call holds. This is part of the transaction that records the call."""
        self._insert(connection, key, call_id=call_id)

    def begin_turn(self, key: IdempotencyKey) -> EarlierTry | None:
        """Give a turn this key, and return what an earlier try left, if anything. The caller holds the conversation.

        The writes of an interrupted try are blocked anew, however long ago it was.
        """
        own = owner_columns(key.owner)
        with self._database.transaction(about=("key", key.owner.person, key.key)) as connection:
            last_message = connection.scalar(select(func.max(messages.c.number)).filter_by(**own)) or 0
            if (row := _row(connection, key)) is None or (row.call_id and not self.call_of(connection, key)):
                self._insert(connection, key, last_message=last_message)
                return None
            _check_request(row, key)
            if row.reply is not None:
                return EarlierTry(row.reply, [])
            later = select(messages.c.created_at, messages.c.request_key).where(messages.c.number > row.last_message)
            added = connection.execute(later.filter_by(**own).order_by(messages.c.number)).all()
            if not (periods := _periods_of(key, added)):
                return None
            in_its_tries = or_(*(calls.c.created_at.between(*period) for period in periods))
            ran = calls.c.status.in_([Status.OK, Status.FAILED]) & calls.c.resolved_by.is_(None) & ~calls.c.repeatable
            connection.execute(calls.update().filter_by(**own).where(in_its_tries, ran).values(blocked_at=time.time()))
            made = read_records(connection, owned_by(calls, key.owner) & in_its_tries & ~MADE_BY_A_PROGRAM)
            return EarlierTry(None, made, added[-1].request_key == key.key)

    def end_turn(self, key: IdempotencyKey, reply: str) -> None:
        """Keep a turn's reply under its key."""
        own = idempotency_keys.update().filter_by(**_primary_key(key))
        with self._database.transaction() as connection:
            connection.execute(own.values(reply=reply, created_at=time.time()))

    def _insert(self, connection: Connection, key: IdempotencyKey, **columns: object) -> None:
        now = time.time()
        # Only a row that we have read is deleted. If another request has just taken the key, the insert fails.
        if (stale := _row(connection, key)) is not None and self.call_of(connection, key) is None:
            connection.execute(idempotency_keys.delete().filter_by(**_primary_key(key), call_id=stale.call_id))
        row = {**owner_columns(key.owner), "key": key.key, "digest": key.digest, "created_at": now}
        connection.execute(idempotency_keys.insert(), row | columns)
        if now > self._pruned_at + _SECONDS_BETWEEN_PRUNINGS:
            self._pruned_at = now
            _prune(connection, before=now - SECONDS_KEPT)


def _periods_of(key: IdempotencyKey, added: Sequence[Any]) -> list[tuple[float, float]]:
    """Return when this key's tries had the conversation. A turn saves a message before it makes any call."""
    turns = [(owner, next(group).created_at) for owner, group in groupby(added, lambda message: message.request_key)]
    return [(start, end) for (owner, start), (_, end) in pairwise([*turns, (None, math.inf)]) if owner == key.key]


def _row(connection: Connection, key: IdempotencyKey) -> Row[Any] | None:
    return connection.execute(select(idempotency_keys).filter_by(**_primary_key(key))).first()


def _primary_key(key: IdempotencyKey) -> dict[str, str]:
    return {"tenant": key.owner.tenant, "user_id": key.owner.user, "key": key.key}


def _check_request(row: Row[Any], key: IdempotencyKey) -> None:
    if row.digest != key.digest:
        raise IdempotencyError(
            f"The idempotency key {key.key!r} has been used for a different request. Give each request a new key."
        )


def _prune(connection: Connection, *, before: float) -> None:
    is_recent = (calls.c.status == Status.UNKNOWN) | calls.c.ended_at.is_(None) | (calls.c.ended_at > before)
    is_needed = select(calls.c.id).where(calls.c.id == idempotency_keys.c.call_id, is_recent).exists()
    connection.execute(idempotency_keys.delete().where(idempotency_keys.c.created_at < before, ~is_needed))
