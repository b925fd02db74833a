"""Estimates how many tokens a model will be charged for a text."""

import json
import re
from collections.abc import Callable
from typing import Any

TokenCounter = Callable[[str], int]

# One match is about one token: a word, three digits, a little punctuation, or one Chinese character.
_PIECE = re.compile(
    r"[ _]?[A-Z]?[a-z]{1,9}|[ _]?[A-Z]{1,2}|[0-9]{1,3}| ?[!-/:-@\[-`{-~]{1,3}|\s{1,8}| ?[\u00c0-\u052f]{1,3}|.",
    re.DOTALL,
)
# Hashes, base64 and emoji are in no vocabulary, and cost more than their length suggests.
_COSTLY = re.compile(r"[A-Za-z0-9+/]{32,}|[\U00010000-\U0010ffff]")


def count_tokens(text: str) -> int:
    """An estimate that needs no vocabulary and errs on the high side, for Chinese as for English."""
    return len(_PIECE.findall(text)) + sum(max(1, len(run) // 4) for run in _COSTLY.findall(text))


def compact_json(value: Any) -> str:
    """JSON as it is shown to a model: no padding, and Chinese as itself."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def fitting_length(text: str, limit: int, count: TokenCounter) -> int:
    """How many of the first characters of `text` fit in `limit` tokens; never none of them."""
    length = min(len(text), limit * 6)
    while length > 1 and (used := count(text[:length])) > limit:
        length = max(1, min(length - 1, int(length * limit / used * 0.98)))
    return length


def shorten(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[: characters - 1].rstrip() + "…"
