"""Stores events, and their samples in packed blocks that are quick to read. The oldest of both are pruned."""

import json
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, func, select

from agent_reach.state.database import Database
from agent_reach.state.events.known_secrets import SecretsByConversation
from agent_reach.state.events.samples import Block, block_of
from agent_reach.state.events.search_index import SearchIndex
from agent_reach.state.events.writer import TEXT_FIELDS, Event, EventKind, key_of, masked_again
from agent_reach.state.tables import erasures, event_blocks, events, owned_by
from agent_reach.types.context import ConversationKey, Owners

EVENTS_IN_A_BLOCK = 2000
EVENTS_SEARCHED_FOR_SECRETS = 1000
MAX_SIZE_IN_MEMORY = 50_000_000  # the characters of the latest events' data, past which events lose their texts

_MAX_REMOVED_AT_ONCE = 10_000  # so that other writers do not wait long
_SECONDS_BETWEEN_PRUNINGS = 10
_SEARCHED_FOR_A_REQUEST = 1000
_FIELDS = [events.c[name] for name in ("at", "kind", "user_id", "conversation", "tenant", "tool", "status", "data")]
NUMBERED = select(events.c.number, *_FIELDS)
_INSERT = events.insert()
_UPDATE = events.update().where(events.c.number == bindparam("changed"))
_LATEST_IN_A_CONVERSATION = (
    NUMBERED.where(events.c.user_id == bindparam("user"), events.c.conversation == bindparam("conversation"))
    .where(events.c.tenant == bindparam("tenant"))
    .order_by(events.c.at.desc())
    .limit(EVENTS_SEARCHED_FOR_SECRETS)
)
_NEWEST = select(func.coalesce(func.max(events.c.number), 0))
_SEALED = select(func.coalesce(func.max(event_blocks.c.last_number), 0))


class Retention(NamedTuple):
    """For how many seconds events are kept, and how many of them at most."""

    seconds: float
    events: int


ConversationOrder = Literal["when", "events", "conversation", "user", "tenant"]


class Conversation(NamedTuple):
    """A conversation's latest request, or else its latest event, with the count and the last time of its events."""

    event: Event
    events: int
    last_at: float


