"""Chooses the events on one page of a conversation's timeline, and groups a program's calls under its code."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agent_reach.routing.route import Reason
from agent_reach.state.events.reader import StatsReader
from agent_reach.state.events.writer import Event
from agent_reach.types.context import ConversationKey

_EVENTS_READ = 1500  # in each direction, which bounds a page even if a program made thousands of calls


@dataclass
class Entry:
    """One item of a timeline: an event, or a program's run up to its pause or its end.

    A run's `event` is None if it has not ended, or ends on a later page. `repeats_code` is set if an earlier entry
    shows the same program. `asked` has the arguments that an approver then changed.
    """

    event: Event | None
    program: str = ""
    calls: list[Event] = field(default_factory=list)
    repeats_code: bool = False
    asked: Any = None

    @property
    def at(self) -> float:
        """When the entry's first event happened."""
        first = self.calls[0] if self.calls else self.event
        return first.at if first else 0

    @property
    def tally(self) -> Counter[tuple[str, str]]:
        """How many of a run's calls ended in each way, by tool and status."""
        return Counter((call.tool, call.status) for call in self.calls if call.kind != "retry")


class Timeline(NamedTuple):
    """One page of a timeline. `earlier` and `later` are the times at which other pages end and begin, if any do."""

    entries: list[Entry]
    marked: Event | None
    earlier: float | None
    later: float | None


def read_timeline(
    reader: StatsReader, key: ConversationKey, size: int, *, before: float | None, since: float | None, at: float | None
) -> Timeline:
    """Return about `size` entries: the newest, those `before` or `since` a time, or those around `at`."""
    if before is not None:
        pivot, size_after, at = before, 0, None
    elif since is not None:
        pivot, size_after, at = since, size, None
    else:
        pivot, size_after = (math.inf, 0) if at is None else (at, size // 2)
    older = reader.trace(key, _EVENTS_READ + 1, pivot)[::-1]
    newer = reader.trace_since(key, _EVENTS_READ + 1, pivot)
    shown_older, shown_newer = _first(older, size - size_after), _first(newer, size_after)
    events = [*reversed(shown_older), *shown_newer]
    neighbours = [] if at is None else [*shown_newer[:1], *shown_older[:1]]
    marked = min(neighbours, key=lambda event: abs(event.at - pivot), default=None)
    earlier = (events[0].at if events else pivot) if len(older) > len(shown_older) else None
    later = newer[len(shown_newer)].at if len(newer) > len(shown_newer) else None
    return Timeline(_entries(events), marked, earlier, later)


def by_reason(shown: list[str], reasons: dict[str, list[Any]]) -> dict[Reason, list[str]]:
    """Group a recorded route's tools by why they were shown. Its event has no reason for a tool that matched."""
    groups: dict[Reason, list[str]] = {}
    for name in shown:
        groups.setdefault(Reason(*reasons.get(name, ["matched"])), []).append(name)
    return groups


def _first(events: list[Event], size: int) -> list[Event]:
    """Return the events of the first `size` entries. Pages part by time, so events of one instant stay together."""
    entries: set[str | int] = set()
    for place, event in enumerate(events):
        entries.add(_program_of(event) or place)
        if (len(entries) > size or place == _EVENTS_READ) and not (place and event.at == events[place - 1].at):
            return events[:place]
    return events


def _entries(events: list[Event]) -> list[Entry]:
    entries: list[Entry] = []
    running: dict[str, Entry] = {}
    shown_programs: set[str] = set()
    asked: dict[str | None, Any] = {}
    for event in events:
        if program := _program_of(event):
            if program not in running:
                running[program] = Entry(None, program, repeats_code=program in shown_programs)
                entries.append(running[program])
                shown_programs.add(program)
            if event.data.get("id") == program:
                running.pop(program).event = event
            else:
                running[program].calls.append(event)
        elif event.status == "approved" and "arguments" in event.data:
            entries.append(Entry(event, asked=asked.get(event.data.get("id"))))
        else:
            entries.append(Entry(event))
            if event.status == "waiting":
                asked[event.data.get("id")] = event.data.get("arguments")
    return entries


def _program_of(event: Event) -> str:
    """A decision on a program's calls is an entry of its own, between two of its runs."""
    return "" if event.kind == "approval" else str(event.data.get("program", ""))
