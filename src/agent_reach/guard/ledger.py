"""Lets a call with side effects run at most once: nothing runs until it has been claimed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace

from agent_reach.catalog.call import Call
from agent_reach.catalog.outcome import Outcome, Status, Stop
from agent_reach.errors import StateError
from agent_reach.guard.repeats import Repeats
from agent_reach.state.state import State

log = logging.getLogger("agent_reach.guard")


class Ledger:
    """`run_claimed` takes an id and its call, runs it and records its ending."""

    def __init__(self, state: State, repeats: Repeats, run_claimed: Callable[[str, Call], Awaitable[Outcome]]) -> None:
        self._state = state
        self._repeats = repeats
        self._run_claimed = run_claimed

    async def run(self, call: Call) -> Outcome:
        """For a call that needs no approval. It keeps its id only if there is more to ask. Raises `Stop`."""
        with self._repeats.running(call):
            if call_id := self._claim_at_once(call):
                outcome: Outcome | None = await self._run_claimed(call_id, call)
            else:
                outcome = await self.claim_and_run(call, lambda: self._state.stores.calls.begin(call))
        assert outcome is not None
        return outcome if outcome.status in (Status.UNKNOWN, Status.STARTED) else replace(outcome, id=None)

    async def claim_and_run(self, call: Call, claim: Callable[[], str | None]) -> Outcome | None:
        """`claim` gives the call's id, or None if someone else was first."""
        claiming = asyncio.get_running_loop().run_in_executor(None, claim)
        try:
            call_id = await asyncio.shield(claiming)
        except asyncio.CancelledError:  # the claim goes on in its thread, and must not be left standing
            await asyncio.shield(self._withdraw(call, claiming))  # anyio cancels again at every await
            raise
        except StateError as error:
            raise unrecorded(call, error) from None
        return None if call_id is None else await self._run_claimed(call_id, call)

    def _claim_at_once(self, call: Call) -> str | None:
        stores = self._state.stores_if_made
        try:
            return None if stores is None else stores.calls.begin_at_once(call)
        except StateError as error:
            raise unrecorded(call, error) from None

    async def _withdraw(self, call: Call, claiming: asyncio.Future[str | None]) -> None:
        await asyncio.wait([claiming])
        if not claiming.exception() and (call_id := claiming.result()):
            outcome = call.ended(Status.CANCELLED, "The call was cancelled before it ran.")
            await asyncio.shield(asyncio.to_thread(self._state.stores.calls.finish, call_id, outcome))

    async def resolve(self, call_id: str, by: str | None, *, happened: bool) -> None:
        status = Status.OK if happened else Status.FAILED
        found = "it did happen" if happened else "it did not happen, and may be made again"
        calls = self._state.stores.calls
        resolved = await asyncio.to_thread(calls.resolve, call_id, by, status, f"A person has checked: {found}.")
        if resolved and (record := await asyncio.to_thread(calls.get, call_id)):
            finding = "happened" if happened else "did_not_happen"
            self._state.journal.note("approval", record.caller.owner, record.outcome.name, finding, id=call_id, by=by)
            if not happened:
                self._repeats.forgive(record.caller.owner, record.tool, record.digest)


def unrecorded(call: Call, error: StateError) -> Stop:
    log.error("%s did not run, because it could not be recorded. %s", call.tool.key, error)
    return Stop(
        Status.REFUSED,
        f"{call.tool.name} did not run: it could not be recorded, since the state is unavailable. Tell the user.",
    )
