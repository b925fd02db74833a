"""Tells whether the process that claimed a call is still alive.

Each holds a lock on a file of its own beside the state. The system frees it the moment the process
dies, however it dies, and never while it merely stalls. A heartbeat can promise neither.
"""

import os
import secrets
import threading
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout


class Runners:
    def __init__(self, state: Path | None) -> None:
        self._folder = state and state.with_name(f"{state.name}.runners")
        self._lock = threading.Lock()
        self._own: tuple[int, str, BaseFileLock | None] | None = None

    def own_id(self) -> str:
        """Names this process, which counts as alive from now until `close`."""
        with self._lock:
            if self._own is None or self._own[0] != os.getpid():
                runner = secrets.token_hex(8)
                held = FileLock(self._folder / runner, thread_local=False) if self._folder else None
                if held is not None:
                    held.acquire()
                self._own = os.getpid(), runner, held
            return self._own[1]

    def is_alive(self, runner: str) -> bool:
        if self._own is not None and runner == self._own[1]:
            return True
        if self._folder is None:
            return False
        try:
            with FileLock(self._folder / runner, timeout=0):
                pass
        except Timeout:
            return True
        self._remove(runner)
        return False

    def close(self) -> None:
        with self._lock:
            own, self._own = self._own, None
        if own is not None and own[0] == os.getpid() and own[2] is not None:
            own[2].release()
            self._remove(own[1])

    def _remove(self, runner: str) -> None:
        if self._folder is not None:
            with suppress(OSError):
                (self._folder / runner).unlink()
