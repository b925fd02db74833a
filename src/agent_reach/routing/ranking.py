"""Orders the tools that a caller may use by how well they fit a request."""

import threading
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from agent_reach.catalog.encoding import encodable
from agent_reach.catalog.tool import Tool
from agent_reach.config import ReachConfig
from agent_reach.routing.encoders.loading import cache_folder, load_encoder
from agent_reach.routing.entries import Entry, Passage, read_entries
from agent_reach.routing.index import SHORTLIST, Index
from agent_reach.routing.route import Match, Ranking
from agent_reach.routing.scoring import judge
from agent_reach.routing.shelf import Shelf, View
from agent_reach.routing.vectors import VectorCache
from agent_reach.routing.weights import KEYWORDS, TOKENS

_NAMED = 0.99


class Ranker:
    def __init__(self, config: ReachConfig) -> None:
        self._encoder = load_encoder(config)
        self._cache = VectorCache(self._encoder, cache_folder(config)) if self._encoder else None
        self._entries: dict[Tool, Entry] = {}
        self._indexed: tuple[Shelf, Index] | None = None
        self._lock = threading.Lock()
        self._read = lru_cache(maxsize=64)(self._passage)  # a follow-up reads the requests before it again

    @property
    def by_keywords(self) -> bool:
        return self._encoder is None

    def rank(self, request: str, view: View, count: int) -> Ranking:
        """The best `count`, those named outright first."""
        signals = self._index(view.shelf).measure(self._read(request), _allowed(view), max(SHORTLIST, count))
        verdict = judge(signals, KEYWORDS if self.by_keywords else TOKENS)
        named = view.named_in(request)
        chances = dict.fromkeys(named, _NAMED)
        for position, needed in zip(verdict.order[:count], verdict.needed, strict=False):
            chances.setdefault(view.shelf.tools[position], min(verdict.fits * needed, _NAMED))
        matches = [Match(tool.name, confidence, tool) for tool, confidence in chances.items()]
        return Ranking(matches[:count], max(verdict.fits, _NAMED if named else 0))

    def _passage(self, request: str) -> Passage:
        return Passage.of(request, self._encoder.encode_request(encodable(request)) if self._encoder else None)

    def _index(self, shelf: Shelf) -> Index:
        with self._lock:
            if self._indexed is None or self._indexed[0] is not shelf:
                known = self._entries | read_entries((t for t in shelf.tools if t not in self._entries), self._cache)
                self._entries = {tool: known[tool] for tool in shelf.tools}
                self._indexed = shelf, Index(list(self._entries.values()))
            return self._indexed[1]


def _allowed(view: View) -> NDArray[np.bool_]:
    allowed = np.ones(len(view.shelf.tools), bool)
    allowed[[view.shelf.positions[tool] for tool in view.hidden]] = False
    return allowed
