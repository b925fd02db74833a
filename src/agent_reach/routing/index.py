"""Measures how well each tool of a catalogue fits a passage. What the measures are worth is for `scoring`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agent_reach.catalog.tokens import count_tokens
from agent_reach.routing.coverage import TokenIndex
from agent_reach.routing.encoders.encoder import Encoding, Floats, unit
from agent_reach.routing.entries import Entry, Passage
from agent_reach.routing.keywords import KeywordIndex, is_chinese

SHORTLIST = 40

_STRIDE = 4  # tokens; a phrase is twice as long
_BM25_DAMPING = 5


class Signals(NamedTuple):
    """`among` are the shortlisted tools' positions in the index, and each measure has a value for each of them.

    `size` and `terms` count the passage's tokens and keywords. `same_language` is the share of those tools
    that are written in its language, and `familiarity` of those that also have parameters, and so many words.
    """

    among: list[int]
    measures: dict[str, Floats]
    size: int
    terms: int
    same_language: float
    familiarity: float


class Index:
    def __init__(self, entries: Sequence[Entry], *, by_phrase: bool) -> None:
        self._by_phrase = by_phrase
        self.tools = [entry.tool for entry in entries]
        self._keywords = KeywordIndex([entry.terms for entry in entries], [entry.name_terms for entry in entries])
        self._in_chinese = np.array([entry.in_chinese for entry in entries])
        self._detailed = np.array([bool(tool.parameters.get("properties")) for tool in self.tools])
        if entries[0].vectors:
            self._tokens = TokenIndex(entries) if len(entries[0].vectors[0].ids) else None
            self._views = np.array([view.pooled for entry in entries for view in entry.vectors[1:]]).T.copy()
            self._first_views = np.cumsum([0, *(len(entry.vectors) - 1 for entry in entries[:-1])])

    def measure(
        self, passage: Passage, allowed: NDArray[np.bool_], count: int = SHORTLIST, bonus: Floats | float = 0
    ) -> Signals:
        """Cheap measures pick `count` of the allowed tools, so the dear ones cost the same in any catalogue."""
        bm25 = self._keywords.bm25(passage.terms) * allowed
        # Against the best score, so that a match by chance stays small where the languages differ.
        words = bm25 / (bm25.max() + _BM25_DAMPING)
        measures = {"words": words, "words_squared": words**2}
        promise = 3 * words + 6 * words**2 + bonus
        if passage.encoding is not None:
            measures["whole"], measures["phrase"] = self._cosines(passage.encoding)
            promise += 8 * (measures["whole"] + measures["phrase"])
        among = _best(np.where(allowed, promise, -np.inf), min(count, int(allowed.sum())))
        measures = {name: values[among] for name, values in measures.items()}
        measures["name"] = self._keywords.names(passage.terms, among)
        if passage.encoding is not None and self._tokens is not None:
            measures |= self._tokens.compare(passage.encoding, among)._asdict()
            size = len(passage.encoding.ids)
        else:
            size = count_tokens(passage.text) + 1
        same = self._in_chinese[among] == is_chinese(passage.terms)
        familiar = same & self._detailed[among]
        return Signals(among, measures, size, len(passage.terms), float(same.mean()), float(familiar.mean()))

    def _cosines(self, request: Encoding) -> tuple[Floats, Floats]:
        """Each tool's cosine with the whole request, and with the phrase of it that is nearest."""
        if not self._by_phrase:
            whole = self._by_tool(request.pooled @ self._views)
            return whole, whole
        offsets = np.arange(len(request.ids)) - np.arange(0, max(1, len(request.ids) - _STRIDE), _STRIDE)[:, np.newaxis]
        phrases = unit(((offsets >= 0) & (offsets < 2 * _STRIDE)).astype(np.float32) @ request.tokens)
        cosines = np.vstack([request.pooled, phrases]) @ self._views
        return self._by_tool(cosines[0]), self._by_tool(cosines[1:].max(axis=0))

    def _by_tool(self, by_view: Floats) -> Floats:
        return by_view if len(by_view) == len(self.tools) else np.maximum.reduceat(by_view, self._first_views)


def _best(scores: NDArray[np.floating], count: int) -> list[int]:
    top = np.sort(np.argpartition(-scores, count - 1)[:count])
    best: list[int] = top[np.argsort(-scores[top], kind="stable")].tolist()
    return best
