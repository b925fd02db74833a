"""Opens the state, in memory or in a SQLite file, and hands out transactions."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, StaticPool, create_engine, inspect
from sqlalchemy.exc import DBAPIError

from agent_reach.errors import StateError
from agent_reach.state.tables import REVISION, VERSION_TABLE, metadata

_SECONDS_TO_WAIT_FOR_A_WRITER = 30


class Database:
    """Opened by the first transaction, and again after `close` or a fork. `path` is None in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._engine: Engine | None = None
        self._pid = os.getpid()

    @contextmanager
    def transaction(self, *, writing: bool = True, synced: bool = True) -> Iterator[Connection]:
        """A writing transaction excludes every other writer from its start, so what it reads stays true.

        One that is not `synced` does not wait for the disk: it survives a crash of the process, but not a power cut.
        """
        try:
            with self._lock, self._open().begin() as connection:
                sqlite = connection.connection.driver_connection
                assert sqlite is not None
                sqlite.execute(f"PRAGMA synchronous={'FULL' if synced else 'NORMAL'}")
                sqlite.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                yield connection
        except (DBAPIError, sqlite3.Error, OSError) as error:
            cause = getattr(error, "orig", error)
            raise StateError(f"Cannot use the state in {self.path or 'memory'}: {cause}.") from error

    def close(self) -> None:
        with self._lock:
            if self._engine is not None:
                self._engine.dispose()
            self._engine = None

    def _open(self) -> Engine:
        if self._engine is None or (self.path and self._pid != os.getpid()):
            self._engine, self._pid = _open_file(self.path) if self.path else _open_memory(), os.getpid()
        return self._engine


def _engine(database: str) -> Engine:
    options = {"check_same_thread": False, "isolation_level": None, "timeout": _SECONDS_TO_WAIT_FOR_A_WRITER}
    return create_engine(URL.create("sqlite", database=database), poolclass=StaticPool, connect_args=options)


def _open_memory() -> Engine:
    engine = _engine(":memory:")
    metadata.create_all(engine)
    return engine


def _open_file(path: Path) -> Engine:
    path.parent.mkdir(parents=True, exist_ok=True)
    engine = _engine(str(path))
    try:
        # Two processes that switch a new file to WAL at once are not made to wait; one just fails.
        with FileLock(f"{path}.lock"), engine.begin() as connection:
            if path.stat().st_size == 0:
                path.chmod(0o600)  # it will hold conversations and arguments
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            connection.exec_driver_sql("PRAGMA synchronous=FULL")
            _migrate(connection, path)
    except BaseException:
        engine.dispose()
        raise
    return engine


def _migrate(connection: Connection, path: Path) -> None:
    found = ""
    if inspect(connection).has_table(VERSION_TABLE):
        found = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar() or ""
    if found > REVISION:
        raise StateError(
            f"{path} was written by a newer Agent-Reach (format {found}; this one reads up to {REVISION}). "
            "Upgrade Agent-Reach. The file has not been changed."
        )
    if found < REVISION:
        from agent_reach.state.migrations import upgrade

        connection.exec_driver_sql("BEGIN IMMEDIATE")
        upgrade(connection)
