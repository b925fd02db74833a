"""Lets the turns of one conversation run one after another, from any thread or event loop."""

import asyncio
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager

from agent_reach.catalog.context import Owner


class TurnQueue:
    def __init__(self) -> None:
        self._last: dict[Owner, Future[None]] = {}
        self._lock = threading.Lock()

    @asynccontextmanager
    async def turn(self, owner: Owner) -> AsyncIterator[None]:
        own: Future[None] = Future()
        own.set_running_or_notify_cancel()  # so that a waiter who gives up cannot cancel it
        with self._lock:
            before, self._last[owner] = self._last.get(owner), own
        try:
            if before is not None:
                await asyncio.wrap_future(before)
            yield
        finally:
            if before is None:
                self._leave(owner, own)
            else:
                before.add_done_callback(lambda _: self._leave(owner, own))

    def _leave(self, owner: Owner, own: Future[None]) -> None:
        with self._lock:
            if self._last.get(owner) is own:
                del self._last[owner]
        own.set_result(None)
