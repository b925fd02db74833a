"""Runs `asynchronous` tools in the background, a few at a time, and answers questions about them."""

import asyncio
import logging
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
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

MAX_WAITING = 10_000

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

    async def start(self, call_id: str, call: Call) -> Outcome:
        """For a claimed call. Its own outcome if that comes quickly, else `started`."""
        job = Job()
        self._state.journal.note("job", call.caller.owner, call.tool.name, "started", id=call_id)
        running = self._loop.start(self._carry_out(call_id, call.with_context(_job=job), job))
        with self._lock:
            self._unfinished = {each for each in self._unfinished if not each.done()} | {running}
        with suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(running)), _SECONDS_TO_ANSWER)
        return call.ended(
            Status.STARTED, task_text(call.tool.name, call_id, job.progress if job.begun else None), id=call_id
        )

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

    async def _carry_out(self, call_id: str, call: Call, job: Job) -> Outcome:
        crew = self._crews.setdefault(asyncio.get_running_loop(), _Crew(self._state, self._at_once))
        outcome = call.ended(Status.CANCELLED, "The task was cancelled before it began.", id=call_id)
        try:
            if len(crew.jobs) >= self._at_once + MAX_WAITING:
                outcome = replace(outcome, status=Status.REFUSED, text="It did not run: too many tasks are waiting.")
                return outcome
            crew.watch(call_id, job)
            async with crew.slots:
                begin = self._state.stores.jobs.begin
                job.begun = await asyncio.to_thread(begin, call_id, repeatable=call.tool.is_repeatable)
                if job.begun:
                    outcome = call.ended(
                        Status.CANCELLED if call.tool.is_repeatable else Status.UNKNOWN, "Interrupted."
                    )
                    outcome = await self._recorder.run(call_id, call)
                return outcome
        except StateError as error:
            log.error("%s did not run, because it could not be recorded. %s", call.tool.key, error)
            outcome = replace(outcome, status=Status.REFUSED, text="It did not run: it could not be recorded.")
            return outcome
        finally:
            crew.jobs.pop(call_id, None)
            self._state.journal.note("job", call.caller.owner, call.tool.name, outcome.status.value, id=call_id)
            if not job.begun:
                await self._recorder.finish(call_id, outcome)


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
                for call_id in await asyncio.to_thread(self._state.stores.jobs.exchange, news):
                    if call_id in self.jobs:
                        self.jobs[call_id].cancelled = True
                recorded = progress
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)


def _is_own(record: Record, asker: Owner) -> bool:
    """A user who names no conversation means all of theirs. Nameless callers differ in their conversation alone."""
    owner = record.caller.owner
    return owner == asker or (bool(asker.user) and asker == Owner(owner.user))
