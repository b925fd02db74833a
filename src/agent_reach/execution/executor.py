"""Runs a tool's code, with its timeout and retries, behind its circuit breaker and rate limit."""

import asyncio
import inspect
import logging
import random
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import islice
from threading import Event
from typing import Any

from agent_reach import forks
from agent_reach.background import contained, containing_tasks, on_callers_thread, start_thread
from agent_reach.catalog.signature import Signature
from agent_reach.catalog.tool import Tool, is_safe_to_retry
from agent_reach.config import ReachConfig
from agent_reach.errors import ReachToolError
from agent_reach.execution.dependencies import DependencyScope
from agent_reach.execution.errors import (
    AttemptTimeout,
    JobCancelled,
    TooManyHungCalls,
    cancelled_result,
    closing_failure_result,
    failure_result,
    provider_failure_result,
    retry_after,
    unavailable_result,
    without_advice,
)
from agent_reach.execution.throttle import Permit, SharedThrottle, Throttle
from agent_reach.state.records import CANCELLED_BEFORE_RUNNING
from agent_reach.state.state import State
from agent_reach.types.call import Call, Status, Work
from agent_reach.types.context import Caller, Deadline, JobAttempt
from agent_reach.types.execution import Execution, ExecutionResult

log = logging.getLogger("agent_reach.execution")

REMOTE_TIMEOUT = 60.0
MAX_RETRY_WAIT = 30.0
MAX_ABANDONED = 8
MAX_THREADS = 32
MAX_YIELDED = 1_000_000
POLL_INTERVAL = 0.1

_SECONDS_TO_NOTICE = 1.0  # how long a cancelled job is given to stop
_TOO_MANY_HUNG = "too many earlier calls to it are still hanging"


