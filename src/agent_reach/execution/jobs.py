"""Runs `asynchronous` tools in the background, a few at a time, and answers questions about them."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

from agent_reach.background import BackgroundLoop
from agent_reach.catalog.call import Call
from agent_reach.catalog.context import Owner
from agent_reach.catalog.job import Job
from agent_reach.catalog.outcome import Outcome, Status
from agent_reach.errors import StateError
from agent_reach.execution.recording import Recorder
from agent_reach.state.records import Record, task_text
from agent_reach.state.state import State

log = logging.getLogger("agent_reach.execution")

T = TypeVar("T")

MAX_WAITING = 10_000

_TOO_MANY = "It did not run: too many tasks are waiting."
_SECONDS_TO_ANSWER = 1.0
_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_TO_CANCEL = 5.0


class Jobs:
    def __init__(self, state: State, recorder: Recorder, loop: BackgroundLoop, at_once: int) -> None:
        self._state = state
        self._recorder = recorder
        self._loop = loop
        self._at_once = at_once
        self._crews: WeakKeyDictionary[asyncio.AbstractEventLoop, _Crew] = WeakKeyDictionary()
        self._unfinished: set[Future[Outcome]] = set()
        self._lock = threading.Lock()
        self._next_look_for_workers = 0.0

    async def start(self, call_id: str, call: Call) -> Outcome:
        """For a claimed call. Its own outcome if that comes quickly, else `started`."""
        self._state.journal.note("job", call.caller.owner, call.tool.name, "started", id=call_id)
        if self._state.location.url is not None:
            return await self._hand_over(call_id, call)
        job = Job()
        running = self._loop.start(self.carry_out(call_id, call, job))
        with self._lock:
            self._unfinished = {each for each in self._unfinished if not each.done()} | {running}
        with suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(running)), _SECONDS_TO_ANSWER)
        return _started(call_id, call, job.progress if job.begun else None)

    def look(self, task_id: str, asker: Owner | None) -> Outcome:
        """Someone else's task looks like none. An `asker` of None is the application, which sees all."""
        record = self._state.stores.calls.get(task_id) if self._state.exists else None
        if record is None or (asker is not None and not _is_own(record, asker)):
            return Outcome(Status.INVALID, f"There is no task with the id {task_id[:60]!r}.")
        return record.outcome

    async def cancel(self, task_id: str, asker: Owner | None) -> Outcome:
        if (await asyncio.to_thread(self.look, task_id, asker)).status is Status.STARTED:
            await asyncio.to_thread(self._state.stores.jobs.ask_to_cancel, task_id)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.ending(task_id), _SECONDS_TO_CANCEL)
        return await asyncio.to_thread(self.look, task_id, asker)

    async def ending(self, task_id: str) -> Outcome:
        while (outcome := await asyncio.to_thread(self.look, task_id, None)).status is Status.STARTED:  # noqa: ASYNC110
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS / 4)  # polled, since another process may be running it
        return outcome

    @property
    def unfinished(self) -> int:
        return sum(not running.done() for running in self._unfinished)

    def wait(self) -> None:
        """Until the jobs of this process have ended."""
        wait(self._unfinished)

    async def carry_out(self, call_id: str, call: Call, job: Job | None = None) -> Outcome:
        """Run a job that this process has claimed, when its turn comes."""
        job, owner = job or Job(), call.caller.owner
        crew = self._crews.setdefault(asyncio.get_running_loop(), _Crew(self._state, self._at_once))
        outcome = call.ended(Status.CANCELLED, "The task was cancelled before it began.", id=call_id)
        try:
            if len(crew.jobs) >= self._at_once + MAX_WAITING:
                return (outcome := call.ended(Status.REFUSED, _TOO_MANY, id=call_id))
            crew.watch(call_id, job)
            async with crew.slots:
                job.begun = await self._begin(call_id, call)
                if job.begun:
                    outcome = replace(outcome, status=Status.CANCELLED if call.tool.is_repeatable else Status.UNKNOWN)
                    outcome = await self._recorder.run(call_id, call.with_context(_job=job))
                return outcome
        except StateError as error:
            log.error("%s did not run, because it could not be recorded. %s", call.tool.key, error)
            return (outcome := call.ended(Status.REFUSED, "It did not run: it could not be recorded.", id=call_id))
        finally:
            crew.jobs.pop(call_id, None)
            if job.begun:
                self._state.journal.note("job", owner, outcome.name, outcome.status.value, id=call_id)
            else:
                await self.end_unbegun(owner, outcome)

    async def end_unbegun(self, owner: Owner, outcome: Outcome) -> None:
        self._state.journal.note("job", owner, outcome.name, outcome.status.value, id=outcome.id)
        await self._recorder.finish(str(outcome.id), outcome, if_ours=True)

    async def _begin(self, call_id: str, call: Call) -> bool:
        """A worker waits for a server that is away, as the job would have done in the queue."""
        begin = partial(asyncio.to_thread, self._state.stores.jobs.begin, call_id, repeatable=call.tool.is_repeatable)
        return await (patiently(begin) if self._state.location.url else begin())

    async def _hand_over(self, call_id: str, call: Call) -> Outcome:
        if not await asyncio.shield(asyncio.to_thread(self._enqueue, call_id, call)):
            return call.ended(Status.REFUSED, _TOO_MANY, id=call_id)
        deadline, outcome = time.monotonic() + _SECONDS_TO_ANSWER, _started(call_id, call, None)
        with suppress(StateError):
            while outcome.status is Status.STARTED and time.monotonic() < deadline:
                await asyncio.sleep(min(_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_ANSWER))
                outcome = await asyncio.to_thread(self.look, call_id, None)
        return call.ended(outcome.status, outcome.text, outcome.value, id=call_id, result_id=outcome.result_id)

    def _enqueue(self, call_id: str, call: Call) -> bool:
        stores, is_full = self._state.stores, False
        with suppress(StateError):
            if is_full := stores.queue.is_full():
                stores.calls.finish(call_id, call.ended(Status.REFUSED, _TOO_MANY))
            elif time.monotonic() > self._next_look_for_workers:
                self._next_look_for_workers = time.monotonic() + 60
                if not stores.queue.has_workers():
                    log.warning(
                        "%s waits in the queue, and no worker is running. Start one: reach worker", call.tool.name
                    )
        if not is_full:
            stores.queue.hand_over(call_id)
        return not is_full


