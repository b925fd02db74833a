"""From a ranking to a route: chooses the tools, and packs them and the directory into the budget."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

from agent_reach.catalog.definitions import (
    MAX_DESCRIPTION,
    Definition,
    abridged_definition,
    brief_definition,
    full_definition,
    loses_much_in_brief,
    name_of,
)
from agent_reach.catalog.registry import RUN_CODE_NAME
from agent_reach.catalog.tool import Tool, wire_name
from agent_reach.config import ReachConfig
from agent_reach.lru import LRUCache
from agent_reach.routing.catalog_view import VisibleTools
from agent_reach.routing.directory import directories_of, groups_of, members_of
from agent_reach.routing.route import Ranking, Reason, Route
from agent_reach.text import TokenCounter, compact_json

MAX_TOOLS = 128  # OpenAI refuses more

_SHARES = (0.6, 0.8, 1.0)  # of the ceiling, for a request that asks for one thing, two, and more
_DIRECTORY_SHARE = 0.4
_NEXT_ASK = re.compile(
    r"[?!;。？！；\n]|\.\s|\b(?:and|also|then|plus|after that|as well as)\b"
    r"|还有|另外|然后|并且|同时|以及|顺便|接着|[，,]\s*[再并]",
    re.IGNORECASE,
)

_OFF_TOPIC = 0.01
_MOST_LEFT_OUT = MAX_TOOLS + 1  # a keyword fallback wants the whole catalogue
_CALLERS_KEPT = 64


class Budget(NamedTuple):
    """Token limits. All stays within `ceiling`, and all but the core tools and the best match within `allowance`."""

    allowance: int
    ceiling: int

    @classmethod
    def of(cls, config: ReachConfig, request: str = "", tokens_used: int = 0) -> Self:
        """The budget for a request that follows `tokens_used` of history."""
        # Results and the answer need most of the room. A full window still gets tools: old messages can give way.
        least = min(config.context_budget_tokens // 3, config.context_window // 8)
        ceiling = min(config.context_budget_tokens, max((config.context_window - tokens_used) // 3, least))
        asks = sum(len(part.strip()) > 3 for part in _NEXT_ASK.split(request))
        return cls(int(ceiling * _SHARES[min(max(asks, 1), len(_SHARES)) - 1]), ceiling)

    @property
    def whole(self) -> "Budget":
        """This budget with its allowance raised to the ceiling."""
        return Budget(self.ceiling, self.ceiling)


class Form(NamedTuple):
    """One way to show a tool, and what it costs. A directory that `has_signatures` needs `call_tool` beside it."""

    definition: Definition
    tokens: int
    has_signatures: bool = False


class Search(NamedTuple):
    """What `find_tools` has to say beside the definitions.

    The model still has the definitions of `already_shown`. `listed` has the rest of a group, and `unknown` the names
    that match no tool. `asked_about` has the tools that the query names, with the words that may point to a part.
    """

    already_shown: Sequence[Tool] = ()
    listed: Sequence[Tool] = ()
    unknown: Sequence[str] = ()
    fits_well: bool = True
    asked_about: Mapping[Tool, Sequence[str]] = MappingProxyType({})
    is_exact: bool = False  # the query was names, a path or a group


@dataclass(frozen=True)
class Choice:
    """The tools that are wanted, before the budget is applied. `helpers` names the built-in tools to add.

    `tokens_used` are those of the request and its history, by which the budget may have been lowered.
    """

    visible: VisibleTools
    ranking: Ranking
    routed: list[Tool]
    budget: Budget
    prerequisites: Mapping[Tool, Reason] = field(default_factory=dict)
    helpers: frozenset[str] = frozenset()
    has_directory: bool = False
    tokens_used: int = 0
    search: Search = Search()  # noqa: RUF009 - it is a tuple

    @classmethod
    def of(cls, config: ReachConfig, visible: VisibleTools, ranking: Ranking, budget: Budget) -> Self:
        """The best matches, or none for small talk and for a request that falls under `router_cutoff`."""
        is_cut = ranking.is_small_talk if config.router_cutoff is None else ranking.fits < config.router_cutoff
        if ranking.keyword_fallback:  # it cannot tell what is off topic, so it shows all that it can
            routed, budget = list(dict.fromkeys([*(match.tool for match in ranking.matches), *visible])), budget.whole
        else:
            routed = [] if is_cut else on_topic(ranking)[: config.router_top_k]
        return cls(visible, ranking, routed, budget, has_directory=config.directory)


def on_topic(ranking: Ranking) -> list[Tool]:
    """The matches, other than core tools, that have some chance of being the tool that is needed."""
    least = _OFF_TOPIC * ranking.fits
    return [match.tool for match in ranking.matches if match.tool.priority != "core" and match.confidence >= least]


class Packer:
    """Fits tools into a budget: as many as can be shown at all, and then as many as can be shown in full.

    With `returns`, each definition has the type of the tool's value.
    """

    def __init__(self, count: TokenCounter, *, returns: bool) -> None:
        self._count = count
        self._returns = returns
        self._full: WeakKeyDictionary[Tool, Form] = WeakKeyDictionary()
        self._forms: WeakKeyDictionary[Tool, list[Form]] = WeakKeyDictionary()

    def form_of(self, definition: Definition) -> Form:
        """A definition with its cost."""
        return Form(definition, self._count(compact_json(definition)) + 1)

    def full(self, tool: Tool) -> Form:
        """Return the tool's full form, which is the first of `forms`. Most routes need no other."""
        if (form := self._full.get(tool)) is None:
            form = self._full[tool] = self.form_of(full_definition(tool, returns=self._returns))
        return form

    def forms(self, tool: Tool) -> list[Form]:
        """Return the tool's four forms: in full, abridged, in one line, and without its optional parameters."""
        if (forms := self._forms.get(tool)) is None:
            forms = [self.full(tool)]
            brief = partial(brief_definition, tool, returns=self._returns)
            shorter = [abridged_definition(tool, returns=self._returns), brief(), brief(required_only=True)]
            for form in map(self.form_of, shorter):
                forms.append(form if form.tokens < forms[-1].tokens else forms[-1])
            self._forms[tool] = forms
        return forms

    def pack(
        self, core: Sequence[Tool], built_ins: Mapping[Tool, list[Form]], routed: Sequence[Tool], budget: Budget
    ) -> dict[Tool, Form]:
        """Return the form of each tool that fits. `routed` is best first.

        Core tools are shown whatever they cost. So is `run_code`, whose description is of use only in full.
        """
        if len(core) + len(built_ins) + len(routed) <= MAX_TOOLS:
            packed = {tool: self.full(tool) for tool in [*core, *routed]}
            packed |= {tool: forms[0] for tool, forms in built_ins.items()}
            if sum(form.tokens for form in packed.values()) <= budget.allowance:
                return packed
        packed = {tool: self.forms(tool)[-1] for tool in core}
        packed |= {tool: forms[0] for tool, forms in built_ins.items() if tool.name == RUN_CODE_NAME}
        others = iter(routed)
        best = [tool for tool in [next(others, None)] if tool is not None]
        for tool in best:
            self._grow(packed, tool, self.forms(tool)[-1:], budget.ceiling)
        for tool, forms in built_ins.items():
            self._grow(packed, tool, forms, budget.ceiling)
        for tool in others:
            if len(packed) >= MAX_TOOLS or not self._grow(packed, tool, self.forms(tool)[-1:], budget.allowance):
                break
        for fullest in (2, 1, 0):  # every tool gets its optional parameters back before any gets its prose
            for tool in [tool for tool in packed if tool not in built_ins]:
                limit = budget.ceiling if tool in best or tool.priority == "core" else budget.allowance
                self._grow(packed, tool, self.forms(tool)[fullest:], limit)
        return packed

    @staticmethod
    def _grow(packed: dict[Tool, Form], tool: Tool, forms: list[Form], limit: int) -> bool:
        """Give `tool` the first of `forms` that keeps the total within `limit`, unless it has a fuller one."""
        own = packed[tool].tokens if tool in packed else 0
        room = limit - sum(form.tokens for form in packed.values()) + own
        fitting = next((form for form in forms if own <= form.tokens <= room), None)
        if fitting is not None:
            packed[tool] = fitting
        return fitting is not None


