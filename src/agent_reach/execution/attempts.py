"""Runs a tool's code once, and stops waiting for it at the timeout."""

import asyncio
import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from itertools import islice
from threading import Event
from typing import Any

from agent_reach.background import on_callers_thread, start_thread
from agent_reach.catalog.call import Work
from agent_reach.catalog.job import Job
from agent_reach.errors import ReachToolError

MAX_ABANDONED = 8
MAX_THREADS = 32
MAX_YIELDED = 1_000_000

_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_TO_NOTICE = 1.0


class Overdue(TimeoutError):
    """The attempt's time ran out. The `work` may still finish."""

    def __init__(self, seconds: float, work: Work) -> None:
        super().__init__(f"no answer within {seconds:g} s")
        self.work = work


class Cancelled(Exception):
    """A person cancelled the job. If it could not be stopped, `work` goes on."""

    def __init__(self, work: Work | None = None) -> None:
        self.work = work


class Stuck(Exception):
    """Too many earlier attempts still hang for another to be made."""


class Attempts:
    """The attempts of one tool. Python cannot kill a thread, so one that is overdue is left behind, and counted."""

    def __init__(self) -> None:
        self._abandoned: set[Work] = set()
        self._threads: set[Future[Any]] = set()

    @property
    def stuck(self) -> bool:
        return len(self._abandoned) >= MAX_ABANDONED

    async def run(self, work: Callable[[], Any], seconds: float, *, is_async: bool, interrupt: bool = True) -> Any:
        """With `interrupt`, an overdue coroutine is cancelled; without, it is left to finish like a thread."""
        thread = None if is_async else await self._start_thread(work)
        loop = asyncio.get_running_loop()
        woken = loop.create_future()

        def wake(_: object = None) -> None:
            if not woken.done():
                woken.set_result(None)

        task = loop.create_task(_result_of(work, thread, wake))
        task.add_done_callback(wake)  # for a task that is cancelled before it starts
        alarm = loop.call_later(seconds, wake)
        try:
            await woken
        except asyncio.CancelledError:
            self._abandon(task, thread, interrupt=True)
            raise
        finally:
            alarm.cancel()
            task.remove_done_callback(wake)
        if not task.done():
            raise Overdue(seconds, self._abandon(task, thread, interrupt=interrupt))
        if task.cancelled():
            raise RuntimeError("it raised CancelledError")
        return task.result()

    async def run_job(
        self, work: Callable[[], Any], seconds: float, job: Job, given_up: Event, *, is_async: bool, interrupt: bool
    ) -> Any:
        """As `run`, until the job is cancelled. A coroutine is then interrupted, and a thread given time to notice.

        `given_up` tells this attempt alone to stop, so that the job may still be tried again.
        """
        thread = None if is_async else start_thread(lambda: _drained(work()))
        task = asyncio.create_task(_result_of(work, thread, lambda: None))
        deadline = time.monotonic() + seconds
        try:
            while not (task.done() or job.cancelled) and (left := deadline - time.monotonic()) > 0:
                await asyncio.wait([task], timeout=min(left, _SECONDS_BETWEEN_LOOKS))
            if job.cancelled and not task.done():
                if is_async:
                    task.cancel()
                await asyncio.wait([task], timeout=_SECONDS_TO_NOTICE)
        except asyncio.CancelledError:
            job.cancelled = True
            self._abandon(task, thread, interrupt=True)
            raise
        if not task.done():
            late = self._abandon(task, thread, interrupt=interrupt)
            if interrupt:
                given_up.set()
            raise Cancelled(late) if job.cancelled else Overdue(seconds, late)
        if task.cancelled() or job.noticed:
            _ = task.cancelled() or task.exception()  # so asyncio does not warn
            raise Cancelled
        return task.result()

    async def _start_thread(self, work: Callable[[], Any]) -> Future[Any]:
        while len(self._threads) >= MAX_THREADS:  # polled, since the callers may be on several loops
            if self.stuck:
                raise Stuck
            await asyncio.sleep(0.005)
        thread = start_thread(lambda: _drained(work()))
        self._threads.add(thread)
        thread.add_done_callback(self._threads.discard)
        return thread

    def _abandon(self, task: asyncio.Task[Any], thread: Future[Any] | None, *, interrupt: bool) -> Work:
        if interrupt:
            task.cancel()
        task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())  # so asyncio does not warn
        running = task if thread is None or thread.done() else thread
        self._abandoned.add(running)
        running.add_done_callback(self._abandoned.discard)
        return running


async def run_inline(work: Callable[[], Any]) -> Any:
    """On the caller's own thread, where nothing can time it out."""
    return await _awaited(await on_callers_thread(lambda: _drained(work())))


async def _result_of(work: Callable[[], Any], thread: Future[Any] | None, wake: Callable[[], None]) -> Any:
    try:
        return await _awaited(work() if thread is None else await asyncio.wrap_future(thread))
    except SystemExit as error:  # it would stop the caller's event loop
        raise RuntimeError(f"it raised {error!r}") from error
    finally:
        wake()  # a turn of the loop sooner than a callback would


async def _awaited(value: Any) -> Any:
    while inspect.isawaitable(value):
        value = await value
    if not isinstance(value, AsyncIterator):
        return _drained(value)
    items = []
    async for item in value:
        items.append(item)
        if len(items) > MAX_YIELDED:
            break
        if len(items) % 1000 == 0:
            await asyncio.sleep(0)  # the timeout cannot fire while a generator keeps the loop
    return _drained(iter(items))


def _drained(value: Any) -> Any:
    """A generator does its work only as it is read, so it is read within the attempt."""
    if not isinstance(value, Iterator):
        return value
    items = list(islice(value, MAX_YIELDED + 1))
    if len(items) > MAX_YIELDED:
        raise ReachToolError(f"The result has more than {MAX_YIELDED:,} items. Ask for fewer.")
    return items
