"""Works out which recent requests would gain or lose tools if a lesson were taught. It teaches nothing."""

import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from agent_reach.engine import Engine
from agent_reach.routing.example_index import ExampleTrial
from agent_reach.routing.keywords import terms
from agent_reach.routing.learning import normalise
from agent_reach.server.console.replays import Replayer
from agent_reach.state.events.writer import Event
from agent_reach.state.records import Example
from agent_reach.types.context import Context

ROUTES_READ = 2000
SECONDS_TO_CHECK = 2.5


class ChangedRequest(NamedTuple):
    """A request that would be shown other tools. `last` is the latest of the `times` that it was routed."""

    last: Event
    times: int
    gained: tuple[str, ...]
    lost: tuple[str, ...]


class LessonEffects(NamedTuple):
    """The changes among the recent requests that were `checked`, out of a `total`. Losses come first."""

    changes: list[ChangedRequest]
    checked: int
    total: int


def effects_of(engine: Engine, lesson: Example) -> LessonEffects:
    """Route other recent requests with and without a lesson, each as the caller who made it.

    Requests are encoded one at a time, so that live routing does not queue behind them, and only for so long.
    """
    replayer, trial = Replayer(engine), ExampleTrial(lesson)
    recent = _recent_routes(engine, lesson)
    groups = _likeliest_first(_routed_alike(engine, recent), lesson, _tools_near(engine, lesson))
    changed = defaultdict[tuple[str, str, tuple[str, ...], tuple[str, ...]], list[Event]](list)
    checked = 0
    deadline = time.monotonic() + SECONDS_TO_CHECK
    for group in groups:
        request = replayer.recall(group[0])
        before, after = ([tool.name for tool in replayer.route(request, each).tools] for each in (None, trial))
        if set(before) != set(after):
            gained, lost = tuple(n for n in after if n not in before), tuple(n for n in before if n not in after)
            changed[group[0].data["query"], group[0].tenant, gained, lost] += group
        checked += len(group)
        if time.monotonic() > deadline:
            break
    changes = [
        ChangedRequest(max(events, key=lambda event: event.at), len(events), gained, lost)
        for (_, _, gained, lost), events in changed.items()
    ]
    return LessonEffects(sorted(changes, key=lambda change: (not change.lost, -change.times)), checked, len(recent))


def _recent_routes(engine: Engine, lesson: Example) -> list[Event]:
    """Return the latest routes that the lesson could change, newest first, without those of its own request."""
    if not engine.state.exists:
        return []
    routes = engine.state.stores.events.of_kind("route", 0, time.time(), ROUTES_READ, lesson.tenant)
    return [route for route in routes if normalise(route.data.get("query", "")) not in ("", lesson.query)]


def _routed_alike(engine: Engine, routes: Sequence[Event]) -> list[list[Event]]:
    """Group the routes that need checking only once. Who asks matters only with examples or rules of their own."""
    has_rules = any(tool.available_when for tool in engine.router.index.tools)
    with_examples = {example.user or "" for example in engine.learner.learned(None, None, None, None)}
    groups = defaultdict[Hashable, list[Event]](list)
    for route in routes:
        data = route.data
        user = route.user if has_rules or route.user in with_examples else None
        point = route.at if route.conversation and data.get("turns") != 0 else None
        scopes = tuple(data["scopes"]) if "scopes" in data else (None, *data["shown"])
        groups[data["query"], route.tenant, scopes, user, point, "is_search" in data].append(route)
    return list(groups.values())


def _tools_near(engine: Engine, lesson: Example) -> set[str]:
    """Requests that mean the same, in any language, tend to have these among their candidates."""
    scopes = {scope for tool in engine.router.index.tools for scope in tool.scopes}
    matches = engine.router.search(lesson.query, 10, Context(scopes=scopes, tenant=lesson.tenant))
    return {lesson.tool, *(match.name for match in matches)}


def _likeliest_first(groups: list[list[Event]], lesson: Example, near: set[str]) -> list[list[Event]]:
    """Order by likeness to the lesson, but check every text once before any is checked for a second caller."""
    words, seen = set(terms(lesson.query)), Counter[str]()

    def place(group: list[Event]) -> tuple[int, float]:
        data = group[0].data
        seen[data["query"]] += 1
        likeness = _overlap(words, set(terms(data["query"]))) + _overlap(near, set(data["candidates"])) / 2
        return seen[data["query"]], -likeness

    return sorted(groups, key=place)


def _overlap(one: set[str], other: set[str]) -> float:
    return len(one & other) / max(len(one | other), 1)
