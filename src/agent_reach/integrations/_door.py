"""Reads who is asking, and what, from a framework's run."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from agent_reach.catalog.context import Caller, Context
from agent_reach.integrations._guests import Guest, Guests
from agent_reach.integrations._routes import MAX_TURNS, Request, Routes
from agent_reach.integrations._step import Asked, Step
from agent_reach.reach import Reach
from agent_reach.routing.earlier import is_request, text_of

R = TypeVar("R")

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Door(Generic[R]):
    """A `Reach`, and the application's functions that tell the caller from `R`, which is the framework's run."""

    reach: Reach
    context: Callable[[R], Context | None] | None
    conversation: Callable[[R], str | None] | None

    def __post_init__(self) -> None:
        if not isinstance(self.reach, Reach):
            raise TypeError(f"reach must be a Reach, not {type(self.reach).__name__}.")
        for name, given in {"context": self.context, "conversation": self.conversation}.items():
            if given is not None and not callable(given):
                raise TypeError(f"{name} must be a function that is given the run, not {type(given).__name__}.")

    def step(self, run: R, messages: Messages, guests: list[Guest], *, carried: object, conversation: str) -> Step:
        """Without those functions, `conversation` counts, and what the run has `carried` if it is a `Context`."""
        context = self.context(run) if self.context else carried if isinstance(carried, Context) else None
        named = self.conversation(run) if self.conversation else None
        request = _last_request(messages, Caller.of(context, named or conversation), named)
        return Step(self.reach, *_memory_of(self.reach), request, guests)


def _last_request(messages: Messages, caller: Caller, named: str | None) -> Request:
    """A message is known by its id where it has one, since a framework may trim those before it during a turn."""
    place = max((place for place, message in enumerate(messages) if is_request(message)), default=None)
    if place is None:
        return Request(caller, "", "", messages)
    text = text_of(messages[place])
    mark = ascii([named, messages[place].get("id") or place, text])
    return Request(caller, text, hashlib.sha256(mark.encode()).hexdigest(), messages[:place])


def _memory_of(reach: Reach) -> tuple[Guests, Routes, Asked]:
    """It lives and dies with the `Reach`, since an application may build its agent anew for each request."""
    fresh = Guests(reach._catalog), Routes(reach._router, reach._state.turns), Asked(MAX_TURNS)
    memory: tuple[Guests, Routes, Asked] = reach._integrations.setdefault("memory", fresh)
    return memory