class Definitions:
    """The definitions that one caller may be shown. Callers who may use the same tools share one."""

    def __init__(
        self, config: ReachConfig, visible: VisibleTools, packer: Packer, built_ins: Mapping[str, Tool]
    ) -> None:
        self.visible = visible
        self.built_ins = built_ins
        self._config = config
        self._packer = packer
        self._directory_tokens = int(_DIRECTORY_SHARE * Budget.of(config).ceiling)

    def forms(self, name: str) -> list[Form]:
        """Return the forms of the named tool, fullest first. There are none if it is gone or not permitted."""
        if name == "find_tools":
            return self.find_tools(Budget.of(self._config).ceiling)
        return self._packer.forms(tool) if (tool := self._tool(name)) else []

    def find_tools(self, ceiling: int) -> list[Form]:
        """The forms of `find_tools` whose directory keeps to its share of `ceiling`, and then those without one."""
        plain = self._packer.forms(self.built_ins["find_tools"])
        directories = self._directories if self._config.directory and len(self.visible) else []
        return [form for form in directories if self._extra_tokens(form) <= _DIRECTORY_SHARE * ceiling] + plain

    def is_whole(self, definition: Definition) -> bool:
        """Whether this is the full and current definition of a tool."""
        return any(form.definition == definition for form in self.forms(name_of(definition))[:1])

    def is_routed(self, name: str) -> bool:
        """Whether this is one of the caller's tools that is shown only when it fits."""
        tool = self._tool(name)
        return tool is not None and name not in self.built_ins and tool.priority != "core"

    def everything(self) -> list[Form]:
        """Every tool in full, with the built-in tools that can be of use beside them."""
        is_of_use = {
            RUN_CODE_NAME: _offers_run_code(self._config, self.visible),
            "read_result": bool(len(self.visible)),
            "get_task": self.visible.catalog.has_jobs,
        }
        helpers = [self.built_ins[name] for name in is_of_use if is_of_use[name]]
        return [self._packer.full(tool) for tool in [*self.visible, *helpers]]

    def group(self, name: str) -> list[Tool]:
        """The tools of the server, API or group of that name, if there is one."""
        return members_of(name, self._by_name, self.groups)

    @cached_property
    def tokens_of_all(self) -> int:
        """What sending every tool in full would cost."""
        return sum(self._packer.full(tool).tokens for tool in self.visible)

    @cached_property
    def groups(self) -> dict[str, list[Tool]]:
        """The caller's tools by group."""
        return groups_of(self._by_name, self._directory_tokens)

    @cached_property
    def _by_name(self) -> list[Tool]:
        """In an order that does not depend on which server was up first."""
        return sorted(self.visible, key=lambda tool: tool.name)

    @cached_property
    def _directories(self) -> list[Form]:
        """The list stands in the description of the parameter, since providers limit that of a tool."""
        forms = []
        for directory in directories_of(self._by_name, self.groups, self._directory_tokens):
            definition = full_definition(self.built_ins["find_tools"])
            definition["function"]["parameters"]["properties"]["query"]["description"] = directory.text
            form = self._packer.form_of(definition)._replace(has_signatures=directory.has_signatures)
            if not directory.has_summaries or self._saves_half(form):
                forms.append(form)
        return forms

    def _saves_half(self, form: Form) -> bool:
        """In a small catalogue, the summaries would use up most of what routing saves."""
        if self._extra_tokens(form) > self._directory_tokens:
            return False
        routed = self.tokens_of_all * self._config.router_top_k / len(self.visible)
        return routed + form.tokens + self._call_tool_tokens <= self.tokens_of_all / 2

    def _extra_tokens(self, form: Form) -> int:
        plain = self._packer.forms(self.built_ins["find_tools"])[0]
        return form.tokens - plain.tokens + (self._call_tool_tokens if form.has_signatures else 0)

    @property
    def _call_tool_tokens(self) -> int:
        return self._packer.forms(self.built_ins["call_tool"])[0].tokens

    def _tool(self, name: str) -> Tool | None:
        return self.built_ins.get(name) or next(iter(self.visible.called([name])), None)


