from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent_reach.background import BackgroundLoop
from agent_reach.catalog.tool import Tool
from agent_reach.sources.openapi.options import ApiOptions


class Api:
    """`document` is None where `location` is a URL to fetch it from. Raises `DefinitionError`."""

    def __init__(
        self, location: Path | str, document: Mapping[str, Any] | None, options: ApiOptions, loop: BackgroundLoop
    ) -> None:
        self.tools: list[Tool] = []
        raise NotImplementedError

    def close(self) -> None:
        """Blocks until its connections are closed. It is called off the loop."""
