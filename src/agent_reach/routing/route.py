"""The results of routing: a `Route`, its matches, and the ranking that it is made from."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from agent_reach.catalog.definitions import for_anthropic
from agent_reach.catalog.tool import Tool
from agent_reach.types.call import Outcome, Status

if TYPE_CHECKING:
    from agent_reach.routing.selection import Selection

ReasonKind = Literal["named", "matched", "learned", "carried", "prerequisite", "core", "fallback"]

_EXPLANATIONS: dict[ReasonKind, str] = {
    "named": "the request names it",
    "matched": "it matches the request",
    "learned": "it was learned for a request like this",
    "carried": "an earlier turn used or needed it",
    "core": "it is a core tool",
    "fallback": "keywords cannot rule it out",
}


@dataclass(frozen=True)
class Match:
    """A tool, and roughly the chance that the request needs it."""

    name: str
    """The tool's name."""
    confidence: float
    """Roughly the chance that the request needs this tool, from 0 to 1."""
    tool: Tool = field(repr=False, compare=False)
    """The tool, in the version that the caller would get."""


class Reason(NamedTuple):
    """Why a tool is wanted. A prerequisite must run before `dependent`, to give its `parameter` if that is known."""

    kind: ReasonKind
    dependent: str = ""
    parameter: str = ""

    def __str__(self) -> str:
        if self.kind != "prerequisite":
            return _EXPLANATIONS[self.kind]
        return f"it gives {self.parameter} for {self.dependent}" if self.parameter else f"{self.dependent} needs it"


class Ranking(NamedTuple):
    """Tools in order, and `fits`, the chance that any tool of the catalogue is needed.

    `reasons` has the tools that are there for more than their match. `keyword_fallback` says that they were ranked by
    keywords alone, and that the order is unreliable. A request that `is_follow_up` means little without the turns
    before it, of which there were `earlier_turns`.
    """

    matches: list[Match]
    reasons: dict[Tool, Reason]
    fits: float = 0.0
    keyword_fallback: bool = False
    is_small_talk: bool = False
    is_follow_up: bool = False
    earlier_turns: int = 0


@dataclass(frozen=True)
class Route:
    """The tools to show a model for one request. `Reach.route` returns one, and `schemas()` gives what to send."""

    tools: list[Tool]
    """The tools that are shown: the best matches first, with their prerequisites and the core tools.

    Built-in tools such as `find_tools` are not listed here, but are in `schemas()`.
    """
    candidates: list[Match]
    """The best matches in order, whether or not they are shown."""
    confidence: float
    """Roughly the chance that the request needs any tool, from 0 to 1. The setting `router_cutoff` applies to it."""
    tokens: int
    """The tokens that `schemas()` costs, with the built-in tools and the directory.

    This is an estimate, unless you set `token_counter`.
    """
    shrunk: list[str]
    """The names of the tools that are shortened to fit the budget. They can still be called."""
    selection: "Selection" = field(repr=False, compare=False)
    """How the route was made. It is internal: no part of the public API, and it may change in any release."""

    def schemas(self, api: Literal["openai", "anthropic"] = "openai") -> list[dict[str, Any]]:
        """Return the `tools` of a request to a model, with the built-in tools and the directory.

        The list is a new copy, so you may change it.

        Args:
            api: `"openai"` for OpenAI's Chat Completions, or `"anthropic"` for Anthropic's Messages.

        Raises:
            ValueError: `api` is neither of those.
        """
        if api not in ("openai", "anthropic"):
            raise ValueError(f"api must be 'openai' or 'anthropic', not {api!r}.")
        definitions = deepcopy(self.selection.definitions)
        return definitions if api == "openai" else [for_anthropic(each["function"]) for each in definitions]

    @property
    def tokens_saved(self) -> int:
        """The tokens saved, compared with sending every tool that the caller may use.

        It can be negative in a small catalogue, where the built-in tools cost more than routing saves.
        """
        return self.selection.tokens_of_all - self.tokens

    def after(self, outcome: Outcome) -> "Route":
        """Return the route for the next step of your own loop, given the outcome of a call. This route is unchanged.

        It adds the tools that `find_tools` found, `read_result` after a long result, and `get_task` after a job has
        started. To fit the budget, other tools may be shrunk or left out.
        """
        search = outcome.value if isinstance(outcome.value, Route) else None
        task = outcome.value if isinstance(outcome.value, Outcome) else outcome
        helpers = helpers_for(long_result=task.result_id is not None, task=outcome.status is Status.STARTED)
        if search is not None and search.selection.choice.search.listed:
            helpers |= {"call_tool"}
        found = search.tools if search else []
        return self.selection.widened(found, helpers) if found or helpers else self


def helpers_for(*, long_result: bool, task: bool) -> frozenset[str]:
    """Return the names of the built-in tools that are needed after a long result or a background job."""
    return frozenset(name for name, is_useful in {"read_result": long_result, "get_task": task}.items() if is_useful)
