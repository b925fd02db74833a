"""Runs a call that has been claimed in the ledger, and records how it ends, however late."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial

from agent_reach.catalog.call import Call, Work
from agent_reach.catalog.encoding import as_text
from agent_reach.catalog.foreign import opened
from agent_reach.catalog.outcome import Outcome, Status
from agent_reach.catalog.tokens import shorten
from agent_reach.errors import StateError
from agent_reach.state.state import State

log = logging.getLogger("agent_reach.execution")

_LATE_CHARACTERS = 2000
_INTERRUPTED = "The call was interrupted, so it may or may not have happened."


class Recorder:
    """`run` executes a call, and gives with its outcome the work that is still going on after a timeout."""

    def __init__(self, state: State, run: Callable[[Call], Awaitable[tuple[Outcome, Work | None]]]) -> None:
        self._state = state
        self._run = run

    async def run(self, call_id: str, call: Call) -> Outcome:
        outcome, late = call.ended(Status.CANCELLED if call.tool.is_repeatable else Status.UNKNOWN, _INTERRUPTED), None
        try:
            outcome, late = await self._run(call.with_context(idempotency_key=call.key or call_id))
        finally:
            # If a power cut loses this, the claim still stands and reads as unknown. That is safe, and for a call
            # that nobody approved or will ask after it is not worth a second wait for the disk.
            is_slight = not (call.is_weighty or call.tool.summarize)  # a summary may stand for a value of any size
            if not (is_slight and self._state.stores.calls.finish_at_once(call_id, outcome)):
                await self.finish(call_id, outcome, synced=call.is_weighty)
        if late is not None and outcome.status is Status.UNKNOWN:
            late.add_done_callback(partial(self._record_late, call_id, call, self._state.closings))
        return replace(outcome, id=call_id)

    async def finish(self, call_id: str, outcome: Outcome, **manner: bool) -> None:
        try:
            await asyncio.shield(asyncio.to_thread(self._state.stores.calls.finish, call_id, outcome, **manner))
        except StateError as error:  # the caller still has to hear how it ended
            log.error(
                "%s (%s) ended as %s, which is not recorded yet. %s", outcome.name, call_id, outcome.status, error
            )

    def _record_late(self, call_id: str, call: Call, closings: int, work: Work) -> None:
        """A late failure says nothing of what was done before it, so only a return settles the doubt."""
        if work.cancelled() or work.exception() is not None:
            return
        value, shown, _ = opened(work.result())
        said = "" if call.tool.summarize else f" {shorten(as_text(shown), _LATE_CHARACTERS)}"
        outcome = call.ended(Status.OK, f"{call.tool.name} finished after all.{said}", value)
        if call.job is not None and call.job.noticed:
            outcome = call.ended(Status.CANCELLED, f"{call.tool.name} has stopped. It may have been done in part.")
        state = self._state  # if it has been closed meanwhile, nothing may be left open
        try:
            with nullcontext(state.stores) if state.closings == closings else closing(state.new_stores()) as stores:
                stores.calls.finish(call_id, outcome, late=True)
        except StateError as error:
            log.error("The late result of %s (%s) could not be recorded. %s", call.tool.key, call_id, error)
