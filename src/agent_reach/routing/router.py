"""Decides which tools a model is shown: rank, carry over, add prerequisites, pack."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from agent_reach import forks
from agent_reach.catalog.outline import words_of_path
from agent_reach.catalog.registry import Catalog
from agent_reach.catalog.tool import Tool, wire_name
from agent_reach.config import ReachConfig
from agent_reach.errors import StateError
from agent_reach.routing.catalog_view import CatalogIndex, VisibleTools
from agent_reach.routing.history import History, as_history, rank_in_context, text_of, turns_in
from agent_reach.routing.route import Match, Ranking, Reason, Route, helpers_for
from agent_reach.routing.selection import Budget, Choice, Definitions, Search, Selector, on_topic
from agent_reach.routing.telemetry import RoutingTelemetry
from agent_reach.state.records import Example
from agent_reach.state.state import State
from agent_reach.state.turns import TurnState
from agent_reach.telemetry import span
from agent_reach.text import TokenCounter
from agent_reach.types.context import Caller, Context, ConversationKey

if TYPE_CHECKING:
    from agent_reach.routing.example_index import ExampleTrial
    from agent_reach.routing.hints import Hint
    from agent_reach.routing.prerequisites import Prerequisites
    from agent_reach.routing.ranking import Ranker

MAX_REQUEST_CHARACTERS = 8000

_MORE_CANDIDATES = 5
_FITS_WELL = 0.55  # nine in ten plain descriptions of a tool that exists get a higher confidence
_MAX_STEPS = 16
_BETWEEN_NAMES = re.compile(r"""[\s,;|，；、\[\]"'`]+|\(\)""")


