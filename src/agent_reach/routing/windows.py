"""Splits a long request into passages that the encoder can read."""

import re
from collections.abc import Iterator
from itertools import pairwise

from agent_reach.routing.encoders.encoder import Encoder

_AFTER_A_SENTENCE = re.compile(r"(?<=[\n。！？])|(?<=[.!?] )")
_PASTED_LINES = 4
_AT_EACH_END = 3  # a greeting, the ask and thanks
_LONGEST_PIECE = 200  # characters


def passages_of(request: str, encoder: Encoder | None) -> list[str]:
    """Its windows, and the sentences at its ends alone, since that is where people ask about what they paste."""
    fits = encoder.fits(request, whole_request=True) if encoder else True
    if fits and request.strip().count("\n") + 1 < _PASTED_LINES:
        return [request]
    pieces = [piece for piece in _pieces(request) if piece.strip()] or [request]
    windows = [request] if fits or encoder is None else _windows(pieces, encoder)
    return list(
        dict.fromkeys([*windows, *(piece.strip() for piece in (*pieces[:_AT_EACH_END], *pieces[-_AT_EACH_END:]))])
    )


def _pieces(request: str) -> Iterator[str]:
    for sentence in _AFTER_A_SENTENCE.split(request):
        # Counted from its end, so that an ask after a long run of text stays in one piece.
        ends = range(len(sentence), 0, -_LONGEST_PIECE // 2) if len(sentence) > _LONGEST_PIECE else [len(sentence)]
        yield from (sentence[start:end] for start, end in pairwise([0, *reversed(ends)]))


def _windows(pieces: list[str], encoder: Encoder) -> list[str]:
    windows = [pieces[0]]
    for piece in pieces[1:]:
        if encoder.fits(windows[-1] + piece):
            windows[-1] += piece
        else:
            windows.append(piece)
    return windows
