"""Reads stored events, and computes figures, misses and keyword suggestions from them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from agent_reach.state.events.samples import SAMPLE_DTYPE, Block, Measure, block_of
from agent_reach.state.events.stats import Figures, Miss, Stats, Window, as_datetime
from agent_reach.state.events.writer import Event, key_of
from agent_reach.state.state import State
from agent_reach.types.context import ConversationKey

if TYPE_CHECKING:
    from agent_reach.state.events.search import Found
    from agent_reach.state.events.search_terms import SearchQuery
    from agent_reach.state.events.store import Conversation, ConversationOrder, EventStore


MISSES_READ = 5000
WORDS_SUGGESTED = 8


class Aggregates:
    """Computes figures from the samples between `since` and `until`, of one tenant or else of all."""

    def __init__(self, blocks: Sequence[Block], since: float, until: float, tenant: str | None = None) -> None:
        tool_indexes: dict[str, int] = {}
        parts = []
        tools = []
        for block in blocks:
            samples = np.frombuffer(block.samples, SAMPLE_DTYPE)
            is_within = (samples["at"] >= since) & (samples["at"] <= until)
            labels = block.tools_and_tenants
            if tenant is not None:
                is_within &= np.array([owner == tenant for _, owner in labels], bool)[samples["tool"]]
            parts.append(samples if is_within.all() else samples[is_within])
            numbers = np.array([tool_indexes.setdefault(tool, len(tool_indexes)) for tool, _ in labels], np.intp)
            tools.append(numbers[parts[-1]["tool"]])
        self._names = list(tool_indexes)
        self._tool = np.concatenate(tools)
        self._at, self._value, self._measure = (
            np.concatenate([part[field] for part in parts]) for field in ("at", "value", "measure")
        )
        ran = np.flatnonzero(self._measure == Measure.RAN)
        self._fastest_first = ran[np.argsort(self._value[ran])]

    def overall(self) -> Figures:
        """Return the figures for all tools together."""
        return self._grouped(np.zeros_like(self._tool), 1)[0]

    def by_tool(self) -> dict[str, Figures]:
        """Return the figures for each tool that has any, with the most called first."""
        figures = zip(self._names, self._grouped(self._tool, len(self._names), by_tool=True), strict=True)
        found = [(name, each) for name, each in figures if name and each != Figures()]
        return dict(sorted(found, key=lambda item: (-item[1].calls, -item[1].routes, item[0])))

    def over_time(self, start: float, step: float, count: int) -> list[Figures]:
        """Return the figures for `count` intervals of `step` seconds each, beginning at `start`."""
        return self._grouped(((self._at - start) / step).astype(np.intp).clip(0, count - 1), count)

    def _grouped(self, group: NDArray[np.intp], count: int, *, by_tool: bool = False) -> list[Figures]:
        cells = group * len(Measure) + self._measure
        shape = (count, len(Measure))
        counts = np.bincount(cells, minlength=count * len(Measure)).reshape(shape)
        sums = np.bincount(cells, self._value, count * len(Measure)).reshape(shape)
        p95 = self._p95(group, counts[:, Measure.RAN])
        return [_figures(*row, by_tool=by_tool) for row in zip(counts.tolist(), sums.tolist(), p95, strict=True)]

    def _p95(self, group: NDArray[np.intp], sizes: NDArray[np.intp]) -> list[float | None]:
        """Use the nearest-rank method, so that each result is a duration that some call really had."""
        groups = group[self._fastest_first].astype(np.min_scalar_type(len(sizes)))  # small numbers sort faster
        durations = self._value[self._fastest_first][np.argsort(groups, kind="stable")]
        ranks = np.cumsum(sizes) - sizes + (95 * sizes + 99) // 100 - 1
        return [round(float(durations[rank]), 3) if size else None for rank, size in zip(ranks, sizes, strict=True)]


class StatsReader:
    """Queries the stored events. Creating a reader first writes the events that this process has emitted.

    With a `tenant`, the figures and the misses are only that tenant's.
    """

    def __init__(self, state: State, tenant: str | None = None) -> None:
        self._state = state
        self._tenant = tenant
        state.events.flush()
        self._events: EventStore | None = state.stores.events if state.exists else None

    def stats(self, window: Window, aggregates: Aggregates | None = None) -> Stats:
        """Return the statistics of a period. Pass its `aggregates` if they have been read already."""
        aggregates = aggregates or self.aggregates(window)
        missed = self.missed(window)
        since, until = map(as_datetime, window)
        return Stats(
            since, until, aggregates.overall(), aggregates.by_tool(), group_misses(missed), suggest_keywords(missed)
        )

    def aggregates(self, window: Window) -> Aggregates:
        """Read the samples of a period, and return their aggregates."""
        if self._events is None:
            return Aggregates([block_of(())], *window)
        since = max(window.since, self._events.oldest_readable)
        return Aggregates(self._events.blocks(since, window.until), since, window.until, self._tenant)

    def missed(self, window: Window) -> Sequence[Event]:
        """Return the last `MISSES_READ` miss events of a period, newest first."""
        return self._events.of_kind("miss", *window, MISSES_READ, self._tenant) if self._events else []

    def conversations(
        self, order: "ConversationOrder", *, reverse: bool, skip: int, count: int
    ) -> tuple[list["Conversation"], int]:
        """Return `count` conversations after the first `skip`, and how many there are, or 0 if none is returned."""
        return self._events.conversations(order, reverse=reverse, skip=skip, count=count) if self._events else ([], 0)

    def search(self, query: "SearchQuery", *, before: int | None, events: int, conversations: int) -> "Found":
        """Find the newest events with a query's words, until there are as many `events` or `conversations`."""
        from agent_reach.state.events.search import Found

        if self._events is None:
            return Found([], None, 0)
        found = self._state.stores.event_search.find(query, before=before, events=events, conversations=conversations)
        if found.unindexed:
            self._state.events.start_indexing()
        return found

    def trace_since(self, conversation_key: ConversationKey, count: int, since: float) -> list[Event]:
        """Return a conversation's first `count` events from a time on, oldest first."""
        return self._events.of_conversation_since(conversation_key, count, since) if self._events else []

    def trace(self, conversation_key: ConversationKey, count: int, before: float | None = None) -> list[Event]:
        """Return a conversation's last `count` events, oldest first. With `before`, only those before that time."""
        return self._events.of_conversation(conversation_key, count, before) if self._events else []