class AttemptRunner:
    """Runs the attempts of one tool, each with a timeout.

    Python cannot kill a thread, so one that times out is abandoned, and counted until it ends.
    """

    def __init__(self) -> None:
        self._abandoned: set[Work] = set()
        self._threads: set[Future[Any]] = set()

    @property
    def has_too_many_hung(self) -> bool:
        """Whether `MAX_ABANDONED` or more abandoned attempts are still running."""
        return len(self._abandoned) >= MAX_ABANDONED

    async def run(
        self,
        work: Callable[[], Any],
        seconds: float | Deadline,
        *,
        is_async: bool,
        interrupt: bool = True,
        started: list[Work] | None = None,
    ) -> Any:
        """Return the result of `work`, or raise `AttemptTimeout` after `seconds`, or at a deadline that may move.

        With `interrupt`, a coroutine that times out is cancelled. Without it, it is left to finish like a thread.
        `started` is given the attempt's task and thread.
        """
        thread = None if is_async else await self._start_thread(work)
        loop = asyncio.get_running_loop()
        woken = loop.create_future()

        def wake(_: object = None) -> None:
            if not woken.done():
                woken.set_result(None)

        timer: asyncio.TimerHandle

        def wake_if_due() -> None:
            nonlocal timer
            if (left := deadline.at - time.monotonic()) > 0:
                timer = loop.call_later(min(left, deadline.seconds), wake_if_due)
            else:
                wake()

        deadline = seconds if isinstance(seconds, Deadline) else Deadline(seconds)
        task = loop.create_task(_result_of(work, thread, wake))
        _note(started, task, thread)
        task.add_done_callback(wake)  # for a task that is cancelled before it starts
        timer = loop.call_later(deadline.seconds, wake_if_due)
        try:
            await woken
        except asyncio.CancelledError:
            self._abandon(task, thread, interrupt=True)
            raise
        finally:
            timer.cancel()
            task.remove_done_callback(wake)
        if not task.done():
            self._abandon(task, thread, interrupt=interrupt)
            raise AttemptTimeout(deadline)
        if task.cancelled():
            raise RuntimeError("it raised CancelledError")
        return _result(task)

    async def run_job(
        self,
        work: Callable[[], Any],
        deadline: Deadline,
        attempt: JobAttempt,
        *,
        is_async: bool,
        interrupt: bool,
        started: list[Work],
    ) -> Any:
        """Run a job's attempt like `run`, but raise `JobCancelled` if the job is cancelled.

        A cancellation interrupts a coroutine, and gives a thread some time to notice and stop.
        """
        job = attempt.job
        thread = None if is_async else start_thread(lambda: _drain(work()))
        task = asyncio.create_task(_result_of(work, thread, lambda: None))
        _note(started, task, thread)
        try:
            while not (task.done() or job.cancelled) and (left := deadline.at - time.monotonic()) > 0:
                await asyncio.wait([task], timeout=min(left, POLL_INTERVAL))
            if job.cancelled and not task.done():
                if is_async:
                    task.cancel()
                await asyncio.wait([task], timeout=_SECONDS_TO_NOTICE)
        except asyncio.CancelledError:
            job.cancelled = True
            self._abandon(task, thread, interrupt=True)
            raise
        if not task.done():
            self._abandon(task, thread, interrupt=interrupt)
            if interrupt:
                attempt.timed_out.set()
            raise JobCancelled(goes_on=True) if job.cancelled else AttemptTimeout(deadline)
        if task.cancelled() or job.noticed:
            if not task.cancelled():
                task.exception()  # retrieved so that asyncio does not warn
            raise JobCancelled
        return _result(task)

    async def _start_thread(self, work: Callable[[], Any]) -> Future[Any]:
        while len(self._threads) >= MAX_THREADS:  # polled, since the callers may be on several loops
            if self.has_too_many_hung:
                raise TooManyHungCalls
            await asyncio.sleep(0.005)
        thread = start_thread(lambda: _drain(work()))
        self._threads.add(thread)
        thread.add_done_callback(self._threads.discard)
        return thread

    def _abandon(self, task: asyncio.Task[Any], thread: Future[Any] | None, *, interrupt: bool) -> None:
        if interrupt:
            task.cancel()
        task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())  # so asyncio does not warn
        running = task if thread is None or thread.done() else thread
        self._abandoned.add(running)
        running.add_done_callback(self._abandoned.discard)


