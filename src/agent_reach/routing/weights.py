"""What each measure is worth. One set of weights serves every catalogue."""

from typing import NamedTuple


class Weights(NamedTuple):
    """Three linear models: a tool's `score`, and the log-odds that any tool `fits` and that this one is `needed`."""

    score: dict[str, float]
    fits: dict[str, float]
    needed: dict[str, float]


TOKENS = Weights(
    score={
        "purpose": 15.7,
        "parameters": 7.8,
        "claim": 7.2,
        "length": 1.5,
        "name": 3.0,
        "words_squared": 6.7,
        "phrase": 8.7,
    },
    fits={"one": -4.5, "score": 0.4, "size": -1.41, "name": 0.65, "unmet": 4.55, "unmet_terms": -2.47},
    needed={"one": -6.2, "score": 0.11, "lead": 0.21, "share": 1.09, "log_share": 0.18, "place": -0.55, "size": 0.72},
)

KEYWORDS = Weights(
    score={"words": 8, "name": 2},
    fits={"one": -2.0, "score": 1.0},
    needed={"one": -3.0, "score": 0.3, "lead": 0.3, "share": 2.0, "place": -0.5},
)