@dataclass(frozen=True)
class Selection:
    """How a route was made. `definitions` are what is sent, and `left_out` names what the budget had no room for."""

    selector: "Selector"
    choice: Choice
    definitions: list[Definition]
    left_out: list[str]

    @property
    def tokens_of_all(self) -> int:
        """What sending every tool that the caller may use would cost."""
        return self.selector.definitions(self.choice.visible).tokens_of_all

    @property
    def shows_returns(self) -> bool:
        """Whether the model is told the types of the tools' values, as it is in code mode."""
        return self.selector.shows_returns

    @property
    def wanted(self) -> list[Tool]:
        """The routed tools and their prerequisites."""
        return [*self.choice.routed, *self.choice.prerequisites]

    def reason_for(self, tool: Tool) -> Reason:
        """Why a tool was wanted."""
        choice = self.choice
        if tool.priority == "core":
            return Reason("core")
        if tool in choice.prerequisites and tool not in choice.routed[:1]:
            return choice.prerequisites[tool]
        is_matched = any(match.tool is tool and match.confidence > 0 for match in choice.ranking.matches)
        return choice.ranking.reasons.get(tool, Reason("matched" if is_matched else "fallback"))

    def chances(self) -> dict[str, float]:
        """By wire name, the chance that each ranked tool is needed. A prerequisite shares that of its dependent."""
        chances = {m.name: m.confidence for m in self.choice.ranking.matches if m.tool.priority != "core"}
        for tool, reason in self.choice.prerequisites.items():
            chances[tool.name] = max(chances.get(tool.name, 0), chances.get(reason.dependent, 1))
        return {wire_name(name): chance for name, chance in chances.items()}

    def widened(self, found: Sequence[Tool], helpers: frozenset[str]) -> Route:
        """The route with these tools first, these built-in tools too, and the whole of its budget."""
        choice, routed = self.choice, list(dict.fromkeys([*found, *self.choice.routed]))
        wider = replace(choice, routed=routed, budget=choice.budget.whole, helpers=choice.helpers | helpers)
        return self.selector.route(wider)


