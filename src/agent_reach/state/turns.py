"""What has happened lately in each conversation. It is short-lived, so it stays in this process."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field

from agent_reach.catalog.context import Owner
from agent_reach.catalog.tool import Tool

MAX_OWNERS = 10_000
EARLIER_TURNS = 3


@dataclass(slots=True)
class Streak:
    """How many times in a row one call has ended in one way, since when, and how many `tries` it has earned."""

    kind: str
    result: int
    since: float
    count: int = 1
    tries: int = 0


@dataclass(slots=True)
class Listing:
    """The first list of tools for a request: those `routed`, and the wire names of all that the model was shown.

    Searches gave others `later`. A tool is `judged` a hit or a miss once.
    """

    request: str
    routed: list[Tool]
    listed: set[str]
    since: float
    later: set[str] = field(default_factory=set)
    judged: set[str] = field(default_factory=set)


@dataclass(slots=True)
class Turn:
    """One request, and the calls made to answer it.

    A request `stands_alone` unless it is small talk or a follow-up.
    Tools were `shown` at first, `carried` over from earlier turns, or `found` later. The model was given the whole
    definitions of `defined` in this turn, and a `chat` conversation still has those of `held`; both are wire names.
    `data` is what is known of the turn's arguments and results. `stopped` holds when each tool's retries were spent.
    `changeable` names the streaks that a write may end or lengthen.
    """

    request: str = ""
    stands_alone: bool = True
    uses_directory: bool = False
    listing: Listing | None = None
    shown: set[str] = field(default_factory=set)
    carried: set[str] = field(default_factory=set)
    found: set[str] = field(default_factory=set)
    defined: set[str] = field(default_factory=set)
    held: set[str] = field(default_factory=set)
    data: set[str] = field(default_factory=set)
    used: dict[str, None] = field(default_factory=dict)
    has_long_result: bool = False
    streaks: dict[str, Streak] = field(default_factory=dict)
    changeable: set[str] = field(default_factory=set)
    writing: set[str] = field(default_factory=set)
    stopped: dict[str, float] = field(default_factory=dict)


class Turns:
    """The last few turns of the owners that were active most recently."""

    def __init__(self) -> None:
        self._by_owner: OrderedDict[Owner, list[Turn]] = OrderedDict()
        self._lock = threading.Lock()

    def current(self, owner: Owner) -> Turn:
        with self._lock:
            return self._of(owner)[-1]

    def begin(self, owner: Owner, request: str) -> list[Turn]:
        """Start a turn, and return those before it, oldest first."""
        with self._lock:
            turns = self._of(owner)
            earlier = turns[-EARLIER_TURNS:]
            turns[:] = [*earlier, Turn(request)]
            return earlier

    def _of(self, owner: Owner) -> list[Turn]:
        if owner in self._by_owner:
            self._by_owner.move_to_end(owner)
        else:
            self._by_owner[owner] = [Turn()]
            if len(self._by_owner) > MAX_OWNERS:
                self._by_owner.popitem(last=False)
        return self._by_owner[owner]
