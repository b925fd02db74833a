"""Holds a tool to its `rate_limit`, over all callers in this process."""

import threading
import time
from collections import deque


class Rate:
    def __init__(self) -> None:
        self._starts: deque[float] = deque()
        self._lock = threading.Lock()

    def wait(self, calls: int, seconds: float, *, take: bool) -> float:
        """Seconds until another call may start. If that is now, `take` counts it."""
        with self._lock:
            now = time.monotonic()
            while self._starts and self._starts[0] <= now - seconds:
                self._starts.popleft()
            if len(self._starts) >= calls:
                return self._starts[-calls] + seconds - now
            if take:
                self._starts.append(now)
            return 0