class Router:
    """Routes and searches in one catalogue. `is_down` tells whether a tool's circuit breaker is open."""

    def __init__(
        self,
        config: ReachConfig,
        catalog: Catalog,
        built_ins: Mapping[str, Tool],
        state: State,
        count: TokenCounter,
        is_down: Callable[[Tool], bool],
    ) -> None:
        self.telemetry = RoutingTelemetry(state)
        self._config = config
        self._catalog = catalog
        self._state = state
        self._count = count
        self._is_down = is_down
        self._hints = _hints_of(config)
        self._selector = Selector(config, built_ins, count)
        self._index: CatalogIndex | None = None
        self._prerequisites: Prerequisites | None = None
        self._ranker: Ranker | None = None
        self._loading = forks.Lock()
        state.on_erase.append(lambda _: None if self._ranker is None else self._ranker.forget_requests())

    def search(self, query: str, k: int, context: Context) -> list[Match]:
        """The best `k` tools, however poor."""
        if k < 0:
            raise ValueError(f"k must be 0 or more, not {k}.")
        return self._rank(query, self.visible(context), k).matches

    def route(self, query: str, caller: Caller, history: History | None, *, new_turn: bool = True) -> Route:
        """The tools to show for a request. In a conversation, this starts a turn unless `new_turn` is false."""
        started = time.perf_counter()
        conversation_key = caller.conversation_key
        with span("route_tools", "", conversation_key.conversation, {}) as attributes:
            route = self.preview(query, caller, history, new_turn=new_turn)
            attributes |= {"agent_reach.tools": [tool.name for tool in route.tools], "agent_reach.tokens": route.tokens}
        starting = bool(conversation_key.conversation) and new_turn
        self.telemetry.routed(caller, _within_limit(query), route, started, starting=starting)
        return route

    def preview(self, query: str, caller: Caller, history: History | None = None, *, new_turn: bool = False) -> Route:
        """Return what `route` would, without reporting it."""
        request = _within_limit(query)
        visible = self.visible(caller.context)
        turns = self._state.turns
        starting = bool(caller.conversation) and new_turn
        earlier = self._state.begin_turn(caller.conversation_key, request) if starting else []
        if history is not None:
            history = as_history(history)
            earlier = turns_in(history)
        ranking = self._rank_in_context(request, earlier, visible, self._config.router_top_k + _MORE_CANDIDATES)
        tokens_used = self._tokens_in([query, *(history or ())])
        budget = Budget.of(self._config, request, tokens_used)
        choice = self._with_prerequisites(Choice.of(self._config, visible, ranking, budget), request, earlier)
        has_task = visible.catalog.has_jobs and self._has_task(caller.conversation_key)
        helpers = helpers_for(long_result=any(turn.has_long_result for turn in earlier), task=has_task)
        route = self._selector.route(replace(choice, helpers=helpers, tokens_used=tokens_used))
        if starting:
            turn = turns.current(caller.conversation_key)
            turn.is_standalone = not (ranking.is_small_talk or ranking.is_follow_up)
            turn.shown, turn.defined = {tool.name for tool in route.tools}, _shown_in_full(route)
            turn.carried = {tool.name for tool, reason in ranking.reasons.items() if reason.kind == "carried"}
        return route

    def find(self, query: str, caller: Caller) -> Route:
        """What `find_tools` gives: the tools that `query` names, the group that it names, or else its best matches."""
        started = time.perf_counter()
        visible = self.visible(caller.context)
        request = _within_limit(query)
        turn = self._state.turns.current(caller.conversation_key) if caller.conversation else TurnState()
        choice = self._search(request, visible, turn)
        shown = [tool for tool in [*choice.routed, *choice.prerequisites] if wire_name(tool.name) in turn.still_defined]
        search = choice.search._replace(already_shown=shown)
        route = self._selector.route(replace(choice, search=search))
        turn.found.update(tool.name for tool in [*route.tools, *choice.search.listed])
        turn.defined |= _shown_in_full(route)
        self.telemetry.searched(caller, request, route, started)
        return route

    def mark_model_calls(self, conversation_key: ConversationKey) -> None:
        """Say that this turn's calls are a model's, so one to a tool that was not shown comes from the directory."""
        if conversation_key.conversation and self._config.directory:
            self._state.turns.current(conversation_key).uses_directory = True

    def shortlist(self, query: str, context: Context, count: int) -> list[Tool]:
        """Return the best `count` and the core tools for a model to choose from, or all if ranking cannot tell."""
        visible = self.visible(context)
        ranking = self._rank(query, visible, count)
        others = visible if ranking.keyword_fallback or len(visible) <= count else visible.core
        return list(dict.fromkeys([*(match.tool for match in ranking.matches), *others]))

    def routes_under(
        self, configs: Sequence[ReachConfig], query: str, context: Context, history: History = ()
    ) -> list[Route]:
        """What `route` would give under each of these settings, from one ranking."""
        request = _within_limit(query)
        visible = self.visible(context)
        earlier = turns_in(history)
        most = max(config.router_top_k for config in configs)
        used = self._tokens_in([query, *history])
        ranking = self._rank_in_context(request, earlier, visible, most + _MORE_CANDIDATES)
        choices = [Choice.of(config, visible, ranking, Budget.of(config, request, used)) for config in configs]
        return [self._selector.route(self._with_prerequisites(choice, request, earlier)) for choice in choices]

    def replay(
        self,
        query: str,
        context: Context,
        earlier: list[TurnState],
        *,
        is_search: bool = False,
        tokens_used: int = 0,
        budget_tokens: int | None = None,
        trial: "ExampleTrial | None" = None,
    ) -> Route:
        """What `route` would give after the `earlier` turns, or `find` if it `is_search`. This changes nothing."""
        request, visible, config = _within_limit(query), self.visible(context), self._config
        if budget_tokens is not None:
            config = config.model_copy(update={"context_budget_tokens": budget_tokens})
        if is_search:
            choice = self._search(request, visible, TurnState(), trial)
            return self._selector.route(replace(choice, budget=Budget.of(config).whole))
        ranking = self._rank_in_context(request, earlier, visible, config.router_top_k + _MORE_CANDIDATES, trial)
        budget = Budget.of(config, request, tokens_used or self._tokens_in([query]))
        choice = self._with_prerequisites(Choice.of(config, visible, ranking, budget), request, earlier)
        return self._selector.route(choice)

    def examples_behind(self, query: str, visible: VisibleTools) -> dict[str, Example]:
        """By tool name, the nearest example of each tool that learning raises for this request."""
        return self.ranker.examples_behind(_within_limit(query), visible) if len(visible) else {}

    def prerequisites(self, catalog: CatalogIndex) -> "Prerequisites":
        """The links between the tools of this catalogue."""
        prerequisites = self._prerequisites
        if prerequisites is None or prerequisites.catalog is not catalog:
            from agent_reach.routing.prerequisites import Prerequisites

            prerequisites = self._prerequisites = Prerequisites(catalog)
        return prerequisites

    def visible(self, context: Context) -> VisibleTools:
        """The tools that this caller may use."""
        return VisibleTools(self.index, context, self._is_down)

    def definitions(self, context: Context) -> Definitions:
        """The definitions that this caller may be shown."""
        return self._selector.definitions(self.visible(context))

    def close(self) -> None:
        """Close the encoder, if it was loaded."""
        with self._loading:
            ranker, self._ranker = self._ranker, None
        if ranker is not None:
            ranker.close()

    @property
    def index(self) -> CatalogIndex:
        """The catalogue as it is now."""
        snapshot, index = self._catalog.snapshot(), self._index
        if index is None or index.snapshot is not snapshot:
            index = self._index = CatalogIndex(snapshot, self._hints)
        return index

    @property
    def ranker(self) -> "Ranker":
        """The ranker. It is loaded on first use, since calling a tool needs neither NumPy nor the encoder."""
        with self._loading:
            if self._ranker is None:
                from agent_reach.routing.ranking import Ranker

                self._ranker = Ranker(self._config, self._state)
            return self._ranker

    # The three kinds of search

    def _search(
        self, query: str, visible: VisibleTools, turn: TurnState, trial: "ExampleTrial | None" = None
    ) -> Choice:
        asked_about = _asked_about(query, visible)
        choice = self._by_names(query, visible) or self._by_group(query, visible)
        if choice is None and asked_about and " " not in query.strip() and "." in query:  # a path
            choice = self._exactly(list(asked_about), visible, Search())
        choice = choice or self._by_meaning(query, visible, turn, trial)
        return replace(choice, search=choice.search._replace(asked_about=asked_about))

    def _by_names(self, query: str, visible: VisibleTools) -> Choice | None:
        """For a query that is nothing but names, of which one at least is a tool's."""
        words = [word for word in _BETWEEN_NAMES.split(query) if word]
        named = {word: visible.named_in(word) for word in words}
        unknown = [word for word in words if not named[word]]
        if len(unknown) == len(words) or not all("_" in word for word in unknown):
            return None
        return self._exactly([tool for tools in named.values() for tool in tools], visible, Search(unknown=unknown))

    def _by_group(self, query: str, visible: VisibleTools) -> Choice | None:
        """The first few of a large group are given in full, and the others are listed."""
        name, most = re.sub(r"\s*\(\d+\)$", "", query.strip()), self._config.router_top_k
        if not name or " " in name or not (members := self._selector.definitions(visible).group(name)):
            return None
        first = members if len(members) <= 3 * most else members[:most]
        return self._exactly(first, visible, Search(listed=members[len(first) :]))

    def _by_meaning(self, query: str, visible: VisibleTools, turn: TurnState, trial: "ExampleTrial | None") -> Choice:
        """Nothing is cut off, since the model judges. A tool that it has already gives its place to the next."""
        most = max(self._config.router_top_k, len(visible.named_in(query)))
        ranking = self._rank(query, visible, 2 * most + len(visible.core), trial)
        best = [match.tool for match in ranking.matches if match.tool.priority != "core"][:most]
        new = [tool for tool in on_topic(ranking) if wire_name(tool.name) not in turn.still_defined][:most]
        unknown = [query.strip()] if re.fullmatch(r"\s*[\w-]+_[\w-]+\s*", query, re.ASCII) else []
        search = Search(unknown=unknown, fits_well=ranking.fits >= _FITS_WELL)
        choice = Choice(
            visible, ranking, list(dict.fromkeys([*best, *new])), Budget.of(self._config).whole, search=search
        )
        return self._with_prerequisites(choice, f"{turn.request}\n{query}", [turn])

    def _exactly(self, tools: list[Tool], visible: VisibleTools, search: Search) -> Choice:
        tools = list(dict.fromkeys(tools))
        ranking = Ranking([Match(tool.name, 1.0, tool) for tool in tools], dict.fromkeys(tools, Reason("named")), 1.0)
        return Choice(visible, ranking, tools, Budget.of(self._config).whole, search=search._replace(is_exact=True))

    # The steps of a route

    def _rank(self, request: str, visible: VisibleTools, count: int, trial: "ExampleTrial | None" = None) -> Ranking:
        if not (len(visible) and count):
            return Ranking([], {})
        return self.ranker.rank(_within_limit(request), visible, count, trial)

    def _rank_in_context(
        self,
        request: str,
        earlier: list[TurnState],
        visible: VisibleTools,
        count: int,
        trial: "ExampleTrial | None" = None,
    ) -> Ranking:
        rank = partial(self._rank, visible=visible, count=count + len(visible.core), trial=trial)
        return rank_in_context(request, earlier, visible, rank)

    def _with_prerequisites(self, choice: Choice, request: str, earlier: Sequence[TurnState]) -> Choice:
        if not choice.routed or choice.ranking.keyword_fallback:
            return choice
        prerequisites = self.prerequisites(choice.visible.catalog)
        # A core tool is shown for every request, but needs something first only where it is among the best matches.
        core = [match.tool for match in choice.ranking.matches[: len(choice.routed)] if match.tool.priority == "core"]
        found = prerequisites.of([*choice.routed, *core], choice.visible, request, earlier)
        # Prerequisites come on top of `router_top_k`, so one that was among the best gives its place to the next match.
        places = sum(tool in found for tool in choice.routed[1:])
        others = [tool for tool in on_topic(choice.ranking) if tool not in choice.routed and tool not in found]
        if more := others[:places]:
            choice = replace(choice, routed=[*choice.routed, *more])
            found = prerequisites.of([*choice.routed, *core], choice.visible, request, earlier)
        return replace(choice, prerequisites=found)

    def _has_task(self, conversation_key: ConversationKey) -> bool:
        try:
            return self._state.exists and self._state.stores.jobs.has_recent(conversation_key)
        except StateError:  # routing goes on without the state, and get_task could not
            return False

    def _tokens_in(self, messages: History) -> int:
        """Count the tokens in `messages`, stopping at the window's size, past which the number changes nothing."""
        window, total = self._config.context_window, 0
        for message in messages:
            total += self._count(text_of(message)[: window * 6])
            if total >= window:
                break
        return total


