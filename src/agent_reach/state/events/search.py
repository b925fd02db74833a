"""Searches the stored events by their words, and brings the index up to date in short steps."""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from sqlalchemy import Connection, func, or_, select

from agent_reach.state.database import Database
from agent_reach.state.events.search_index import SearchIndex
from agent_reach.state.events.search_terms import SearchQuery
from agent_reach.state.events.store import NUMBERED, EventStore, numbered_events
from agent_reach.state.events.writer import Event, key_of
from agent_reach.state.tables import events
from agent_reach.types.context import ConversationKey

EVENTS_INDEXED_AT_ONCE = 250
SECONDS_TO_CATCH_UP = 0.3
SECONDS_TO_SEARCH = 2.0

_CANDIDATES_AT_ONCE = 500
_FIRST_RANGE = 20_000


class Found(NamedTuple):
    """The hits of a search, newest first.

    Unless `before` is None, a search from there may find more. About `unindexed` events had to be scanned.
    """

    hits: list[Event]
    before: int | None
    unindexed: int


class EventSearch:
    """The search of one database's events. Storing an event never waits for the index, which follows."""

    def __init__(self, database: Database, store: EventStore) -> None:
        self._database = database
        self._store = store
        self._is_wanted = not database.is_in_memory  # most programs never search their memory

    def index_more(self) -> bool:
        """Index some of the events that are not yet, and return whether any are left."""
        if not self._is_wanted:
            return False
        with self._database.transaction(writing=False) as connection:  # mostly no writer need wait
            if not _count_unindexed(connection):
                return False
        with self._database.transaction(about="events", synced=False) as connection:
            index = SearchIndex.of(connection)
            index.add(_next_to_index(connection, index.numbers()))
            return bool(_count_unindexed(connection))

    def find(self, query: SearchQuery, *, before: int | None, events: int, conversations: int) -> Found:
        """Find the newest events with a query's words, until there are as many `events` or `conversations`."""
        self._is_wanted = True
        deadline = time.monotonic() + SECONDS_TO_CATCH_UP
        while self.index_more() and time.monotonic() < deadline:
            pass
        with self._database.transaction(writing=False) as connection:
            indexed, unindexed = SearchIndex.of(connection).numbers(), _count_unindexed(connection)
            stored = _stored_numbers(connection)
        indexed, stop = indexed or range(stored.stop, stored.stop), stored.stop if before is None else before
        candidates = chain(
            self._candidates(partial(_scan, query), range(indexed.stop, min(stop, stored.stop))),
            self._candidates(partial(_look_up, query), range(indexed.start, min(stop, indexed.stop))),
            self._candidates(partial(_scan, query), range(stored.start, min(stop, indexed.start))),
        )
        hits, keys, oldest_readable = list[Event](), set[ConversationKey](), self._store.oldest_readable
        deadline = time.monotonic() + SECONDS_TO_SEARCH
        for number, event in candidates if query.terms else ():
            if event.at >= oldest_readable and query.matches(event):
                keys.add(key_of(event))
                if len(hits) == events or len(keys) > conversations:
                    return Found(hits, number + 1, unindexed)
                hits.append(event)
            elif time.monotonic() > deadline:
                return Found(hits, number, unindexed)
        return Found(hits, None, unindexed)

    def _candidates(
        self, narrow: Callable[[Connection, range], list[int]], among: range
    ) -> Iterator[tuple[int, Event]]:
        """The ranges grow, since GIN reads all matches in a range, and a common word has enough in a small one."""
        stop, size = among.stop, _FIRST_RANGE
        while stop > among.start:
            start = max(among.start, stop - size)
            with self._database.transaction(writing=False) as connection:
                numbers = narrow(connection, range(start, stop))
                rows = connection.execute(NUMBERED.where(events.c.number.in_(numbers)).order_by(events.c.number.desc()))
                candidates = numbered_events(rows)
            yield from candidates
            stop, size = (numbers[-1], size) if len(numbers) == _CANDIDATES_AT_ONCE else (start, size * 8)


def _look_up(query: SearchQuery, connection: Connection, among: range) -> list[int]:
    return SearchIndex.of(connection).find(query.terms, among, _CANDIDATES_AT_ONCE)


def _scan(query: SearchQuery, connection: Connection, among: range) -> list[int]:
    """Narrow the events that the index has yet to reach, as after an upgrade. Their data is JSON, with its escapes."""
    found = select(events.c.number).where(events.c.number >= among.start, events.c.number < among.stop)
    for fragment in query.fragments:
        names = (events.c[name].icontains(fragment) for name in ("user_id", "tenant", "conversation", "tool"))
        found = found.where(or_(events.c.data.icontains(json.dumps(fragment)[1:-1], autoescape=True), *names))
    return list(connection.scalars(found.order_by(events.c.number.desc()).limit(_CANDIDATES_AT_ONCE)))


def _stored_numbers(connection: Connection) -> range:
    first, last = (connection.scalar(select(end(events.c.number))) for end in (func.min, func.max))
    return range(0) if first is None or last is None else range(first, last + 1)


def _count_unindexed(connection: Connection) -> int:
    """The count includes the gaps that erased events have left. It is 0 exactly if all events are indexed."""
    return max(0, len(_stored_numbers(connection)) - len(SearchIndex.of(connection).numbers()))


def _next_to_index(connection: Connection, indexed: range) -> list[tuple[int, Event]]:
    """Return new events if there are any, or else the newest of the old ones. Their numbers ascend."""
    some, number = NUMBERED.limit(EVENTS_INDEXED_AT_ONCE), events.c.number
    if indexed and (new := numbered_events(connection.execute(some.where(number >= indexed.stop).order_by(number)))):
        return new
    old = some.where(number < indexed.start) if indexed else some
    return numbered_events(connection.execute(old.order_by(number.desc())))[::-1]
