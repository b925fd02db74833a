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

    It `lacks_turns` if routing may have read more turns than that, as when the application passed its own history.
    `tokens_used` are those that the request and its history took of the context window.
    """

    event: Event
    scopes: list[str]
    earlier: list[TurnState]
    tokens_used: int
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
        route, earlier = event, []
        if event.conversation and not is_search and event.data.get("turns") != 0:
            route, before = _start_of_turn([*self._reader.trace(key_of(event), _EVENTS_READ, event.at), event])
            earlier = _turns_in(before)
        count = route.data.get("turns", len(earlier))  # a process knows only the turns that it has seen itself
        return RecordedRequest(
            event,
            self._scopes_of(event),
            earlier[max(len(earlier) - count, 0) :],
            route.data.get("tokens_used", 0),
            is_search,
            lacks_turns=len(earlier) < count or not (is_search or route.kind == "route"),
        )

    def last_turns(self, key: ConversationKey) -> list[TurnState]:
        """Return the turns that a conversation's next request would follow."""
        return _turns_in(self._reader.trace(key, _EVENTS_READ))

    def route(self, request: RecordedRequest, trial: ExampleTrial | None = None) -> Route:
        """Return what the same caller would be shown now, at the same point of the conversation."""
        return self._engine.router.replay(
            request.event.data["query"],
            request.context,
            request.earlier,
            is_search=request.is_search,
            tokens_used=request.tokens_used,
            trial=trial,
        )

    def _scopes_of(self, event: Event) -> list[str]:
        if "scopes" in event.data:
            return list(event.data["scopes"])
        tools = filter(None, map(self._engine.catalog.get, [event.tool, *event.data["shown"]]))
        return sorted({scope for tool in tools for scope in tool.scopes})


def _begins_turn(event: Event) -> bool:
    return event.kind == "route" and "is_resumed" not in event.data


def _start_of_turn(events: Sequence[Event]) -> tuple[Event, Sequence[Event]]:
    """Return the route that began the turn of the last event, and the events before that route."""
    start = max((place for place, event in enumerate(events) if _begins_turn(event)), default=None)
    return (events[-1], []) if start is None else (events[start], events[:start])


def _turns_in(events: Sequence[Event]) -> list[TurnState]:
    """An agent routes with all the calls and results in its history. Other callers are known by the calls that ran."""
    turns, is_agent = [TurnState()], any(event.kind == "reply" for event in events)
    for event in events:
        if _begins_turn(event):
            turns.append(TurnState(event.data.get("query", "")))
        elif event.kind in ("call", "refusal") and (is_agent or event.status == "ok"):
            arguments = event.data.get("arguments", {})
            turns[-1].used[event.tool] = None
            turns[-1].data.update([str(arguments), event.data.get("text", "")] if is_agent else arguments)
    return [turn for turn in turns if turn.request or turn.used][-EARLIER_TURNS:]
