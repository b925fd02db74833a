"""Decides whether a body is a plain set of fields, which can stand beside an operation's other parameters."""

from typing import Any, NamedTuple

from agent_reach.catalog.schema import Schema
from agent_reach.sources.openapi.dialect import ANNOTATIONS
from agent_reach.sources.openapi.schemas import Schemas

_PLAIN = ANNOTATIONS | {"type", "properties", "required", "additionalProperties", "$ref", "allOf", "anyOf"}
_MAX_PARTS = 64


class Fields(NamedTuple):
    properties: dict[str, Any]
    required: list[str]


def fields_of(body: Schema, schemas: Schemas) -> Fields | None:
    """None where flattening would lose something: a choice of shapes, free keys, or a rule about the whole."""
    parts = [body]
    for part in parts:  # it grows as it is walked
        if len(parts) > _MAX_PARTS or not _is_plain(part):
            return None
        parts += [schemas.target(part["$ref"])] if "$ref" in part else []
        parts += [*part.get("allOf", ()), *_choices(part)]
    properties: dict[str, Any] = {}
    for name, held in (field for part in parts for field in part.get("properties", {}).items()):
        is_narrowed = name in properties and properties[name] != held
        properties[name] = {"allOf": [properties[name], held]} if is_narrowed else held
    required = list(dict.fromkeys(name for part in parts for name in part.get("required", ())))
    is_closed = any(part.get("additionalProperties") is False for part in parts)
    return Fields(properties, required) if (properties or is_closed) and set(required) <= properties.keys() else None


def _is_plain(part: object) -> bool:
    return (
        isinstance(part, dict)
        and part.keys() <= _PLAIN
        and part.get("type", "object") in ("object", ["object"], ["object", "null"], ["null", "object"])
        and part.get("additionalProperties", False) is False
        and len(_choices(part)) <= 1
    )


def _choices(part: Schema) -> list[Any]:
    """That a body may be null only says that it may be left out."""
    return [choice for choice in part.get("anyOf", ()) if choice != {"type": "null"}]