def group_misses(newest_first: Sequence[Event]) -> list[Miss]:
    """Group miss events by query and tool, most frequent first. Those stored without their text are left out."""
    groups = defaultdict(list)
    for event in newest_first:
        if "query" in event.data:
            groups[" ".join(event.data["query"].split()), event.tool].append(event)
    misses = [
        Miss(query, tool, 1 + len(more), last.data["shown"], as_datetime(last.at), *key_of(last))
        for (query, tool), (last, *more) in groups.items()
    ]
    return sorted(misses, key=lambda miss: -miss.count)


def suggest_keywords(events: Sequence[Event]) -> dict[str, list[str]]:
    """Return the words to add to each tool's description, best first.

    A word scores one point for each distinct missed request, divided by the number of tools that it was missed with.
    """
    requests = {(event.tool, event.data["query"]): event.data["words"] for event in events if "words" in event.data}
    by_tool = defaultdict[str, Counter[str]](Counter)
    for (tool, _), words in requests.items():
        by_tool[tool].update(words)
    tools_with = Counter(word for words in by_tool.values() for word in words)
    best = {tool: sorted(words, key=lambda word: -words[word] / tools_with[word]) for tool, words in by_tool.items()}
    return {tool: words[:WORDS_SUGGESTED] for tool, words in best.items() if words}


def _figures(counts: list[int], sums: Sequence[float], p95: float | None, *, by_tool: bool) -> Figures:
    calls = counts[Measure.RAN]
    uses = counts[Measure.HIT] + counts[Measure.MISSED]
    routes, trimmed = (Measure.CHOSEN, Measure.TRIMMED) if by_tool else (Measure.ROUTED, Measure.ROUTE_TRIMMED)
    return Figures(
        calls=calls,
        mean_ms=round(sums[Measure.RAN] / calls, 3) if calls else None,
        p95_ms=p95,
        failure_rate=_rate(counts[Measure.FAILED], calls),
        retry_rate=_rate(counts[Measure.RETRIED], calls),
        refusals=counts[Measure.REFUSED],
        routes=counts[routes],
        trim_rate=_rate(counts[trimmed], counts[routes]),
        uses=uses,
        hit_rate=_rate(counts[Measure.HIT], uses),
        tokens_saved=round(sums[Measure.ROUTED]),
    )


def _rate(part: int, whole: int) -> float | None:
    return part / whole if whole else None
