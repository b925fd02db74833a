"""Parks a high-risk call until a person decides, and lets exactly one approval run it."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from agent_reach.catalog.call import Call
from agent_reach.catalog.context import Caller
from agent_reach.catalog.outcome import Outcome, Status, Stop
from agent_reach.catalog.tool import Tool
from agent_reach.errors import StateError
from agent_reach.guard.command import ApprovingCommand
from agent_reach.guard.guard import Guard
from agent_reach.guard.ledger import Ledger, unrecorded
from agent_reach.recent import Recent
from agent_reach.state.records import Record
from agent_reach.state.state import State

log = logging.getLogger("agent_reach.guard")

_MAX_LIVE_CONTEXTS = 10_000
_SECONDS_BETWEEN_LOOKS = 0.02
_CHANGED = "{name} has changed since this call was made, or is set up differently here. Make the call again."
_STILL_WAITING = "{name} cannot run now: {reason}. The call goes on waiting."


class Approvals:
    """`obstacle` says why a tool cannot run just now, if it cannot."""

    def __init__(
        self, state: State, guard: Guard, ledger: Ledger, expiry: float, obstacle: Callable[[Tool], str | None]
    ) -> None:
        self.command = ApprovingCommand(state)
        self._state = state
        self._guard = guard
        self._ledger = ledger
        self._expiry = expiry
        self._obstacle = obstacle
        # A context may hold what the state cannot, such as a connection.
        self._live = Recent[str, Caller](_MAX_LIVE_CONTEXTS)

    async def park(self, call: Call) -> Outcome | None:
        """None if a person has allowed this tool for good. Raises `Stop`."""
        try:
            record = await asyncio.to_thread(self._park, call)
        except StateError as error:
            raise unrecorded(call, error) from None
        if record is None:
            return None
        self._live.put(record.id, call.caller)
        self._state.journal.note(
            "approval", call.caller.owner, call.tool.name, "waiting", id=record.id, arguments=call.arguments
        )
        self.announce(record.id, call.tool)
        return record.outcome

    def announce(self, call_id: str, tool: Tool) -> None:
        """For the owner. The model is never told how to approve."""
        if command := self.command.written(call_id, tool):
            log.warning("%s waits for approval: %s", tool.name, command, extra={"event": "approval"})

    async def approve(self, call_id: str, by: str | None, *, always: bool) -> Outcome:
        record = await self.record(call_id)
        if record is not None and record.can_be_approved:
            try:
                call = await self._recheck(record)
                outcome = await self._ledger.claim_and_run(call, lambda: self._claim(call_id, call, by, always=always))
            except Stop as stop:  # it goes on waiting, since another process or a later moment may serve
                return replace(record.outcome, status=stop.status, text=stop.text)
            if outcome is not None and outcome.status is Status.REFUSED:
                return replace(outcome, text=_STILL_WAITING.format(name=outcome.name, reason=self._why_not(call.tool)))
            if outcome is not None:
                self._live.drop(call_id)
                return outcome
        return await self.ending(call_id)

    async def deny(self, call_id: str, reason: str, by: str | None) -> Outcome:
        said = f" Their reason: {reason}\n" if reason else " "
        text = f"A person denied this call, so it did not run.{said}Do not try it again."
        record = await self.record(call_id)
        if record is not None and await asyncio.to_thread(self._state.stores.calls.refuse, call_id, by, text):
            self._guard.repeats.note_denied(record.caller.owner, record.digest)
            decision = {"id": call_id, "by": by, "text": reason or None}
            self._state.journal.note("approval", record.caller.owner, record.outcome.name, "denied", **decision)
        self._live.drop(call_id)
        return await self.ending(call_id)

    async def look(self, call_id: str) -> Outcome:
        record = await self.record(call_id)
        return record.outcome if record else Outcome(Status.INVALID, f"There is no call with the id {call_id!r}.")

    async def ending(self, call_id: str) -> Outcome:
        """What the first decision led to, once whoever made it has finished or left it running as a job."""
        while (record := await self.record(call_id)) and record.status is Status.STARTED and not record.is_job:  # noqa: ASYNC110
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)  # polled, since it may be another process
        return await self.look(call_id)

    async def record(self, call_id: str) -> Record | None:
        return await asyncio.to_thread(lambda: self._state.stores.calls.get(str(call_id)))

    def _park(self, call: Call) -> Record | None:
        stores = self._state.stores
        return None if stores.allowed.holds(call.tool) else stores.calls.park(call, self._expiry)

    def _claim(self, call_id: str, call: Call, by: str | None, *, always: bool) -> str | None:
        if not self._state.stores.calls.claim(call_id, call, by):
            return None
        self._state.journal.note("approval", call.caller.owner, call.tool.name, "approved", id=call_id, by=by)
        if always:
            with suppress(StateError):  # the claim stands, so the call must run; the next one will only ask again
                self._state.stores.allowed.add(call.tool, by)
        return call_id

    async def _recheck(self, record: Record) -> Call:
        call = await self.readmit(record)
        if reason := self._obstacle(call.tool):
            raise Stop(Status.REFUSED, _STILL_WAITING.format(name=call.tool.name, reason=reason))
        return call

    async def readmit(self, record: Record) -> Call:
        """A recorded call, through this process's own guard. Raises `Stop`."""
        caller = self._live.get(record.id) or record.caller
        tool = await self._guard.find(record.tool, caller.context)
        if tool.fingerprint != record.fingerprint:
            raise Stop(Status.REFUSED, _CHANGED.format(name=tool.name))
        call = await self._guard.check(tool, record.arguments, caller)
        if not tool.idempotent:
            return call
        return replace(call, key=await asyncio.to_thread(self._state.stores.calls.first_try, record.id, call))

    def _why_not(self, tool: Tool) -> str:
        return self._obstacle(tool) or "it is busy"
