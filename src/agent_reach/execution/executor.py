"""Runs a call that the guard has passed: breaker, attempts, retries."""

import asyncio
import logging
import time
from collections import defaultdict
from threading import Event
from typing import Any

from agent_reach.catalog.call import Call
from agent_reach.catalog.outcome import Status
from agent_reach.catalog.signature import Signature
from agent_reach.catalog.tool import Tool
from agent_reach.config import ReachConfig
from agent_reach.errors import ReachToolError
from agent_reach.execution.attempts import Attempts, Cancelled, Overdue, Stuck, run_inline
from agent_reach.execution.brakes import Brakes, SharedBrakes
from agent_reach.execution.breaker import Pass
from agent_reach.execution.endings import Ending, cancelled, cause_of, failure, unavailable
from agent_reach.execution.retries import wait_before_retry
from agent_reach.state.state import State

log = logging.getLogger("agent_reach.execution")

FOREIGN_TIMEOUT = 60.0

_STUCK = "too many earlier calls to it are still hanging"


class Executor:
    def __init__(self, config: ReachConfig, state: State) -> None:
        self._journal = state.journal
        self._config = config
        self._brakes = SharedBrakes(config, state) if state.location.url else Brakes(config)
        self._attempts = defaultdict[str, Attempts](Attempts)

    def is_down(self, tool: Tool) -> bool:
        return self._brakes.is_open(tool) or self._is_stuck(tool)

    def open_breakers(self) -> dict[str, float]:
        """The seconds until each tool is tried again."""
        return self._brakes.open_breakers()

    def obstacle(self, tool: Tool) -> str | None:
        """Why the tool cannot run just now, if it cannot."""
        return _STUCK if self._is_stuck(tool) else self._brakes.obstacle(tool)

    async def run(self, call: Call) -> Ending:
        tool, ending = call.tool, None
        if isinstance(held := _STUCK if self._is_stuck(tool) else await self._brakes.enter(tool), str):
            return unavailable(tool, held)
        try:
            return (ending := await self._run_with_retries(call, self._attempts[tool.key], once=held is Pass.TRIAL))
        finally:
            await self._brakes.leave(tool, held, ending)

    async def _run_with_retries(self, call: Call, attempts: Attempts, *, once: bool) -> Ending:
        assert call.tool.handler is not None  # the guard has loaded it
        signature = call.tool.handler.load()
        retries = 0
        while True:
            try:
                return Ending(Status.OK, await self._attempt(call, signature, attempts), retries=retries)
            except Stuck:
                return unavailable(call.tool, _STUCK)
            except Cancelled as error:
                return cancelled(call.tool, error)._replace(retries=retries)
            except Exception as error:
                ending = failure(call.tool, signature.function, error)
                _log_failure(call.tool, ending, error)
                may_retry = ending.transient and not (once or attempts.stuck or (call.job and call.job.cancelled))
                wait = wait_before_retry(call.tool, self._config, error, retries) if may_retry else None
            if wait is None:
                return ending._replace(retries=retries)
            retries += 1
            why = {"arguments": call.arguments, "text": cause_of(call.tool, ending)}
            self._journal.note("retry", call.caller.owner, call.tool.name, ending.status.value, retry=retries, **why)
            await asyncio.sleep(wait)

    async def _attempt(self, call: Call, signature: Signature, attempts: Attempts) -> Any:
        tool = call.tool
        manner = {"is_async": signature.is_async, "interrupt": not tool.has_side_effects}
        seconds = tool.timeout or (self._config.job_timeout if call.job else self._default_timeout(tool))
        if _is_foreign(tool):
            call = call.with_context(_deadline=time.monotonic() + seconds)
        if call.job is not None and not tool.inline:
            given_up = Event()
            work = signature.bind(call.arguments, call.with_context(_given_up=given_up).caller)
            return await attempts.run_job(work, seconds, call.job, given_up, **manner)
        work = signature.bind(call.arguments, call.caller)  # anew each time, since a tool may change its arguments
        return await (run_inline(work) if tool.inline else attempts.run(work, seconds, **manner))

    def _default_timeout(self, tool: Tool) -> float:
        is_set = "default_timeout" in self._config.model_fields_set
        return FOREIGN_TIMEOUT if _is_foreign(tool) and not is_set else self._config.default_timeout

    def _is_stuck(self, tool: Tool) -> bool:
        return tool.key in self._attempts and self._attempts[tool.key].stuck


def _is_foreign(tool: Tool) -> bool:
    return tool.handler is not None and tool.handler.is_foreign


def _log_failure(tool: Tool, ending: Ending, error: Exception) -> None:
    expected = ending.status is Status.INVALID or isinstance(error, ReachToolError)
    log.log(
        logging.INFO if expected else logging.WARNING,
        "%s failed: %r",
        tool.key,
        error,
        exc_info=None if expected or isinstance(error, Overdue) else error,
        extra={"event": "failure", "tool": tool.key, "status": ending.status.value},
    )