def _hints_of(config: ReachConfig) -> Mapping[str, "Hint"]:
    if config.hints is None:
        return {}
    from agent_reach.routing.hints import read_hints  # and with it the YAML parser

    return read_hints(config.hints)


def _asked_about(query: str, visible: VisibleTools) -> dict[Tool, list[str]]:
    """Return the tools that a query names, each with the rest of its path or else with the query's other words."""
    asked = dict.fromkeys(visible.named_in(query), words_of_path(query))
    steps = query.strip().split(".", _MAX_STEPS)
    for count in range(len(steps), 0, -1):  # a tool's own name may have dots
        if tools := visible.called([".".join(steps[:count])]):
            return {tools[0]: words_of_path(".".join(steps[count:]))}
    return asked


def _shown_in_full(route: Route) -> set[str]:
    return {wire_name(tool.name) for tool in route.tools if tool.name not in route.shrunk}


def _within_limit(query: str) -> str:
    """People put what they ask before or after what they paste, so a long request is read at its two ends."""
    if not isinstance(query, str):
        raise TypeError(f"A request is text, not {type(query).__name__}.")
    half = MAX_REQUEST_CHARACTERS // 2
    return query if len(query) <= MAX_REQUEST_CHARACTERS else f"{query[:half]}\n{query[1 - half :]}"
