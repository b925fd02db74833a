"""From a ranking to a route: what is off topic is cut, and the rest is packed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from agent_reach.catalog.tool import Tool
from agent_reach.config import ReachConfig
from agent_reach.routing.budget import Budget
from agent_reach.routing.packing import MAX_TOOLS, Packer
from agent_reach.routing.route import Ranking, Route
from agent_reach.routing.shelf import View

_OFF_TOPIC = 0.01
_MOST_LEFT_OUT = MAX_TOOLS + 1  # a blind ranking wants the whole catalogue


@dataclass(frozen=True)
class Choice:
    """What is wanted, before the budget has its say."""

    view: View
    ranking: Ranking
    routed: list[Tool]
    budget: Budget
    helpers: frozenset[str] = frozenset()  # the built-in tools that have something to work on

    @classmethod
    def of(cls, config: ReachConfig, view: View, ranking: Ranking, budget: Budget) -> "Choice":
        if ranking.blind:  # it cannot tell what is off topic, so it shows all that it can
            return cls(view, ranking, list(dict.fromkeys([*(m.tool for m in ranking.matches), *view])), budget.whole)
        if ranking.fits < (ranking.cutoff if config.router_cutoff is None else config.router_cutoff):
            return cls(view, ranking, [], budget)
        least = _OFF_TOPIC * ranking.fits
        routed = [m.tool for m in ranking.matches if m.tool.priority != "core" and m.confidence >= least]
        return cls(view, ranking, routed[: config.router_top_k], budget)


class Selector:
    def __init__(self, packer: Packer, built_ins: Mapping[str, Tool]) -> None:
        self._packer = packer
        self._built_ins = built_ins

    def route(self, choice: Choice) -> Route:
        view, core = choice.view, choice.view.core
        routed = [tool for tool in choice.routed if tool.priority != "core"]
        routed.sort(key=lambda tool: tool.priority == "low")
        built_ins = [self._built_ins[name] for name in sorted(choice.helpers)]
        packed = (
            self._packer.pack(core, built_ins, routed, choice.budget) if len(core) + len(routed) == len(view) else None
        )
        if packed is None or len(packed.keys() - built_ins) < len(view):
            built_ins = list(dict.fromkeys([*built_ins, self._built_ins["find_tools"]]))
            packed = self._packer.pack(core, built_ins, routed, choice.budget)
        places = {match.tool: place for place, match in enumerate(choice.ranking.matches)}
        tools = sorted(
            (tool for tool in packed if tool not in built_ins), key=lambda tool: places.get(tool, len(places))
        )
        return Route(
            tools,
            choice.ranking.matches,
            choice.ranking.fits,
            sum(form.tokens for form in packed.values()),
            [tool.name for tool in tools if packed[tool] is not self._packer.forms(tool)[0]],
            [packed[tool].definition for tool in [*tools, *built_ins] if tool in packed],
            [tool.name for tool in routed[:_MOST_LEFT_OUT] if tool not in packed],
            choice.budget.ceiling,
            partial(self._cost_of, view),
            partial(self._widen, choice),
        )

    def _cost_of(self, view: View) -> int:
        if view.shelf.tokens is None:
            view.shelf.tokens = sum(self._packer.forms(tool)[0].tokens for tool in view.shelf.tools)
        return view.shelf.tokens - sum(self._packer.forms(tool)[0].tokens for tool in view.hidden)

    def _widen(self, choice: Choice, found: list[Tool], helpers: frozenset[str]) -> Route:
        routed = list(dict.fromkeys([*found, *choice.routed]))
        return self.route(replace(choice, routed=routed, budget=choice.budget.whole, helpers=choice.helpers | helpers))
