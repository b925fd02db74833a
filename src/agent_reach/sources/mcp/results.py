"""Reads what an MCP tool returned: into a value for programs, and into text for a model."""

import json
from collections.abc import Mapping
from typing import Any

from agent_reach.catalog.encoding import as_json
from agent_reach.catalog.foreign import Result


def read_result(raw: dict[str, Any]) -> Result:
    """The value is the structured content, or else the text."""
    blocks, structured = raw.get("content", []), raw.get("structuredContent")
    parts = list(map(_as_text, blocks))
    if structured is not None and not _repeats(structured, blocks):
        parts.append(_without_data(as_json(structured), blocks))
    text = "\n".join(filter(None, parts))
    return Result(text if structured is None else structured, text, raw)


def _as_text(block: Mapping[str, Any]) -> str:
    if block["type"] == "text":
        return str(block["text"])
    if block["type"] == "resource_link":
        return " ".join(filter(None, [f"[link to {block['name']}: {block['uri']}]", block.get("description")]))
    held = block.get("resource", block)
    title = held.get("uri", block["type"])
    if "text" in held:
        return f"[{title}]\n{held['text']}"
    return f"[{title}: {held.get('mimeType', 'binary data')}, {len(_data(block)) * 3 // 4:,} bytes]"


def _data(block: Mapping[str, Any]) -> str:
    return str(block.get("data") or block.get("resource", {}).get("blob") or "")


def _repeats(structured: Any, blocks: list[Any]) -> bool:
    """Servers are asked to send their structured content as text too, and SDKs wrap it in a field of its own."""
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    meant = [structured, *(structured.values() if isinstance(structured, dict) and len(structured) == 1 else ())]
    if not blocks or any(said in meant for said in (blocks, texts, "\n".join(texts))):
        return bool(blocks)
    values = list(map(_parsed, texts))
    return any(said in meant for said in (values, *values))


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _without_data(text: str, blocks: list[Any]) -> str:
    for data in filter(None, map(_data, blocks)):
        text = text.replace(data, "…")
    return text
