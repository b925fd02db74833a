"""Turns measures into a score, and scores into the chance that each tool is needed."""

import numpy as np

from agent_reach.routing.encoders.encoder import Floats
from agent_reach.routing.index import Signals

WEIGHTS = {"purpose": 11, "parameters": 4.5, "claim": 4.5, "length": 1, "name": 2, "words_squared": 6, "phrase": 4}
KEYWORD_WEIGHTS = {"words": 8, "name": 2}


def confidences(signals: Signals) -> Floats:
    weights = WEIGHTS if "purpose" in signals.measures else KEYWORD_WEIGHTS
    scores = np.sum([weight * signals.measures[name] for name, weight in weights.items()], axis=0)
    odds = np.exp(scores - scores.max())
    chances: Floats = odds / odds.sum()
    return chances if weights is WEIGHTS else chances * (scores > 0)
