"""Lays out figures over time as a chart. Places are in percent, so the drawing fits any width."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from agent_reach.server.console.formats import compact, duration, number, share
from agent_reach.state.events.stats import Figures

Writer = Callable[[float | None], str]


class Subject(NamedTuple):
    """`fields` are those of `Figures`. Counts are drawn as bars, and the rest as lines."""

    name: str
    fields: tuple[str, ...]
    write: Writer

    @property
    def is_counted(self) -> bool:
        return self.write is number


SUBJECTS = (
    Subject("hits", ("hit_rate",), share),
    Subject("traffic", ("routes", "calls"), number),
    Subject("duration", ("mean_ms", "p95_ms"), duration),
    Subject("failures", ("failure_rate", "retry_rate"), share),
    Subject("trimming", ("trim_rate",), share),
    Subject("savings", ("tokens_saved",), number),
)


class Point(NamedTuple):
    x: float
    y: float


class Series(NamedTuple):
    """`values` has a text for each step. A step with no value has no point, and breaks the line."""

    field: str
    overall: str
    values: list[str]
    points: list[Point]
    lines: list[tuple[Point, Point]]


class Chart(NamedTuple):
    """`ticks` go from the top down."""

    subject: Subject
    series: list[Series]
    ticks: list[str]


def chart_of(subject: Subject, overall: Figures, steps: Sequence[Figures]) -> Chart:
    columns = {field: [getattr(step, field) for step in steps] for field in subject.fields}
    top = _top(max(value or 0 for column in columns.values() for value in column), subject)
    series = [_series(field, getattr(overall, field), columns[field], top, subject.write) for field in columns]
    return Chart(subject, series, list(map(compact if subject.is_counted else subject.write, (top, top / 2, 0))))


def _series(field: str, overall: float | None, values: list[float | None], top: float, write: Writer) -> Series:
    places = [
        None if value is None else Point(round((at + 0.5) * 100 / len(values), 2), round(_depth(value, top), 2))
        for at, value in enumerate(values)
    ]
    lines = [(start, end) for start, end in pairwise(places) if start and end]
    return Series(field, write(overall), list(map(write, values)), list(filter(None, places)), lines)


def _depth(value: float, top: float) -> float:
    """Tokens saved can be fewer than none, which is drawn as none."""
    return 100 - 100 * max(value, 0) / top


def _top(highest: float, subject: Subject) -> float:
    """A round number whose half is round too."""
    if highest <= 0:
        return 1 if subject.write is share else 10
    highest = max(highest, 2 if subject.is_counted else 0.01 if subject.write is share else 1)
    unit = 10.0 ** math.floor(math.log10(highest))
    return next(unit * times for times in (1, 2, 4, 6, 8, 10) if unit * times >= highest)
