"""Lets a call with side effects run at most once: it is claimed in the ledger before it runs, and recorded after.

This is the ledger as the event loop uses it. `state/ledger.py` holds the transactions, which block.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial

from agent_reach.catalog.json import as_text
from agent_reach.errors import StateError
from agent_reach.state.records import CANCELLED_BEFORE_RUNNING, CallRecord, Claim
from agent_reach.state.state import State
from agent_reach.text import shorten
from agent_reach.types.call import Call, CallRejected, Outcome, Status, Work, unwrap_result
from agent_reach.types.execution import Execution
from agent_reach.types.idempotency import IdempotencyKey

log = logging.getLogger("agent_reach.execution")

POLL_INTERVAL = 0.02

_MAX_LATE_CHARACTERS = 2000


ClaimFunction = Callable[[Call], Claim]


class Ledger:
    """Claims calls, records how they ended, and reads them back."""

    def __init__(self, state: State) -> None:
        self._state = state

    # Claiming

    def claim_new(self, call: Call) -> Claim:
        """The `ClaimFunction` for a call that needs no approval. This blocks."""
        return self._state.stores.ledger.claim_new(call)

    async def claim(self, call: Call, write_claim: ClaimFunction) -> Claim:
        """Run `write_claim` in a thread. When this returns, the claim is on the disk. Raises `CallRejected`."""
        claiming = asyncio.get_running_loop().run_in_executor(None, write_claim, call)
        try:
            return await asyncio.shield(claiming)
        except asyncio.CancelledError:  # the claim goes on in its thread, and must not be left standing
            await asyncio.shield(self._withdraw(call, claiming))  # anyio cancels again at every await
            raise
        except StateError as error:
            raise not_recorded(call, error) from None

    async def replay(self, key: IdempotencyKey) -> Outcome | None:
        """Return the outcome of the call that holds this key, once it has one. None if no call holds the key.

        It is also None for an interrupted program, which goes on when its call is made again.

        Raises `IdempotencyError`, and `StateError`, since a refusal would claim that nothing has run.
        """
        while holder := await asyncio.to_thread(lambda: self._state.stores.ledger.holder_of(key)):
            if holder.can_go_on:
                return None
            if (outcome := await self.wait(holder.id)).status is holder.status:
                return outcome
        return None

    async def with_first_try(self, call: Call) -> Call:
        """Give a recorded call of an idempotent tool the key of the earlier call that it makes again, if any."""
        if call.id is None or not call.tool.idempotent:
            return call
        return replace(call, first_try=await asyncio.to_thread(self._state.stores.ledger.first_try, call.id, call))

    # Recording

    async def finish(self, execution: Execution, *, quote: bool) -> None:
        """Record how a call ended, if it is in the ledger.

        If its outcome is unknown and its work returns later, that is recorded too. `quote` lets the model read it.
        """
        call, outcome, result = execution.call, execution.outcome, execution.result
        if call.id is None:
            return
        failed_midway = outcome.status is Status.FAILED and result is not None and result.in_doubt
        is_done = outcome.status is Status.OK and bool(call.caller.conversation)
        # If a power cut loses this record, the claim still stands and reads as unknown. That is safe, so it is worth a
        # second wait for the disk only where someone is likely to look the call up.
        synced = call.tool.risk == "high" or call.tool.asynchronous or call.client_key is not None
        late = partial(
            self._record_late_result, call, self._state.times_closed, quote=quote and not call.tool.summarize
        )
        watch = partial(_when_done, execution.work if outcome.status is Status.UNKNOWN else [], late)
        blocks = not call.tool.is_repeatable and (is_done or failed_midway)
        await self._finish(call.id, outcome, watch, synced=synced, blocks=blocks)

    async def finish_unbegun(self, outcome: Outcome) -> None:
        """Record the end of a job that did not begin here, unless another process has taken it since."""
        await self._finish(str(outcome.id), outcome, if_ours=True)

    async def resolve(self, call_id: str, by: str | None, *, happened: bool) -> None:
        """Record what a person found about a call, if its outcome is still unknown."""
        status = Status.OK if happened else Status.FAILED
        text = f"A person has checked: {'it did happen' if happened else 'it did not happen, and may be made again'}."
        is_resolved = await asyncio.to_thread(lambda: self._state.stores.ledger.resolve(call_id, by, status, text))
        if is_resolved and (record := await self.get(call_id)):
            finding = "happened" if happened else "did_not_happen"
            key, name = record.caller.conversation_key, record.outcome.name
            self._state.events.emit("approval", key, name, finding, id=call_id, by=by)

    # Reading

    def find(self, call_id: str) -> CallRecord | None:
        """Return the record with this id. This blocks."""
        return self._state.stores.ledger.get(str(call_id)) if self._state.exists else None

    def pending(self, user: str | None = None, tenant: str | None = None) -> list[CallRecord]:
        """Return the calls that wait to be approved or resolved, oldest first. This blocks."""
        return self._state.stores.ledger.pending(user, tenant) if self._state.exists else []

    async def get(self, call_id: str) -> CallRecord | None:
        """Return the record with this id."""
        return await asyncio.to_thread(self.find, call_id)

    async def outcome_of(self, call_id: str) -> Outcome:
        """Return how a call stands now."""
        return _outcome_of(call_id, await self.get(call_id))

    async def wait(self, call_id: str, *, for_job: bool = False) -> Outcome:
        """Wait until a call that is running has ended, and return its outcome. A job is waited for only `for_job`."""
        while True:
            record = await self.get(call_id)
            if record is None or record.status is not Status.STARTED or (record.is_job and not for_job):
                return _outcome_of(call_id, record)
            await asyncio.sleep(POLL_INTERVAL)  # polled, since another process may be running it

    async def _finish(
        self, call_id: str, outcome: Outcome, then: Callable[[], None] | None = None, **options: bool
    ) -> None:
        """All of this happens in one thread, which no cancellation stops."""

        def finish() -> None:
            try:
                self._state.stores.ledger.finish(call_id, outcome, **options)
            except StateError as error:  # the caller still has to hear how it ended
                log.error(
                    "%s (%s) ended as %s, which is not recorded yet. %s", outcome.name, call_id, outcome.status, error
                )
            if then is not None:
                then()

        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, finish))

    async def _withdraw(self, call: Call, claiming: asyncio.Future[Claim]) -> None:
        await asyncio.wait([claiming])
        if not claiming.exception() and (claim := claiming.result()).is_ours:
            await self._finish(claim.call_id, call.outcome(Status.CANCELLED, CANCELLED_BEFORE_RUNNING))

    def _record_late_result(self, call: Call, times_closed: int, work: Work, *, quote: bool) -> None:
        """A late failure says nothing of what was done before it, so only a return settles the doubt."""
        if work.cancelled() or work.exception() is not None:
            return
        if isinstance(work.result(), Awaitable | AsyncIterator):  # a sync wrapper has returned before the work began
            return
        value, shown, _ = unwrap_result(work.result())
        quoted = f" {shorten(as_text(shown), _MAX_LATE_CHARACTERS)}" if quote else ""
        value = value if quote or call.caller.position is None else None  # a program reads the value
        outcome = call.outcome(Status.OK, f"{call.tool.name} finished after all.{quoted}", value)
        if call.job is not None and call.job.noticed:
            outcome = call.outcome(Status.CANCELLED, f"{call.tool.name} has stopped. It may have been done in part.")
        state = self._state
        is_open = state.times_closed == times_closed  # if not, no connection may be left open afterwards
        try:
            with nullcontext(state.stores) if is_open else closing(state.new_stores()) as stores:
                stores.ledger.finish(str(call.id), outcome, late=True)
        except StateError as error:
            log.error("The late result of %s (%s) could not be recorded. %s", call.tool.key, call.id, error)


def not_recorded(call: Call, error: StateError) -> CallRejected:
    """Log that the state could not take a call, and return the rejection to raise."""
    log.error("%s did not run, because it could not be recorded. %s", call.tool.key, error)
    return CallRejected(
        Status.REFUSED,
        f"{call.tool.name} did not run: it could not be recorded, since the state is unavailable. Tell the user.",
    )


def _when_done(work: list[Work], callback: Callable[[Work], None]) -> None:
    for each in work:
        if isinstance(each, asyncio.Task) and not each.done():
            with suppress(RuntimeError):  # its loop has closed, so it will never finish
                each.get_loop().call_soon_threadsafe(each.add_done_callback, callback)
        elif each.done():
            callback(each)
        else:
            each.add_done_callback(callback)


def _outcome_of(call_id: str, record: CallRecord | None) -> Outcome:
    return record.outcome if record else Outcome(Status.INVALID, f"There is no call with the id {call_id!r}.")
