"""Keeps all callers away from a tool that stays down."""

import logging
import threading
import time
from enum import Enum, auto

log = logging.getLogger("agent_reach.execution")


class Pass(Enum):
    ORDINARY = auto()
    TRIAL = auto()


class Breaker:
    """Opens when `failures` calls in a row fail transiently. After `cooldown` seconds it lets one trial through."""

    def __init__(self, tool: str, failures: int, cooldown: float) -> None:
        self._tool = tool
        self._limit = failures
        self._cooldown = cooldown
        self.failures = 0
        self._opened_at: float | None = None
        self._on_trial = False
        self._lock = threading.Lock()

    @property
    def is_open(self) -> bool:
        return self._opened_at is not None and (self._on_trial or self.seconds_left > 0)

    @property
    def seconds_left(self) -> float:
        opened_at = self._opened_at
        return 0 if opened_at is None else max(0, opened_at + self._cooldown - time.monotonic())

    def adopt(self, failures: int, seconds_left: float | None) -> None:
        """Take the word of all replicas together. `seconds_left` is None for a breaker that is closed."""
        with self._lock:
            if not self._on_trial:
                self.failures = failures
                self._opened_at = None if seconds_left is None else time.monotonic() + seconds_left - self._cooldown

    def admit(self) -> Pass | None:
        """Whoever gets a pass hands it back through `leave`."""
        with self._lock:
            if self.is_open:
                return None
            self._on_trial = self._opened_at is not None
            return Pass.TRIAL if self._on_trial else Pass.ORDINARY

    def leave(self, held: Pass, *, succeeded: bool = False, transient: bool = False, answered: bool = False) -> None:
        """`answered` is a failure that shows the tool to be up. A call that shows nothing sets no flag."""
        with self._lock:
            if held is Pass.TRIAL:
                self._on_trial = False
            elif self._opened_at is not None:
                return  # it set out before the breaker opened
            if succeeded:
                self.failures, self._opened_at = 0, None
            elif transient:
                self.failures += 1
                if held is Pass.TRIAL or self.failures >= self._limit:
                    self._opened_at = time.monotonic()
                    log.warning("%s is down, and is left alone for %g s", self._tool, self._cooldown)
            elif answered:
                self.failures = 0
