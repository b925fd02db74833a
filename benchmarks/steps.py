"""Measures the step router with a real, weak model, with and without the guard's corrections."""

import random
import sys
from pathlib import Path
from statistics import mean

import jsonschema_rs
from data import Query, Set

from agent_reach import Agent, ReachConfig

sys.path.append(str(Path(__file__).parents[1]))
from tests.llama.small_model import WINDOW, serving

ROWS = 100
MANNERS = {"Without corrections": {"max_corrections": 0, "strict_schema": True}, "With corrections": {}}


def judged(routed: dict, query: Query, schemas: dict[str, dict]) -> dict[str, bool]:
    name, given = routed["tool"], routed["arguments"]
    is_call = name != "none" and "missing" not in routed
    is_valid = is_call and jsonschema_rs.is_valid(schemas[name], given)
    is_right = name in query.gold
    return {
        "A valid call": is_valid,
        "An invalid call": is_call and not is_valid,
        "A tool, with values missing": "missing" in routed,
        "None": name == "none",
        "The right tool": is_right,
        "A correct call": is_valid and is_right and agrees(given, query.arguments[name], schemas[name]),
    }


def agrees(given: dict, gold: dict, schema: dict) -> bool:
    """A value that is left out counts as its default, and letter case does not count."""
    defaults = {name: field["default"] for name, field in schema.get("properties", {}).items() if "default" in field}
    return _folded(defaults | given) == _folded(defaults | gold)


def _folded(value: object) -> object:
    if isinstance(value, dict):
        return {key: _folded(held) for key, held in value.items()}
    if isinstance(value, list):
        return list(map(_folded, value))
    return value.strip().casefold() if isinstance(value, str) else value


def print_all(data: Set) -> None:
    usable = [query for query in data.queries if len(query.gold) == 1 and query.gold <= query.arguments.keys()]
    schemas = {tool["name"]: tool["parameters"] for tool in data.tools}
    verdicts = {manner: [] for manner in MANNERS}
    with serving() as url:
        model = {"model": "llama.cpp:small", "base_url": url, "context_window": WINDOW, "max_answer_tokens": 200}
        agents = {
            manner: Agent(
                ReachConfig(**model, **settings, model_options={"temperature": 0}), [data.folder / "tools.jsonl"]
            )
            for manner, settings in MANNERS.items()
        }
        for number, query in enumerate(random.Random(0).sample(usable, ROWS), 1):
            print(f"step {number} of {ROWS}", file=sys.stderr)
            for manner, agent in agents.items():
                verdicts[manner].append(judged(agent.route_step({"action": query.text}), query, schemas))
        for agent in agents.values():
            agent.close()
    print("\n| |", " | ".join(MANNERS), "|\n|---|---|---|")
    for row in next(iter(verdicts.values()))[0]:
        print(f"| {row} |", " | ".join(f"{mean(v[row] for v in own):.2f}" for own in verdicts.values()), "|")
