"""Finds the tools that have every word of a search, best match first."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from agent_reach.catalog.definitions import first_sentence
from agent_reach.catalog.tool import Tool
from agent_reach.stemming import stem
from agent_reach.text import has_chinese, split_words


class _SearchedText(NamedTuple):
    """A text to search, with the stems of its words."""

    text: str
    words: frozenset[str]

    def has(self, word: str) -> bool:
        """Chinese has no spaces, so a run counts if each of its characters is in a pair that the text has."""
        if not has_chinese(word):
            return word in self.words
        is_found = [word[at : at + 2] in self.text for at in range(max(1, len(word) - 1))]
        return all(any(is_found[max(0, at - 1) : at + 1]) for at in range(len(word)))


def search_tools(tools: Iterable[Tool], query: str) -> list[Tool]:
    """Return the matching tools. A word counts most in the name, then in the keywords and the first sentence.

    English words match whole, in any inflection. Among equal matches, the shorter name comes first.
    """
    words, whole = _words(query), query.strip().casefold()
    ranks = {}
    for tool in tools:
        fields = _fields(tool)
        places = [next((at for at, field in enumerate(fields) if field.has(word)), None) for word in words]
        is_named = whole in (tool.key.casefold(), tool.name.casefold(), tool.name.casefold().partition("__")[2])
        if is_named or (places and None not in places):
            ranks[tool] = (
                not is_named,
                sum(filter(None, places)),
                len(split_words(tool.name)),
                len(tool.name),
                tool.name,
            )
    return sorted(ranks, key=ranks.__getitem__)


def _fields(tool: Tool) -> list[_SearchedText]:
    """Only a name is also split where its case changes, so that `git` finds `gitLog` but not "GitHub" in a sentence."""
    name = " ".join([tool.key, *split_words(tool.name)])
    texts = name, " ".join(tool.keywords), first_sentence(tool.description), f"{tool.description} {tool.when_to_use}"
    return [_SearchedText(text, _words(text)) for text in texts]


@lru_cache(maxsize=50_000)
def _words(text: str) -> frozenset[str]:
    return frozenset(map(stem, split_words(unicodedata.normalize("NFKC", text).casefold())))
