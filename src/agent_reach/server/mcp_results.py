"""Converts an outcome to an MCP result. Another server's result passes through, unless it was cut or summarised."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jsonschema_rs

from agent_reach.builtins import describe_search
from agent_reach.catalog.definitions import name_of
from agent_reach.catalog.schema import Schema
from agent_reach.catalog.tool import Tool, standard_form, wire_name
from agent_reach.execution.results import reference_offer
from agent_reach.routing.route import Route
from agent_reach.sources.mcp.results import read_result
from agent_reach.text import compact_json
from agent_reach.types.call import Outcome, Status
from agent_reach.types.images import split_data_url

_FOUND = "Call these with call_tool. If none fits, search in other words, or tell the user what you cannot do."
_OFF_SCHEMA = "The tool ran, but this result does not match its output schema. Do not repeat the call for that reason."
_RESERVED = "io.modelcontextprotocol/"  # these entries describe the connection to the server, not the result
_ASK_LATER = 'Once the user says that it is decided, call get_task(task_id="{id}") for the result.'


def as_result(outcome: Outcome, tool: Tool | None, notes: Sequence[str] = ()) -> dict[str, Any]:
    """Return the MCP result of an outcome. `notes` are added to that of a search.

    The result is plain data, since the SDK validates whatever it sends.
    """
    if isinstance(outcome.value, Route):
        body: dict[str, Any] = {"content": [_text("\n\n".join([_search_text(outcome.value, outcome.text), *notes]))]}
    elif outcome.status is Status.NEEDS_APPROVAL:
        space = "\n" if "\n" in outcome.text else " "
        body = {"content": [_text(f"{outcome.text}{space}{_ASK_LATER.format(id=outcome.id)}")]}
    elif outcome.raw is None or (tool is not None and tool.summarize):
        parts = filter(None, map(split_data_url, outcome.images))
        images = [{"type": "image", "mimeType": kind, "data": data} for kind, data in parts]
        body = {"content": [_text(outcome.text), *images]}
    else:
        body = _pass_through(outcome)
    if stored_id := outcome.stored_id:  # in a block of its own, so that the result's blocks stay as they are
        body["content"] = [*body["content"], _text(f"[Stored as {stored_id}. {reference_offer(stored_id)}]")]
    outcome = outcome.value if isinstance(outcome.value, Outcome) else outcome  # get_task reports its task's status
    meta = {"status": outcome.status.value} | ({"id": outcome.id} if outcome.id else {})
    is_error = outcome.status not in (Status.OK, Status.STARTED)
    return body | {
        "resultType": "complete",
        "isError": is_error,
        "_meta": body.get("_meta", {}) | {"agent-reach/outcome": meta},
    }


def with_promised_content(result: dict[str, Any], schema: Schema | None) -> dict[str, Any]:
    """Return a result that has the structured content which `schema` promises, or else is marked as an error.

    A client would discard any other result, and the model would not learn that the tool has run.
    """
    if schema is None or result["isError"]:
        return result
    content = result.get("structuredContent")
    with suppress(ValueError, LookupError, RecursionError):
        if content is None:
            content = json.JSONDecoder().raw_decode(result["content"][0]["text"])[0]  # a note may follow
    with suppress(ValueError):  # a schema that cannot be used
        if not jsonschema_rs.validator_for(standard_form(schema), offline=True).is_valid(content):
            content = None
    if isinstance(content, dict):
        return result | {"structuredContent": content}
    rest = {key: value for key, value in result.items() if key != "structuredContent"}
    return rest | {"content": [*result["content"], _text(_OFF_SCHEMA)], "isError": True}


def _pass_through(outcome: Outcome) -> dict[str, Any]:
    blocks = outcome.raw.get("content", [])
    original = read_result(outcome.raw).text
    if outcome.result_id is not None or not outcome.text.startswith(original):
        media = [block for block in blocks if "data" in block or "blob" in block.get("resource", ())]
        return {"content": [_text(outcome.text), *media]}
    added = outcome.text.removeprefix(original).strip()
    structured = {key: value for key, value in outcome.raw.items() if key == "structuredContent"}
    meta = {key: value for key, value in (outcome.raw.get("_meta") or {}).items() if not key.startswith(_RESERVED)}
    if isinstance(structured.get("structuredContent", {}), dict):
        return structured | {"content": [*blocks, _text(added)] if added else blocks, "_meta": meta}
    # Older clients accept only an object as `structuredContent`, so any other value is sent as text.
    return {"content": [_text(outcome.text), *(block for block in blocks if block["type"] != "text")]}


def _search_text(route: Route, listing: str) -> str:
    """Give whole definitions, since found tools never join the client's list. A large group gets a paged listing."""
    if route.selection.choice.search.listed:
        return f"{_FOUND}\n{listing}"
    definitions = {name_of(each): compact_json(each["function"]) for each in route.schemas()}
    return describe_search(route, _FOUND, lambda tool: definitions[wire_name(tool.name)])


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
