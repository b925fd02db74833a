"""Decides what a search finds: the words of an event and of a query, and the terms that stand for them in the index.

A word is made of parts. `O-1001` has the parts `o` and `1001`, and in Chinese each character is a part. An English
part counts as its stem. An event's terms are its parts and the pairs of adjacent parts, so the index narrows a search
without knowing any positions.

A term is stored as a hash of 24 bits. No database then has to parse a language, and the entries that an index keeps
for a while after their deletion spell out nothing. Hashes collide, so each candidate is checked against its text.
This is a stored format: a change to the terms needs a migration that empties the index.
"""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any
from zlib import crc32

from agent_reach.state.events.writer import Event
from agent_reach.stemming import stem
from agent_reach.text import HAN

MAX_QUERY_LENGTH = 300

_LONGEST_STEMMED = 30
_MAX_FRAGMENTS = 6
_UNSPACED = HAN + "\U00020000-\U0003ffff\u3041-\u30ff\uac00-\ud7a3\u0e01-\u0e7f"  # and kana, Hangul and Thai
_LETTER = rf"[^\W_{_UNSPACED}]"
_JOINER = r"[-_.@+/:'’]+"
_WORD = re.compile(rf"[{_UNSPACED}]+|{_LETTER}+(?:{_JOINER}{_LETTER}+)*")
_PART = re.compile(rf"[{_UNSPACED}]|{_LETTER}+")
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|[nrt\\])")
_SEARCHED_FIELDS = ("query", "text", "arguments", "error", "id", "program", "run", "by")


class SearchQuery:
    """The words that an event must all have, in any order. Nothing in a query is an operator.

    `terms` narrow a search in the index, and `fragments`, which a matching text contains, one without it.
    """

    def __init__(self, text: str) -> None:
        self._words = _words_in(text)
        self.terms = _hashed({term for parts in self._words for term in _pairs(parts) or parts})
        caseless = (part for part in _PART.findall(_folded(text)) if part.isascii() or part == part.upper())
        self.fragments = list(dict.fromkeys(map(_unchanging_start, caseless)))[:_MAX_FRAGMENTS]

    def matches(self, event: Event) -> bool:
        """Whether the event has all the words, each with its parts in a row."""
        text = "\n".join(map(_spaced, _words_in(_searched_text(event))))
        return all(_spaced(parts) in text for parts in self._words)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Return where the words are in a text, in order and without overlaps."""
        found = list(_PART.finditer(text))
        parts = [_stemmed(_folded(part[0])) for part in found]
        longest_first, spans = sorted(self._words, key=len, reverse=True), list[tuple[int, int]]()
        for place, part in enumerate(found):
            word = next((word for word in longest_first if parts[place : place + len(word)] == word), None)
            if word and not (spans and part.start() < spans[-1][1]):
                spans.append((part.start(), found[place + len(word) - 1].end()))
        return spans


def terms_of(event: Event) -> list[str]:
    """Return the terms under which an event is indexed."""
    terms: set[str] = set()
    for parts in _words_in(_searched_text(event)):
        terms.update(parts, _pairs(parts) if len(parts) > 1 else ())
    return _hashed(terms)


def texts_in(value: Any) -> Iterator[str]:
    """Yield the keys and values of nested data as they read, without the escapes of JSON."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from texts_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, str) and value.startswith(("{", "[")):  # a result in JSON, which may have been cut
        yield _ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), value)
    elif value is not None:
        yield str(value)


def _searched_text(event: Event) -> str:
    data = [event.data.get(name) for name in _SEARCHED_FIELDS]
    return "\n".join([event.user, event.tenant, event.conversation, event.tool, *texts_in(data)])


def _words_in(text: str) -> list[list[str]]:
    """Return the parts of each distinct word."""
    words = set(_WORD.findall(_folded(text)))
    parts = ([word] if word.isascii() and word.isalnum() else _PART.findall(word) for word in words)
    return [list(map(_stemmed, each)) for each in parts]


def _stemmed(part: str) -> str:
    return stem(part) if part.isascii() and part.isalpha() and len(part) <= _LONGEST_STEMMED else part


def _unchanging_start(part: str) -> str:
    """Return what all forms of a word begin with. A stem's last letter may differ from the word's, as in `citi`."""
    stemmed = _stemmed(part)
    return stemmed[:-1] if len(stemmed) > 1 and stemmed.isascii() and stemmed.isalpha() else stemmed


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _spaced(parts: list[str]) -> str:
    return f" {' '.join(parts)} "


def _pairs(parts: list[str]) -> list[str]:
    return [f"{first} {second}" for first, second in pairwise(parts)]


def _hashed(terms: Iterable[str]) -> list[str]:
    return [f"{crc32(term.encode()) >> 8:06x}" for term in terms]
