"""Reads tools and requests with one encoder, or by keywords alone."""

import threading
import zlib
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from agent_reach.catalog.encoding import encodable
from agent_reach.catalog.tool import Tool
from agent_reach.routing.encoders.encoder import Encoder, Floats, unit
from agent_reach.routing.entries import Entry, Passage, read_entries
from agent_reach.routing.index import Index, Signals
from agent_reach.routing.shelf import Shelf
from agent_reach.routing.small_talk import SmallTalk
from agent_reach.routing.vectors import VectorCache
from agent_reach.routing.weights import BY_KIND, KEYWORDS
from agent_reach.routing.windows import passages_of

_WORD_BUCKETS = 1024
_WORDS_SHARE = 0.35


class Reader:
    """Any method may raise `EncoderDown`."""

    def __init__(self, encoder: Encoder | None, cache_folder: Path) -> None:
        self.encoder = encoder
        self.weights = BY_KIND[encoder.kind] if encoder else KEYWORDS
        self.passages = lru_cache(maxsize=16)(self._passages)  # a follow-up reads the requests before it again
        self._cache = VectorCache(encoder, cache_folder) if encoder else None
        self._entries: dict[Tool, Entry] = {}
        self._indexed: tuple[Shelf, Index] | None = None
        self._lock = threading.Lock()

    def index(self, shelf: Shelf) -> Index:
        with self._lock:
            if self._indexed is None or self._indexed[0] is not shelf:
                known = self._entries | read_entries((t for t in shelf.tools if t not in self._entries), self._cache)
                self._entries = {tool: known[tool] for tool in shelf.tools}
                self._indexed = shelf, Index(list(self._entries.values()), by_phrase="phrase" in self.weights.score)
            return self._indexed[1]

    def is_small_talk(self, passage: Passage, signals: Signals) -> bool:
        if self._small_talk is None or passage.encoding is None:
            return False
        return self._small_talk.holds(passage.text, passage.encoding, signals)

    def read(self, texts: Sequence[str]) -> list[Passage]:
        texts = list(map(encodable, texts))
        encodings = self.encoder.encode_requests(texts) if self.encoder and texts else [None] * len(texts)
        return list(map(Passage.of, texts, encodings))

    def _passages(self, request: str) -> list[Passage]:
        return self.read(passages_of(encodable(request), self.encoder))

    @cached_property
    def _small_talk(self) -> SmallTalk | None:
        return SmallTalk(self.encoder, self._cache) if self.encoder and self._cache else None


def likeness_vector(passage: Passage) -> Floats:
    """For comparing one text with another of its kind: by meaning, and by the very words."""
    words = np.zeros(_WORD_BUCKETS, np.float32)
    for term in passage.terms:
        code = zlib.crc32(term.encode())
        words[code % _WORD_BUCKETS] += 1 if code >> 31 else -1  # so that words in one bucket cancel on average
    if passage.encoding is None:
        return unit(words)
    return unit(np.concatenate([passage.encoding.pooled * (1 - _WORDS_SHARE) ** 0.5, unit(words) * _WORDS_SHARE**0.5]))