class EventStore:
    """The transactions on the tables of events and blocks."""

    def __init__(self, database: Database, retention: Retention) -> None:
        self._database = database
        self._retention = retention
        self._pruned_at = 0.0
        self._with_text: deque[tuple[range, int]] = deque()  # in memory: each batch's numbers and size
        self._size = 0

    @property
    def oldest_readable(self) -> float:
        """The time before which events have expired. They are never read, even if they have not been pruned yet."""
        return time.time() - self._retention.seconds

    def add(self, batch: Sequence[Event]) -> None:
        """Store events, seal a block if enough have accumulated, and prune from time to time."""
        names = [field.name for field in _FIELDS]
        if time.monotonic() > self._pruned_at + _SECONDS_BETWEEN_PRUNINGS:  # first, since a full state needs the room
            with self._database.transaction(about="events", synced=False) as connection:
                self._prune(connection)
        with self._database.transaction(about="events", synced=False) as connection:
            kept = _without_erased(connection, batch)
            if not (rows := [dict(zip(names, (*each[:-1], json.dumps(each.data)), strict=True)) for each in kept]):
                return
            connection.execute(_INSERT, rows)
            if self._database.is_in_memory:
                self._limit_texts(connection, [str(row["data"]) for row in rows])
            if _seal(connection):
                self._prune(connection)

    def mask(self, secrets: SecretsByConversation) -> None:
        """Mask secrets in the latest events of their conversations."""
        with self._database.transaction(writing=False) as connection:  # mostly there is none, and no writer need wait
            affected = [key for key in secrets if _masked_events(connection, key, secrets[key])]
        for key in affected:
            with self._database.transaction(about="events", synced=False) as connection:
                if masked := _masked_events(connection, key, secrets[key]):
                    rows = [{"changed": number, "data": json.dumps(event.data)} for number, event in masked]
                    connection.execute(_UPDATE, rows)
                    SearchIndex.of(connection).replace(masked)

    def blocks(self, since: float, until: float) -> list[Block]:
        """Return blocks that hold all samples of a period. They may also hold samples from outside it."""
        stored = select(event_blocks.c.last_number, event_blocks.c.tools, event_blocks.c.facts)
        within = stored.where(event_blocks.c.last_at >= since, event_blocks.c.first_at <= until)
        with self._database.transaction(writing=False) as connection:
            sealed = connection.scalar(_SEALED)
            rows = connection.execute(within.where(event_blocks.c.last_number <= sealed)).all()
            unsealed = connection.execute(select(*_FIELDS).where(events.c.number > sealed)).all()
        return [*(Block(json.loads(row.tools), row.facts) for row in rows), block_of(map(_event, unsealed))]

    def of_kind(
        self, kind: EventKind, since: float, until: float, count: int, tenant: str | None = None
    ) -> list[Event]:
        """Return the last `count` events of one kind in a period, newest first. A `tenant` of None matches all."""
        wanted = (events.c.kind == kind) & events.c.at.between(since, until)
        return self._newest(wanted if tenant is None else wanted & (events.c.tenant == tenant), count)

    def page(
        self, kinds: Sequence[EventKind], since: float, until: float, tenant: str | None, *, after: int, count: int
    ) -> list[tuple[int, Event]]:
        """Return the first `count` events of these kinds whose numbers are above `after`, each after its number."""
        # `+ ""` keeps SQLite off the index by kind, with which it would sort the whole period for every page.
        wanted = (events.c.kind + "").in_(kinds) & events.c.at.between(max(since, self.oldest_readable), until)
        wanted = wanted if tenant is None else wanted & (events.c.tenant == tenant)
        query = NUMBERED.where(wanted, events.c.number > after).order_by(events.c.number)
        with self._database.transaction(writing=False) as connection:
            return numbered_events(connection.execute(query.limit(count)))

    def of_conversation(
        self, conversation_key: ConversationKey, count: int, before: float | None = None
    ) -> list[Event]:
        """Return a conversation's last `count` events, oldest first. With `before`, only those before that time."""
        own = owned_by(events, conversation_key)
        return self._newest(own if before is None else own & (events.c.at < before), count)[::-1]

    def of_conversation_since(self, conversation_key: ConversationKey, count: int, since: float) -> list[Event]:
        """Return a conversation's first `count` events from a time on, oldest first."""
        own = owned_by(events, conversation_key) & (events.c.at >= max(since, self.oldest_readable))
        query = select(*_FIELDS).where(own).order_by(events.c.at, events.c.number).limit(count)
        with self._database.transaction(writing=False) as connection:
            return list(map(_event, connection.execute(query)))

    def conversations(
        self, order: ConversationOrder, *, reverse: bool, skip: int, count: int
    ) -> tuple[list[Conversation], int]:
        """Return `count` conversations after the first `skip`, and how many there are, or 0 if none is returned.

        The latest and the longest come first, and names go by the alphabet.
        """
        key = events.c.user_id, events.c.conversation, events.c.tenant
        size, last_at = func.count(), func.max(events.c.at)
        column = {"when": last_at, "events": size, "user": key[0], "conversation": key[1], "tenant": key[2]}[order]
        query = (
            select(*key, size, last_at, func.count().over())
            .where(events.c.at >= self.oldest_readable)
            .group_by(*key)
            .order_by(column.desc() if (order in ("when", "events")) != reverse else column, last_at.desc(), *key)
        )
        with self._database.transaction(writing=False) as connection:
            rows = connection.execute(query.offset(skip).limit(count)).all()
            found = [
                Conversation(event, *row[3:5])
                for row in rows
                if (event := self._latest_request(connection, ConversationKey(*row[:3])))
            ]
        return found, rows[0][-1] if rows else 0

    def _latest_request(self, connection: Connection, key: ConversationKey) -> Event | None:
        own = NUMBERED.where(owned_by(events, key), events.c.at >= self.oldest_readable)
        latest = own.order_by(events.c.at.desc()).limit(_SEARCHED_FOR_A_REQUEST).subquery()
        best = select(latest).order_by((latest.c.kind == "route").desc(), latest.c.number.desc()).limit(1)
        return next((event for _, event in numbered_events(connection.execute(best))), None)

    def _newest(self, among: ColumnElement[bool], count: int) -> list[Event]:
        query = select(*_FIELDS).where(among).order_by(events.c.at.desc(), events.c.number.desc()).limit(count)
        with self._database.transaction(writing=False) as connection:
            rows = connection.execute(query).all()
            oldest_readable = self.oldest_readable
        return [_event(row) for row in rows if row.at >= oldest_readable]

    def _limit_texts(self, connection: Connection, added: list[str]) -> None:
        """Remove the texts of the oldest events, if the texts take too much memory. The figures stay."""
        end = (connection.scalar(_NEWEST) or 0) + 1
        if self._with_text and end <= self._with_text[-1][0].stop:  # the state was closed, and has begun anew
            self._with_text, self._size = deque(), 0
        self._with_text.append((range(end - len(added), end), sum(map(len, added))))
        self._size += self._with_text[-1][1]
        while self._size > MAX_SIZE_IN_MEMORY:
            numbers, size = self._with_text.popleft()
            self._size -= size
            data = func.json_remove(events.c.data, *(f"$.{name}" for name in TEXT_FIELDS))
            among = events.c.number.between(numbers[0], numbers[-1])
            connection.execute(events.update().where(among).values(data=data))
            SearchIndex.of(connection).replace(numbered_events(connection.execute(NUMBERED.where(among))))

    def _prune(self, connection: Connection) -> None:
        """Remove expired and surplus events. A surplus goes in whole blocks, so that samples and events agree."""
        self._pruned_at = time.monotonic()
        oldest_readable = self.oldest_readable
        last = event_blocks.c.last_number
        surplus = (connection.scalar(_NEWEST) or 0) - self._retention.events
        oldest = connection.scalar(select(func.min(events.c.number))) or 0
        last_removable = oldest + _MAX_REMOVED_AT_ONCE
        if cut := connection.scalar(select(func.max(last)).where(last <= min(surplus, last_removable))):
            connection.execute(events.delete().where(events.c.number <= cut))
            connection.execute(event_blocks.delete().where(last <= cut))
        connection.execute(events.delete().where(events.c.number <= last_removable, events.c.at < oldest_readable))
        # The newest block stays, since it marks how far events have been sealed.
        connection.execute(
            event_blocks.delete().where(event_blocks.c.last_at < oldest_readable, last < _SEALED.scalar_subquery())
        )


