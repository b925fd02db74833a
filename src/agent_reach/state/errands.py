"""Writes that must be made in the end, such as giving up a claim, and are tried again until the state is back."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from agent_reach.errors import StateError

_SECONDS_BETWEEN_TRIES = 0.25

Errand = Callable[[], object]


class Errands:
    """Each must be safe to run twice, since a write that failed may have been committed all the same."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[int, Errand]] = deque()
        self._lock = threading.Lock()
        self._runner: threading.Thread | None = None

    @contextmanager
    def on_failure(self, errand: Errand) -> Iterator[None]:
        """The `StateError` is raised as well."""
        try:
            yield
        except StateError:
            self._add(errand)
            raise

    def insist(self, errand: Errand) -> None:
        """Now, or else later."""
        with suppress(StateError), self.on_failure(errand):
            errand()

    def close(self) -> None:
        """After a last try they are dropped. A claim that is left lapses with its process."""
        with suppress(StateError):
            self._run_all()
        self._waiting.clear()

    def _add(self, errand: Errand) -> None:
        with self._lock:
            self._waiting.append((os.getpid(), errand))
            if self._runner is None or not self._runner.is_alive():
                self._runner = threading.Thread(target=self._keep_trying, name="agent-reach-errands", daemon=True)
                self._runner.start()

    def _keep_trying(self) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_TRIES)
            with suppress(StateError):
                self._run_all()
            with self._lock:
                if not self._waiting:
                    self._runner = None
                    return

    def _run_all(self) -> None:
        with suppress(IndexError):  # there is none left
            while True:
                pid, errand = waiting = self._waiting.popleft()
                try:
                    if pid == os.getpid():
                        errand()
                except StateError:
                    self._waiting.append(waiting)
                    raise
