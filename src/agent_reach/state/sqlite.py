"""Opens the state, in memory or in a SQLite file, and hands out transactions."""

import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, StaticPool, create_engine
from sqlalchemy.exc import DBAPIError

from agent_reach.background import on_own_loop
from agent_reach.errors import StateError
from agent_reach.state.database import Database
from agent_reach.state.driver import SECONDS_TO_WAIT_FOR_A_WRITER, Driver
from agent_reach.state.runners import Runners
from agent_reach.state.tables import metadata

_MOST_CHARACTERS_AT_ONCE = 64_000


class Sqlite(Database):
    """`path` is None in memory."""

    def __init__(self, path: Path | None) -> None:
        super().__init__(str(path or "memory"), is_in_memory=path is None)
        self._path = path
        self._runners = Runners(path)
        self._lock = threading.RLock()
        self._engine: Engine | None = None
        self._driver: Driver | None = None
        self._pid = os.getpid()

    @contextmanager
    def transaction(self, *, writing: bool = True, about: object = None, synced: bool = True) -> Iterator[Connection]:
        """There is one writer at a time, whatever it is about."""
        with self._translating(), self._lock, self._open().begin() as connection:
            sqlite = connection.connection.driver_connection
            assert sqlite is not None
            if self._driver is None or self._driver.sqlite is not sqlite:
                self._driver = Driver(sqlite, self._path)
            self._driver.begin(writing=writing, synced=synced)
            yield connection

    @property
    def is_at_hand(self) -> bool:
        """An application's own loop is never held, however briefly."""
        return self._driver is not None and self._pid == os.getpid() and on_own_loop()

    def write_at_once(self, statement: str, values: Mapping[str, Any]) -> bool:
        size = sum(len(value) for value in values.values() if isinstance(value, str))
        if size > _MOST_CHARACTERS_AT_ONCE or not self._lock.acquire(blocking=False):
            return False
        try:
            with self._translating():
                return self._driver is not None and self._driver.write_at_once(statement, values)
        finally:
            self._lock.release()

    def own_id(self) -> str:
        with self._translating():
            return self._runners.own_id()

    def is_alive(self, runner: str, connection: Connection) -> bool:
        return self._runners.is_alive(runner)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, sqlite3.Error, OSError) as error:
            cause = getattr(error, "orig", error)
            raise StateError(f"Cannot use the state in {self.name}: {cause}.") from error

    def close(self) -> None:
        self.errands.close()
        self._runners.close()
        with self._lock:
            if self._engine is not None:
                self._engine.dispose()
            self._engine = self._driver = None

    def _open(self) -> Engine:
        if self._engine is None or (self._path and self._pid != os.getpid()):
            self._driver = None
            self._engine, self._pid = self._open_file(self._path) if self._path else _open_memory(), os.getpid()
        return self._engine

    def _open_file(self, path: Path) -> Engine:
        path.parent.mkdir(parents=True, exist_ok=True)
        engine = _engine(str(path))
        try:
            # Two processes that switch a new file to WAL at once are not made to wait; one just fails.
            with FileLock(f"{path}.lock"), engine.begin() as connection:
                if path.stat().st_size == 0:
                    path.chmod(0o600)  # it will hold conversations and arguments
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
                connection.exec_driver_sql("PRAGMA synchronous=FULL")
                if self._needs_migrating(connection):
                    from agent_reach.state.migrations import upgrade

                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                    upgrade(connection)
        except BaseException:
            engine.dispose()
            raise
        return engine


def _engine(database: str) -> Engine:
    options = {"check_same_thread": False, "isolation_level": None, "timeout": SECONDS_TO_WAIT_FOR_A_WRITER}
    return create_engine(URL.create("sqlite", database=database), poolclass=StaticPool, connect_args=options)


def _open_memory() -> Engine:
    engine = _engine(":memory:")
    metadata.create_all(engine)
    return engine
