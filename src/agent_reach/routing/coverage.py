"""Compares a request with tools token by token.

One vector for a whole request blurs it when it asks for three things. So each token of a tool's text
looks for its best match among the request's tokens instead, and the tools compete for those tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agent_reach.routing.encoders.encoder import Encoding, Floats
from agent_reach.routing.entries import Entry
from agent_reach.routing.vectors import TOKEN_SCALE, Stored

_TEXTS_AT_ONCE = 8
_SHARPNESS = 16
# A rival that matches every token this well, so that in a small catalogue nobody wins a token by default.
_NOBODY = 0.4


class Coverage(NamedTuple):
    """A value for each tool."""

    purpose: Floats
    parameters: Floats
    claim: Floats
    length: Floats


class TokenIndex:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self._vectors = [entry.vectors for entry in entries]
        highest = max(int(text.ids.max()) for texts in self._vectors for text in texts)
        holders = np.zeros(highest + 1)
        for _, description, *_ in self._vectors:
            holders[description.ids] += 1
        # A token counts for more the fewer tools have it, and the rarer it is in the language: ids go by frequency.
        weights = np.log1p(len(entries) / (1 + holders)) * np.log(np.arange(highest + 1) + 2)
        self._weights = weights.astype(np.float32)

    def compare(self, request: Encoding, among: Sequence[int]) -> Coverage:
        texts = [text for index in among for text in self._vectors[index]]
        lengths = np.array([len(text.ids) for text in texts])
        starts, firsts = _starts(lengths), _starts(np.array([len(self._vectors[index]) for index in among]))
        cosines = _cosines(request.tokens, texts, starts, int(lengths.sum()))
        weights = self._weights[np.concatenate([text.ids for text in texts])]
        covered: Floats = np.add.reduceat(cosines.max(axis=0) * weights, starts)
        covered /= np.add.reduceat(weights, starts)
        parameters = covered[firsts]
        covered[firsts] = -1
        matches = np.maximum.reduceat(cosines, starts[firsts], axis=1).T
        length = np.log(lengths[firsts + 1], dtype=np.float32)
        return Coverage(np.maximum.reduceat(covered, firsts), parameters, _claims(matches), length)


def _cosines(request: Floats, texts: list[Stored], starts: NDArray[np.int_], total: int) -> Floats:
    """A row for each token of the request. A few texts at a time, so that their floats stay in the CPU's cache."""
    scaled = np.ascontiguousarray(request.T) / np.float32(TOKEN_SCALE)
    cosines = np.empty((total, len(request)), np.float32)
    for at in range(0, len(texts), _TEXTS_AT_ONCE):
        tokens = np.concatenate([text.tokens for text in texts[at : at + _TEXTS_AT_ONCE]], dtype=np.float32)
        np.matmul(tokens, scaled, out=cosines[starts[at] : starts[at] + len(tokens)])
    return np.ascontiguousarray(cosines.T)


def _claims(matches: Floats) -> Floats:
    """How much of the request each tool explains better than the others. A row holds its best match for each token."""
    bids = np.exp(_SHARPNESS * matches)
    shares = bids / (bids.sum(axis=0) + np.float32(np.exp(_SHARPNESS * _NOBODY)))
    claims: Floats = np.sqrt(shares @ matches.max(axis=0) ** 2 / matches.shape[1] ** 0.5)
    return claims


def _starts(lengths: NDArray[np.int_]) -> NDArray[np.int_]:
    return np.cumsum(lengths) - lengths
