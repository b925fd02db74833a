"""Runs the jobs that the queue delivers, each as the ledger and the guard allow."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from agent_reach.catalog.call import Call
from agent_reach.catalog.outcome import Stop
from agent_reach.config import ReachConfig
from agent_reach.execution.jobs import Jobs, patiently
from agent_reach.state.postgres.consuming import consume
from agent_reach.state.postgres.queue import Untaken
from agent_reach.state.records import Record
from agent_reach.state.state import State

log = logging.getLogger("agent_reach.execution")

MAX_DELIVERIES = 10

_SECONDS_BETWEEN_LOOKS = 0.25


class Worker:
    """`readmit` puts a recorded call through the guard again, and raises `Stop`."""

    def __init__(
        self, config: ReachConfig, state: State, jobs: Jobs, readmit: Callable[[Record], Awaitable[Call]]
    ) -> None:
        self._config = config
        self._state = state
        self._jobs = jobs
        self._readmit = readmit
        self._queue = state.stores.queue
        self._delivered: dict[str, asyncio.Task[None]] = {}
        self._is_stopping = False

    async def run(self, until: asyncio.Event) -> None:
        """It then takes no more jobs, and finishes those that it has."""
        await patiently(partial(asyncio.to_thread, self._queue.new_claim))  # which migrates the state
        options = self._config.max_jobs, self._config.worker_timeout
        async with asyncio.TaskGroup() as group:
            consuming = group.create_task(consume(self._queue.conninfo, self._deliver, *options))
            await until.wait()
            self._is_stopping = True
            await asyncio.gather(*self._delivered.values(), return_exceptions=True)
            consuming.cancel()
        await asyncio.gather(*self._delivered.values(), return_exceptions=True)

    async def _deliver(self, call_id: str, earlier: int) -> None:
        """A job outlives its delivery, which ends whenever the queue loses its connection."""
        if call_id not in self._delivered and self._is_stopping:
            raise Declined
        if call_id not in self._delivered:
            self._delivered[call_id] = task = asyncio.create_task(self._see_through(call_id, earlier))
            task.add_done_callback(lambda _: self._delivered.pop(call_id))
        await asyncio.shield(self._delivered[call_id])

    async def _see_through(self, call_id: str, earlier: int) -> None:
        """Until the ledger says that it is over, since the queue forgets it afterwards."""
        while True:
            take = partial(self._queue.take, call_id, self._queue.new_claim(), is_last_try=earlier >= MAX_DELIVERIES)
            taken = await patiently(partial(asyncio.to_thread, take))
            if taken is Untaken.OVER:
                return
            if isinstance(taken, Record):
                await self._carry_out(taken)
            elif self._is_stopping:
                raise Declined
            else:
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)

    async def _carry_out(self, record: Record) -> None:
        try:
            call = await patiently(partial(self._readmit, record))
        except Stop as stop:
            log.warning("The task %s did not run. %s", record.id, stop.text)
            await self._jobs.end_unbegun(
                record.caller.owner, replace(record.outcome, status=stop.status, text=stop.text)
            )
        else:
            await self._jobs.carry_out(record.id, call)


class Declined(Exception):
    """The job goes back to the queue, for a worker that is not stopping."""
