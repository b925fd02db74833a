"""Counts the facts of a time window: overall, by tool and over time."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from agent_reach.state.events.facts import FIELDS, Block, Measure
from agent_reach.state.events.stats import Figures


class Facts:
    def __init__(self, blocks: Sequence[Block], since: float, until: float) -> None:
        places: dict[str, int] = {}
        parts, tools = [], []
        for block in blocks:
            facts = np.frombuffer(block.facts, FIELDS)
            is_within = (facts["at"] >= since) & (facts["at"] <= until)
            parts.append(facts if is_within.all() else facts[is_within])
            numbers = np.array([places.setdefault(tool, len(places)) for tool in block.tools], np.intp)
            tools.append(numbers[parts[-1]["tool"]])
        self._names, self._tool = list(places), np.concatenate(tools)
        self._at, self._value, self._measure = (
            np.concatenate([part[field] for part in parts]) for field in ("at", "value", "measure")
        )
        ran = np.flatnonzero(self._measure == Measure.RAN)
        self._quickest_first = ran[np.argsort(self._value[ran])]

    def overall(self) -> Figures:
        return self._grouped(np.zeros_like(self._tool), 1)[0]

    def by_tool(self) -> dict[str, Figures]:
        """The most called first."""
        figures = zip(self._names, self._grouped(self._tool, len(self._names), by_tool=True), strict=True)
        found = [(name, each) for name, each in figures if name and each != Figures()]
        return dict(sorted(found, key=lambda item: (-item[1].calls, -item[1].routes, item[0])))

    def over_time(self, start: float, step: float, count: int) -> list[Figures]:
        return self._grouped(((self._at - start) / step).astype(np.intp).clip(0, count - 1), count)

    def _grouped(self, group: NDArray[np.intp], count: int, *, by_tool: bool = False) -> list[Figures]:
        cells, shape = group * len(Measure) + self._measure, (count, len(Measure))
        counts = np.bincount(cells, minlength=count * len(Measure)).reshape(shape)
        sums = np.bincount(cells, self._value, count * len(Measure)).reshape(shape)
        p95 = self._p95(group, counts[:, Measure.RAN])
        return [_figures(*row, by_tool=by_tool) for row in zip(counts.tolist(), sums.tolist(), p95, strict=True)]

    def _p95(self, group: NDArray[np.intp], sizes: NDArray[np.intp]) -> list[float | None]:
        """By nearest rank, so it is always a duration that some call had."""
        groups = group[self._quickest_first].astype(np.min_scalar_type(len(sizes)))  # small numbers sort faster
        durations = self._value[self._quickest_first][np.argsort(groups, kind="stable")]
        ranks = np.cumsum(sizes) - sizes + (95 * sizes + 99) // 100 - 1
        return [round(float(durations[rank]), 3) if size else None for rank, size in zip(ranks, sizes, strict=True)]


def _figures(counts: list[int], sums: Sequence[float], p95: float | None, *, by_tool: bool) -> Figures:
    calls, uses = counts[Measure.RAN], counts[Measure.HIT] + counts[Measure.MISSED]
    routes, trimmed = (Measure.CHOSEN, Measure.TRIMMED) if by_tool else (Measure.ROUTED, Measure.ROUTE_TRIMMED)
    return Figures(
        calls=calls,
        mean_ms=round(sums[Measure.RAN] / calls, 3) if calls else None,
        p95_ms=p95,
        failure_rate=_share(counts[Measure.FAILED], calls),
        retry_rate=_share(counts[Measure.RETRIED], calls),
        refusals=counts[Measure.REFUSED],
        routes=counts[routes],
        trim_rate=_share(counts[trimmed], counts[routes]),
        uses=uses,
        hit_rate=_share(counts[Measure.HIT], uses),
        tokens_saved=round(sums[Measure.ROUTED]),
    )


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
