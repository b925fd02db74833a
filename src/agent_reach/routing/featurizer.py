"""Reads tools and requests with one encoder, or by keywords alone."""

import re
import zlib
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from agent_reach import forks
from agent_reach.catalog.tool import Tool
from agent_reach.routing.catalog_view import CatalogIndex
from agent_reach.routing.documents import Passage, ToolDocument, chunks_of, documents_of
from agent_reach.routing.encoders.base import Encoder, Floats, unit
from agent_reach.routing.index import Index, Signals
from agent_reach.routing.keywords import terms
from agent_reach.routing.scoring import BY_KIND, KEYWORDS
from agent_reach.routing.vectors import OnProgress, VectorCache
from agent_reach.text import encodable

_WORD_BUCKETS = 1024
_WORDS_SHARE = 0.35
# An id, a number, an address or a link: any run of ASCII that has a digit, an @ or :// in it.
_PARTICULAR = re.compile(r"(?<![\w#@./:-])[\w#@./:-]*?(?:\d|@|://)[\w#@./:-]*", re.ASCII)

_SMALL_TALK = (
    "Hello!|Hi there, how are you?|What's up?|How is it going?|Good morning.|Good night, goodbye.|See you later.|"
    "Thank you very much.|Thanks, that is all.|thx|OK, got it.|Great, well done!|You are wonderful.|"
    "Haha, that is funny.|Sorry about that.|Never mind.|Who are you?|What is your name?|Are you a robot?|"
    "Are you there?|Nice to meet you.|Have a nice day.|I am bored, let us chat.|I feel happy today.|I am so tired.|"
    "Tell me a joke.|你好|早上好|在吗？|谢谢你|辛苦了|再见|好的，知道了|哈哈哈|没事了|你是谁？|最近怎么样？|吃饭了吗？"
    "|在不在|收到|Cool."
)
_CLAUSE_END = re.compile(r"[,.!?;，。！？；\n]+")
_LONGEST_SMALL_TALK = 80  # characters
_ALIKE = 0.7
_CLEARLY_NEARER = 0.15
_SHARES_WORDS = 0.3


class Featurizer:
    """Turns a catalogue into an `Index`, and a request into passages. Any method may raise `EncoderDown`."""

    def __init__(self, encoder: Encoder | None, cache_folder: Path) -> None:
        self.encoder = encoder
        self.weights = BY_KIND[encoder.kind] if encoder else KEYWORDS
        self.passages = lru_cache(maxsize=16)(self._passages)  # a follow-up reads the requests before it again
        self._intent_vector = lru_cache(maxsize=16)(lambda text: self.intent_vectors([text])[0])
        self._cache = VectorCache(encoder, cache_folder) if encoder else None
        self._documents: dict[Tool, ToolDocument] = {}
        self._indexed: tuple[CatalogIndex, Index] | None = None
        self._lock = forks.Lock()

    def index(self, catalog: CatalogIndex, on_progress: OnProgress | None = None) -> Index:
        """The index of a catalogue. Only tools that the last one lacked are read."""
        with self._lock:
            if self._indexed is None or self._indexed[0] is not catalog:
                new = (tool for tool in catalog.tools if tool not in self._documents)
                known = self._documents | documents_of(new, catalog.hints, self._cache, on_progress)
                self._documents = {tool: known[tool] for tool in catalog.tools}
                self._indexed = catalog, Index(list(self._documents.values()), self.weights.score.keys())
            return self._indexed[1]

    def prepare(self, catalog: CatalogIndex, on_progress: OnProgress | None) -> None:
        """Fill the cache with the vectors that routing in this catalogue needs."""
        if self._cache is not None:
            self._cache.get(_SMALL_TALK.split("|"))
        if catalog.tools:
            self.index(catalog, on_progress)

    def read(self, texts: Sequence[str]) -> list[Passage]:
        """A passage for each text."""
        texts = list(map(encodable, texts))
        encodings = self.encoder.encode_requests(texts) if self.encoder and texts else [None] * len(texts)
        return list(map(Passage.of, texts, encodings))

    def intent_vectors(self, requests: Sequence[str]) -> list[Floats]:
        """Return vectors that compare requests by what they ask, ignoring the ids and numbers in them."""
        return [similarity_vector(passage) for passage in self.read(list(map(_intent_of, requests)))]

    def intent_vector(self, passage: Passage) -> Floats:
        """Return the intent vector of a passage, which is encoded again only if it has ids or numbers to drop."""
        is_general = _intent_of(passage.text) == passage.text
        return similarity_vector(passage) if is_general else self._intent_vector(passage.text)

    def forget_requests(self) -> None:
        """Empty the caches that hold users' requests."""
        self.passages.cache_clear()
        self._intent_vector.cache_clear()

    def is_small_talk(self, passage: Passage, signals: Signals) -> bool:
        """Whether the passage is small talk: no clause asks for anything, and no tool (say, for jokes) fits it."""
        measures = signals.measures
        if not any(map(str.isalnum, passage.text)):
            return True
        if len(passage.text) > _LONGEST_SMALL_TALK:
            return False
        if measures["words"].max() > _SHARES_WORDS and measures["name"].max() > 0:
            return False
        if passage.encoding is None:
            return not measures["name"].any() and _small_talk_terms().issuperset(_whole_words(passage.terms))
        if self._like_small_talk(passage) < max(_ALIKE, float(measures["whole"].max()) + _CLEARLY_NEARER):
            return False
        clauses = [clause for clause in _CLAUSE_END.split(passage.text) if clause.strip()]
        return len(clauses) < 2 or all(self._like_small_talk(each) >= _ALIKE for each in self.read(clauses))

    def _passages(self, request: str) -> list[Passage]:
        return self.read(chunks_of(encodable(request), self.encoder))

    def _like_small_talk(self, passage: Passage) -> float:
        return float((self._small_talk @ passage.encoding.pooled).max()) if passage.encoding else 0.0

    @cached_property
    def _small_talk(self) -> Floats:
        phrases = self._cache.get(_SMALL_TALK.split("|")) if self._cache else {}
        return np.array([stored.pooled for stored in phrases.values()])


def similarity_vector(passage: Passage) -> Floats:
    """Return a vector that compares texts of one kind, both by meaning and by their exact words."""
    words = np.zeros(_WORD_BUCKETS, np.float32)
    for term in passage.terms:
        code = zlib.crc32(term.encode())
        words[code % _WORD_BUCKETS] += 1 if code >> 31 else -1  # so that words in one bucket cancel on average
    if passage.encoding is None:
        return unit(words)
    return unit(np.concatenate([passage.encoding.pooled * (1 - _WORDS_SHARE) ** 0.5, unit(words) * _WORDS_SHARE**0.5]))


def _intent_of(request: str) -> str:
    return " ".join(_PARTICULAR.sub(" ", request).split()) or request


@lru_cache(maxsize=1)
def _small_talk_terms() -> frozenset[str]:
    return frozenset(terms(_SMALL_TALK))


def _whole_words(found: Sequence[str]) -> list[str]:
    """Drop the pairs of Chinese characters, most of which straddle two words."""
    return [term for term in found if term.isascii() or len(term) != 2]
