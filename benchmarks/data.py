"""Reads the sets. Each is a folder with tools.jsonl and queries.jsonl; docs/benchmarks.md says where they are from."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Query:
    text: str
    gold: frozenset[str]
    arguments: dict[str, dict] = field(compare=False)


@dataclass(frozen=True)
class Set:
    """`queries` are those that have gold tools."""

    name: str
    folder: Path
    tools: list[dict]
    queries: list[Query]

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
    for tools in sorted(folder.glob("*/tools.jsonl")):
        rows = _rows(tools.with_name("queries.jsonl"))
        queries = [
            Query(row["query"], frozenset(row["tools"]), row.get("arguments") or {}) for row in rows if row["tools"]
        ]
        sets.append(Set(tools.parent.name, tools.parent, _rows(tools), queries))
    if not sets:
        raise SystemExit(f"{folder} holds no set: a folder with tools.jsonl and queries.jsonl.")
    return sets


def recall(query: Query, names: list[str]) -> float:
    return len(query.gold.intersection(names)) / len(query.gold)


def _rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text("utf-8").split("\n") if line.strip()]
