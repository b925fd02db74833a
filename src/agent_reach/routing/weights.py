"""What each measure is worth. One set of weights serves every catalogue."""

from typing import NamedTuple


class Weights(NamedTuple):
    """Three linear models: a tool's `score`, and the log-odds that any tool `fits` and that this one is `needed`.

    `cutoff` is the default for `router_cutoff`. benchmarks/fit.py fits the rest.
    """

    score: dict[str, float]
    fits: dict[str, float]
    needed: dict[str, float]
    cutoff: float


DEFAULT = Weights(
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
    cutoff=0.055,
)

# These two were fitted with granite-embedding-107m-multilingual. Other models differ, hence the low cut-off.
LOCAL = Weights(
    score={
        "purpose": 12.5,
        "parameters": 9.4,
        "claim": 3.5,
        "length": 0.3,
        "name": 4.8,
        "words_squared": 10.0,
        "whole": 15.6,
    },
    fits={"one": -3.11, "score": 0.37, "size": -0.77, "name": -0.03, "unmet": 4.04, "unmet_terms": -2.24},
    needed={"one": -5.93, "score": 0.05, "lead": 0.23, "share": 1.29, "log_share": 0.14, "place": -0.78, "size": 1.14},
    cutoff=0.01,
)

ENDPOINT = Weights(
    score={"name": 6.3, "words_squared": 13.0, "whole": 29.5},
    fits={"one": -3.09, "score": 0.38, "size": -0.56, "name": 0.26, "unmet": 4.18, "unmet_terms": -2.45},
    needed={"one": -6.06, "score": 0.04, "lead": 0.25, "share": 1.65, "log_share": 0.17, "place": -0.59, "size": 1.19},
    cutoff=0.01,
)

KEYWORDS = Weights(
    score={"name": 5.6, "words": 17.6},
    fits={"one": 0.28, "score": 0.23, "size": -0.39, "name": 1.79, "unmet": 2.44, "unmet_terms": -2.03},
    needed={"one": -4.78, "score": 0.05, "lead": 0.3, "share": 1.05, "log_share": 0.29, "place": -0.26, "size": 0.93},
    cutoff=0.01,
)

BY_KIND = {"default": DEFAULT, "local": LOCAL, "endpoint": ENDPOINT}
