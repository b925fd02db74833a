"""What routing has learned."""

import time
from dataclasses import dataclass, field
from typing import Literal

Source = Literal["taught", "miss", "call"]


@dataclass(frozen=True)
class Example:
    """A request, and the tool that served it. `source` is `learn`, a recovered miss, or any successful call."""

    query: str
    tool: str
    user: str | None
    source: Source
    learned_at: float = field(default_factory=time.time, compare=False)

    @property
    def is_from_owner(self) -> bool:
        return self.source == "taught" and self.user is None
