"""Matches a request's words with those of tools, in English and Chinese."""

import logging
import math
import threading
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import bm25s
import numpy as np
import Stemmer
from bm25s.stopwords import STOPWORDS_EN_PLUS

from agent_reach.catalog.words import has_chinese, split_words
from agent_reach.routing.encoders.encoder import Floats

logging.getLogger("bm25s").setLevel(logging.NOTSET)  # it sets itself to DEBUG, into every application's log

_STOP_WORDS = frozenset(STOPWORDS_EN_PLUS)
_stemmer, _stemming = Stemmer.Stemmer("english"), threading.Lock()


def terms(text: str) -> list[str]:
    """English stems without stop words. Chinese has no spaces, so it gives each character and each pair."""
    found: list[str] = []
    for word in split_words(unicodedata.normalize("NFKC", text)):
        if has_chinese(word):
            found += [*word, *(word[at : at + 2] for at in range(len(word) - 1))]
        elif (word := word.lower()) not in _STOP_WORDS:
            found.append(_stem(word[:64]))
    return found


def is_chinese(found: Sequence[str]) -> bool:
    """Whether these terms are of a Chinese text, which may well have English words in it."""
    return sum(map(has_chinese, found)) > 0.3 * len(found)


@lru_cache(maxsize=50_000)
def _stem(word: str) -> str:
    with _stemming:
        return str(_stemmer.stemWord(word))


class KeywordIndex:
    """`documents` and `names` hold the terms of each tool, and of its name alone."""

    def __init__(self, documents: Sequence[list[str]], names: Sequence[list[str]]) -> None:
        self._count = len(documents)
        self._bm25 = bm25s.BM25()
        self._bm25.index([document or ["_"] for document in documents], show_progress=False)
        holders = Counter(term for document in documents for term in set(document))
        self._names = []
        for name in names:
            rarity = {term: math.log1p(len(names) / (1 + holders[term])) for term in name}
            self._names.append([(term, own / (1 + sum(rarity.values()))) for term, own in rarity.items()])

    def bm25(self, request: Sequence[str]) -> Floats:
        return np.asarray(self._bm25.get_scores(list(request)) if request else np.zeros(self._count), np.float32)

    def names(self, request: Sequence[str], among: Sequence[int]) -> Floats:
        """How much of each tool's name the request says, rare words counting most."""
        said = set(request)
        return np.array([sum(share for term, share in self._names[at] if term in said) for at in among], np.float32)
