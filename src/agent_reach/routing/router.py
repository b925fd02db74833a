"""Decides which tools a model is shown: rank, carry over, cut off, pack."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from agent_reach.catalog.context import Caller, Context, Owner
from agent_reach.catalog.registry import Catalog
from agent_reach.catalog.tokens import TokenCounter
from agent_reach.catalog.tool import Tool
from agent_reach.config import ReachConfig
from agent_reach.errors import StateError
from agent_reach.routing.budget import Budget
from agent_reach.routing.definitions import Definitions
from agent_reach.routing.earlier import History, as_history, carry_over, text_of, turns_in
from agent_reach.routing.packing import Packer
from agent_reach.routing.reporting import Reporter
from agent_reach.routing.route import Match, Ranking, Route, helpers_for
from agent_reach.routing.selection import Choice, Selector
from agent_reach.routing.shelf import Shelf, View
from agent_reach.state.state import State
from agent_reach.tracing import span

if TYPE_CHECKING:
    from agent_reach.routing.ranking import Ranker

MAX_REQUEST_CHARACTERS = 8000

_MORE_CANDIDATES = 5


class Router:
    """`is_down` tells whether a tool's breaker is open."""

    def __init__(
        self,
        config: ReachConfig,
        catalog: Catalog,
        built_ins: Mapping[str, Tool],
        state: State,
        count: TokenCounter,
        is_down: Callable[[Tool], bool],
    ) -> None:
        self.reporter = Reporter(state)
        self._config = config
        self._catalog = catalog
        self._state = state
        self._count = count
        self._is_down = is_down
        self._built_ins = built_ins
        self._packer = Packer(count)
        self._selector = Selector(self._packer, built_ins)
        self._shelf: Shelf | None = None
        self._loaded: Ranker | None = None
        self._loading = threading.Lock()

    def search(self, query: str, k: int, context: Context) -> list[Match]:
        if k < 0:
            raise ValueError(f"k must be 0 or more, not {k}.")
        return self._rank(query, self._view(context), k).matches

    def route(self, query: str, caller: Caller, history: History | None, *, new_turn: bool = True) -> Route:
        started, owner = time.perf_counter(), caller.owner
        with span("route_tools", "", owner.conversation, {}) as ending:
            route = self.preview(query, caller, history, new_turn=new_turn)
            ending |= {"agent_reach.tools": [tool.name for tool in route.tools], "agent_reach.tokens": route.tokens}
        self.reporter.routed(
            owner, _within_limit(query), route, started, starting=bool(owner.conversation) and new_turn
        )
        return route

    def preview(self, query: str, caller: Caller, history: History | None = None, *, new_turn: bool = False) -> Route:
        """`route`, unreported."""
        request, view, turns = _within_limit(query), self._view(caller.context), self._state.turns
        starting = bool(caller.owner.conversation) and new_turn
        earlier = turns.begin(caller.owner, request) if starting else []
        if history is not None:
            history = as_history(history)
            earlier = turns_in(history)
        rank = partial(self._rank, view=view, count=self._config.router_top_k + len(view.core) + _MORE_CANDIDATES)
        own = rank(request)
        budget = Budget.of(self._config, request, self._tokens_in([query, *(history or ())]))
        choice = Choice.of(self._config, view, carry_over(own, earlier, view, rank), budget)
        has_task = view.shelf.has_jobs and self._has_task(caller.owner)
        helpers = helpers_for(long_result=any(turn.has_long_result for turn in earlier), task=has_task)
        route = self._selector.route(replace(choice, helpers=helpers))
        if starting:
            turn = turns.current(caller.owner)
            turn.is_small_talk = own.is_small_talk
            turn.shown = {tool.name for tool in route.tools}
            turn.carried = {match.name for match in route.candidates if match not in own.matches}
        return route

    def find(self, query: str, caller: Caller) -> Route:
        """For a model that has missed a tool. Nothing is cut off: the model judges."""
        started, view, most = time.perf_counter(), self._view(caller.context), self._config.router_top_k
        ranking = self._rank(query, view, most + len(view.core))
        routed = [match.tool for match in ranking.matches if match.tool.priority != "core"][:most]
        if caller.owner.conversation:
            self._state.turns.current(caller.owner).found.update(tool.name for tool in routed)
        route = self._selector.route(Choice(view, ranking, routed, Budget.of(self._config, query, 0).whole))
        self.reporter.searched(caller.owner, _within_limit(query), route, started)
        return route

    def shortlist(self, query: str, context: Context, count: int) -> list[Tool]:
        """For a model that is to choose: the best `count` and the core tools, or all if ranking cannot tell."""
        view = self._view(context)
        ranking = self._rank(query, view, count)
        others = view if ranking.blind or len(view) <= count else view.core
        return list(dict.fromkeys([*(match.tool for match in ranking.matches), *others]))

    def routes_under(self, configs: Sequence[ReachConfig], query: str, context: Context) -> list[Route]:
        """What `route` would give under each of these settings, from one ranking."""
        request, view, used = _within_limit(query), self._view(context), self._tokens_in([query])
        ranking = self._rank(request, view, max(config.router_top_k for config in configs) + len(view.core))
        choices = [Choice.of(config, view, ranking, Budget.of(config, request, used)) for config in configs]
        return list(map(self._selector.route, choices))

    def definitions(self, context: Context) -> Definitions:
        return Definitions(self._view(context), self._packer, self._built_ins)

    def close(self) -> None:
        with self._loading:
            loaded, self._loaded = self._loaded, None
        if loaded is not None:
            loaded.close()

    def _has_task(self, owner: Owner) -> bool:
        try:
            return self._state.exists and self._state.stores.jobs.any_lately(owner)
        except StateError:  # routing goes on without the state, and get_task could not
            return False

    def _tokens_in(self, messages: History) -> int:
        """Counted no further than the window, past which the number changes nothing."""
        window, total = self._config.context_window, 0
        for message in messages:
            total += self._count(text_of(message)[: window * 6])
            if total >= window:
                break
        return total

    def _rank(self, request: str, view: View, count: int) -> Ranking:
        return self.ranker.rank(_within_limit(request), view, count) if len(view) and count else Ranking([])

    def _view(self, context: Context) -> View:
        snapshot, shelf = self._catalog.snapshot(), self._shelf
        if shelf is None or shelf.snapshot is not snapshot:
            shelf = self._shelf = Shelf(snapshot)
        return View(shelf, context, self._is_down)

    @property
    def ranker(self) -> "Ranker":
        with self._loading:
            if self._loaded is None:
                from agent_reach.routing.ranking import Ranker  # NumPy and the model, which calling does not need

                self._loaded = Ranker(self._config, self._state)
            return self._loaded


def _within_limit(query: str) -> str:
    """People put what they ask before or after what they paste, so a long request is read at its two ends."""
    if not isinstance(query, str):
        raise TypeError(f"A request is text, not {type(query).__name__}.")
    half = MAX_REQUEST_CHARACTERS // 2
    return query if len(query) <= MAX_REQUEST_CHARACTERS else f"{query[:half]}\n{query[1 - half :]}"
