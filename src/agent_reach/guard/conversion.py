"""Converts a value of the wrong JSON type, where it can mean only one thing."""

import re
from contextlib import suppress
from typing import Any

from agent_reach.catalog.parsing import Unreadable, parse_json
from agent_reach.catalog.schema import Schema, json_type, types_of


def convert(value: Any, shapes: list[Schema]) -> Any:
    """`value` as one of `shapes` would take it; as it is, if it fits already or its meaning is in doubt."""
    types = types_of(shapes)
    if not _fits(value, types):
        value = _retyped(value, types)
    return _as_listed(value, shapes) if isinstance(value, str) else value


def _fits(value: Any, types: set[str]) -> bool:
    kind = json_type(value)
    return kind in types or (kind == "integer" and "number" in types)


def _retyped(value: Any, types: set[str]) -> Any:
    if isinstance(value, str):
        with suppress(Unreadable):
            text = value.strip()
            decoded = parse_json(text.lower() if text.lower() in ("true", "false") else text)
            if _fits(decoded, types) or (_is_whole(decoded) and "integer" in types):
                value = decoded
    if _is_whole(value) and "integer" in types and "number" not in types:
        return int(value)
    if _fits(value, types):
        return value
    if type(value) is int and "string" in types:
        return str(value)
    if type(value) is int and value in (0, 1) and "boolean" in types:
        return bool(value)
    return [value] if "array" in types and _is_one_item(value) else value


def _is_whole(value: Any) -> bool:
    return type(value) is float and value.is_integer() and abs(value) <= 2**53


def _is_one_item(value: Any) -> bool:
    """`"a, b"` might be one item or two, and `"[1, 2"` is a list that was cut off."""
    if isinstance(value, str):
        return bool(value.strip()) and not re.search(r"[,;，；、|\n\[{]", value)
    return value is not None


def _as_listed(text: str, shapes: list[Schema]) -> str:
    """The one choice that differs from `text` in letter case or outer spaces alone."""
    listed = []
    for shape in shapes:
        if "enum" in shape or "const" in shape:
            listed += [choice for choice in shape.get("enum", [shape.get("const")]) if isinstance(choice, str)]
        elif "string" in types_of([shape]):
            return text
    alike = {choice for choice in listed if choice.strip().casefold() == text.strip().casefold()}
    return alike.pop() if len(alike) == 1 and text not in listed else text
