"""Asks an MCP server for all of its tools."""

import logging
from typing import Any

from mcp import Client
from mcp.types import Tool
from pydantic import ValidationError

log = logging.getLogger("agent_reach.sources")

MAX_PAGES = 1000
MAX_TOOLS = 20_000


async def list_all(client: Client, server: str) -> list[dict[str, Any]]:
    """Definitions as they were sent, one for each name."""
    listed: dict[str, dict[str, Any]] = {}
    cursor: str | None = None
    cursors: set[str] = set()
    while True:
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            listed.setdefault(tool.name, tool.model_dump(by_alias=True, mode="json", exclude_unset=True))
        if (cursor := page.next_cursor) is None:  # an empty text is a cursor like any other
            return list(listed.values())
        if cursor in cursors or len(cursors) >= MAX_PAGES or len(listed) >= MAX_TOOLS:
            log.warning("The list of the MCP server %s does not end. Its first %d tools are used.", server, len(listed))
            return list(listed.values())
        cursors.add(cursor)


async def mending_lists(message: Any, call_next: Any) -> Any:
    """The SDK refuses a whole page for one tool that breaks the specification, as many servers' tools do."""
    result = await call_next(message)
    if message.method == "tools/list" and isinstance(result.get("tools"), list):
        result["tools"] = [mended for tool in result["tools"] if (mended := _mended(tool))]
    return result


def _mended(tool: Any) -> dict[str, Any] | None:
    try:
        mended = {key: tool[key] for key in ("name", "title", "description", "annotations") if tool.get(key)}
        mended["inputSchema"] = {"type": "object"} | (tool.get("inputSchema") or {})
        Tool.model_validate(mended, strict=True)
        if mended["inputSchema"]["type"] == "object":
            return mended
    except (AttributeError, TypeError, ValidationError):
        pass
    log.warning("An MCP server lists a tool that cannot be read, and it is left out: %.200r", tool)
    return None
