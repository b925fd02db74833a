"""Copies a SQLite state into an empty PostgreSQL one: all of it, or nothing."""

from contextlib import closing

from sqlalchemy import Connection, Table, func, select, text

from agent_reach.catalog.outcome import Status
from agent_reach.errors import ConfigError, StateError
from agent_reach.state.location import Location
from agent_reach.state.postgres.database import Postgres
from agent_reach.state.sqlite import Sqlite
from agent_reach.state.tables import calls, event_blocks, floors, metadata, runs

_ROWS_AT_ONCE = 500


def copy_state(source: Location, target: Location) -> dict[str, int]:
    """Gives the number of rows of each table."""
    if source.path is None or not source.path.is_file():
        raise ConfigError(f"There is no SQLite state at {source}.")
    with (
        closing(Sqlite(source.path)) as sqlite,
        closing(Postgres(target)) as postgres,
        sqlite.transaction() as reading,  # as a writer, so that nothing changes meanwhile
        postgres.transaction() as writing,
    ):
        _refuse_if_in_use(sqlite, reading)
        writing.exec_driver_sql(f"LOCK TABLE {', '.join(metadata.tables)} IN EXCLUSIVE MODE")
        if used := [
            name for name, table in metadata.tables.items() if writing.execute(table.select().limit(1)).first()
        ]:
            raise StateError(
                f"{target} is not empty: {used[0]} has rows. Copy into a database that nothing has used yet."
            )
        return {name: _copy(table, reading, writing) for name, table in metadata.tables.items()}


def _refuse_if_in_use(sqlite: Sqlite, connection: Connection) -> None:
    held = [select(calls.c.runner).filter_by(status=Status.STARTED), select(runs.c.runner), select(floors.c.claim)]
    if any(claim and sqlite.holds(claim, connection) for query in held for claim in connection.scalars(query).all()):
        raise StateError(f"A process is at work in {sqlite.name}. Stop it first.")


def _copy(table: Table, reading: Connection, writing: Connection) -> int:
    count = 0
    for rows in reading.execute(table.select()).mappings().partitions(_ROWS_AT_ONCE):
        writing.execute(table.insert(), list(map(dict, rows)))
        count += len(rows)
    if table.autoincrement_column is not None:
        used = [
            reading.scalar(select(func.max(column))) or 0 for column in (table.c.number, event_blocks.c.last_number)
        ]
        going_on = text("SELECT setval(pg_get_serial_sequence(:table, 'number'), :next, false)")
        writing.execute(
            going_on, {"table": table.name, "next": 1 + max(used if table.name == "reach_events" else used[:1])}
        )
    return count