def _without_erased(connection: Connection, batch: Sequence[Event]) -> Sequence[Event]:
    """Drop the events of what began before its owner was erased, such as a job that the erasure cancelled."""

    def began_at(event: Event) -> float:
        return float(event.data.get("began_at", event.at))

    since = select(erasures.c.digest, erasures.c.at).where(erasures.c.at > min(map(began_at, batch), default=0))
    if not (erased_at := {row.digest: row.at for row in connection.execute(since.order_by(erasures.c.at))}):
        return batch
    return [
        event
        for event in batch
        if all(erased_at.get(owners.digest, 0) < began_at(event) for owners in Owners.including(key_of(event)))
    ]


def _seal(connection: Connection) -> bool:
    """Pack the events since the last block into a new one if there are enough, and return whether there were."""
    sealed, newest = connection.scalar(_SEALED) or 0, connection.scalar(_NEWEST) or 0
    if newest - sealed < EVENTS_IN_A_BLOCK:
        return False
    unsealed = list(map(_event, connection.execute(select(*_FIELDS).where(events.c.number > sealed))))
    block = block_of(unsealed)
    times = [event.at for event in unsealed]
    span = {"last_number": newest, "first_at": min(times), "last_at": max(times)}
    connection.execute(event_blocks.insert(), span | {"tools": json.dumps(block.labels), "facts": block.samples})
    return True


def _masked_events(connection: Connection, key: ConversationKey, secrets: list[str]) -> list[tuple[int, Event]]:
    """Return the conversation's events that contain one of these secrets, masked, and each after its number."""
    from agent_reach.masking import KnownSecretMasker

    masker = KnownSecretMasker(secrets)
    latest = numbered_events(connection.execute(_LATEST_IN_A_CONVERSATION, key._asdict()))
    return [(number, masked) for number, event in latest if (masked := masked_again(event, masker)) != event]


def numbered_events(rows: Iterable[Sequence[Any]]) -> list[tuple[int, Event]]:
    """Return the rows that `NUMBERED` selects as pairs of a number and an event."""
    return [(row[0], _event(row[1:])) for row in rows]


def _event(row: Sequence[Any]) -> Event:
    return Event._make([*row[:-1], json.loads(row[-1])])
