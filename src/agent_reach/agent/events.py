"""What a streamed turn yields."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Literal

from agent_reach.agent.reply import Reply
from agent_reach.catalog.outcome import Outcome


@dataclass(frozen=True)
class StreamEvent:
    """A piece of `text`, a `call` that is about to be checked, its `outcome`, or last of all the `reply`.

    A call and its outcome have the same `call_id`. `arguments` is the model's own text. As a string, an event is its
    piece of text, and so empty for the other kinds.
    """

    kind: Literal["text", "call", "outcome", "reply"]
    text: str = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    outcome: Outcome | None = None
    reply: Reply | None = None

    def __str__(self) -> str:
        return self.text


Emit = Callable[[StreamEvent], object]


async def emitted_by(start: Callable[[Emit], Coroutine[Any, Any, None]]) -> AsyncIterator[StreamEvent]:
    """The work may emit from any thread. It is cancelled when its reader leaves."""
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
