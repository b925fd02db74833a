"""Measures routing quality through the public API.

python benchmarks/quality.py SETS
"""

import argparse
from pathlib import Path
from statistics import mean

from data import Set, read_sets, recall

from agent_reach import Reach, ReachConfig, Tool

SAMPLE = 15


def names(items) -> list[str]:
    return [item.name for item in items]


def whole_catalogue(data: Set) -> dict[str, float]:
    with Reach(ReachConfig(), [data.folder / "tools.jsonl"]) as reach:
        ranked = [(query, names(reach.search(query.text))) for query in data.queries]
        shown = [(query, names(reach.route(query.text).tools)) for query in data.queries]
    return {
        "Recall@1": mean(recall(query, found[:1]) for query, found in ranked),
        "Recall@5": mean(recall(query, found) for query, found in ranked),
        "Recall of `route`'s list": mean(recall(query, found) for query, found in shown),
        "Length of `route`'s list": mean(len(found) for _, found in shown),
    }


def small_catalogues(data: Set) -> dict[str, float]:
    tools = {tool["name"]: Tool(tool["name"], tool["description"], tool.get("parameters")) for tool in data.tools}
    saved, lost, silent = [], [], []
    for query, with_gold, without in data.samples(SAMPLE):
        with Reach(tools=[tools[name] for name in with_gold]) as reach:
            route = reach.route(query.text)
            saved.append(route.tokens_saved / (route.tokens + route.tokens_saved))
            lost.append(recall(query, names(reach.search(query.text))) - recall(query, names(route.tools)))
        with Reach(tools=[tools[name] for name in without]) as reach:
            silent.append(not reach.route(query.text).tools)
    return {
        f"{SAMPLE} tools: tokens saved": mean(saved),
        f"{SAMPLE} tools: recall lost against the top five": mean(lost),
        f"{SAMPLE} tools, gold removed: nothing shown": mean(silent),
    }


def print_table(columns: dict[str, dict[str, float]]) -> None:
    print("| |", " | ".join(columns), "| mean |\n|" + "---|" * (len(columns) + 2))
    for row in next(iter(columns.values())):
        values = [column[row] for column in columns.values()]
        print(f"| {row} |", " | ".join(f"{value:.3f}" for value in [*values, mean(values)]), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path)
    print_table(
        {data.name: whole_catalogue(data) | small_catalogues(data) for data in read_sets(parser.parse_args().sets)}
    )
