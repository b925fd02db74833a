"""Recovers from the events who made a request and what came before it, so that it can be routed again as it was."""

from collections.abc import Sequence
from dataclasses import dataclass

from agent_reach.engine import Engine
from agent_reach.routing.example_index import ExampleTrial
from agent_reach.routing.route import Route
from agent_reach.state.events.reader import StatsReader
from agent_reach.state.events.writer import Event, key_of
from agent_reach.state.turns import EARLIER_TURNS, TurnState
from agent_reach.types.context import Context, ConversationKey

_EVENTS_READ = 300
_SECONDS_OF_ROUNDING = 0.001


@dataclass(frozen=True)
class RecordedRequest:
    """A route, a search or a miss, with the turns before it as far as they are recorded.

    It `lacks_turns` if routing read more turns than that, as when the application passed its own history.
    """

    event: Event
    scopes: list[str]
    earlier: list[TurnState]
    is_search: bool
    lacks_turns: bool

    @property
    def has_scopes(self) -> bool:
        """Whether the event has the caller's scopes. If not, `scopes` are those that its tools need."""
        return "scopes" in self.event.data

    @property
    def context(self) -> Context:
        """The caller, without the application's `data`, which no event keeps."""
        return Context(self.event.user or None, self.scopes, tenant=self.event.tenant or None)


class Replayer:
    """Reads recorded requests, and routes them again. It stores and reports nothing."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._reader = StatsReader(engine.state)

    def find(self, key: ConversationKey, at: float) -> RecordedRequest | None:
        """Return the request that was recorded in a conversation at that time, or else the last one before it."""
        events = self._reader.trace(key, _EVENTS_READ, at + _SECONDS_OF_ROUNDING)
        requests = [event for event in events if event.kind in ("route", "search", "miss")]
        return self.recall(min(requests, key=lambda event: abs(event.at - at))) if requests else None

    def recall(self, event: Event) -> RecordedRequest:
        """Return the request of a route, a search or a miss."""
        # With no conversation, only a search can lead to a miss.
        is_search = event.kind == "search" or (event.kind == "miss" and not event.conversation)
        is_search |= "is_search" in event.data
        count, earlier = event.data.get("turns"), []
        if event.conversation and not is_search and count != 0:
            route, before = _start_of_turn(event, self._reader.trace(key_of(event), _EVENTS_READ, event.at))
            count, earlier = route.data.get("turns"), _turns_in(before)
        if count is not None:  # a process knows only the turns that it has seen itself
            earlier = earlier[max(len(earlier) - count, 0) :]
        return RecordedRequest(event, self._scopes_of(event), earlier, is_search, len(earlier) < (count or 0))

    def last_turns(self, key: ConversationKey) -> list[TurnState]:
        """Return the turns that a conversation's next request would follow."""
        return _turns_in(self._reader.trace(key, _EVENTS_READ))

    def route(self, request: RecordedRequest, trial: ExampleTrial | None = None) -> Route:
        """Return what the same caller would be shown now, at the same point of the conversation."""
        return self._engine.router.replay(
            request.event.data["query"], request.context, request.earlier, is_search=request.is_search, trial=trial
        )

    def _scopes_of(self, event: Event) -> list[str]:
        if "scopes" in event.data:
            return list(event.data["scopes"])
        tools = filter(None, map(self._engine.catalog.get, [event.tool, *event.data["shown"]]))
        return sorted({scope for tool in tools for scope in tool.scopes})


def _start_of_turn(request: Event, earlier: Sequence[Event]) -> tuple[Event, Sequence[Event]]:
    """Return the route that began a request's turn, and the events before it. A resumed turn is routed again."""
    route, end = request, len(earlier)
    for place, event in reversed(list(enumerate(earlier))):
        if event.kind == "route":
            if event.data.get("query") != request.data.get("query"):
                break
            route, end = event, place
    return route, earlier[:end]


def _turns_in(events: Sequence[Event]) -> list[TurnState]:
    """An agent routes with all the calls and results in its history. Other callers are known by the calls that ran."""
    turns, is_agent = [TurnState()], any(event.kind == "reply" for event in events)
    for event in events:
        if event.kind == "route":
            turns.append(TurnState(event.data.get("query", "")))
        elif event.kind in ("call", "refusal") and (is_agent or event.status == "ok"):
            arguments = event.data.get("arguments", {})
            turns[-1].used[event.tool] = None
            turns[-1].data.update([str(arguments), event.data.get("text", "")] if is_agent else arguments)
    return [turn for turn in turns if turn.request or turn.used][-EARLIER_TURNS:]
