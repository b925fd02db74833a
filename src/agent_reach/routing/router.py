"""Decides which tools a model is shown: rank, carry over, cut off, pack."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from agent_reach.catalog.context import Caller, Context
from agent_reach.catalog.registry import Catalog
from agent_reach.catalog.tokens import TokenCounter, shorten
from agent_reach.catalog.tool import Tool
from agent_reach.config import ReachConfig
from agent_reach.routing.budget import Budget
from agent_reach.routing.earlier import History, as_history, carry_over, text_of, turns_in
from agent_reach.routing.packing import MAX_TOOLS, Packer
from agent_reach.routing.route import Match, Ranking, Route
from agent_reach.routing.shelf import Shelf, View
from agent_reach.state.state import State

if TYPE_CHECKING:
    from agent_reach.routing.ranking import Ranker

log = logging.getLogger("agent_reach.routing")

MAX_REQUEST_CHARACTERS = 8000

_MORE_CANDIDATES = 5
_OFF_TOPIC = 0.01


@dataclass(frozen=True)
class _Choice:
    """What is wanted, before the budget has its say."""

    view: View
    candidates: list[Match]
    routed: list[Tool]
    budget: Budget
    has_long_result: bool = False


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
        self._config = config
        self._catalog = catalog
        self._built_ins = built_ins
        self._state = state
        self._count = count
        self._is_down = is_down
        self._packer = Packer(count)
        self._shelf: Shelf | None = None
        self._loaded: Ranker | None = None
        self._loading = threading.Lock()

    def search(self, query: str, k: int, context: Context) -> list[Match]:
        if k < 0:
            raise ValueError(f"k must be 0 or more, not {k}.")
        return self._rank(_within_limit(query), self._view(context), k).matches

    def route(self, query: str, caller: Caller, history: History | None, *, new_turn: bool = True) -> Route:
        started = time.perf_counter()
        request, view = _within_limit(query), self._view(caller.context)
        earlier = self._state.turns.begin(caller.owner, request) if caller.owner.conversation and new_turn else []
        if history is not None:
            history = as_history(history)
            earlier = turns_in(history)

        def rank(text: str) -> Ranking:
            return self._rank(_within_limit(text), view, self._config.router_top_k + len(view.core) + _MORE_CANDIDATES)

        ranking = carry_over(rank(request), earlier, view, rank)
        budget = Budget.of(self._config, request, self._tokens_in([query, *(history or ())]))
        choice = _Choice(view, ranking.matches, [], budget, any(turn.has_long_result for turn in earlier))
        if len(view) and self._ranker.by_keywords:  # it cannot tell what is off topic, so it shows what it can
            choice = replace(
                choice,
                routed=[match.tool for match in self._rank(request, view, MAX_TOOLS).matches],
                budget=budget.whole,
            )
        else:
            choice = replace(choice, routed=self._on_topic(ranking))
        route = self._pack(choice)
        _log_decision(request, route, started)
        return route

    def find(self, query: str, caller: Caller) -> Route:
        """For a model that has missed a tool. Nothing is cut off: the model judges."""
        view = self._view(caller.context)
        candidates = self._rank(_within_limit(query), view, self._config.router_top_k + len(view.core)).matches
        routed = [match.tool for match in candidates if match.tool.priority != "core"][: self._config.router_top_k]
        return self._pack(_Choice(view, candidates, routed, Budget.of(self._config, query, 0).whole))

    def _on_topic(self, ranking: Ranking) -> list[Tool]:
        least = _OFF_TOPIC * ranking.fits
        routed = [match for match in ranking.matches if match.tool.priority != "core" and match.confidence >= least]
        return [match.tool for match in routed[: self._config.router_top_k]]

    def _pack(self, choice: _Choice) -> Route:
        view, core = choice.view, choice.view.core
        routed = [tool for tool in choice.routed if tool.priority != "core"]
        routed.sort(key=lambda tool: tool.priority == "low")
        built_ins = [self._built_ins["read_result"]] * choice.has_long_result
        packed = self._packer.pack(core, built_ins, routed, choice.budget)
        if len(packed.keys() - built_ins) < len(view):
            built_ins.append(self._built_ins["find_tools"])
            packed = self._packer.pack(core, built_ins, routed, choice.budget)
        tools = [tool for tool in dict.fromkeys([*choice.routed, *core]) if tool in packed]
        places = {match.tool: place for place, match in enumerate(choice.candidates)}
        tools.sort(key=lambda tool: places.get(tool, len(places)))
        return Route(
            tools,
            choice.candidates,
            sum(form.tokens for form in packed.values()),
            [tool.name for tool in tools if packed[tool] is not self._packer.forms(tool)[0]],
            [packed[tool].definition for tool in [*tools, *built_ins] if tool in packed],
            lambda: sum(self._packer.forms(tool)[0].tokens for tool in view),
            partial(self._widen, choice),
        )

    def _widen(self, choice: _Choice, found: list[Tool], has_long_result: bool) -> Route:
        routed = list(dict.fromkeys([*found, *choice.routed]))
        has_long_result |= choice.has_long_result
        return self._pack(replace(choice, routed=routed, budget=choice.budget.whole, has_long_result=has_long_result))

    def _tokens_in(self, messages: History) -> int:
        """Counted no further than the window, past which the number changes nothing."""
        window, total = self._config.context_window, 0
        for message in messages:
            total += self._count(text_of(message)[: window * 6])
            if total >= window:
                break
        return total

    def _rank(self, request: str, view: View, count: int) -> Ranking:
        return self._ranker.rank(request, view, count) if len(view) and count else Ranking([])

    def _view(self, context: Context) -> View:
        snapshot, shelf = self._catalog.snapshot(), self._shelf
        if shelf is None or shelf.snapshot is not snapshot:
            shelf = self._shelf = Shelf(snapshot)
        return View(shelf, context, self._is_down)

    @property
    def _ranker(self) -> "Ranker":
        with self._loading:
            if self._loaded is None:
                from agent_reach.routing.ranking import Ranker  # NumPy and the model, which calling does not need

                self._loaded = Ranker(self._config)
            return self._loaded


def _within_limit(query: str) -> str:
    """People put what they ask before or after what they paste, so a long request is read at its two ends."""
    if not isinstance(query, str):
        raise TypeError(f"A request is text, not {type(query).__name__}.")
    half = MAX_REQUEST_CHARACTERS // 2
    return query if len(query) <= MAX_REQUEST_CHARACTERS else f"{query[:half]}\n{query[1 - half :]}"


def _log_decision(request: str, route: Route, started: float) -> None:
    if log.isEnabledFor(logging.INFO):
        selected = [tool.name for tool in route.tools]
        decision = {
            "event": "routing",
            "query": request,
            "candidates": [match.name for match in route.candidates],
            "confidences": [round(match.confidence, 4) for match in route.candidates],
            "selected": selected,
            "tokens": route.tokens,
            "latency_ms": round((time.perf_counter() - started) * 1000, 2),
        }
        log.info("Routed %r to %s", shorten(request, 80), ", ".join(selected) or "no tool", extra=decision)
