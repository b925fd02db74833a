"""Gathers the requests that routing missed, and the words that might have found their tools."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from agent_reach.state.events.event import Event
from agent_reach.state.events.stats import Miss
from agent_reach.state.events.window import as_datetime

WORDS_SUGGESTED = 8


def gathered(newest_first: Sequence[Event]) -> list[Miss]:
    """The most frequent first. A miss that was kept without its text cannot be listed."""
    alike = defaultdict(list)
    for event in newest_first:
        if "query" in event.data:
            alike[" ".join(event.data["query"].split()), event.tool].append(event)
    misses = [
        Miss(query, tool, 1 + len(more), last.data["shown"], as_datetime(last.at), last.user, last.conversation)
        for (query, tool), (last, *more) in alike.items()
    ]
    return sorted(misses, key=lambda miss: -miss.count)


def suggested(events: Sequence[Event]) -> dict[str, list[str]]:
    """A word counts once for each different request, and for less the more tools it was missed with."""
    requests = {(event.tool, event.data["query"]): event.data["words"] for event in events if "words" in event.data}
    by_tool = defaultdict[str, Counter[str]](Counter)
    for (tool, _), words in requests.items():
        by_tool[tool].update(words)
    tools_with = Counter(word for words in by_tool.values() for word in words)
    best = {tool: sorted(words, key=lambda word: -words[word] / tools_with[word]) for tool, words in by_tool.items()}
    return {tool: words[:WORDS_SUGGESTED] for tool, words in best.items() if words}
