"""The command that approves a parked call, written to work from any folder."""

import shlex
from pathlib import Path

from agent_reach.catalog.hints import defining_function
from agent_reach.catalog.tool import Tool
from agent_reach.config import find_config_file


def approving_command(call_id: str, tool: Tool, tool_files: list[str], state: Path) -> str:
    code = tool.handler.code if tool.handler else None
    own_file = getattr(defining_function(code), "__globals__", {}).get("__file__") if callable(code) else None
    files = tool_files or [str(Path(own_file).resolve()) if own_file else "FILE"]
    words = ["reach", "approvals", "approve", call_id, "--state", str(state)]
    words += [word for file in files for word in ("--tools", file)]
    config = find_config_file()
    return (f"REACH_CONFIG={shlex.quote(str(config))} " if config else "") + shlex.join(words)
