"""What routing returns."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from agent_reach.catalog.outcome import Outcome, Status
from agent_reach.catalog.tool import Tool
from agent_reach.catalog.wire import for_anthropic


@dataclass(frozen=True)
class Match:
    """A tool, and roughly the chance that the request needs it."""

    name: str
    confidence: float
    tool: Tool = field(repr=False, compare=False)


class Ranking(NamedTuple):
    """`fits` is the chance that any tool of the catalogue is needed, and under `cutoff` none is worth showing.

    A `blind` ranking went by keywords where they cannot be trusted.
    """

    matches: list[Match]
    fits: float = 0.0
    cutoff: float = 0.0
    blind: bool = False
    is_small_talk: bool = False


@dataclass(frozen=True)
class Route:
    """The tools to show a model for one request.

    `tools` are yours, and `shrunk` names those of them that are shown in their one-line form.
    `confidence` is roughly the chance that any tool is needed.
    `tokens` is the cost of `schemas()`, built-in tools included.
    """

    tools: list[Tool]
    candidates: list[Match]
    confidence: float
    tokens: int
    shrunk: list[str]
    _definitions: list[dict[str, Any]] = field(repr=False)
    _left_out: list[str] = field(repr=False, compare=False)  # wanted, but for the budget
    _ceiling: int = field(repr=False, compare=False)
    _cost_of_all: Callable[[], int] = field(repr=False, compare=False)
    _widened: Callable[[list[Tool], frozenset[str]], "Route"] = field(repr=False, compare=False)

    def schemas(self, api: Literal["openai", "anthropic"] = "openai") -> list[dict[str, Any]]:
        """The `tools` of a request to OpenAI's Chat Completions, or to Anthropic's Messages."""
        if api not in ("openai", "anthropic"):
            raise ValueError(f"api must be 'openai' or 'anthropic', not {api!r}.")
        definitions = deepcopy(self._definitions)
        return definitions if api == "openai" else [for_anthropic(each["function"]) for each in definitions]

    @property
    def tokens_saved(self) -> int:
        """Against sending every tool that the caller may use."""
        return self._cost_of_all() - self.tokens

    def after(self, outcome: Outcome) -> "Route":
        """The route for the next step: with what `find_tools` found, and the built-in tools that are now of use."""
        found = outcome.value.tools if isinstance(outcome.value, Route) else []
        task = outcome.value if isinstance(outcome.value, Outcome) else outcome
        helpers = helpers_for(long_result=task.result_id is not None, task=outcome.status is Status.STARTED)
        return self._widened(found, helpers) if found or helpers else self


def helpers_for(*, long_result: bool, task: bool) -> frozenset[str]:
    return frozenset(["read_result"] * long_result + ["get_task"] * task)
