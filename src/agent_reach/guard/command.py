"""The command that approves a parked call, written to work from any folder."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from agent_reach.catalog.annotations import defining_function
from agent_reach.catalog.tool import Tool
from agent_reach.config import find_config_file
from agent_reach.state.state import State


@dataclass
class ApprovingCommand:
    """`files` holds the keys of the tools that each file gave. `options` are those of the command that is running."""

    state: State
    files: dict[str, set[str]] = field(default_factory=dict)
    options: list[str] = field(default_factory=list)

    def written(self, call_id: str, tool: Tool) -> str | None:
        """None for a state in memory, which no other process can reach."""
        if self.state.location.is_in_memory:
            return None
        files = list(self.files)
        is_served = tool.handler is not None and bool(tool.handler.source)
        if not is_served and not any(tool.key in keys for keys in self.files.values()):
            files.append(_file_of(tool))
        words = ["reach", "approvals", "approve", call_id, *self.state.options, *self.options]
        words += [word for file in dict.fromkeys(files) for word in ("--tools", file)]
        config = find_config_file()
        return (f"REACH_CONFIG={shlex.quote(str(config))} " if config else "") + shlex.join(words)


def _file_of(tool: Tool) -> str:
    code = tool.handler.code if tool.handler else None
    file = getattr(defining_function(code), "__globals__", {}).get("__file__") if callable(code) else None
    return str(Path(file).resolve()) if file else "FILE"
