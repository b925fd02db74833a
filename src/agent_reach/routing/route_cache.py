"""Keeps the route of each turn between its steps, for another framework, which announces steps and not turns."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from agent_reach.catalog.context import Caller, Owner
from agent_reach.catalog.outcome import Outcome
from agent_reach.catalog.tool import Tool
from agent_reach.recent import Recent
from agent_reach.routing.catalog_view import VisibleTools
from agent_reach.routing.history import History, is_request, text_of
from agent_reach.routing.route import Route, selection_of
from agent_reach.routing.router import Router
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
        """What its route is kept under."""
        return self.caller.owner, self.mark


@dataclass
class _Kept:
    route: Route
    visible: VisibleTools


class RouteCache:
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
        visible, kept = self._router.visible(request.caller.context), self._kept.get(request.key)
        if kept is None or kept.visible.key != visible.key:
            routing = partial(self._router.route, new_turn=kept is None) if request.mark else self._router.preview
            route = routing(request.text, request.caller, request.history or None)
            self._router.note_model_calls(request.caller.owner)
            kept = _Kept(self._as_wide(route, kept.route, request, visible) if kept else route, visible)
        return self._kept.put(request.key, kept).route

    def has(self, request: Request) -> bool:
        """Whether this request has been routed."""
        return self._kept.get(request.key) is not None

    def widen(self, request: Request, outcome: Outcome) -> None:
        """Add to the turn's route what a call has found, or has made useful."""
        with self._lock:
            if kept := self._kept.get(request.key):
                kept.route = kept.route.after(outcome)

    def add(self, request: Request, tool: Tool) -> None:
        """List this tool for the rest of the turn."""
        with self._lock:
            if kept := self._kept.get(request.key):
                kept.route = selection_of(kept.route).widened([tool], frozenset())
                self._turns.current(request.caller.owner).found.add(tool.name)

    def start_anew(self, request: Request) -> None:
        """Forget the request's route, so that it starts a new turn."""
        self._kept.drop(request.key)
        if not request.mark:
            self._turns.begin(request.caller.owner, "")

    def _as_wide(self, route: Route, before: Route, request: Request, visible: VisibleTools) -> Route:
        """Keep what the turn has found or carried over, as far as the caller may still use it."""
        turn = self._turns.current(request.caller.owner)
        tools = visible.called([tool.name for tool in before.tools if tool.name in turn.found | turn.carried])
        helpers = selection_of(before).choice.helpers
        return selection_of(route).widened(tools, helpers) if tools or helpers else route
