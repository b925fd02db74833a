"""What `Reach.stats` gives. docs/stats.md defines each figure."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True)
class Figures:
    """A mean or a rate is None where there was nothing to take it over."""

    calls: int = 0
    mean_ms: float | None = None
    p95_ms: float | None = None
    failure_rate: float | None = None
    retry_rate: float | None = None
    refusals: int = 0
    routes: int = 0
    trim_rate: float | None = None
    uses: int = 0
    hit_rate: float | None = None
    tokens_saved: int = 0


@dataclass(frozen=True)
class Miss:
    """A request that needed `tool`, and was `shown` others. The rest is of the last time that it happened."""

    query: str
    tool: str
    count: int
    shown: list[str]
    at: datetime
    user: str
    conversation: str


@dataclass(frozen=True)
class Stats:
    """`suggestions` holds, by tool, words of its missed requests that its description lacks."""

    since: datetime
    until: datetime
    overall: Figures
    tools: dict[str, Figures]
    misses: list[Miss]
    suggestions: dict[str, list[str]]
