"""SQLite's own connection, beneath SQLAlchemy, which takes longer over a small statement than SQLite does."""

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

log = logging.getLogger("agent_reach.state")

SECONDS_TO_WAIT_FOR_A_WRITER = 30
SECONDS_UNFLUSHED = 0.2

_PATIENT = {"busy_timeout": SECONDS_TO_WAIT_FOR_A_WRITER * 1000, "wal_autocheckpoint": 1000}
_HURRIED = {"busy_timeout": 0, "wal_autocheckpoint": 0, "synchronous": "NORMAL"}
_HURRIED_IN_A_ROW = 500  # the next is left to a patient writer, for the sake of its checkpoint


class Driver:
    """For one thread at a time. `path` is None in memory."""

    def __init__(self, sqlite: sqlite3.Connection, path: Path | None) -> None:
        self.sqlite = sqlite
        self._path = path
        self._pragmas: dict[str, object] = {}
        self._flush_at = 0.0
        self._writes = 0

    def begin(self, *, writing: bool, synced: bool) -> None:
        self._tune(_PATIENT | {"synchronous": "FULL" if synced else "NORMAL"})
        self.sqlite.execute("BEGIN IMMEDIATE" if writing else "BEGIN")

    def write_at_once(self, statement: str, values: Mapping[str, Any]) -> bool:
        """False if no row was written, or if it would have to wait for another writer or for the disk."""
        self._writes += 1
        if self._writes % (_HURRIED_IN_A_ROW + 1) == 0:
            return False
        try:
            self._tune(_HURRIED)
            is_written = self.sqlite.execute(statement, values).rowcount == 1
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                return False
            raise
        if self._path is not None and time.monotonic() >= self._flush_at:
            self._flush_soon(self._path)
        return is_written

    def _flush_soon(self, state: Path) -> None:
        due, flush = time.monotonic() + SECONDS_UNFLUSHED, threading.Timer(SECONDS_UNFLUSHED, _flush, [state])
        flush.daemon = False  # a program that ends now waits for it
        try:
            flush.start()
            self._flush_at = due
        except RuntimeError:  # no thread can be had, as while Python exits
            _flush(state)

    def _tune(self, pragmas: Mapping[str, object]) -> None:
        for name, value in pragmas.items():
            if self._pragmas.get(name) != value:
                self.sqlite.execute(f"PRAGMA {name}={value}").fetchall()
                self._pragmas[name] = value


def _flush(state: Path) -> None:
    """The log holds none of SQLite's locks, which closing a file would give up."""
    try:
        with open(f"{state}-wal", "r+b") as wal:
            os.fsync(wal)
    except FileNotFoundError:  # the state has been closed, which flushes it
        pass
    except OSError as error:
        log.error("The last calls in %s may not have reached the disk: %s.", state, error)
