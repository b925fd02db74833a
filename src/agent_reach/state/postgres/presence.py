"""Tells whether the process that claimed something is still alive, and whether the server is.

Each process holds an advisory lock on a connection of its own. The server frees it the moment the process dies, and
never while it merely stalls. A restart frees them all, so after one the living get some time to take theirs again. So
they do when the one who asks has lost its own, as after a failover or a pooler's restart.
"""

import logging
import os
import secrets
import threading
import time
from contextlib import suppress
from typing import Any

import psycopg
from sqlalchemy import Connection, text

from agent_reach.state.postgres.connecting import connect, lock_key

log = logging.getLogger("agent_reach.state")

SECONDS_OF_GRACE = 10.0

_SECONDS_BETWEEN_PINGS = 0.25
_SECONDS_TO_ANSWER = 3.0
_STARTED = "extract(epoch FROM pg_postmaster_start_time())"
_MAY_BE_ALIVE = text(
    "SELECT NOT pg_try_advisory_xact_lock_shared(:key) OR pg_try_advisory_xact_lock_shared(:own) "
    f"OR ({_STARTED} > :born AND pg_postmaster_start_time() > clock_timestamp() - make_interval(secs => :grace))"
)


class Presence:
    """Of this process. Raises `psycopg.Error` if the server cannot be reached at first."""

    def __init__(self, conninfo: str, name: str) -> None:
        self.pid = os.getpid()
        self._conninfo, self._name = conninfo, name
        self._line: psycopg.Connection[Any] = connect(conninfo, autocommit=True)
        try:
            ((born,),) = self._line.execute("SELECT ceil(extract(epoch FROM now()) * 1000)::bigint").fetchall()
            self.id = f"{secrets.token_hex(8)}-{born}"
            self._lock()
        except BaseException:
            self._line.close()
            raise
        self._problem = ""
        self._lenient_until = 0.0
        self._asked_at: float | None = None
        self._closing = threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="agent-reach-presence", daemon=True)
        self._keeper.start()

    @property
    def problem(self) -> str:
        """Why the server is away, if it is. Nobody else then has to wait for it in vain."""
        asked_at = self._asked_at
        is_silent = asked_at is not None and time.monotonic() > asked_at + _SECONDS_TO_ANSWER
        return self._problem or "it does not answer" * is_silent

    def sees(self, runner: str, connection: Connection) -> bool:
        """Whether it counts as alive. One that was copied from a SQLite state has no time of birth, and does not."""
        if not (born := runner.partition("-")[2]):
            return False
        asked = {"key": lock_key(runner), "own": lock_key(self.id), "born": int(born) / 1000, "grace": SECONDS_OF_GRACE}
        return bool(connection.scalar(_MAY_BE_ALIVE, asked)) or time.monotonic() < self._lenient_until

    def close(self) -> None:
        self._closing.set()
        self._keeper.join(_SECONDS_TO_ANSWER)

    def _lock(self) -> None:
        self._line.execute("SELECT pg_advisory_lock(%s)", [lock_key(self.id)])

    def _keep(self) -> None:
        while not self._closing.wait(_SECONDS_BETWEEN_PINGS):
            self._asked_at = time.monotonic()
            problem = self._ping()
            if bool(problem) != bool(self._problem):
                log.warning("The state in %s is %s", self._name, f"away: {problem}." if problem else "back.")
            self._problem, self._asked_at = problem, None
        with suppress(psycopg.Error):
            self._line.execute("SELECT pg_advisory_unlock_all()")  # sooner than the server would notice
        self._line.close()

    def _ping(self) -> str:
        with suppress(psycopg.Error):
            self._line.execute("")
            return ""
        try:
            self._line.close()
            self._line = connect(self._conninfo, autocommit=True)
            self._lenient_until = time.monotonic() + SECONDS_OF_GRACE
            self._lock()
        except psycopg.Error as error:
            self._line.close()
            return cause_of(error)
        return ""


def cause_of(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
