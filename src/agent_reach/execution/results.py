"""Turns how a call ended into what the model reads: summarised, encoded, and no longer than the limit."""

import asyncio
import inspect
import json
import logging
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

from agent_reach.catalog.json import as_text
from agent_reach.catalog.registry import BUILT_IN_NAMES
from agent_reach.catalog.tool import Tool
from agent_reach.config import ReachConfig
from agent_reach.errors import ReachToolError, StateError
from agent_reach.execution.executor import AttemptRunner, run_inline
from agent_reach.execution.images import images_of_task, take_images
from agent_reach.execution.result_queries import MAX_SECONDS, json_in, search_lines, select
from agent_reach.state.state import State
from agent_reach.text import TokenCounter, compact_json, encodable, fitting_length, shorten
from agent_reach.types.call import Call, Outcome, Status, unwrap_result
from agent_reach.types.context import ConversationKey
from agent_reach.types.execution import Execution
from agent_reach.types.references import OFFER, PREFIX, without_values

log = logging.getLogger("agent_reach.execution")

MAX_CHARACTERS = 20_000_000

COUNTED_TOKENS = 100_000  # beyond these, pages are cut by their bytes, since counting tokens would take seconds

_NOTICE_TOKENS = 110
_PLACEHOLDER = "\0hole\0"


class ResultPage(NamedTuple):
    """One page of a long result.

    `first` and `last` are item numbers, counted from 1. A page that is not `whole` holds part of one long item.
    """

    text: str
    first: int
    last: int
    whole: bool
    is_last: bool


