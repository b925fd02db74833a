"""Answers questions about what has happened, with all that this process has noted so far."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from agent_reach.catalog.context import Owner
from agent_reach.state.events.event import Event
from agent_reach.state.events.facts import block_of
from agent_reach.state.events.figures import Facts
from agent_reach.state.events.misses import gathered, suggested
from agent_reach.state.events.stats import Stats
from agent_reach.state.events.window import Window, as_datetime
from agent_reach.state.state import State

if TYPE_CHECKING:
    from agent_reach.state.events.store import Events

MISSES_READ = 5000


class Health:
    def __init__(self, state: State) -> None:
        state.journal.flush()
        self._events: Events | None = state.stores.events if state.exists else None

    def stats(self, window: Window, facts: Facts | None = None) -> Stats:
        facts, missed = facts or self.facts(window), self.missed(window)
        since, until = map(as_datetime, window)
        return Stats(since, until, facts.overall(), facts.by_tool(), gathered(missed), suggested(missed))

    def facts(self, window: Window) -> Facts:
        if self._events is None:
            return Facts([block_of(())], *window)
        since = max(window.since, self._events.horizon)
        return Facts(self._events.blocks(since, window.until), since, window.until)

    def missed(self, window: Window) -> Sequence[Event]:
        return self._events.of_kind("miss", *window, MISSES_READ) if self._events else []

    def conversations(self, count: int) -> list[Event]:
        return self._events.conversations(count) if self._events else []

    def trace(self, owner: Owner, count: int, before: float | None = None) -> list[Event]:
        return self._events.of_conversation(owner, count, before) if self._events else []