class Executor:
    """Runs calls that the guard has authorised, and turns their errors into results."""

    def __init__(self, config: ReachConfig, state: State) -> None:
        self._events = state.events
        self._config = config
        self._throttle = SharedThrottle(config, state) if state.location.url else Throttle(config)
        self._attempts = defaultdict[str, AttemptRunner](AttemptRunner)
        forks.after_fork(self._forget_attempts)

    def is_down(self, tool: Tool) -> bool:
        """Whether a tool's circuit breaker is open, or too many of its attempts are hanging."""
        return self._throttle.is_open(tool) or self._has_too_many_hung(tool)

    def open_breakers(self) -> dict[str, float]:
        """Return the seconds until each tool with an open breaker is tried again, by tool key."""
        return self._throttle.open_breakers()

    def unavailable_reason(self, call: Call) -> str | None:
        """Return why a call cannot run now, or None if it can."""
        return _TOO_MANY_HUNG if self._has_too_many_hung(call.tool) else self._throttle.unavailable_reason(call)

    async def run(self, execution: Execution) -> ExecutionResult:
        """Run a call with its retries, unless its tool is unavailable. A failure is returned, not raised."""
        tool = execution.call.tool
        result: ExecutionResult | None = None
        permit = _TOO_MANY_HUNG if self._has_too_many_hung(tool) else await self._throttle.enter(execution.call)
        if isinstance(permit, str):
            return unavailable_result(tool, permit)
        try:
            result = await self._run_with_retries(execution, self._attempts[tool.key], once=permit is Permit.HALF_OPEN)
            return result
        finally:
            await self._throttle.leave(tool, permit, result)

    async def _run_with_retries(self, execution: Execution, attempts: AttemptRunner, *, once: bool) -> ExecutionResult:
        call = execution.call
        handler = call.tool.handler
        assert handler is not None
        assert handler.signature is not None  # the guard has loaded it
        retries = 0
        ran: ExecutionResult | None = None  # of the last attempt in which the tool started
        while True:
            scope = DependencyScope(handler.providers) if handler.providers else None
            try:
                value = await self._attempt(execution, handler.signature, attempts, scope)
                return ExecutionResult(Status.OK, value, retries=retries)
            except asyncio.CancelledError:
                if scope and scope.prevent_start() and ran is None:
                    execution.outcome = call.outcome(Status.CANCELLED, CANCELLED_BEFORE_RUNNING)
                raise
            except TooManyHungCalls:
                return unavailable_result(call.tool, _TOO_MANY_HUNG)
            except JobCancelled as error:
                if scope and scope.prevent_start() and ran is None:
                    return ExecutionResult(Status.CANCELLED, text=CANCELLED_BEFORE_RUNNING, retries=retries)
                return cancelled_result(call.tool, error)._replace(retries=retries)
            except Exception as error:
                if scope and scope.prevent_start():
                    result = ran or provider_failure_result(call.tool, error)
                elif scope and scope.has_returned and not isinstance(error, AttemptTimeout):
                    result = ran = closing_failure_result(call.tool, error)
                else:
                    result = failure_result(call.tool, handler.signature.function, error)
                    result = ran = ran if ran and result.status is Status.REFUSED else result  # an earlier try ran
                _log_failure(call.tool, result, error)
                may_retry = result.transient and not (
                    once or attempts.has_too_many_hung or (call.job and call.job.cancelled)
                )
                wait = wait_before_retry(call.tool, self._config, error, retries) if may_retry else None
            if wait is None:
                return result._replace(retries=retries)
            retries += 1
            details = {"arguments": call.arguments, "text": without_advice(call.tool.name, result.text)}
            details |= {"program": call.caller.position.program} if call.caller.position else {}
            self._events.emit(
                "retry", call.caller.conversation_key, call.tool.name, result.status.value, retry=retries, **details
            )
            await asyncio.sleep(wait)

    async def _attempt(
        self, execution: Execution, signature: Signature, attempts: AttemptRunner, scope: DependencyScope | None
    ) -> Any:
        call, tool = execution.call, execution.call.tool
        seconds = tool.timeout or (self._config.job_timeout if call.job else self._default_timeout(tool))
        job_attempt = JobAttempt(call.job, Event()) if call.job else None
        deadline = Deadline(seconds, self._config.max_timeout)
        caller = replace(call.caller, context=call.tool_context(job_attempt), deadline=deadline)
        # The arguments are bound anew each time, since a tool may change them.
        work = _with_dependencies(call, signature, caller, scope) if scope else signature.bind(call.arguments, caller)
        if tool.inline:
            return await run_inline(work)
        options: dict[str, Any] = {
            "is_async": signature.is_async,
            "interrupt": not tool.has_side_effects,
            "started": execution.work,
        }
        if job_attempt is not None:
            return await attempts.run_job(work, deadline, job_attempt, **options)
        return await attempts.run(work, deadline, **options)

    def _forget_attempts(self) -> None:
        self._attempts.clear()

    def _default_timeout(self, tool: Tool) -> float:
        is_set = "default_timeout" in self._config.model_fields_set
        return REMOTE_TIMEOUT if _is_remote(tool) and not is_set else self._config.default_timeout

    def _has_too_many_hung(self, tool: Tool) -> bool:
        return tool.key in self._attempts and self._attempts[tool.key].has_too_many_hung