class Selector:
    """Makes a `Route` of a `Choice`."""

    def __init__(self, config: ReachConfig, built_ins: Mapping[str, Tool], count: TokenCounter) -> None:
        self._config = config
        self._built_ins = built_ins
        self.shows_returns = config.code_mode
        self._packer = Packer(count, returns=self.shows_returns)
        self._definitions = LRUCache[object, Definitions](_CALLERS_KEPT)

    def definitions(self, visible: VisibleTools) -> Definitions:
        """What this caller may be shown."""
        known = self._definitions.get(visible.key)
        return self._definitions.put(
            visible.key, known or Definitions(self._config, visible, self._packer, self._built_ins)
        )

    def route(self, choice: Choice) -> Route:
        """Pack what is wanted. `find_tools` is added unless every permitted tool is shown well enough to be called."""
        core, wanted = choice.visible.core, _in_order_of_merit(choice)
        helpers = [RUN_CODE_NAME] if _offers_run_code(self._config, choice.visible) else []
        helpers += sorted(choice.helpers)
        built_ins = {(tool := self._built_ins[name]): self._packer.forms(tool) for name in helpers}
        shows_all = len(core) + len(wanted) == len(choice.visible)
        packed = self._packer.pack(core, built_ins, wanted, choice.budget) if shows_all else {}
        if len(packed.keys() - built_ins) < len(choice.visible):
            built_ins, packed = self._pack_with_find_tools(choice, built_ins, wanted)
        elif any(map(self._needs_asking_for, packed.items())):
            built_ins, packed = self._pack_with_find_tools(replace(choice, has_directory=False), built_ins, wanted)
        places = {match.tool: place for place, match in enumerate(choice.ranking.matches)}
        places = {tool: places[tool] for tool in places if tool in choice.routed or tool not in choice.prerequisites}
        tools = sorted(
            packed.keys() - built_ins, key=lambda tool: (places.get(tool, len(places)), [*packed].index(tool))
        )
        definitions = [
            packed[tool].definition for tool in [*tools, *sorted(built_ins, key=_is_find_tools)] if tool in packed
        ]
        left_out = [tool.name for tool in wanted[:_MOST_LEFT_OUT] if tool not in packed]
        return Route(
            tools,
            choice.ranking.matches,
            choice.ranking.fits,
            sum(form.tokens for form in packed.values()),
            [tool.name for tool in tools if packed[tool] is not self._packer.full(tool)],
            Selection(self, choice, definitions, left_out),
        )

    def _needs_asking_for(self, shown: tuple[Tool, Form]) -> bool:
        """A description that is sent whole may still be cut for a provider that refuses it."""
        tool, form = shown
        if form is self._packer.full(tool):
            return len(form.definition["function"]["description"]) > MAX_DESCRIPTION
        return loses_much_in_brief(tool)

    def _pack_with_find_tools(
        self, choice: Choice, helpers: dict[Tool, list[Form]], wanted: list[Tool]
    ) -> tuple[dict[Tool, list[Form]], dict[Tool, Form]]:
        """The directory's room is set aside first, so that it does not change with the request."""
        find_tools, call_tool = self._built_ins["find_tools"], self._built_ins["call_tool"]
        core, (allowance, ceiling), plain = choice.visible.core, choice.budget, self._packer.forms(find_tools)
        forms = self.definitions(choice.visible).find_tools(ceiling) if choice.has_directory else plain
        built_ins = helpers | {find_tools: forms}
        if forms[0].has_signatures:
            built_ins = {call_tool: self._packer.forms(call_tool)} | built_ins
        budget = Budget(min(ceiling, allowance + forms[0].tokens - plain[0].tokens), ceiling)
        return built_ins, self._packer.pack(core, built_ins, wanted, budget)


def _offers_run_code(config: ReachConfig, visible: VisibleTools) -> bool:
    return config.code_mode and len(visible) > 0


def _in_order_of_merit(choice: Choice) -> list[Tool]:
    """Each routed tool is followed by its prerequisites, and those of low priority come last."""
    ordered: dict[Tool, None] = {}

    def add(tool: Tool) -> None:
        if tool not in ordered:
            ordered[tool] = None
            for prerequisite, reason in choice.prerequisites.items():
                if reason.dependent == tool.name:
                    add(prerequisite)

    for tool in [*sorted(choice.routed, key=lambda tool: tool.priority == "low"), *choice.prerequisites]:
        add(tool)
    return [tool for tool in ordered if tool.priority != "core"]


def _is_find_tools(tool: Tool) -> bool:
    return tool.name == "find_tools"
