"""Whether a tool may start: its breaker and its rate limit, in this process or over all replicas."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from agent_reach.background import in_daemon_thread
from agent_reach.catalog.options import parse_rate
from agent_reach.catalog.outcome import Status
from agent_reach.catalog.tool import Tool
from agent_reach.config import ReachConfig
from agent_reach.errors import StateError
from agent_reach.execution.breaker import Breaker, Pass
from agent_reach.execution.endings import Ending
from agent_reach.execution.rates import Rate
from agent_reach.state.state import State

if TYPE_CHECKING:
    from agent_reach.state.postgres.brakes import Brakes as Store

T = TypeVar("T")

SECONDS_BETWEEN_LOOKS = 0.25

_SECONDS_TO_ANSWER = 2.0
_FAILING = "it keeps failing"


class Brakes:
    def __init__(self, config: ReachConfig) -> None:
        self._config = config
        self._breakers: dict[str, Breaker] = {}
        self._rates = defaultdict[str, Rate](Rate)

    def is_open(self, tool: Tool) -> bool:
        return tool.key in self._breakers and self._breakers[tool.key].is_open

    def open_breakers(self) -> dict[str, float]:
        return {key: breaker.seconds_left for key, breaker in list(self._breakers.items()) if breaker.is_open}

    def obstacle(self, tool: Tool, *, starting: bool = False) -> str | None:
        """Why the tool cannot run just now, if it cannot. With `starting`, a call is counted against its rate."""
        if self.is_open(tool):
            return f"{_FAILING}, and is paused for {max(1, math.ceil(self._breakers[tool.key].seconds_left))} s"
        if tool.rate_limit:
            return _limited(tool, self._rates[tool.key].wait(*parse_rate(tool.rate_limit), take=starting))
        return None

    async def enter(self, tool: Tool) -> Pass | str:
        """A pass, to be handed back through `leave`, or the reason why there is none."""
        return self.obstacle(tool, starting=True) or self._breaker(tool.key).admit() or _FAILING

    async def leave(self, tool: Tool, held: Pass, ending: Ending | None) -> None:
        """With no `ending`, the call was interrupted."""
        status, transient = (ending.status, ending.transient) if ending else (None, False)
        breaker = self._breaker(tool.key)
        breaker.leave(held, succeeded=status is Status.OK, transient=transient, answered=status is Status.FAILED)

    def _breaker(self, key: str) -> Breaker:
        if key not in self._breakers:
            self._breakers.setdefault(key, Breaker(key, self._config.breaker_failures, self._config.breaker_cooldown))
        return self._breakers[key]


class SharedBrakes(Brakes):
    """The state has the last word. While it is away, this process's own brakes hold."""

    def __init__(self, config: ReachConfig, state: State) -> None:
        super().__init__(config)
        self._state = state
        self._next_look = 0.0

    def open_breakers(self) -> dict[str, float]:
        with suppress(StateError):
            self._look(self._state.stores.brakes)
        return super().open_breakers()

    async def enter(self, tool: Tool) -> Pass | str:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
            await self._ask(self._look)
        wait = None
        if tool.rate_limit and not self.obstacle(tool):
            rate = parse_rate(tool.rate_limit)
            wait = await self._ask(lambda store: store.take_start(tool.key, *rate))
        held = _limited(tool, wait or 0) or await super().enter(tool)
        if held is not Pass.TRIAL:
            return held
        is_ours = False
        try:
            is_ours = (
                await self._ask(lambda store: store.take_trial(tool.key, self._config.breaker_cooldown)) is not False
            )
        finally:
            if not is_ours:
                await super().leave(tool, held, None)
        return held if is_ours else _FAILING

    async def leave(self, tool: Tool, held: Pass, ending: Ending | None) -> None:
        breaker, is_trial = self._breaker(tool.key), held is Pass.TRIAL
        had_failed = breaker.failures > 0
        await super().leave(tool, held, ending)
        if ending is not None and ending.transient:
            limits = self._config.breaker_failures, self._config.breaker_cooldown
            await self._ask(lambda store: breaker.adopt(*store.note_failure(tool.key, *limits, is_trial=is_trial)))
        elif had_failed and not breaker.failures:
            await self._ask(lambda store: store.note_answer(tool.key, is_trial=is_trial))

    def _look(self, store: "Store") -> None:
        standings = store.standings()
        for key in {*standings, *self._breakers}:
            self._breaker(key).adopt(*standings.get(key, (0, None)))

    async def _ask(self, work: Callable[["Store"], T]) -> T | None:
        """None if the state is away or slow."""
        stores = await in_daemon_thread(lambda: self._state.stores)  # the first time, that imports them
        with suppress(StateError, TimeoutError):
            return await asyncio.wait_for(in_daemon_thread(lambda: work(stores.brakes)), _SECONDS_TO_ANSWER)
        return None


def _limited(tool: Tool, wait: float) -> str | None:
    return f"it is limited to {tool.rate_limit}, and can be called again in {math.ceil(wait)} s" if wait else None