def wait_before_retry(tool: Tool, config: ReachConfig, error: Exception, retries_made: int) -> float | None:
    """Return the seconds to wait after a transient `error`, or None to give up."""
    allowed = config.max_retries if tool.max_retries is None else tool.max_retries
    asked = retry_after(error)
    was_long = isinstance(error, AttemptTimeout) and error.was_extended
    if retries_made >= allowed or asked > MAX_RETRY_WAIT or was_long or not is_safe_to_retry(tool):
        return None
    backoff = config.retry_backoff if tool.retry_backoff is None else tool.retry_backoff
    wait = config.retry_delay
    for _ in range(retries_made):
        wait = min(wait * backoff, MAX_RETRY_WAIT)
    return max(asked, wait * random.uniform(0.75, 1.25))


async def run_inline(work: Callable[[], Any]) -> Any:
    """Run `work` on the caller's own thread, where it cannot be timed out."""
    value = await on_callers_thread(lambda: _drain(work()))
    with containing_tasks():
        return await contained(_resolve(value))


def _with_dependencies(call: Call, signature: Signature, caller: Caller, scope: DependencyScope) -> Callable[[], Any]:
    """Return an attempt's work. All that the tool yields or leaves to await is read before its providers close."""
    bind = partial(signature.bind, call.arguments, caller)
    loop = asyncio.get_running_loop()

    async def in_task() -> Any:
        async with scope.aopen(caller.context, inline=call.tool.inline) as provided:
            return await (run_inline if call.tool.inline else _call_and_resolve)(bind(provided))

    def in_thread() -> Any:
        with scope.open(caller.context, loop) as provided:
            if isinstance(value := _drain(bind(provided)()), Awaitable | AsyncIterator):
                return asyncio.run_coroutine_threadsafe(contained(_resolve(value)), loop).result()
            return value

    return in_task if signature.is_async or call.tool.inline else in_thread


def _is_remote(tool: Tool) -> bool:
    return tool.handler is not None and tool.handler.is_remote


def _log_failure(tool: Tool, result: ExecutionResult, error: Exception) -> None:
    expected = result.status is Status.INVALID or isinstance(error, ReachToolError)
    log.log(
        logging.INFO if expected else logging.WARNING,
        "%s failed: %r",
        tool.key,
        error,
        exc_info=None if expected or isinstance(error, AttemptTimeout) else error,
        extra={"event": "failure", "tool": tool.key, "status": result.status.value},
    )


def _result(task: asyncio.Task[Any]) -> Any:
    if isinstance(error := task.exception(), GeneratorExit):
        raise RuntimeError(f"it raised {error!r}") from error
    return task.result()


def _note(started: list[Work] | None, task: asyncio.Task[Any], thread: Future[Any] | None) -> None:
    if started is not None:
        started[:] = [task] if thread is None else [thread, task]


async def _result_of(work: Callable[[], Any], thread: Future[Any] | None, wake: Callable[[], None]) -> Any:
    try:
        value = None if thread is None else await asyncio.wrap_future(thread)
        if thread is not None and not isinstance(value, Awaitable | AsyncIterator):
            return value
        with containing_tasks():
            return await contained(_resolve(value) if thread else _call_and_resolve(work))
    finally:
        wake()  # one iteration of the loop sooner than a done callback would


async def _call_and_resolve(work: Callable[[], Any]) -> Any:
    return await _resolve(work())


async def _resolve(value: Any) -> Any:
    while inspect.isawaitable(value):
        value = await value
    if not isinstance(value, AsyncIterator):
        return _drain(value)
    items = []
    async for item in value:
        items.append(item)
        if len(items) > MAX_YIELDED:
            break
        if len(items) % 1000 == 0:
            await asyncio.sleep(0)  # the timeout cannot fire while a generator blocks the loop
    return _drain(iter(items))


def _drain(value: Any) -> Any:
    """Read an iterator into a list. A generator works only as it is read, so that must happen within the attempt."""
    if not isinstance(value, Iterator):
        return value
    items = list(islice(value, MAX_YIELDED + 1))
    if len(items) > MAX_YIELDED:
        raise ReachToolError(f"The result has more than {MAX_YIELDED:,} items. Ask for fewer.")
    return items