async def patiently(work: Callable[[], Awaitable[T]]) -> T:
    """Again and again, for as long as the state is away."""
    while True:
        with suppress(StateError):
            return await work()
        await asyncio.sleep(2 * _SECONDS_BETWEEN_LOOKS)


def _started(call_id: str, call: Call, progress: str | None) -> Outcome:
    return call.ended(Status.STARTED, task_text(call.tool.name, call_id, progress), id=call_id)


class _Crew:
    """The jobs on one loop. A single watcher takes their progress to the state, and brings cancellations back."""

    def __init__(self, state: State, at_once: int) -> None:
        self.jobs: dict[str, Job] = {}
        self.slots = asyncio.Semaphore(at_once)
        self._state = state
        self._watcher: asyncio.Task[None] | None = None

    def watch(self, call_id: str, job: Job) -> None:
        self.jobs[call_id] = job
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        recorded: dict[str, str] = {}
        while self.jobs:
            progress = {call_id: job.progress for call_id, job in self.jobs.items() if job.progress}
            with suppress(StateError):  # the jobs go on, and their endings say so if the state stays away
                news = dict(progress.items() - recorded.items())
                begun = [call_id for call_id, job in self.jobs.items() if job.begun]
                for call_id in await asyncio.to_thread(self._state.stores.jobs.exchange, begun, news):
                    if call_id in self.jobs:
                        self.jobs[call_id].cancelled = True
                recorded = progress
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)


def _is_own(record: Record, asker: Owner) -> bool:
    """A user who names no conversation means all of theirs. Nameless callers differ in their conversation alone."""
    owner = record.caller.owner
    return owner == asker or (bool(asker.user) and asker == Owner(owner.user))
