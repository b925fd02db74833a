"""Turns how a call ended into what the model reads: summarised, encoded, and no longer than the limit."""

import asyncio
import inspect
import logging
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from agent_reach.catalog.call import Call
from agent_reach.catalog.context import Owner
from agent_reach.catalog.encoding import as_text, encodable
from agent_reach.catalog.foreign import opened
from agent_reach.catalog.outcome import Outcome, Status
from agent_reach.catalog.tokens import TokenCounter
from agent_reach.catalog.tool import Tool
from agent_reach.config import ReachConfig
from agent_reach.errors import ReachToolError, StateError
from agent_reach.execution.attempts import Attempts, run_inline
from agent_reach.execution.endings import Ending
from agent_reach.execution.pages import MAX_CHARACTERS, Book, Page
from agent_reach.state.state import State

log = logging.getLogger("agent_reach.execution")

_NOTICE_TOKENS = 60


class Shaper:
    def __init__(self, config: ReachConfig, state: State, count: TokenCounter) -> None:
        self._config = config
        self._state = state
        self._count = count

    async def shape(self, call: Call, ending: Ending) -> Outcome:
        value, shown, raw = opened(ending.value)
        shown = await self._summary(call.tool, value, shown) if ending.status is Status.OK else str(ending.text)
        text, result_id = as_text(shown), None
        limit = call.tool.max_output_tokens or self._config.max_output_tokens
        # No tokenizer makes more than four tokens of a character, or fits a hundred characters in one.
        if len(text) * 4 > limit and (len(text) > limit * 100 or self._count(text) > limit):
            first_page = partial(self._first_page, call.caller.owner, text, limit, is_text=isinstance(shown, str))
            text, result_id = await asyncio.to_thread(first_page)
        outcome = call.ended(ending.status, text, value, result_id=result_id)
        return outcome if raw is None else replace(outcome, raw=raw)

    def read(self, owner: Owner, result_id: str, number: int) -> str:
        """Page `number` of a stored result. Raises `ReachToolError`."""
        stored = self._state.stores.results.get(owner, result_id)
        if stored is None:
            raise ReachToolError(f"There is no stored result {result_id[:40]!r}. It may have been dropped for age.")
        book, pages = Book.load(stored), 0
        for pages, page in enumerate(islice(book.pages(self._count), min(number, MAX_CHARACTERS)), start=1):
            if pages == number:
                return _with_notice(book, page, number, result_id)
        raise ReachToolError(f"That result ends with page {pages}.")

    async def _summary(self, tool: Tool, value: Any, otherwise: Any) -> Any:
        if tool.summarize is None:
            return otherwise
        work, is_async = partial(tool.summarize, value), inspect.iscoroutinefunction(tool.summarize)
        seconds = tool.timeout or self._config.default_timeout
        try:
            return await (run_inline(work) if tool.inline else Attempts().run(work, seconds, is_async=is_async))
        except Exception:
            log.exception("summarize of %s failed, so the model reads the result itself", tool.key)
            return otherwise

    def _first_page(self, owner: Owner, text: str, limit: int, *, is_text: bool) -> tuple[str, str | None]:
        book = Book.of(text, max(limit - _NOTICE_TOKENS, limit // 2, 1), is_text=is_text, count=self._count)
        page, result_id = next(book.pages(self._count)), None
        if page.is_last:  # it fits once its padding is gone
            return page.text, None
        try:
            result_id = self._state.stores.results.add(owner, book.dump())
        except StateError:
            log.exception("A long result could not be stored")
        return _with_notice(book, page, 1, result_id), result_id


def _with_notice(book: Book, page: Page, number: int, result_id: str | None) -> str:
    unit = "item" if book.opening else "line"
    held = f"{unit}s {page.first}-{page.last}" if page.whole else f"part of {unit} {page.first}"
    if page.is_last:
        onward = "The rest was too long to keep." if book.clipped else "This is the end."
    elif result_id is None:
        onward = "The rest was cut."
    else:
        onward = f'For more, call read_result(result_id="{result_id}", page={number + 1}).'
    return encodable(f"{page.text}\n[Page {number}: {held} of {book.items}. {onward}]")
