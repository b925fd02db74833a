"""Ties an approval that was given in another framework to one call in the ledger, however often it is sent."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NewType

from agent_reach.catalog.call import Call
from agent_reach.catalog.outcome import Outcome, Status
from agent_reach.errors import StateError
from agent_reach.guard.ledger import Ledger
from agent_reach.guard.repeats import Repeats
from agent_reach.state.state import State

Receipt = NewType("Receipt", str)


def receipt_for(*identity: object) -> Receipt:
    """`identity` tells this approval from all others, and is the same each time that it is sent, to any process."""
    return Receipt(hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest())


class Receipts:
    """`ending` waits for a call of the ledger, and says how it ended."""

    def __init__(
        self, state: State, repeats: Repeats, ledger: Ledger, ending: Callable[[str], Awaitable[Outcome]]
    ) -> None:
        self._state = state
        self._repeats = repeats
        self._ledger = ledger
        self._ending = ending

    async def earlier(self, receipt: Receipt) -> Outcome | None:
        """How the call ended, if this approval has been used."""
        try:
            call_id = await asyncio.to_thread(lambda: self._state.stores.receipts.call_of(receipt))
        except StateError:  # the call cannot be recorded either, so it will be refused
            return None
        return None if call_id is None else await self._ending(call_id)

    async def run(self, call: Call, receipt: Receipt) -> Outcome:
        """The call is never parked, since its framework is the one place where it is decided. Raises `Stop`."""
        with self._repeats.running(call):
            outcome = await self._ledger.claim_and_run(call, partial(self._claim, call, receipt))
        if outcome is None:
            return await self.earlier(receipt) or await self.run(call, receipt)
        if outcome.status is Status.REFUSED:  # as by its rate limit, so it has not run
            await self.give_back(receipt)
        return outcome

    async def give_back(self, receipt: Receipt) -> None:
        await asyncio.to_thread(lambda: self._state.stores.receipts.give_back(receipt))

    def _claim(self, call: Call, receipt: Receipt) -> str | None:
        stores = self._state.stores
        call_id = stores.calls.begin(call)
        try:
            is_ours = stores.receipts.spend(receipt, call_id)
        except StateError:
            stores.calls.finish(call_id, call.ended(Status.REFUSED, "It did not run: it could not be recorded."))
            raise
        if is_ours:
            self._state.journal.note("approval", call.caller.owner, call.tool.name, "approved", id=call_id)
            return call_id
        stores.calls.finish(call_id, call.ended(Status.REFUSED, "Its approval had been used by another call."))
        return None
