"""Keeps the route of each turn between its steps, for another framework, which announces steps and not turns."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from agent_reach.catalog.context import Caller, Owner
from agent_reach.catalog.outcome import Outcome
from agent_reach.catalog.registry import BUILT_IN_NAMES
from agent_reach.catalog.wire import name_of
from agent_reach.recent import Recent
from agent_reach.routing.earlier import History, is_request, text_of
from agent_reach.routing.route import Route
from agent_reach.routing.router import Router
from agent_reach.routing.shelf import View
from agent_reach.state.turns import Turns

MAX_TURNS = 4096

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Request:
    """A user's message, and those before it. `mark` tells it from another with the same text."""

    caller: Caller
    text: str
    mark: str
    history: History

    @classmethod
    def last_in(cls, messages: Messages, caller: Caller, conversation: str | None) -> Self:
        """A message is known by its id where it has one, since a framework may trim those before it during a turn.

        `conversation` is given only where the application has named it.
        """
        place = max((place for place, message in enumerate(messages) if is_request(message)), default=None)
        if place is None:
            return cls(caller, "", "", messages)
        text = text_of(messages[place])
        mark = ascii([conversation, messages[place].get("id") or place, text])
        return cls(caller, text, hashlib.sha256(mark.encode()).hexdigest(), messages[:place])

    @property
    def key(self) -> tuple[Owner, str]:
        return self.caller.owner, self.mark


@dataclass
class _Kept:
    route: Route
    view: View


class StandingRoutes:
    """The routes of the turns that were active most recently."""

    def __init__(self, router: Router, turns: Turns) -> None:
        self._router = router
        self._turns = turns
        self._kept = Recent[tuple[Owner, str], _Kept](MAX_TURNS)
        self._lock = threading.Lock()

    def current(self, request: Request) -> Route:
        """A request that is new starts a turn. It is routed again only if the caller's tools have changed.

        Without a user's message it starts none and is not counted, since that is how a saved run is read back.
        """
        view, kept = self._router._view(request.caller.context), self._kept.get(request.key)
        if kept is None or (kept.view.shelf, kept.view.hidden) != (view.shelf, view.hidden):
            routing = partial(self._router.route, new_turn=kept is None) if request.mark else self._router.preview
            route = routing(request.text, request.caller, request.history or None)
            kept = _Kept(self._as_wide(route, kept.route, request, view) if kept else route, view)
        return self._kept.put(request.key, kept).route

    def has(self, request: Request) -> bool:
        return self._kept.get(request.key) is not None

    def widen(self, request: Request, outcome: Outcome) -> None:
        with self._lock:
            if kept := self._kept.get(request.key):
                kept.route = kept.route.after(outcome)

    def start_anew(self, request: Request) -> None:
        self._kept.drop(request.key)
        if not request.mark:
            self._turns.begin(request.caller.owner, "")

    def _as_wide(self, route: Route, before: Route, request: Request, view: View) -> Route:
        """Keep what the turn has found or carried over, as far as the caller may still use it."""
        turn = self._turns.current(request.caller.owner)
        tools = view.called([tool.name for tool in before.tools if tool.name in turn.found | turn.carried])
        helpers = BUILT_IN_NAMES.intersection(map(name_of, before.schemas())) - {"find_tools"}
        return route._widened(tools, helpers) if tools or helpers else route
