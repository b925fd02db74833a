"""Cuts a long result into pages that hold whole items."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from agent_reach.catalog.tokens import TokenCounter, compact_json, fitting_length

MAX_CHARACTERS = 20_000_000

_HOLE = "\0hole\0"


class Page(NamedTuple):
    """`first` and `last` count items from 1. A page that is not `whole` holds a part of one long item."""

    text: str
    first: int
    last: int
    whole: bool
    is_last: bool


@dataclass(frozen=True)
class Book:
    """`body` has one item a line. For JSON, `opening` and `closing` make each page valid by itself."""

    body: str
    page_tokens: int
    opening: str = ""
    closing: str = ""
    clipped: bool = False

    @classmethod
    def of(cls, text: str, page_tokens: int, *, is_text: bool, count: TokenCounter) -> "Book":
        """The items of JSON are those of its largest list or object. Those of other text are its lines."""
        body, opening, closing = text, "", ""
        if (value := _container(text, exact=is_text)) is not None:
            items, opening, closing = _items(value, page_tokens // 2, count)
            body = "\n".join(items)
        return cls(body[:MAX_CHARACTERS], page_tokens, opening, closing, clipped=len(body) > MAX_CHARACTERS)

    @classmethod
    def load(cls, stored: str) -> "Book":
        head, _, body = stored.partition("\n")
        return cls(**json.loads(head) | {"body": body.replace("\uffff", "\0")})

    def dump(self) -> str:
        return json.dumps(asdict(self) | {"body": ""}) + "\n" + self.body.replace("\0", "\uffff")

    @property
    def items(self) -> int:
        return self.body.count("\n") + 1

    def pages(self, count: TokenCounter) -> Iterator[Page]:
        """Cut as they are asked for: a model rarely reads past the first few."""
        room = max(1, self.page_tokens - count(self.opening + self.closing))
        start, first, mid_item = 0, 1, False
        while start < len(self.body):
            ahead = self.body[start : start + room * 6 + 1]
            length = fitting_length(ahead, room, count)
            ends_item = start + length == len(self.body)
            line_end = ahead.find("\n", 0, length + 1) if mid_item else ahead.rfind("\n", 0, length + 1)
            if line_end >= 0 and (mid_item or not ends_item):
                length, ends_item = line_end, True
            text, whole = ahead[:length], ends_item and not mid_item
            start += length + ends_item
            last = first + text.count("\n")
            if whole and self.opening:
                text = self.opening + text.replace("\n", ",") + self.closing
            elif first == 1 and not mid_item:
                text = self.opening + text
            yield Page(text, first, last, whole, is_last=start >= len(self.body))
            first, mid_item = last + ends_item, not ends_item


def _container(text: str, *, exact: bool) -> Any:
    """The list or object that `text` spells. With `exact`, only if writing it again would change no value."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    try:
        value = json.loads(text)
        rewritten = compact_json(value).encode().decode() if exact else text
    except (ValueError, RecursionError):
        return None
    unchanged = not exact or "".join(text.split()) in ("".join(form.split()) for form in (rewritten, json.dumps(value)))
    return value if value and unchanged else None


def _items(value: Any, frame_tokens: int, count: TokenCounter) -> tuple[list[str], str, str]:
    """Go down into the largest member for as long as everything around it is small enough to repeat."""
    opening = closing = ""
    while True:
        pairs = list(value.items() if isinstance(value, dict) else enumerate(value))
        written = [compact_json(held) for _, held in pairs]
        largest = max(range(len(pairs)), key=lambda index: len(written[index]))
        key, inner = pairs[largest]
        rest = sum(map(len, written)) - len(written[largest])
        if not inner or not isinstance(inner, list | dict) or rest > min(frame_tokens * 6, len(written[largest])):
            break
        value[key] = _HOLE
        before, _, after = compact_json(value).partition(compact_json(_HOLE))
        value[key] = inner
        if count(opening + before + after + closing) > frame_tokens:
            break
        value, opening, closing = inner, opening + before, after + closing
    if isinstance(value, list):
        return written, f"{opening}[", f"]{closing}"
    small_first = sorted(zip(written, value, strict=True), key=lambda member: len(member[0]) > frame_tokens * 2)
    members = [member for _, key in small_first for member in _members(key, value[key], frame_tokens * 2)]
    return members, opening + "{", "}" + closing


def _members(key: str, value: Any, characters: int) -> Iterator[str]:
    """A long member is spread into several, named by their paths, as `"rows[0]"`."""
    written = compact_json(value)
    if len(written) <= characters or not value or not isinstance(value, list | dict):
        yield f"{compact_json(key)}:{written}"
    elif isinstance(value, list):
        yield from (f"{compact_json(f'{key}[{index}]')}:{compact_json(item)}" for index, item in enumerate(value))
    else:
        for name, held in value.items():
            yield from _members(f"{key}.{name}", held, characters)
