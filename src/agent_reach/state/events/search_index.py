"""The full-text index of events: an FTS5 table on SQLite, and a tsvector column with a GIN index on PostgreSQL.

It has a row of terms for each event from its lowest number to its highest. The database deletes a row with its event.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

from sqlalchemy import Connection, text
from typing_extensions import override

from agent_reach.state.database import Database
from agent_reach.state.events.search_terms import terms_of
from agent_reach.state.events.writer import Event
from agent_reach.state.tables import EVENT_TERMS

_ROWS_REBUILT_QUICKLY = 20_000
_PAGES_MERGED_AT_ONCE = 500
_SECONDS_BETWEEN_MERGES = 0.02


class SearchIndex(ABC):
    """The statements on the index, within one transaction."""

    _key: str
    _insert: str
    _find: str

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @staticmethod
    def of(connection: Connection) -> "SearchIndex":
        """Return the index of this connection's database."""
        return _Fts5(connection) if connection.dialect.name == "sqlite" else _Gin(connection)

    def numbers(self) -> range:
        """Return the range in which every event is indexed."""
        first, last = (
            self._connection.scalar(text(f"SELECT {self._key} FROM {EVENT_TERMS} ORDER BY 1 {order} LIMIT 1"))
            for order in ("ASC", "DESC")
        )
        return range(0) if first is None else range(first, last + 1)

    def add(self, events: Iterable[tuple[int, Event]]) -> None:
        """Index events, each given after its number. They must adjoin `numbers`, or fill a gap in it."""
        if rows := [{"number": number, "terms": " ".join(terms_of(event))} for number, event in events]:
            self._connection.execute(text(self._insert), rows)

    def replace(self, events: Iterable[tuple[int, Event]]) -> None:
        """Index events again after a change, except those that have not been indexed yet."""
        indexed = self.numbers()
        if changed := {number: event for number, event in events if number in indexed}:
            delete = text(f"DELETE FROM {EVENT_TERMS} WHERE {self._key} = :number")
            self._connection.execute(delete, [{"number": number} for number in sorted(changed)])
            self.add((number, changed[number]) for number in sorted(changed))

    def find(self, terms: list[str], among: range, count: int) -> list[int]:
        """Return the highest `count` numbers in a range whose events have all the terms, highest first."""
        values = {"query": self._all_of(terms), "start": among.start, "stop": among.stop, "count": count}
        return list(self._connection.scalars(text(self._find), values))

    def begin_purge(self, deleted: int) -> bool:
        """Begin to remove what the index keeps of `deleted` events, and return whether `go_on_purging` is needed."""
        return False

    def go_on_purging(self) -> bool:
        """Do a short step of a purge, and return whether more are needed."""
        return False

    @abstractmethod
    def _all_of(self, terms: list[str]) -> str: ...


class _Gin(SearchIndex):
    """A vacuum removes the entries of deleted rows, as it does the rows."""

    _key = "number"
    _insert = f"INSERT INTO {EVENT_TERMS} VALUES (:number, array_to_tsvector(string_to_array(:terms, ' ')))"
    # Without `+ 0`, the planner would read all rows in order for common words, which may never occur together.
    _find = (
        f"SELECT number FROM {EVENT_TERMS} WHERE terms @@ CAST(:query AS tsquery) "
        "AND number >= :start AND number < :stop ORDER BY number + 0 DESC LIMIT :count"
    )

    @override
    def find(self, terms: list[str], among: range, count: int) -> list[int]:
        # A plan that is prepared for any values takes the range to be small, and reads all its rows.
        self._connection.exec_driver_sql("SET LOCAL plan_cache_mode = force_custom_plan")
        return super().find(terms, among, count)

    @override
    def _all_of(self, terms: list[str]) -> str:
        return " & ".join(terms)


class _Fts5(SearchIndex):
    """FTS5 keeps the entries of a deleted row until all of its segments are merged into one.

    Its option `secure-delete` would avoid that, but needs SQLite 3.42, and locks earlier versions out of the file.
    """

    _key = "rowid"
    _insert = f"INSERT INTO {EVENT_TERMS} (rowid, terms) VALUES (:number, :terms)"
    _find = (
        f"SELECT rowid FROM {EVENT_TERMS} WHERE {EVENT_TERMS} MATCH :query "
        "AND rowid >= :start AND rowid < :stop ORDER BY rowid DESC LIMIT :count"
    )

    @override
    def begin_purge(self, deleted: int) -> bool:
        # A merge keeps the markers of deleted entries if they fill a segment as large as any other.
        if len(self.numbers()) <= max(_ROWS_REBUILT_QUICKLY, 10 * deleted) or self._has_too_many_levels():
            self._connection.exec_driver_sql(f"INSERT INTO {EVENT_TERMS} ({EVENT_TERMS}) VALUES ('rebuild')")
            return False
        return self._merge(-_PAGES_MERGED_AT_ONCE)  # a negative number takes in all segments

    @override
    def go_on_purging(self) -> bool:
        return self._merge(_PAGES_MERGED_AT_ONCE)

    @override
    def _all_of(self, terms: list[str]) -> str:
        return " ".join(terms)

    def _merge(self, pages: int) -> bool:
        run = self._connection.exec_driver_sql
        before = run("SELECT total_changes()").scalar_one()
        run(f"INSERT INTO {EVENT_TERMS} ({EVENT_TERMS}, rank) VALUES ('merge', {pages})")
        return bool(run("SELECT total_changes()").scalar_one() - before > 1)

    def _has_too_many_levels(self) -> bool:
        """In SQLite 3.40, each full merge adds two levels, and at 2,000 the index counts as corrupt.

        Their number is a varint after the first four bytes of the index's structure. 0x88 begins 1,024.
        """
        levels = f"SELECT substr(block, 5, 1) >= x'88' FROM {EVENT_TERMS}_data WHERE id = 10"
        return bool(self._connection.exec_driver_sql(levels).scalar())


def purge_index(database: Database, deleted: int) -> None:
    """Remove what the index keeps of `deleted` events, in short transactions that let other writers in."""
    with database.transaction(about="events") as connection:
        has_more = SearchIndex.of(connection).begin_purge(deleted)
    while has_more:
        time.sleep(_SECONDS_BETWEEN_MERGES)
        with database.transaction(about="events") as connection:
            has_more = SearchIndex.of(connection).go_on_purging()
