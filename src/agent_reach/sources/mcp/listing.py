"""Asks an MCP server for all of its tools."""

import logging
from functools import partial
from typing import Any

from mcp import Client
from mcp.types.methods import validate_server_result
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
        fits = partial(_fits, message.context.protocol_version, result)
        result["tools"] = list(filter(fits, map(_mended, result["tools"])))
    return result


def _mended(tool: Any) -> Any:
    if not isinstance(tool, dict) or not isinstance(schema := tool.get("inputSchema") or {}, dict):
        return tool
    used = {key: tool[key] for key in ("name", "title", "description", "annotations") if tool.get(key)}
    return used | {"inputSchema": {"type": "object"} | schema}


def _fits(revision: str, page: dict[str, Any], tool: Any) -> bool:
    try:
        validate_server_result("tools/list", revision, page | {"tools": [tool]})
    except ValidationError:
        log.warning("An MCP server lists a tool that cannot be read, and it is left out: %.200r", tool)
        return False
    return True
