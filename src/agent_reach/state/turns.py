"""Keeps the recent turns of each conversation. They are short-lived, so they stay in this process's memory."""

from dataclasses import dataclass, field
from typing import NamedTuple

from agent_reach import forks
from agent_reach.catalog.tool import Tool
from agent_reach.lru import LRUCache
from agent_reach.types.context import ConversationKey, KeyMatcher

MAX_CONVERSATIONS = 10_000
EARLIER_TURNS = 3
SECONDS_IN_A_TURN = 300.0  # a program that never starts a new turn must not lose a tool for good


@dataclass(slots=True)
class Streak:
    """Counts how many times in a row one call has ended in the same way.

    `result` is a hash of a successful result's text. `allowed_count` raises the limit on `count` for a failing call,
    after a write that may have fixed the cause.
    """

    kind: str
    result: int
    since: float
    count: int = 1
    allowed_count: int = 0


class Stop(NamedTuple):
    """Why a tool may not be called again, and since which `time.monotonic()`.

    If the cause was a call whose outcome is unknown, `unknown` holds that call's id and its digest.
    """

    text: str
    since: float
    unknown: tuple[str, str] | None = None


@dataclass(slots=True)
class Listing:
    """The first list of tools that the model was shown for a request, against which hits and misses are counted.

    `routed` has the tools that routing chose, and `listed` the wire names of all that the model was shown. `later`
    names the tools that later searches found. `counted` names those already counted, since each counts only once.
    Unless it `is_by_meaning`, the request asked for exact names or a group. `scopes` are those of its caller.
    """

    request: str
    routed: list[Tool]
    listed: set[str]
    since: float
    is_by_meaning: bool = True
    scopes: list[str] = field(default_factory=list)
    later: set[str] = field(default_factory=set)
    counted: set[str] = field(default_factory=set)


@dataclass(slots=True)
class TurnState:
    """One request, and what is known of the calls made to answer it."""

    request: str = ""
    """The user's request."""
    is_standalone: bool = True
    """False for small talk or a follow-up."""
    uses_directory: bool = False
    """Whether a call to a tool that was not shown can be assumed to come from the directory of tools."""
    listing: Listing | None = None
    """The first list of tools that the model was shown."""
    answered: tuple[str, Listing] | None = None
    """With no conversation, the tool that was called after the last listing, and that listing, until it is learned."""
    shown: set[str] = field(default_factory=set)
    """The names of the tools that the route showed."""
    carried: set[str] = field(default_factory=set)
    """The names of the tools that were carried over from earlier turns."""
    found: set[str] = field(default_factory=set)
    """The names of the tools that later searches found."""
    defined: set[str] = field(default_factory=set)
    """The wire names of the tools whose whole definitions the model was given in this turn."""
    still_defined: set[str] = field(default_factory=set)
    """The wire names of the tools whose whole definitions a `chat` conversation still contains."""
    data: set[str] = field(default_factory=set)
    """What is known of the turn's arguments and results."""
    used: dict[str, None] = field(default_factory=dict)
    """The names of the tools that were used, as an ordered set."""
    has_long_result: bool = False
    """Whether a result was split into pages."""
    streaks: dict[str, Streak] = field(default_factory=dict)
    """The streaks by call digest, or by error text for invalid calls."""
    changeable: set[str] = field(default_factory=set)
    """The keys of the streaks that a write may end, or allow to grow longer."""
    stopped: dict[str, Stop] = field(default_factory=dict)
    """The tools that may not be called again in this turn, by tool key."""


class Turns:
    """The last few turns of the conversations that were active most recently."""

    def __init__(self) -> None:
        self._turns = LRUCache[ConversationKey, list[TurnState]](MAX_CONVERSATIONS)
        self._lock = forks.Lock()

    def current(self, key: ConversationKey) -> TurnState:
        """Return the turn that a conversation is in."""
        with self._lock:
            return self._turns_of(key)[-1]

    def begin(self, key: ConversationKey, request: str) -> list[TurnState]:
        """Start a turn, and return the turns before it, oldest first."""
        with self._lock:
            turns = self._turns_of(key)
            earlier = turns[-EARLIER_TURNS:]
            turns[:] = [*earlier, TurnState(request)]
            return earlier

    def forget(self, matches: KeyMatcher) -> None:
        """Forget the turns of the conversations that match."""
        self._turns.remove_if(lambda key, _: matches(key))

    def _turns_of(self, key: ConversationKey) -> list[TurnState]:
        return self._turns.get(key) or self._turns.put(key, [TurnState()])
