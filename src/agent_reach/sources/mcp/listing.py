"""Asks an MCP server for all of its tools."""

import logging
from typing import Any

from mcp import Client

log = logging.getLogger("agent_reach.sources")

MAX_PAGES = 1000
MAX_TOOLS = 20_000


async def list_all(client: Client, server: str) -> list[dict[str, Any]]:
    """Definitions as they were sent, one for each name."""
    if client.server_capabilities.tools is None:
        return []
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
