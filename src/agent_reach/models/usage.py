"""What a provider says it has charged for."""

from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Usage:
    """`input_tokens` is the whole input. Of it, `cached_tokens` were read from the cache, and `cache_write_tokens`
    written to it. A server that reports nothing counts only in `requests`.
    """

    requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def _attributes(self) -> dict[str, int]:
        """As OpenTelemetry names them."""
        return {
            "gen_ai.usage.input_tokens": self.input_tokens,
            "gen_ai.usage.cache_read.input_tokens": self.cached_tokens,
            "gen_ai.usage.cache_creation.input_tokens": self.cache_write_tokens,
            "gen_ai.usage.output_tokens": self.output_tokens,
        }


def count_at(reported: object, *path: str) -> int:
    """Servers leave out, or give as null, whichever of these figures they like."""
    for key in path:
        reported = reported.get(key) if isinstance(reported, dict) else None
    return reported if isinstance(reported, int) else 0
