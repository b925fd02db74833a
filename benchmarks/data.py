"""Reads the sets. Each is a folder with a catalogue and queries.jsonl; docs/benchmarks.md says where they are from."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from agent_reach import Reach, ReachConfig


@dataclass(frozen=True)
class Query:
    text: str
    gold: frozenset[str]
    arguments: dict[str, dict] = field(compare=False)
    prerequisites: frozenset[str] = frozenset()
    history: tuple[str, ...] = ()


@dataclass(frozen=True)
class Set:
    """`queries` are those that have gold tools. `catalogue` is a file of definitions, or an OpenAPI document."""

    name: str
    catalogue: Path
    tools: list[dict]
    queries: list[Query]

    @property
    def folder(self) -> Path:
        return self.catalogue.parent

    @property
    def hints(self) -> Path | None:
        return path if (path := self.folder / "hints.jsonl").exists() else None

    def samples(self, size: int, seed: int = 0) -> Iterator[tuple[Query, list[str], list[str]]]:
        """For each query, `size` tools with its gold ones among them, and `size` without."""
        generator = random.Random(seed)
        names = [tool["name"] for tool in self.tools]
        for query in self.queries:
            drawn = generator.sample(names, min(len(names), size + len(query.gold)))
            others = [name for name in drawn if name not in query.gold]
            with_gold = [*sorted(query.gold), *others[: max(0, size - len(query.gold))]]
            generator.shuffle(with_gold)
            yield query, with_gold, others[:size]


def read_sets(folder: Path) -> list[Set]:
    sets = []
    for catalogue in sorted([*folder.glob("*/tools.jsonl"), *folder.glob("*/openapi.json")]):
        with Reach(ReachConfig(), [catalogue]) as reach:
            tools = [
                {key: getattr(tool, key) for key in ("name", "description", "parameters", "output_schema")}
                for tool in reach.tools.values()
            ]
        queries = [_query(row) for row in _rows(catalogue.with_name("queries.jsonl")) if row["tools"]]
        sets.append(Set(catalogue.parent.name, catalogue, tools, queries))
    if not sets:
        raise SystemExit(f"{folder} holds no set: a folder with queries.jsonl, and tools.jsonl or openapi.json.")
    return sets


def _query(row: dict) -> Query:
    prerequisites, history = frozenset(row.get("prerequisites", ())), tuple(row.get("history", ()))
    return Query(row["query"], frozenset(row["tools"]), row.get("arguments") or {}, prerequisites, history)


def recall(query: Query, names: list[str]) -> float:
    return len(query.gold.intersection(names)) / len(query.gold)


def _rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text("utf-8").split("\n") if line.strip()]
