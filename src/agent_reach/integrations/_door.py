"""Reads who is asking, and what, from a framework's run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from agent_reach.catalog.context import Caller, Context
from agent_reach.integrations._step import Step
from agent_reach.reach import Reach
from agent_reach.routing.route_cache import Messages, Request
from agent_reach.sources.guests import Guest

R = TypeVar("R")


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
        return Step(self.reach, Request.last_in(messages, Caller.of(context, named or conversation), named), guests)
