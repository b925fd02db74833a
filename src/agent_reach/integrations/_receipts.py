"""Ties a framework's approval to one call in the ledger, so that a resume that is sent twice runs the call once."""

import asyncio
import hashlib
import json
from itertools import takewhile

from agent_reach.catalog.context import Owner
from agent_reach.state.state import State

_MOST_READ = 100


class Receipt:
    """`identity` tells this call from all others of the user's, in any process.

    It is kept as a conversation of its own, where the first id that is written stands.
    """

    def __init__(self, state: State, user: str, identity: object) -> None:
        self._state = state
        self._owner = Owner(user, "approved:" + hashlib.sha256(json.dumps(identity, default=str).encode()).hexdigest())

    async def call_id(self) -> str | None:
        entries = await asyncio.to_thread(lambda: self._state.stores.messages.latest(self._owner, _MOST_READ))
        standing = list(takewhile(bool, (entry["id"] for entry in reversed(entries))))
        return standing[-1] if standing else None

    async def claim(self, call_id: str) -> str:
        """The id that stands, which is another if someone else was first."""
        await self._write(call_id)
        return await self.call_id() or call_id

    async def release(self) -> None:
        await self._write(None)

    async def _write(self, call_id: str | None) -> None:
        await asyncio.to_thread(lambda: self._state.stores.messages.append(self._owner, [{"id": call_id}]))
