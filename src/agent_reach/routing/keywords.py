"""Matches a request's words with those of tools, in English and Chinese."""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import bm25s
import numpy as np
from bm25s.stopwords import STOPWORDS_EN_PLUS

from agent_reach.routing.encoders.base import Floats
from agent_reach.stemming import stem
from agent_reach.text import has_chinese, split_words

logging.getLogger("bm25s").setLevel(logging.NOTSET)  # it sets itself to DEBUG, into every application's log

MAX_LACKING_WORDS = 20

# Chinese has no spaces, so a run is parted at the words that only ask, point or join.
_BETWEEN_CHINESE_WORDS = re.compile(
    "帮我|帮忙|麻烦|请问|一下|看看|什么|怎么样|怎么|多少|有没有|是不是|能不能|要不要|可以|现在|还有|[我你他她它]们?|[这那哪][个些里]?"
    "|[的了吗呢吧啊呀么把给请是和或都也就很]"
)
_LONGEST_CHINESE_WORD = 4
_STOP_WORDS = frozenset(STOPWORDS_EN_PLUS)


def terms(text: str) -> list[str]:
    """Return the search terms of a text: English stems without stop words, and each Chinese character and pair."""
    found: list[str] = []
    for word in split_words(unicodedata.normalize("NFKC", text)):
        if has_chinese(word):
            found += [*word, *(word[at : at + 2] for at in range(len(word) - 1))]
        elif (word := word.lower()) not in _STOP_WORDS:
            found.append(stem(word))
    return found


def is_chinese(found: Sequence[str]) -> bool:
    """Whether these terms are of a Chinese text, which may well have English words in it."""
    return sum(map(has_chinese, found)) > 0.3 * len(found)


class KeywordIndex:
    """Scores tools by keywords. `documents` and `names` hold the terms of each tool, and of its name alone."""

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
        """Each tool's BM25 score for these terms."""
        return np.asarray(self._bm25.get_scores(list(request)) if request else np.zeros(self._count), np.float32)

    def names(self, request: Sequence[str], among: Sequence[int]) -> Floats:
        """How much of each tool's name the request says, rare words counting most."""
        request_terms = set(request)
        return np.array(
            [sum(share for term, share in self._names[at] if term in request_terms) for at in among], np.float32
        )


def matched_words(request: str, text: str) -> list[str]:
    """The request's words that `text` has, as typed. Chinese gives pairs of characters, joined if they overlap."""
    known = set(terms(text))
    found = []
    for word in _words(request):
        if not has_chinese(word):
            if known.intersection(terms(word)):
                found.append(word)
            continue
        is_kept = [
            any(word[at : at + 2] in known for at in (i - 1, i) if 0 <= at < len(word) - 1) for i in range(len(word))
        ]
        found += "".join(c if kept else " " for c, kept in zip(word, is_kept, strict=True)).split()
    return list(dict.fromkeys(found))


def lacking_words(request: str, text: str) -> list[str]:
    """The request's words that `text` lacks and that could describe a tool, which numbers and ids cannot."""
    known = set(terms(text))
    found = []
    for word in _words(request):
        if has_chinese(word):
            pieces = [piece for run in _BETWEEN_CHINESE_WORDS.split(word) for piece in _pieces(run)]
            found += [piece for piece in pieces if len(piece) > 1 and not known.issuperset(terms(piece))]
        elif word.isalpha() and 2 < len(word) < 30 and not known.issuperset(terms(word)):
            found.append(word.lower())
    return list(dict.fromkeys(found))[:MAX_LACKING_WORDS]


def _words(text: str) -> list[str]:
    return split_words(unicodedata.normalize("NFKC", text))


def _pieces(run: str) -> list[str]:
    """Most Chinese words have two characters, so a long run is cut at even places."""
    return (
        [run[at : at + _LONGEST_CHINESE_WORD] for at in range(0, len(run), _LONGEST_CHINESE_WORD)]
        if len(run) > 6
        else [run]
    )
