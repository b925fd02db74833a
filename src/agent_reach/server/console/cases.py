"""Missed requests as cases to mend: which tools each should get, and whether it gets them now."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from agent_reach.catalog.context import Caller, Context, Owner
from agent_reach.reach import Reach
from agent_reach.state.events.health import Health
from agent_reach.state.events.stats import Miss

# Routing learns from each user's own misses at once. Only one without a past shows that a miss is mended for all.
_NEWCOMER = "(new user)"
_EVENTS_LOOKED_BACK = 100


class Case(NamedTuple):
    """`used` are the tools that the model went on to call. `wanted` are those taught, or else those, if they exist."""

    last: Miss
    times: int
    used: list[str]
    taught: list[str]
    wanted: list[str]

    @property
    def query(self) -> str:
        return self.last.query


class Trial(NamedTuple):
    """What `user`, with `scopes`, would be `shown` now."""

    case: Case
    user: str
    scopes: list[str]
    shown: list[str]

    @property
    def is_right(self) -> bool:
        return bool(self.case.wanted) and set(self.case.wanted) <= set(self.shown)


def cases_of(reach: Reach, misses: Sequence[Miss]) -> list[Case]:
    """One for each request, the most frequent first."""
    alike, taught = defaultdict(list), defaultdict(list)
    for miss in misses:
        alike[miss.query].append(miss)
    for example in reach.learned(user=""):
        if example.is_from_owner:
            taught[example.query].append(example.tool)
    cases = [_case(reach, own, taught[query]) for query, own in alike.items() if query]
    return sorted(cases, key=lambda case: -case.times)


def tried(reach: Reach, case: Case) -> Trial:
    """With only the scopes that the miss shows, since further tools would change the ranking."""
    tools = list(filter(None, map(reach.tools.get, [*case.wanted, *case.used, *case.last.shown])))
    scopes = sorted({scope for tool in tools for scope in tool.scopes})
    user = case.last.user if any(tool.available_when for tool in tools) else _NEWCOMER  # a rule may shut one out
    route = reach._router.preview(
        case.query, Caller.of(Context(user or None, scopes), None), _asked_before(reach, case.last)
    )
    return Trial(case, user, scopes, [tool.name for tool in route.tools])


def _asked_before(reach: Reach, miss: Miss) -> list[str]:
    """Some requests are missed only after others, which routing takes them to follow up."""
    if not miss.conversation:
        return []
    events = Health(reach._state).trace(Owner(miss.user, miss.conversation), _EVENTS_LOOKED_BACK, miss.at.timestamp())
    asked = [event.data.get("query", "") for event in events if event.kind == "route"]
    return [request for request in asked if " ".join(request.split()) != miss.query]


def _case(reach: Reach, misses: list[Miss], taught: list[str]) -> Case:
    used, last = [miss.tool for miss in misses], max(misses, key=lambda miss: miss.at)
    wanted = [name for name in taught or used if name in reach.tools]
    return Case(last, sum(miss.count for miss in misses), used, taught, wanted)
