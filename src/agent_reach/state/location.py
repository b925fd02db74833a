"""Where a state is: in memory, in a file, or on a PostgreSQL server."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from agent_reach.errors import ConfigError

_SECRET = re.compile(r"(?<=://)([^:/@]*):.*(?=@)|[?&](?:ssl)?password=[^&]*")


@dataclass(frozen=True)
class Location:
    path: Path | None = None
    url: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, written: str | None) -> "Location":
        scheme, is_url, rest = (written or "").strip().partition("://")
        if not is_url:
            return cls(None if written in (None, "", ":memory:") else Path(str(written)).expanduser().resolve())
        if scheme.lower().partition("+")[0] not in ("postgresql", "postgres"):
            raise ConfigError(f"state must be the path of a SQLite file or a postgresql:// URL, not a {scheme} URL.")
        return cls(url=f"postgresql://{rest}")

    def __str__(self) -> str:
        """With no password."""
        return _SECRET.sub(lambda match: match[1] or "", self.url) if self.url else str(self.path or "memory")

    @property
    def is_in_memory(self) -> bool:
        return self.path is None and self.url is None

    @property
    def options(self) -> list[str]:
        """For a command that is printed. A URL with a password is left to the settings that gave it."""
        return ["--state", str(self)] if self.url in (None, str(self)) else []
