"""Ties a framework's approval to one call in the ledger, so that a resume that is sent twice runs the call once."""

import asyncio
import hashlib
import json
from functools import partial

from agent_reach.catalog.call import Call
from agent_reach.catalog.outcome import Outcome, Status, Stop
from agent_reach.errors import StateError
from agent_reach.reach import Reach


class Receipt:
    """`identity` tells this approval from all others, and is the same each time that it is sent, to any process."""

    def __init__(self, reach: Reach, identity: object) -> None:
        self._reach = reach
        self._approval = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()

    async def earlier(self) -> Outcome | None:
        """How the call ended, if this approval has been used. One that still runs is waited for."""
        try:
            call_id = await asyncio.to_thread(lambda: self._reach._state.stores.receipts.call_of(self._approval))
        except StateError:  # the call cannot be recorded either, so it will be refused
            return None
        return None if call_id is None else await self._reach._approvals._ending(call_id)

    async def run(self, call: Call) -> Outcome:
        """The call is never parked, since its framework is the one place where it is decided."""
        self._reach._router.reporter.used(call)
        try:
            with self._reach._guard.repeats.running(call):
                outcome = await self._reach._ledger.claim_and_run(call, partial(self._claim, call))
        except Stop as stop:
            return self._reach._guard.refusal(call.tool.name, call.arguments, call.caller, stop)
        if outcome is None:
            return await self.earlier() or await self.run(call)
        if outcome.status is Status.REFUSED:  # as by its rate limit, so it has not run
            await self.give_back()
        return outcome

    async def give_back(self) -> None:
        await asyncio.to_thread(lambda: self._reach._state.stores.receipts.give_back(self._approval))

    def _claim(self, call: Call) -> str | None:
        stores = self._reach._state.stores
        call_id = stores.calls.begin(call)
        try:
            is_ours = stores.receipts.spend(self._approval, call_id)
        except StateError:
            stores.calls.finish(call_id, call.ended(Status.REFUSED, "It did not run: it could not be recorded."))
            raise
        if is_ours:
            self._reach._state.journal.note("approval", call.caller.owner, call.tool.name, "approved", id=call_id)
            return call_id
        stores.calls.finish(call_id, call.ended(Status.REFUSED, "Its approval had been used by another call."))
        return None
