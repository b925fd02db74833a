"""Measures routing quality through the public API."""

import random
from itertools import islice, pairwise
from statistics import mean

from data import Query, Set, recall

from agent_reach import Reach, ReachConfig, Tool

SAMPLE = 15
SPLITS = 3


def names(items) -> list[str]:
    return [item.name for item in items]


def whole_catalogue(data: Set) -> dict[str, float]:
    with Reach(ReachConfig(), [data.catalogue]) as reach:
        both = [
            (query, names(reach.search(query.text)), names(reach.route(query.text).tools)) for query in data.queries
        ]
    ranked, shown = [(query, found) for query, found, _ in both], [(query, found) for query, _, found in both]
    return {
        "Recall@1": mean(recall(query, found[:1]) for query, found in ranked),
        "Recall@5": mean(recall(query, found) for query, found in ranked),
        "Recall of `route`'s list": mean(recall(query, found) for query, found in shown),
        "Length of `route`'s list": mean(len(found) for _, found in shown),
    }


def small_catalogues(data: Set) -> dict[str, float]:
    tools = tools_of(data)
    saved, lost = [], []
    for query, with_gold, _ in data.samples(SAMPLE):
        with Reach(tools=[tools[name] for name in with_gold]) as reach:
            route = reach.route(query.text)
            saved.append(route.tokens_saved / (route.tokens + route.tokens_saved))
            lost.append(recall(query, names(reach.search(query.text))) - recall(query, names(route.tools)))
    return {
        f"{SAMPLE} tools: tokens saved": mean(saved),
        f"{SAMPLE} tools: recall lost against the top five": mean(lost),
    }


def learning(data: Set) -> dict[str, float]:
    """Learn 70% of the requests and try the rest. Then again, with no history for 30% of the tools, and try theirs."""
    gains, cold_changes = [], []
    for seed in range(SPLITS):
        generator = random.Random(seed)
        queries = generator.sample(data.queries, len(data.queries))
        split = len(queries) * 7 // 10
        cold = {tool["name"] for tool in data.tools if generator.random() < 0.3}
        gains.append(change(data, queries[:split], queries[split:]))
        warm = [query for query in queries if not query.gold & cold][:split]
        cold_changes.append(change(data, warm, [query for query in queries if query.gold <= cold]))
    return {
        "Learning: change in Recall@5": mean(gains),
        "Learning: change for tools with no history": mean(cold_changes),
    }


def change(data: Set, learned: list[Query], tried: list[Query]) -> float:
    with Reach(tools=[data.catalogue]) as reach:
        before = mean(recall(query, names(reach.search(query.text))) for query in tried)
        for query in learned:
            for tool in query.gold:
                reach.learn(query.text, tool)
        return mean(recall(query, names(reach.search(query.text))) for query in tried) - before


def print_table(columns: dict[str, dict[str, float]]) -> None:
    print("\n| |", " | ".join(columns), "| mean |\n|" + "---|" * (len(columns) + 2))
    for row in next(iter(columns.values())):
        values = [column[row] for column in columns.values()]
        print(f"| {row} |", " | ".join(f"{value:.3f}" for value in [*values, mean(values)]), "|")


def print_all(sets: list[Set]) -> None:
    print_table({data.name: whole_catalogue(data) | small_catalogues(data) for data in sets})
    # Learning can show only where tools are asked for more than once.
    recurring = [data for data in sets if len(data.queries) >= 2 * len({tool for q in data.queries for tool in q.gold})]
    print_table({data.name: learning(data) for data in recurring})
    print_calibration(sets)


def print_calibration(sets: list[Set]) -> None:
    """How often a candidate is a gold tool, by its confidence: on samples, half of them with the gold tools removed."""
    seen = []
    for data in sets:
        tools = tools_of(data)
        for query, *catalogues in islice(data.samples(SAMPLE, seed=99), 0, None, max(1, len(data.queries) // 150)):
            for catalogue in catalogues:
                with Reach(tools=[tools[name] for name in catalogue]) as reach:
                    seen += [(match.confidence, match.name in query.gold) for match in reach.search(query.text)]
    print("\n| Confidence | Candidates | Needed |\n|---|---|---|")
    for low, high in pairwise([0, 0.05, 0.2, 0.4, 0.6, 0.8, 1]):
        needed = [is_gold for confidence, is_gold in seen if low <= confidence < high]
        print(f"| {low} to {high} | {len(needed):,} | {mean(needed):.2f} |")


def tools_of(data: Set) -> dict[str, Tool]:
    return {tool["name"]: Tool(tool["name"], tool["description"], tool.get("parameters")) for tool in data.tools}
