"""Lets the turns of one conversation run one after another, from any thread, event loop or process."""

import asyncio
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, nullcontext, suppress

from agent_reach.catalog.context import Owner
from agent_reach.errors import StateError
from agent_reach.state.state import State

_SECONDS_BETWEEN_LOOKS = 0.1


class TurnQueue:
    def __init__(self, state: State) -> None:
        self._state = state
        self._last: dict[Owner, Future[None]] = {}
        self._lock = threading.Lock()

    @asynccontextmanager
    async def turn(self, owner: Owner) -> AsyncIterator[str | None]:
        """Gives its claim on the floor, where other processes could want that too."""
        own: Future[None] = Future()
        own.set_running_or_notify_cancel()  # so that a waiter who gives up cannot cancel it
        with self._lock:
            before, self._last[owner] = self._last.get(owner), own
        try:
            if before is not None:
                await asyncio.wrap_future(before)
            async with nullcontext() if self._state.location.is_in_memory else self._floor(owner) as claim:
                yield claim
        finally:
            if before is None:
                self._leave(owner, own)
            else:
                before.add_done_callback(lambda _: self._leave(owner, own))

    @asynccontextmanager
    async def _floor(self, owner: Owner) -> AsyncIterator[str]:
        def take() -> str | None:
            return self._state.stores.floors.take(owner)

        async def give_back() -> None:
            with suppress(StateError):
                if claim := await taking:
                    await asyncio.to_thread(self._state.stores.floors.give_back, owner, claim)

        taking = asyncio.ensure_future(asyncio.to_thread(take))
        try:
            while (claim := await asyncio.shield(taking)) is None:
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
                taking = asyncio.ensure_future(asyncio.to_thread(take))
            yield claim
        finally:
            await asyncio.shield(give_back())

    def _leave(self, owner: Owner, own: Future[None]) -> None:
        with self._lock:
            if self._last.get(owner) is own:
                del self._last[owner]
        own.set_result(None)
