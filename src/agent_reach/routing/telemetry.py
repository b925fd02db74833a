"""The events and the log of routing."""

import logging
import time
from functools import partial

from agent_reach.catalog.call import Call
from agent_reach.catalog.context import Owner
from agent_reach.catalog.portable import wire_name
from agent_reach.catalog.registry import BUILT_IN_NAMES
from agent_reach.catalog.tokens import shorten
from agent_reach.catalog.tool import Tool
from agent_reach.routing.route import Route, selection_of
from agent_reach.state.state import State
from agent_reach.state.turns import Listing

log = logging.getLogger("agent_reach.routing")

_CANDIDATES_KEPT = 10
_SECONDS_OF_ONE_REQUEST = 120.0


class RoutingTelemetry:
    """Reports what routing decided, and later whether the tool that was used had been shown."""

    def __init__(self, state: State) -> None:
        self._journal = state.journal
        self._turns = state.turns

    def routed(self, owner: Owner, request: str, route: Route, started: float, *, starting: bool) -> None:
        """Report a route. One that is `starting` a turn is what that turn's calls are judged against."""
        ms, shown = (time.perf_counter() - started) * 1000, [tool.name for tool in route.tools]
        if starting:
            self._turns.current(owner).listing = Listing(
                request, list(route.tools), set(map(wire_name, shown)), time.monotonic()
            )
        self._journal.note(
            "route",
            owner,
            shown[0] if shown else "",
            query=request,
            shown=shown,
            shrunk=list(route.shrunk),
            left_out=selection_of(route).left_out,
            candidates={match.name: round(match.confidence, 4) for match in route.candidates[:_CANDIDATES_KEPT]},
            tokens=route.tokens,
            tokens_saved=lambda: route.tokens_saved,
            ms=round(ms, 3),
        )
        _log_decision(request, route, ms)

    def searched(self, owner: Owner, query: str, route: Route, started: float) -> None:
        """With no conversation, as behind the gateway, the first search since a call is the request itself."""
        listing, shown = self._turns.current(owner).listing, [tool.name for tool in route.tools]
        if not owner.conversation and (listing is None or time.monotonic() > listing.since + _SECONDS_OF_ONE_REQUEST):
            return self.routed(owner, query, route, started, starting=True)
        if listing is not None:
            listing.later.update(shown)
        return self._journal.note("search", owner, query=query, shown=shown)

    def used(self, call: Call) -> None:
        """Report a hit or a miss, once for each tool in a turn."""
        owner, tool = call.caller.owner, call.tool
        turn = self._turns.current(owner)
        if (listing := turn.listing) is None or tool.name in BUILT_IN_NAMES or tool.name in listing.judged:
            return
        listing.judged.add(tool.name)
        if not owner.conversation:  # nothing says that a further call is for the same request
            turn.listing = None
        if wire_name(tool.name) in listing.listed:
            self._journal.note("hit", owner, tool.name)
        elif owner.conversation or tool.name in listing.later:
            # A word of the tool that came first would only make the two harder to tell apart.
            words = partial(_lacking_words, listing.request, [tool, *listing.routed[:1]])
            shown = [each.name for each in listing.routed]
            self._journal.note("miss", owner, tool.name, query=listing.request, shown=shown, words=words)


def _lacking_words(request: str, tools: list[Tool]) -> list[str]:
    from agent_reach.routing.documents import texts_of
    from agent_reach.routing.keywords import lacking_words

    return lacking_words(request, " ".join(texts_of(tool).everything for tool in tools))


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
