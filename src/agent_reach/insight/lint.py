"""Finds what makes routing and calls go wrong, and says what to change."""

import re
from collections.abc import Iterator
from itertools import dropwhile
from typing import Literal, NamedTuple

import numpy as np

from agent_reach.catalog.risk import read_risk
from agent_reach.catalog.schema import alternatives
from agent_reach.catalog.tokens import compact_json, count_tokens
from agent_reach.catalog.tool import Tool
from agent_reach.catalog.wire import MAX_DESCRIPTION, full_definition
from agent_reach.catalog.words import has_chinese, split_words
from agent_reach.reach import Reach
from agent_reach.routing.keywords import terms
from agent_reach.routing.reader import likeness_vector

_LEAD_IN = re.compile(r"this|tool|function|it|will|can|use|used|is|to|you|lets|\w{3,}(?<!pp)(?<!rep)ly")
_AFTER_A_NOUN = re.compile("from|about|of|made|that|in|on|are|by|since")
_ALIKE = 0.85
_SHARE_OF_BUDGET = 0.25
_ROWS_AT_ONCE = 1000


class Finding(NamedTuple):
    """An `error` breaks routing or safety. A `warning` makes them worse."""

    tool: str
    rule: str
    level: Literal["error", "warning"]
    problem: str
    fix: str


def lint(reach: Reach) -> list[Finding]:
    tools = list(reach.tools.values())
    findings = [finding for tool in tools for rule in (_description, _parameters, _risk) for finding in rule(tool)]
    findings += [*_sizes(reach, tools), *_look_alikes(reach, [tool for tool in tools if tool.description])]
    places = {tool.name: place for place, tool in enumerate(tools)}
    return sorted(findings, key=lambda finding: (places[finding.tool], finding.level))


def _description(tool: Tool) -> Iterator[Finding]:
    advice = "Say what it does and gives back, in the words that a user would ask with."
    if not tool.description:
        yield Finding(tool.name, "no-description", "error", "It has no description.", advice)
    elif not (tool.when_to_use or tool.examples) and set(terms(tool.description)) <= {*terms(tool.name), "todo"}:
        yield Finding(tool.name, "thin-description", "warning", "Its description adds nothing to its name.", advice)
    elif len(tool.description) > MAX_DESCRIPTION:
        problem = f"Its description has {len(tool.description):,} characters; the model is sent {MAX_DESCRIPTION:,}."
        yield Finding(tool.name, "long-description", "warning", problem, "Shorten it, and put its purpose first.")


def _parameters(tool: Tool) -> Iterator[Finding]:
    shapes = {name: alternatives(held, tool.parameters) for name, held in tool.parameters.get("properties", {}).items()}

    def lacking(*keywords: str) -> str:
        return ", ".join(name for name, own in shapes.items() if not any(shape.keys() & keywords for shape in own))

    if names := lacking("description"):
        fix = "Describe each, in the docstring or the schema, with its format or an example."
        yield Finding(tool.name, "undocumented-parameter", "warning", f"No description for {names}.", fix)
    if names := lacking("type", "enum", "const"):
        fix = "Give each a type, so that wrong arguments are caught."
        yield Finding(tool.name, "untyped-parameter", "warning", f"No type for {names}.", fix)


def _risk(tool: Tool) -> Iterator[Finding]:
    if not tool.risk_inferred:
        return
    if tool.has_side_effects:
        problem = f"Its risk is not declared, and was read from its name as {tool.risk}."
        fix = f'Declare risk="{tool.risk}" if that is right. Only "high" waits for approval.'
        yield Finding(tool.name, "undeclared-risk", "warning", problem, fix)
    elif (risk := _risk_of_opening(tool.description)) != "low":
        problem = "Its description says that it writes, but it is treated as read-only: retried, and never approved."
        yield Finding(
            tool.name, "undeclared-risk", "error", problem, f'Declare risk="{risk}", or "low" if it only reads.'
        )


def _risk_of_opening(description: str) -> str:
    if has_chinese(description[:4]):
        return read_risk(re.split(r"[，。,.\s]", description)[0][:12]).risk
    verb, following, *_ = *dropwhile(_LEAD_IN.fullmatch, split_words(description[:200].lower())), "", ""
    if verb.endswith("s") and _AFTER_A_NOUN.fullmatch(following):  # "Posts from the blog"
        return "low"
    forms = (verb, verb.removesuffix("s"), verb.removesuffix("es"), re.sub("ies$", "y", verb))
    return next((reading.risk for reading in map(read_risk, forms) if reading.stated), "low")


def _sizes(reach: Reach, tools: list[Tool]) -> Iterator[Finding]:
    count, budget = reach.config.token_counter or count_tokens, reach.config.context_budget_tokens
    costs = {tool: count(compact_json(full_definition(tool))) for tool in tools}
    for tool, cost in costs.items():
        if cost > _SHARE_OF_BUDGET * budget:
            sizes = {name: len(compact_json(held)) for name, held in tool.parameters.get("properties", {}).items()}
            largest = f" Its largest parameter is {max(sizes, key=sizes.__getitem__)}." if sizes else ""
            problem = (
                f"It takes {cost:,} of the budget's {budget:,} tokens, so it crowds others out or is shrunk.{largest}"
            )
            fix = "Shorten its descriptions and long enums, drop rare parameters, or split it."
            yield Finding(tool.name, "oversized-schema", "error" if cost > budget else "warning", problem, fix)
    core = [tool for tool in tools if tool.priority == "core"]
    if (total := sum(costs[tool] for tool in core)) > budget / 2:
        problem = f"Core tools take {total:,} of the budget's {budget:,} tokens in every request."
        fix = "Make some of them normal, or raise context_budget_tokens."
        yield Finding(max(core, key=costs.__getitem__).name, "too-much-core", "warning", problem, fix)


def _look_alikes(reach: Reach, tools: list[Tool]) -> Iterator[Finding]:
    """Each tool is reported once, with the earlier one that is most like it."""
    if len(tools) < 2:
        return
    passages = reach._router.ranker.read([f"{tool.description} {tool.when_to_use}".strip() for tool in tools])
    vectors = np.array([likeness_vector(passage) for passage in passages])
    fix = "Say in each when to use it and not the other (when_to_use), or remove one."
    for start in range(0, len(tools), _ROWS_AT_ONCE):
        likeness = np.tril(vectors[start : start + _ROWS_AT_ONCE] @ vectors.T, k=start - 1)
        for tool, row in zip(tools[start:], likeness, strict=False):
            if row.max() >= _ALIKE:
                problem = f"Its description is nearly the same as that of {tools[int(row.argmax())].name}."
                yield Finding(tool.name, "near-identical", "warning", problem, fix)
