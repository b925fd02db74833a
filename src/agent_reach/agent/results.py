"""What an `Agent` gives back: a reply, the run of a plan, and the events of a streamed turn."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from agent_reach.models.messages import Usage
from agent_reach.types.call import Outcome, Status


@dataclass(frozen=True)
class Reply:
    """The agent's answer to a message. As a string, it is its `text`."""

    text: str
    """The model's final answer. If the turn was cut short, it ends with a note that says so."""
    calls: list[Outcome] = field(default_factory=list)
    """The outcomes of this turn's calls, in order. Earlier calls that were approved or denied since come first."""
    pending: list[Outcome] = field(default_factory=list)
    """The conversation's calls that wait for approval. Pass an `id` to `Reach.approve` or `Reach.deny`, then resume."""
    stopped: bool = False
    """Whether the turn was cut short: at `max_steps`, by calls that kept failing, or for want of a whole answer."""
    usage: Usage = field(default_factory=Usage)
    """The tokens used, summed over the requests to the model."""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class RunStep:
    """One step of a plan, and how it stands."""

    number: int
    """The step's position in the run, counted from 1."""
    action: str
    """What the step does, or else its tool's name, shortened to one line."""
    save_as: str | None
    """The name under which its result is saved, if it has one."""
    outcome: Outcome | None
    """The outcome of its call. It is `None` before the step begins, and has the status `started` while it runs."""


OnStep = Callable[[RunStep], object]


@dataclass(frozen=True, kw_only=True)
class Run(Reply):
    """The result of running a plan.

    Its `text` is the last step's result, or says why the run stopped. `calls` and `pending` are those of its steps, and
    `stopped` is true if the run failed.
    """

    id: str
    """The id to pass to `Agent.resume`."""
    status: Status
    """How the run ended, or how it stands.

    It is `ok`, `failed` or `needs_approval`. It is `unknown` while a step's outcome waits for `Reach.resolve`, and
    `started` if the run is going on elsewhere. It is `refused` if the next step needs an entry of `Context.data` that
    was not stored. Resume it with the caller's `context` then. It is `cancelled` if a step's program was interrupted,
    or cannot go on in this process. It goes on when the run is resumed.
    """
    results: Mapping[str, Any]
    """The values of the steps that succeeded, as JSON data, by their `save_as` names."""
    steps: Sequence[RunStep]
    """The steps in order. A step that a new plan replaced before it began is left out."""


@dataclass(frozen=True)
class StreamEvent:
    """One event of a streamed turn. As a string, it is its `text`, so you can print every event."""

    kind: Literal["text", "call", "outcome", "reply"]
    """A piece of `text`, a `call` that is about to be checked, a call's `outcome`, or the `reply`, which comes last."""
    text: str = ""
    """For a `text` event, the next piece of the answer. It is empty for the other kinds."""
    call_id: str = ""
    """For a `call` and its `outcome`, the id that pairs them. It is not the id to approve a call by."""
    name: str = ""
    """For a `call` or an `outcome`, the tool's name."""
    arguments: str = ""
    """For a `call`, the arguments as the model wrote them. They are unchecked, and may not be valid JSON."""
    outcome: Outcome | None = None
    """For an `outcome` event, how the call ended."""
    reply: Reply | None = None
    """For the `reply` event, the result of the whole turn."""

    def __str__(self) -> str:
        return self.text


Emit = Callable[[StreamEvent], object]


async def iterate_events(start: Callable[[Emit], Coroutine[Any, Any, None]]) -> AsyncIterator[StreamEvent]:
    """Run `start` as a task, and yield the events that it emits from any thread. Closing the iterator cancels it."""
    loop, events = asyncio.get_running_loop(), asyncio.Queue[StreamEvent | None]()

    def emit(event: StreamEvent | None) -> None:
        loop.call_soon_threadsafe(events.put_nowait, event)

    work = asyncio.create_task(start(emit))
    work.add_done_callback(lambda _: emit(None))
    try:
        while event := await events.get():
            yield event
        await work
    finally:
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)
