"""Parks a high-risk call until a person decides, and lets exactly one approval run it."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import replace

from agent_reach.catalog.call import Call
from agent_reach.catalog.context import Caller
from agent_reach.catalog.outcome import Outcome, Status, Stop
from agent_reach.guard.guard import Guard
from agent_reach.state.records import Record
from agent_reach.state.state import State

_MAX_LIVE_CONTEXTS = 10_000
_SECONDS_BETWEEN_LOOKS = 0.02


class Approvals:
    """`run` executes a call that has been approved."""

    def __init__(self, state: State, guard: Guard, expiry: float, run: Callable[[Call], Awaitable[Outcome]]) -> None:
        self._state = state
        self._guard = guard
        self._expiry = expiry
        self._run = run
        # A context may hold what the state cannot, such as a connection.
        self._live: OrderedDict[str, Caller] = OrderedDict()

    async def park(self, call: Call) -> Outcome:
        record = await asyncio.to_thread(lambda: self._state.stores.calls.park(call, self._expiry))
        self._live[record.id] = call.caller
        if len(self._live) > _MAX_LIVE_CONTEXTS:
            self._live.popitem(last=False)
        return record.outcome

    async def approve(self, call_id: str, by: str | None) -> Outcome:
        record = await self._record(call_id)
        if record is not None and record.status is Status.NEEDS_APPROVAL:
            try:
                call = await self._recheck(record)
            except Stop as stop:  # it goes on waiting, since another process may have the right tool
                return replace(record.outcome, status=stop.status, text=stop.text)
            if await asyncio.to_thread(self._state.stores.calls.claim, call_id, by):
                return await self._run_claimed(call_id, call)
        return await self._ending(call_id)

    async def deny(self, call_id: str, reason: str, by: str | None) -> Outcome:
        said = f" Their reason: {reason}\n" if reason else " "
        text = f"A person denied this call, so it did not run.{said}Do not try it again."
        record = await self._record(call_id)
        if record is not None and await asyncio.to_thread(self._state.stores.calls.refuse, call_id, by, text):
            self._guard.repeats.note_denied(record.caller.owner, record.digest)
        self._live.pop(call_id, None)
        return await self._ending(call_id)

    async def look(self, call_id: str) -> Outcome:
        record = await self._record(call_id)
        return record.outcome if record else Outcome(Status.INVALID, f"There is no call with the id {call_id!r}.")

    async def _recheck(self, record: Record) -> Call:
        caller = self._live.get(record.id, record.caller)
        tool = self._guard.choose(record.tool, caller.context)
        if tool.fingerprint != record.fingerprint:
            raise Stop(Status.REFUSED, f"{tool.name} has changed since this call was made. Make the call again.")
        return await self._guard.check(tool, record.arguments, caller)

    async def _run_claimed(self, call_id: str, call: Call) -> Outcome:
        self._live.pop(call_id, None)
        outcome = call.ended(Status.UNKNOWN, "The call was interrupted, so it may or may not have happened.")
        try:
            outcome = await self._run(call)
        finally:
            await asyncio.shield(asyncio.to_thread(self._state.stores.calls.finish, call_id, outcome))
        return replace(outcome, id=call_id)

    async def _ending(self, call_id: str) -> Outcome:
        """What the first decision led to, once whoever made it has finished."""
        while (outcome := await self.look(call_id)).status is Status.STARTED:  # noqa: ASYNC110 - it may be another process
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        return outcome

    async def _record(self, call_id: str) -> Record | None:
        return await asyncio.to_thread(lambda: self._state.stores.calls.get(str(call_id)))
