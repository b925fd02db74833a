"""Shows a turn as it happens: the answer on stdout, and calls and token use beside it."""

from collections.abc import Iterable
from typing import TextIO

from agent_reach.agent.events import StreamEvent
from agent_reach.agent.reply import Reply
from agent_reach.catalog.tokens import shorten
from agent_reach.cli.output import plain, say


class Screen:
    def __init__(self, answers: TextIO) -> None:
        self._answers = answers
        self._is_mid_line = False

    def show(self, events: Iterable[StreamEvent]) -> Reply:
        try:
            *_, last = map(self._show, events)
        finally:
            self._end_line()
        assert last.reply is not None
        if (used := last.reply.usage).input_tokens:
            self._aside(f"{used.input_tokens:,} tokens in ({used.cached_tokens:,} cached), {used.output_tokens:,} out")
        return last.reply

    def _show(self, event: StreamEvent) -> StreamEvent:
        if event.text:
            print(plain(event.text).plain, end="", file=self._answers, flush=True)
            self._is_mid_line = not event.text.endswith("\n")
        elif event.kind == "call":
            self._aside(f"{event.name}({shorten(' '.join(event.arguments.split()), 80)})")
        elif event.outcome is not None:
            self._aside(f"{event.name}: {event.outcome.status}")
        return event

    def _aside(self, text: str) -> None:
        self._end_line()
        say(f"  {text}", "dim", aside=True)

    def _end_line(self) -> None:
        if self._is_mid_line:
            print(file=self._answers, flush=True)
        self._is_mid_line = False
