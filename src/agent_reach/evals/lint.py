"""Finds what makes routing and calls go wrong, and says what to change."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np

from agent_reach.catalog.definitions import MAX_DESCRIPTION, full_definition
from agent_reach.catalog.risk import RISKS, infer_risk
from agent_reach.catalog.schema import alternatives
from agent_reach.catalog.tool import Tool, is_safe_to_retry
from agent_reach.errors import did_you_mean
from agent_reach.evals.hints_file import is_stale
from agent_reach.evals.unenforced_limits import unenforced_limits
from agent_reach.reach import Reach
from agent_reach.routing.catalog_view import CatalogIndex
from agent_reach.routing.featurizer import similarity_vector
from agent_reach.routing.hints import NO_HINT, Hint
from agent_reach.routing.keywords import terms
from agent_reach.routing.prerequisites import resolve_need
from agent_reach.text import compact_json, count_tokens, has_chinese, shorten, split_words

Level = Literal["error", "warning"]

_FEW_WORDS = 7
_TERSE_SHARE = 0.3
_ALIKE = 0.85
_SHARE_OF_BUDGET = 0.25
_ROWS_AT_ONCE = 1000
_FIELD_OPTIONS = {
    "minimum": "ge",
    "maximum": "le",
    "exclusiveMinimum": "gt",
    "exclusiveMaximum": "lt",
    "minLength": "min_length",
    "maxLength": "max_length",
    "minItems": "min_length",
    "maxItems": "max_length",
}


class Finding(NamedTuple):
    """An `error` breaks routing or safety. A `warning` makes them worse. `tool` is empty for the whole catalogue."""

    tool: str
    rule: str
    level: Level
    problem: str
    fix: str


def lint(reach: Reach) -> list[Finding]:
    """Every finding, by tool. Those about the whole catalogue come last."""
    tools, catalog = list(reach.tools.values()), reach.engine.router.index
    rules = (_description, _parameters, _dropped_keywords, _limits)
    findings = [finding for tool in tools for rule in rules for finding in rule(tool)]
    for tool in tools:
        hint = catalog.hints.get(tool.name, NO_HINT)
        findings += [*(list(_suggested_risk(tool, hint)) or _risk(tool)), *_needs(tool, hint, catalog)]
    findings += [*_sizes(reach, tools), *_look_alikes(reach, [tool for tool in tools if tool.description])]
    findings += _hints(tools, catalog.hints, reach.config.router_top_k)
    places = {tool.name: place for place, tool in enumerate(tools)}
    return sorted(findings, key=lambda finding: (places.get(finding.tool, len(places)), finding.level))


def lint_older_version(reach: Reach, tool: Tool) -> list[Finding]:
    """The findings for a version that `lint` passes over. It is not compared with other tools, or with the hints."""
    own = [each for rule in (_description, _parameters, _dropped_keywords, _limits, _risk) for each in rule(tool)]
    return [*own, *_needs(tool, NO_HINT, reach.engine.router.index), *_sizes(reach, [tool])]


def _description(tool: Tool) -> Iterator[Finding]:
    advice = "Say what it does and gives back, in the words that a user would ask with."
    if not tool.description:
        yield Finding(tool.name, "no-description", "error", "It has no description.", advice)
    elif not (tool.when_to_use or tool.examples) and set(terms(tool.description)) <= {*terms(tool.name), "todo"}:
        yield Finding(tool.name, "thin-description", "warning", "Its description adds nothing to its name.", advice)
    elif len(tool.description) > MAX_DESCRIPTION:
        problem = f"Its description has {len(tool.description):,} characters. Some providers take {MAX_DESCRIPTION:,}."
        yield Finding(tool.name, "long-description", "warning", problem, "Shorten it, and put its purpose first.")


def _parameters(tool: Tool) -> Iterator[Finding]:
    shapes = {
        name: alternatives(schema, tool.parameters) for name, schema in tool.parameters.get("properties", {}).items()
    }

    def lacking(*keywords: str) -> str:
        return ", ".join(name for name, own in shapes.items() if not any(shape.keys() & keywords for shape in own))

    if names := lacking("description"):
        fix = "Describe each, in the docstring or the schema, with its format or an example."
        yield Finding(tool.name, "undocumented-parameter", "warning", f"No description for {names}.", fix)
    if names := lacking("type", "enum", "const"):
        fix = "Give each a type, so that wrong arguments are caught."
        yield Finding(tool.name, "untyped-parameter", "warning", f"No type for {names}.", fix)


def _dropped_keywords(tool: Tool) -> Iterator[Finding]:
    for repair in tool.repairs:
        if repair.is_loss:
            problem = f"A part of its schema cannot be used, so {repair}."
            fix = f"Correct the {repair.keyword} in the tool's source, or make sure that the tool checks this itself."
            yield Finding(tool.name, "dropped-keyword", "warning", problem, fix)


def _limits(tool: Tool) -> Iterator[Finding]:
    for path, clause, keyword in unenforced_limits(tool):
        problem = f'Its text says "{shorten(clause, 120)}", but the schema does not enforce that for {path}.'
        fix = (
            f'Declare it with Annotated[..., Field({_FIELD_OPTIONS[keyword]}=...)], or with "{keyword}" in the schema. '
            "If it depends on a total or a condition, declare the widest value and check the rest in the tool."
        )
        yield Finding(tool.name, "unenforced-limit", "warning", problem, fix)


def _risk(tool: Tool) -> Iterator[Finding]:
    if not tool.risk_inferred:
        return
    level: Level = "warning"
    fix = f'Declare risk="{tool.risk}" if that is right. Only "high" waits for approval.'
    if _only_the_description_says_it_writes(tool):
        level, problem = "error", "Its risk is not declared. Its description says that it writes, so it is medium."
    elif tool.has_side_effects:
        problem = f"Its risk is not declared, and was read from its name as {tool.risk}."
    elif is_safe_to_retry(tool):
        problem = "Its risk is not declared. It seems only to read, so a failed call is retried."
    else:
        problem = "Its risk is not declared, and nothing says whether it writes. A failed call is not retried."
        fix = 'Declare risk="low" if it only reads, and otherwise "medium" or "high".'
    yield Finding(tool.name, "undeclared-risk", level, problem, fix)


def _suggested_risk(tool: Tool, hint: Hint) -> Iterator[Finding]:
    """Only a higher risk is worth a finding where one is declared: whoever declared it knew the code."""
    if hint.risk is None or hint.risk == tool.risk:
        return
    if tool.risk_inferred or RISKS.index(hint.risk) > RISKS.index(tool.risk):
        problem = f"Its hints suggest the risk {hint.risk}, but it is treated as {tool.risk}."
        fix = f'If they are right, declare risk="{hint.risk}". If not, correct the hints. They never change a risk.'
        level: Level = "error" if _only_the_description_says_it_writes(tool) else "warning"
        yield Finding(tool.name, "suggested-risk", level, problem, fix)


def _only_the_description_says_it_writes(tool: Tool) -> bool:
    """Such a tool may need approval, which a description never brings about."""
    return tool.risk_inferred and tool.has_side_effects and infer_risk(tool.name).risk == "low"


def _needs(tool: Tool, hint: Hint, catalog: CatalogIndex) -> Iterator[Finding]:
    for name in dict.fromkeys([*tool.needs, *hint.needs]):
        if not resolve_need(catalog, tool, name):
            problem = f"It needs {name!r}, but there is no such tool.{did_you_mean(name, catalog.snapshot.families)}"
            fix = f"Correct {'its option needs' if name in tool.needs else 'its needs in the hints'}."
            yield Finding(tool.name, "unknown-prerequisite", "error", problem, fix)


def _hints(tools: list[Tool], hints: Mapping[str, Hint], top_k: int) -> Iterator[Finding]:
    for tool in tools:
        if tool.name in hints and is_stale(hints[tool.name], tool):
            problem = "It has changed since its hints were written."
            yield Finding(tool.name, "stale-hints", "warning", problem, "Run reach enrich again.")
    if unused := sorted(hints.keys() - {tool.name for tool in tools}):
        problem = f"There are hints for tools that do not exist: {shorten(', '.join(unused), 300)}."
        yield Finding("", "unused-hints", "warning", problem, "Rename or remove them in the hints file.")
    terse = [tool for tool in tools if tool.name not in hints and _is_terse(tool)]
    if len(tools) > 2 * top_k and len(terse) > _TERSE_SHARE * len(tools):
        problem = (
            f"{len(terse):,} of {len(tools):,} tools are described in a few words, so everyday requests miss them."
        )
        fix = "Run reach enrich, which has your model write example requests for each."
        yield Finding("", "terse-catalogue", "warning", problem, fix)


def _is_terse(tool: Tool) -> bool:
    words = split_words(f"{tool.description} {tool.when_to_use}")
    return not tool.examples and sum(len(word) / 2 if has_chinese(word) else 1 for word in words) < _FEW_WORDS


def _sizes(reach: Reach, tools: list[Tool]) -> Iterator[Finding]:
    count, budget = reach.config.token_counter or count_tokens, reach.config.context_budget_tokens
    costs = {tool: count(compact_json(full_definition(tool))) for tool in tools}
    for tool, cost in costs.items():
        if cost > _SHARE_OF_BUDGET * budget:
            sizes = {name: len(compact_json(schema)) for name, schema in tool.parameters.get("properties", {}).items()}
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
    passages = reach.engine.router.ranker.read([f"{tool.description} {tool.when_to_use}".strip() for tool in tools])
    vectors = np.array([similarity_vector(passage) for passage in passages])
    fix = "Say in each when to use it and not the other (when_to_use), or remove one."
    for start in range(0, len(tools), _ROWS_AT_ONCE):
        similarity = np.tril(vectors[start : start + _ROWS_AT_ONCE] @ vectors.T, k=start - 1)
        for tool, row in zip(tools[start:], similarity, strict=False):
            if row.max() >= _ALIKE:
                problem = f"Its description is nearly the same as that of {tools[int(row.argmax())].name}."
                yield Finding(tool.name, "near-identical", "warning", problem, fix)
