"""Reads tool definitions in the plain, OpenAI, Anthropic and MCP shapes."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from agent_reach.catalog.handler import Handler
from agent_reach.catalog.options import CHECKS
from agent_reach.catalog.tool import Tool
from agent_reach.errors import DefinitionError, nearest

_SCHEMA_KEYS = ("parameters", "input_schema")
_OWN_KEYS = ("name", "description", "handler", *_SCHEMA_KEYS, *CHECKS)
_BY_SPELLING = {key.replace("_", ""): key for key in (*_OWN_KEYS, "function", "tools", "functions", "result")}
# Too unlike any of our keys to be caught as a typo, and the tool would silently lose its parameters or code.
_MISTAKEN = {"params": "parameters", "args": "parameters", "arguments": "parameters", "schema": "parameters"}
# Files that other programs write have keys such as `output_scheme` and `seeds`, and a tool works without these.
_UNLIKELY_TYPOS = ("output_schema", "needs")


def definitions_in(document: Any) -> Iterator[Any]:
    """A document is one definition, a list of them, or an object that holds the list, as a request body does."""
    if isinstance(document, list):
        yield from (item for item in document if item is not None)
    elif isinstance(document, Mapping):
        fields = _respelt(document)
        holder = next(
            (key for key in ("tools", "functions", "result") if isinstance(fields.get(key), list | dict)), None
        )
        yield from definitions_in(fields[holder]) if holder else [document]
    elif document is not None:
        yield document


def tool_from_definition(definition: Any, folder: Path | None = None) -> Tool:
    """Keys of other programs are ignored, unless they look like one of ours misspelt."""
    if not isinstance(definition, Mapping):
        raise DefinitionError(
            f"expected a tool's name, description and parameters, but found {str(definition)[:60]!r}."
        )
    fields = _respelt(definition)
    if isinstance(fields.get("function"), Mapping):
        fields |= _respelt(fields.pop("function"))
    _refuse_typos(fields)
    if "name" not in fields:
        raise DefinitionError(f"it has no 'name', only {', '.join(map(repr, list(fields)[:8])) or 'nothing'}.")
    handler, hints = fields.get("handler"), fields.get("annotations")
    has_hints = isinstance(hints, Mapping) and hints.keys() & {"readOnlyHint", "destructiveHint"}
    hinted = options_from_hints(fields["annotations"]) if has_hints else {}
    return Tool(
        fields["name"],
        fields.get("description") or fields.get("title") or "",
        next((fields[key] for key in _SCHEMA_KEYS if fields.get(key)), None),
        None if handler is None else Handler(handler, folder=folder),
        **(hinted | {key: fields[key] for key in CHECKS if key in fields}),
    )


def options_from_hints(annotations: Mapping[str, Any]) -> dict[str, Any]:
    """MCP's annotations, with the specification's defaults for the hints that are left out."""
    if annotations.get("readOnlyHint") is True:
        return {"risk": "low"}
    risk = "medium" if annotations.get("destructiveHint") is False else "high"
    return {"risk": risk, "idempotent": annotations.get("idempotentHint") is True}


def _respelt(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """`inputSchema`, `Name` and `when-to-use` under our spelling."""
    respelt: dict[str, Any] = {}
    for key, value in fields.items():
        own = _BY_SPELLING.get("".join(filter(str.isalnum, str(key).lower())), str(key))
        if own in respelt:
            raise DefinitionError(f"it has {own!r} twice, spelt in two ways.")
        respelt[own] = value
    return respelt


def _refuse_typos(fields: Mapping[str, Any]) -> None:
    absent = [key for key in _OWN_KEYS if key not in fields and key not in _UNLIKELY_TYPOS]
    if fields.keys() & set(_SCHEMA_KEYS):
        absent = [key for key in absent if key not in _SCHEMA_KEYS]
    for key in fields:
        if key in _OWN_KEYS or key == "input_examples":
            continue
        opening = next((own for own in absent if key.lower() == f"{own}_level"), None)
        meant = _MISTAKEN.get(key.lower()) or opening or nearest(key, absent, cutoff=0.8)
        if meant in absent:
            raise DefinitionError(f"it has the unknown key {key!r}. Did you mean {meant!r}?")