@dataclass(frozen=True)
class PagedResult:
    """A long result that can be read page by page. The field names are part of the stored format.

    `body` has one item on each line. For JSON, `opening` and `closing` make each page valid by itself. If `is_exact`,
    `text` is the result as it was given, for which `original` is kept where the items do not add up to it. `is_text`
    says that the tool returned text, and `wrapper` is set if an MCP server sent structured content: to its key, if it
    has only one. Earlier releases stored none of the fields after `clipped`.
    """

    body: str
    page_tokens: int
    opening: str = ""
    closing: str = ""
    clipped: bool = False
    is_exact: bool = False
    is_text: bool = True
    original: str = ""
    wrapper: str | None = None
    counted_tokens: int | None = None
    page_count: int | None = None

    @classmethod
    def of(
        cls, text: str, page_tokens: int, *, is_text: bool, count: TokenCounter, by_lines: bool = False
    ) -> "PagedResult":
        """Split a result into items: the members of its largest list or object for JSON, and otherwise its lines."""
        body, opening, closing = text, "", ""
        if not by_lines and (value := _parse_container(text, exact=is_text)) is not None:
            items, opening, closing = _split_items(value, page_tokens // 2, count)
            body, opening, closing = map(encodable, ("\n".join(items), opening, closing))
        paged = cls(
            body[:MAX_CHARACTERS],
            page_tokens,
            opening,
            closing,
            clipped=len(body) > MAX_CHARACTERS,
            is_exact=max(len(text), len(body)) <= MAX_CHARACTERS,
            is_text=is_text,
            counted_tokens=COUNTED_TOKENS,
        )
        needs_original = paged.is_exact and (paged.text != text or "\uffff" in text)  # which stands for NUL in a body
        return replace(paged, original=text if needs_original else "", page_count=sum(1 for _ in paged.pages(count)))

    @classmethod
    def load(cls, stored: str) -> "PagedResult":
        """Read a result that `dump` has written."""
        head, _, body = stored.partition("\n")
        return cls(**json.loads(head) | {"body": body.replace("\uffff", "\0")})

    def dump(self) -> str:
        """Return the result as text for the store: a line of JSON with the other fields, and then the body."""
        return compact_json(asdict(self) | {"body": ""}) + "\n" + self.body.replace("\0", "\uffff")

    @cached_property
    def text(self) -> str:
        """The whole result."""
        if self.original or not self.opening:
            return self.original or self.body
        return self.opening + self.body.replace("\n", ",") + self.closing

    @cached_property
    def data(self) -> Any:
        """The result as JSON data, or None."""
        if self.clipped:
            return None
        data = json_in(self.text)
        # Structured content that the text does not repeat is its last line. Reading it there honours a middleware.
        return json_in(self.text.rpartition("\n")[2]) if data is None and self.wrapper is not None else data

    def select(self, expression: str, deadline: float) -> Any:
        """Return the part of the data that a JMESPath expression selects. Raises `ReachToolError`."""
        data = self.data
        if self.clipped:
            raise ReachToolError("That result was too long to keep whole, so it can only be searched.")
        # An MCP client may have shown its model the structured content, in which the text is wrapped.
        is_named = self.wrapper and re.search(rf"\b{re.escape(self.wrapper)}\b", expression)
        if is_named and not (isinstance(data, dict) and self.wrapper in data):
            inner = self.text if data is None or expression.strip() == self.wrapper else data
            with suppress(ReachToolError):
                if (selected := select({self.wrapper: inner}, expression, deadline)) is not None:
                    return selected
        if data is None:
            raise ReachToolError("That result is not JSON, so nothing can be selected from it. It can be searched.")
        if (selected := select(data, expression, deadline)) is None:
            shape = f"has the keys {shorten(', '.join(data), 300)}" if isinstance(data, dict) else "is not an object"
            shape = "is a list, so begin with [*] or [0]" if isinstance(data, list) else shape
            raise ReachToolError(f"That selection gives null. The result {shape}.")
        return selected

    @property
    def items(self) -> int:
        """The number of items."""
        return self.body.count("\n") + 1

    def pages(self, count: TokenCounter) -> Iterator[ResultPage]:
        """Yield the pages lazily, since a model rarely reads past the first few."""
        room = max(1, self.page_tokens - count(self.opening + self.closing))
        start, first, mid_item, tokens = 0, 1, False, 0
        while start < len(self.body):
            if self.counted_tokens is None or tokens < self.counted_tokens:
                ahead = self.body[start : start + room * 6 + 1]
                length = fitting_length(ahead, room, count)
            else:  # `count_tokens` makes at most five tokens of four bytes, and a real tokenizer four
                ahead = self.body[start : start + room + 1]
                length = max(1, len(ahead.encode()[: room * 4 // 5].decode(errors="ignore")))
            tokens += room
            ends_item = start + length == len(self.body)
            line_end = ahead.find("\n", 0, length + 1) if mid_item else ahead.rfind("\n", 0, length + 1)
            if line_end >= 0 and (mid_item or not ends_item):
                length, ends_item = line_end, True
            text = ahead[:length]
            whole = ends_item and not mid_item
            start += length + ends_item
            last = first + text.count("\n")
            if whole and self.opening:
                text = self.opening + text.replace("\n", ",") + self.closing
            elif first == 1 and not mid_item:
                text = self.opening + text
            yield ResultPage(text, first, last, whole, is_last=start >= len(self.body))
            first = last + ends_item
            mid_item = not ends_item


class ResultShaper:
    """Turns results into outcomes, and stores long ones for the model to read, search and refer to."""

    def __init__(self, config: ReachConfig, state: State, count: TokenCounter) -> None:
        self._config = config
        self._state = state
        self._count = count

    async def render(self, execution: Execution) -> Outcome:
        """Return the outcome of an execution that has a result, with the whole text for the model."""
        call, result = execution.call, execution.result
        assert result is not None
        value, shown, raw = unwrap_result(result.value)
        images: tuple[str, ...] = ()
        if result.status is not Status.OK:
            shown = without_values(str(result.text), call.arguments, call.written)
        elif call.tool.summarize:
            shown, images = await self._summary(call.tool, value, shown), images_of_task(value)
        else:
            shown, images = take_images(value, shown, raw)
        execution.is_text = isinstance(shown, str)
        outcome = call.outcome(result.status, as_text(shown), value)
        return outcome if raw is None and not images else replace(outcome, raw=raw, images=images)

    async def paginate(self, call: Call, outcome: Outcome, *, is_text: bool) -> Outcome:
        """Return the outcome with only the first page of its text, if that exceeds the token limit.

        A shorter result is left as it is, and is stored if the caller's `store_from_tokens` asks for that.
        """
        note = f"\n\n{call.note}" if call.note and f"\n\n{call.note}" in outcome.text else ""
        text = "".join(outcome.text.rsplit(note, 1)) if note else outcome.text  # a middleware may have added to it
        limit = call.tool.max_output_tokens or call.caller.page_tokens or self._config.max_output_tokens
        is_value = outcome.status is Status.OK and call.tool.name not in BUILT_IN_NAMES
        store_from = call.caller.store_from_tokens if is_value else None
        is_long = self._exceeds(text, limit)
        if not is_long and (store_from is None or not self._exceeds(text, store_from)):
            return outcome

        def shape() -> Outcome:
            room = max(limit - _NOTICE_TOKENS, limit // 2, 1)
            by_lines = not is_long and "\n" in text  # as the model has seen it
            paged = PagedResult.of(text, room, is_text=is_text, count=self._count, by_lines=by_lines)
            paged = replace(paged, wrapper=_wrapper_of(outcome.raw))
            if not is_long:
                return replace(outcome, stored_id=self._store(call, paged))
            page = next(paged.pages(self._count))
            if page.is_last:  # the JSON fits once its whitespace is removed
                return replace(
                    outcome, text=page.text + note, stored_id=self._store(call, paged) if store_from else None
                )
            result_id = self._store(call, paged)
            offer = reference_offer(result_id) if result_id and is_value and paged.is_exact else ""
            asked = {"result_id": result_id} if result_id else None
            notice = _notice(paged, page, 1, asked, offer)
            return replace(outcome, text=f"{page.text}\n{notice}{note}", result_id=result_id)

        return await asyncio.to_thread(shape)

    def read(
        self, conversation_key: ConversationKey, result_id: str, number: int, *, search: str = "", selection: str = ""
    ) -> str:
        """Return page `number` of a stored result, or of what is selected and found in it. Raises `ReachToolError`."""
        result_id = result_id.removeprefix(PREFIX)
        if (paged := load_result(self._state, conversation_key, result_id)) is None:
            raise ReachToolError(f"There is no stored result {result_id[:40]!r}. It may have been dropped for age.")
        asked = {"result_id": result_id, "select": selection, "search": search}
        room, remark = max(paged.page_tokens - self._count(search + selection), paged.page_tokens // 2, 1), ""
        if selection:
            value = paged.select(selection, time.monotonic() + MAX_SECONDS)
            text = encodable(value if isinstance(value, str) and value else compact_json(value))
            paged = PagedResult.of(text, room, is_text=isinstance(value, str), count=self._count)
        if search:
            lines, remark = _search(paged, search)
            if not lines:
                return f"[{remark}]"
            paged = PagedResult.of("\n".join(lines), room, is_text=True, count=self._count, by_lines=True)
        if paged.page_count is None and len(paged.body) <= COUNTED_TOKENS * 6:  # stored by an earlier release
            paged = replace(paged, page_count=sum(1 for _ in paged.pages(self._count)))
        pages = 0
        for pages, page in enumerate(islice(paged.pages(self._count), min(number, MAX_CHARACTERS)), start=1):
            if pages == number:
                return encodable(f"{page.text}\n{_notice(paged, page, number, asked, remark)}")
        raise ReachToolError(f"That result ends with page {pages}.")

    async def _summary(self, tool: Tool, value: Any, fallback: Any) -> Any:
        assert tool.summarize is not None
        work = partial(tool.summarize, value)
        is_async = inspect.iscoroutinefunction(tool.summarize)
        seconds = tool.timeout or self._config.default_timeout
        try:
            return await (run_inline(work) if tool.inline else AttemptRunner().run(work, seconds, is_async=is_async))
        except Exception:
            log.exception("summarize of %s failed, so the model reads the result itself", tool.key)
            return fallback

    def _exceeds(self, text: str, tokens: int) -> bool:
        # No tokenizer makes more than four tokens of a character, or fits a hundred characters in one.
        return len(text) * 4 > tokens and (len(text) > tokens * 100 or self._count(text) > tokens)

    def _store(self, call: Call, paged: PagedResult) -> str | None:
        try:
            return self._state.stores.results.add(call.caller.conversation_key, paged.dump())
        except StateError:
            log.exception("A long result could not be stored")
            return None


def load_result(state: State, owner: ConversationKey, result_id: str) -> PagedResult | None:
    """Return one of a caller's stored results, or None. This blocks."""
    stored = state.stores.results.get(owner, result_id)
    return None if stored is None else PagedResult.load(stored)


def reference_offer(result_id: str) -> str:
    """Return the sentence that tells a model how to refer to a stored result."""
    return f"{OFFER}{PREFIX}{result_id} (add #JMESPath for a part)."


def _notice(paged: PagedResult, page: ResultPage, number: int, asked: dict[str, str] | None, remark: str) -> str:
    """Return the line that ends a page. `asked` has the arguments of `read_result`, if the result is stored."""
    unit = "item" if paged.opening else "line"
    contents = f"{unit}s {page.first}-{page.last}" if page.whole else f"part of {unit} {page.first}"
    if page.is_last:
        next_step = "The rest was too long to keep." if paged.clipped else "This is the end."
    elif asked is None:
        next_step = "The rest was cut."
    else:
        given = ", ".join(f"{name}={compact_json(value)}" for name, value in asked.items() if value)
        next_step = f"For more, call read_result({given}, page={number + 1})."
    if asked and asked.get("search"):  # the lines of the answer are not those of the result
        return f"[Page {number} of {paged.page_count}. {remark} {next_step}]"
    total = f"There are {paged.page_count} pages." if paged.page_count else ""
    parts = [f"Page {number}: {contents} of {paged.items}.", "There is 1 page." if paged.page_count == 1 else total]
    return f"[{' '.join(filter(None, [*parts, remark, next_step]))}]"


def _search(paged: PagedResult, query: str) -> tuple[list[str], str]:
    """Return the lines that answer a search, and a sentence that says how many match."""
    frame = f"{paged.opening}…{paged.closing}" if len(paged.opening + paged.closing) > len("[]") else ""
    found = search_lines(paged.body, query, with_context=not paged.opening, heading=frame)
    how = " as a regular expression" if found.is_regex and found.total else ""
    rest = " The rest of the result was too long to keep, and was not searched." if paged.clipped else ""
    return found.lines, f"{'Items' if paged.opening else 'Lines'} that match{how}: {found.total}.{rest}"


def _wrapper_of(raw: Any) -> str | None:
    structured = raw.get("structuredContent") if isinstance(raw, dict) else None
    if structured is None:
        return None
    return str(next(iter(structured))) if isinstance(structured, dict) and len(structured) == 1 else ""


def _parse_container(text: str, *, exact: bool) -> Any:
    """Parse a non-empty JSON list or object, or return None. With `exact`, re-encoding must change no value."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    try:
        value = json.loads(text)
        rewritten = compact_json(value).encode().decode() if exact else text
    except (ValueError, RecursionError):
        return None
    unchanged = not exact or "".join(text.split()) in ("".join(form.split()) for form in (rewritten, json.dumps(value)))
    return value if value and unchanged else None


def _split_items(value: Any, frame_tokens: int, count: TokenCounter) -> tuple[list[str], str, str]:
    """Return the items of a list or object, and the JSON that opens and closes each page.

    It descends into the largest member for as long as everything around that is small enough to repeat on each page.
    """
    opening = closing = ""
    while True:
        pairs = list(value.items() if isinstance(value, dict) else enumerate(value))
        encoded = [compact_json(child) for _, child in pairs]
        largest = max(range(len(pairs)), key=lambda index: len(encoded[index]))
        key, inner = pairs[largest]
        rest = sum(map(len, encoded)) - len(encoded[largest])
        if not inner or not isinstance(inner, list | dict) or rest > min(frame_tokens * 6, len(encoded[largest])):
            break
        value[key] = _PLACEHOLDER
        before, _, after = compact_json(value).partition(compact_json(_PLACEHOLDER))
        value[key] = inner
        if count(opening + before + after + closing) > frame_tokens:
            break
        value, opening, closing = inner, opening + before, after + closing
    if isinstance(value, list):
        return encoded, f"{opening}[", f"]{closing}"
    small_first = sorted(zip(encoded, value, strict=True), key=lambda member: len(member[0]) > frame_tokens * 2)
    members = [member for _, key in small_first for member in _members(key, value[key], frame_tokens * 2)]
    return members, opening + "{", "}" + closing


def _members(key: str, value: Any, characters: int) -> Iterator[str]:
    """Yield a member as JSON. A long one is split into several that are named by their paths, such as `"rows[0]"`."""
    encoded = compact_json(value)
    if len(encoded) <= characters or not value or not isinstance(value, list | dict):
        yield f"{compact_json(key)}:{encoded}"
    elif isinstance(value, list):
        yield from (f"{compact_json(f'{key}[{index}]')}:{compact_json(item)}" for index, item in enumerate(value))
    else:
        for name, child in value.items():
            yield from _members(f"{key}.{name}", child, characters)
