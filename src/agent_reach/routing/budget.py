"""How many tokens the tools of one request may take."""

import re
from typing import NamedTuple

from agent_reach.config import ReachConfig

_SHARES = (0.6, 0.8, 1.0)  # for a request that asks for one thing, two, and more

_NEXT_ASK = re.compile(
    r"[?!;。？！；\n]|\.\s|\b(?:and|also|then|plus|after that|as well as)\b"
    r"|还有|另外|然后|并且|同时|以及|顺便|接着|[，,]\s*[再并]",
    re.IGNORECASE,
)


class Budget(NamedTuple):
    """Core tools and the best match may go up to `ceiling`. The others stay within `allowance`."""

    allowance: int
    ceiling: int

    @classmethod
    def of(cls, config: ReachConfig, request: str, tokens_used: int) -> "Budget":
        # Results and the answer need most of the room. A full window still gets tools: old messages can give way.
        least = min(config.context_budget_tokens // 3, config.context_window // 8)
        ceiling = min(config.context_budget_tokens, max((config.context_window - tokens_used) // 3, least))
        asks = sum(len(part.strip()) > 3 for part in _NEXT_ASK.split(request))
        return cls(int(ceiling * _SHARES[min(max(asks, 1), len(_SHARES)) - 1]), ceiling)

    @property
    def whole(self) -> "Budget":
        return Budget(self.ceiling, self.ceiling)
