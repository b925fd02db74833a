"""Reduces English words to their stems, for routing by keywords and for the search of events."""

from functools import lru_cache

import Stemmer

from agent_reach import forks

_stemmer = Stemmer.Stemmer("english", 0)
_stemmer_lock = forks.Lock()


@lru_cache(maxsize=50_000)
def stem(word: str) -> str:
    """The English stem of a word in lower case."""
    with _stemmer_lock:
        return str(_stemmer.stemWord(word[:64]))
