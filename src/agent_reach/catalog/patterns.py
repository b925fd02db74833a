"""The `overrides` setting: options for all the tools of a server, or whose names fit a pattern."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from agent_reach.catalog.naming import tidied
from agent_reach.catalog.options import check_options
from agent_reach.catalog.tool import Tool
from agent_reach.errors import ConfigError, DefinitionError


class Patterns:
    """A tool's own name wins over a pattern, a later pattern over an earlier one, and all over a server's name."""

    def __init__(self, overrides: Mapping[str, Mapping[str, Any]]) -> None:
        self._overrides = overrides
        self._patterns = [key for key in overrides if set(key) & set("*?[")]
        self._by_source = {tidied(key): key for key in overrides if key not in self._patterns}
        for key, options in overrides.items():
            if "version" in options:
                raise ConfigError(f"Bad setting. overrides: {key!r} cannot change a tool's version.")
            try:
                check_options(key, {name: value for name, value in options.items() if name != "description"})
            except DefinitionError as error:
                raise ConfigError(f"Bad setting. overrides: {error}") from None

    @property
    def make_core_tools(self) -> bool:
        return any("priority" in options for options in self._overrides.values())

    def unused(self, tools: Iterable[Tool]) -> list[str]:
        used = {key for tool in tools for key in self._keys_for(tool)}
        return [key for key in self._overrides if key not in used]

    def options_for(self, tool: Tool) -> dict[str, Any]:
        return {name: value for key in self._keys_for(tool) for name, value in self._overrides[key].items()}

    def _keys_for(self, tool: Tool) -> list[str]:
        if not self._overrides:
            return []
        source = self._by_source.get(tool.handler.source) if tool.handler and tool.handler.source else None
        fitting = [pattern for pattern in self._patterns if fnmatchcase(tool.name, pattern)]
        return [key for key in [source, *fitting, tool.name, tool.key] if key is not None and key in self._overrides]
