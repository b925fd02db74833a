"""Tells small talk from a short request. Neither says much, so a poor score cannot."""

import re

import numpy as np

from agent_reach.routing.encoders.encoder import Encoder, Encoding
from agent_reach.routing.index import Signals
from agent_reach.routing.vectors import VectorCache

_PHRASES = (
    "Hello!|Hi there, how are you?|What's up?|How is it going?|Good morning.|Good night, goodbye.|See you later.|"
    "Thank you very much.|Thanks, that is all.|thx|OK, got it.|Great, well done!|You are wonderful.|"
    "Haha, that is funny.|Sorry about that.|Never mind.|Who are you?|What is your name?|Are you a robot?|"
    "Are you there?|Nice to meet you.|Have a nice day.|I am bored, let us chat.|I feel happy today.|I am so tired.|"
    "Tell me a joke.|你好|早上好|在吗？|谢谢你|辛苦了|再见|好的，知道了|哈哈哈|没事了|你是谁？|最近怎么样？|吃饭了吗？"
)
_CLAUSE_END = re.compile(r"[,.!?;，。！？；\n]+")
_LONGEST = 80  # characters
_ALIKE = 0.62
_CLEARLY_NEARER = 0.15
_SHARES_WORDS = 0.3


class SmallTalk:
    def __init__(self, encoder: Encoder, cache: VectorCache) -> None:
        self._encoder = encoder
        self._vectors = np.array([stored.pooled for stored in cache.get(_PHRASES.split("|")).values()])

    def holds(self, request: str, encoding: Encoding, signals: Signals) -> bool:
        """Only if no tool is for it, as one for jokes would be, and no clause of it asks for anything."""
        nearest_tool = float(signals.measures["whole"].max())
        if len(request) > _LONGEST or self._likeness(encoding) < max(_ALIKE, nearest_tool + _CLEARLY_NEARER):
            return False
        if signals.measures["words"].max() > _SHARES_WORDS and signals.measures["name"].max() > 0:
            return False
        clauses = [clause for clause in _CLAUSE_END.split(request) if clause.strip()]
        return len(clauses) < 2 or all(
            self._likeness(each) >= _ALIKE for each in self._encoder.encode_requests(clauses)
        )

    def _likeness(self, encoding: Encoding) -> float:
        return float((self._vectors @ encoding.pooled).max())
