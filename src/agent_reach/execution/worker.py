"""Runs the jobs that the queue delivers, each as the ledger and the guard allow."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from agent_reach.catalog.call import Call
from agent_reach.catalog.outcome import Status, Stop
from agent_reach.config import ReachConfig
from agent_reach.execution.jobs import Jobs, patiently
from agent_reach.state.postgres.consuming import consume
from agent_reach.state.postgres.queue import Untaken
from agent_reach.state.records import Record
from agent_reach.state.state import State

log = logging.getLogger("agent_reach.execution")

_DIFFERS = "It did not run: the worker that took it lacks this tool, or does not accept its arguments. Tell the user."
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
        self._delivered: dict[str, asyncio.Task[bool]] = {}

    async def run(self, until: asyncio.Event) -> None:
        """It then takes no more jobs, and finishes those that it has."""
        if not await self._connect(until):
            return
        await consume(self._queue.conninfo, self._deliver, self._config.max_jobs, self._config.worker_timeout, until)
        await asyncio.gather(*self._delivered.values(), return_exceptions=True)

    async def _connect(self, until: asyncio.Event) -> bool:
        said = None
        while not until.is_set():
            if (problem := await asyncio.to_thread(self._state.problem)) is None:
                return True
            if problem != said:
                log.warning("%s The worker keeps trying.", said := problem)
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        return False

    async def _deliver(self, call_id: str) -> bool:
        """A job outlives its delivery, which ends when the worker stops or the queue loses its connection."""
        if call_id not in self._delivered:
            self._delivered[call_id] = task = asyncio.create_task(self._see_through(call_id))
            task.add_done_callback(lambda _: self._delivered.pop(call_id))
        return await asyncio.shield(self._delivered[call_id])

    async def _see_through(self, call_id: str) -> bool:
        """Whether the ledger says that it is over, so that the queue may forget it."""
        while True:
            taken = await patiently(partial(asyncio.to_thread, self._queue.take, call_id, self._queue.new_claim()))
            if not isinstance(taken, Record):
                return taken is Untaken.OVER
            await self._carry_out(taken)

    async def _carry_out(self, record: Record) -> None:
        try:
            call = await patiently(partial(self._readmit, record))
        except Stop as stop:
            log.warning("The task %s did not run. %s", record.id, stop.text)
            text = _DIFFERS if stop.status is Status.INVALID else stop.text  # the model has made no mistake
            await self._jobs.end_unbegun(record.caller.owner, replace(record.outcome, status=Status.REFUSED, text=text))
        else:
            await self._jobs.carry_out(record.id, call)
