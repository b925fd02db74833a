"""The events and the log of routing."""

import logging
import time

from agent_reach.catalog.tool import wire_name
from agent_reach.routing.route import Route
from agent_reach.state.events.known_secrets import SecretsByConversation
from agent_reach.state.state import State
from agent_reach.state.turns import Listing
from agent_reach.text import shorten
from agent_reach.types.context import Caller

log = logging.getLogger("agent_reach.routing")

_CANDIDATES_KEPT = 10
_SECONDS_OF_ONE_REQUEST = 120.0


class RoutingTelemetry:
    """Reports what routing decided."""

    def __init__(self, state: State) -> None:
        self._events = state.events
        self._turns = state.turns
        self._state = state
        state.events.on_secrets.append(self._mask_stored_events)

    def routed(self, caller: Caller, request: str, route: Route, started: float, *, starting: bool) -> None:
        """Report a route. One that is `starting` a turn is what that turn's calls are judged against."""
        ms = (time.perf_counter() - started) * 1000
        conversation_key, scopes = caller.conversation_key, _scopes_of(caller)
        shown = [tool.name for tool in route.tools]
        if starting:
            is_by_meaning = not route.selection.choice.search.is_exact
            self._turns.current(conversation_key).listing = Listing(
                request, list(route.tools), set(map(wire_name, shown)), time.monotonic(), is_by_meaning, scopes
            )
        # The event waits with these, which many routes share, and not with the route, which can be large.
        definitions, tokens = route.selection.selector.definitions(route.selection.choice.visible), route.tokens
        self._events.emit(
            "route",
            conversation_key,
            shown[0] if shown else "",
            query=request,
            shown=shown,
            scopes=scopes,
            turns=route.selection.choice.ranking.earlier_turns,
            tokens_used=route.selection.choice.tokens_used,
            is_resumed=(bool(conversation_key.conversation) and not starting) or None,
            is_search=(starting and not conversation_key.conversation) or None,
            reasons=_reasons_in(route),
            shrunk=list(route.shrunk),
            left_out=route.selection.left_out,
            candidates={match.name: round(match.confidence, 4) for match in route.candidates[:_CANDIDATES_KEPT]},
            tokens=tokens,
            tokens_saved=lambda: definitions.tokens_of_all - tokens,
            ms=round(ms, 3),
        )
        _log_decision(request, route, ms)

    def searched(self, caller: Caller, query: str, route: Route, started: float) -> None:
        """Report a search by `find_tools`.

        With no conversation, as behind the gateway, the first search since a call is reported as a route.
        """
        conversation_key = caller.conversation_key
        listing = self._turns.current(conversation_key).listing
        shown = [tool.name for tool in route.tools]
        if not conversation_key.conversation and (
            listing is None or time.monotonic() > listing.since + _SECONDS_OF_ONE_REQUEST
        ):
            return self.routed(caller, query, route, started, starting=True)
        if listing is not None:
            listing.later.update(shown)
        return self._events.emit("search", conversation_key, query=query, shown=shown, scopes=_scopes_of(caller))

    def _mask_stored_events(self, secrets: SecretsByConversation) -> None:
        """A request is recorded before a call shows which of its words is a secret."""
        if self._state.exists:
            self._state.stores.events.mask(secrets)


def _scopes_of(caller: Caller) -> list[str]:
    """A scope that is not text opens no tool, and JSON might not hold it."""
    return sorted(scope for scope in caller.context.scopes if isinstance(scope, str))


def _reasons_in(route: Route) -> dict[str, list[str]]:
    reasons = ((tool.name, route.selection.reason_for(tool)) for tool in route.tools)
    return {name: list(reason) for name, reason in reasons if reason.kind != "matched"}


def _log_decision(request: str, route: Route, ms: float) -> None:
    if log.isEnabledFor(logging.INFO):
        selected = [tool.name for tool in route.tools]
        decision = {
            "event": "routing",
            "query": request,
            "candidates": [match.name for match in route.candidates],
            "confidences": [round(match.confidence, 4) for match in route.candidates],
            "selected": selected,
            "tokens": route.tokens,
            "latency_ms": round(ms, 2),
        }
        log.info("Routed %r to %s", shorten(request, 80), ", ".join(selected) or "no tool", extra=decision)
