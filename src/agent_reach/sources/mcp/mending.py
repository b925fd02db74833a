"""The SDK refuses a whole answer for one part that breaks the specification, as many servers' answers do."""

import logging
from typing import Any

from mcp.types import CallToolResult
from mcp.types.methods import validate_server_result
from pydantic import ValidationError

from agent_reach.catalog.encoding import as_json

log = logging.getLogger("agent_reach.sources")

OUTPUT_SCHEMA = "agent-reach/outputSchema"


def mended_page(revision: str, page: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(page.get("tools"), list):
        return page
    return page | {"tools": [tool for tool in map(_mended_tool, page["tools"]) if _lists(revision, page, tool)]}


def _mended_tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or not isinstance(schema := tool.get("inputSchema") or {}, dict):
        return tool
    used = {key: tool[key] for key in ("name", "title", "description", "annotations") if tool.get(key)}
    # Left in its place, it would have the SDK refuse a result that does not fit it, after the tool has run.
    if isinstance(returns := tool.get("outputSchema"), dict):
        used["_meta"] = {OUTPUT_SCHEMA: returns}
    return used | {"inputSchema": {"type": "object"} | schema}


def _lists(revision: str, page: dict[str, Any], tool: Any) -> bool:
    if not (fits := _fits("tools/list", revision, page | {"tools": [tool]})):
        log.warning("An MCP server lists a tool that cannot be read, and it is left out: %.200r", tool)
    return fits


def mended_result(revision: str, result: dict[str, Any]) -> dict[str, Any]:
    """The tool has run, so whatever it said is kept, as text if need be."""
    bare = {"resultType": "complete", "isError": bool(result.get("isError")), "content": []}
    content, structured = result.get("content") or [], result.get("structuredContent")
    if isinstance(structured, dict):
        bare["structuredContent"] = structured
    parts = [*(content if isinstance(content, list) else [content]), *[structured] * isinstance(structured, list | str)]
    blocks = [part if _fits("tools/call", revision, bare | {"content": [part]}) else _as_block(part) for part in parts]
    return bare | {"content": blocks}


def _as_block(part: Any) -> dict[str, str]:
    if isinstance(part, dict):
        part = {key: held for key, held in part.items() if key not in ("data", "blob")}
    return {"type": "text", "text": part if isinstance(part, str) else as_json(part)}


def _fits(method: str, revision: str, result: dict[str, Any]) -> bool:
    try:
        validate_server_result(method, revision, result)
        if method == "tools/call":  # from the revision of 2026 on, anything would pass as a request for input
            CallToolResult.model_validate(result)
    except ValidationError:
        return False
    return True
