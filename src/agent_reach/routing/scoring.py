"""Turns measures into an order, the chance that any tool fits, and the chance that each one is needed."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from agent_reach.routing.index import Signals
from agent_reach.routing.weights import Weights

Features = dict[str, Any]

_FIELD = 8  # a tool's lead is over the tool in this place


class Verdict(NamedTuple):
    """`order` holds positions in the index, best first. `needed` supposes that some tool fits."""

    order: list[int]
    needed: list[float]
    fits: float


def judge(signals: Signals, weights: Weights, learned: ArrayLike, doubts: ArrayLike) -> Verdict:
    """`learned` points add to a score. `doubts` take from it, but cannot make a request fit less."""
    scores = weigh(signals.measures, weights.score) + learned
    fits = _chance(weigh(request_features(signals, scores), weights.fits))
    scores -= doubts
    order = np.argsort(-scores, kind="stable")
    needed = _chance(weigh(tool_features(signals, scores[order]), weights.needed))
    needed /= min(1, max(needed.sum(), 1e-12))  # if some tool fits, their chances add up to at least one
    return Verdict([signals.among[at] for at in order.tolist()], needed.tolist(), float(fits))


def request_features(signals: Signals, scores: NDArray[np.floating]) -> Features:
    """A long request matches more by chance. And where it could share words with a tool, sharing none tells."""
    unmet = signals.familiarity * (1 - float(signals.measures["words"].max()))
    return {
        "one": 1.0,
        "score": float(scores.max()),
        "size": math.log(signals.size),
        "name": float(signals.measures["name"].max()),
        "unmet": unmet,
        "unmet_terms": unmet * math.log1p(signals.terms),
    }


def tool_features(signals: Signals, descending: NDArray[np.floating]) -> Features:
    """A long request may ask for several things, so the tools behind the first keep a chance."""
    behind = descending - descending[0]
    log_share = behind - np.log(np.exp(behind).sum())
    return {
        "one": 1.0,
        "score": descending,
        "lead": descending - descending[:_FIELD][-1],
        "share": np.exp(log_share),
        "log_share": log_share,
        "place": np.log1p(np.arange(len(descending))),
        "size": math.log(signals.size),
    }


def weigh(features: Mapping[str, Any], weights: Mapping[str, float]) -> Any:
    return sum(weight * features[name] for name, weight in weights.items())


def _chance(log_odds: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(log_odds / 2)
