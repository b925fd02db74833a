"""Names and schemas in a form that every provider accepts. Calls are still checked against the original."""

import hashlib
import re
from typing import Any
from urllib.parse import unquote

from agent_reach.catalog.schema import Schema, alternatives, rewrite, types_of

_LEGAL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_LEGAL_KEY = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_UNIONS = ("anyOf", "oneOf", "allOf", "$ref")
_NOT_AT_THE_ROOT = (*_UNIONS, "enum", "const", "not")


def wire_name(name: str) -> str:
    """A tool's name on the wire. It depends on `name` alone, so it is the same in every process."""
    return name if _LEGAL_NAME.fullmatch(name) else _stand_in(name, "tool")


def wire_key(name: str) -> str:
    """The same for a parameter."""
    return name if _LEGAL_KEY.fullmatch(name) else _stand_in(name, "field")


def portable(schema: Schema) -> Schema:
    """A copy that takes at least what `schema` takes, since one schema that is refused fails the whole request."""
    copy: Schema = rewrite(object_root(schema), _mended)
    return copy


def object_root(schema: Schema) -> Schema:
    """A plain object, with the fields of all the shapes that `schema` may take."""
    root = {keyword: held for keyword, held in schema.items() if keyword not in _NOT_AT_THE_ROOT}
    root = root | {"type": "object", "properties": root.get("properties", {})}
    if not schema.keys() & _UNIONS or not (shapes := alternatives(schema, schema)):
        return root
    options: dict[str, list[Any]] = {}
    for name, held in (field for shape in shapes for field in shape.get("properties", {}).items()):
        if held not in options.setdefault(name, []):
            options[name].append(held)
    root["properties"] = {name: held[0] if len(held) == 1 else {"anyOf": held} for name, held in options.items()}
    needs = [list(dict.fromkeys(shape.get("required", ()))) for shape in shapes]
    root["required"] = [name for name in needs[0] if all(name in need for need in needs)]
    if all(shape.get("additionalProperties") is False for shape in shapes):
        root["additionalProperties"] = False
    either = dict.fromkeys(" and ".join(name for name in need if name not in root["required"]) for need in needs)
    if all(either):
        root["description"] = f"{root.get('description', '')} Give {', or '.join(either)}.".strip()
    return root


def _mended(schema: Schema) -> Schema:
    schema.pop("$schema", None)
    if "type" in schema and "array" in types_of([schema]) and not isinstance(schema.get("items"), dict):
        if isinstance(fixed := schema.get("items"), list):
            schema["prefixItems"] = fixed
        schema["items"] = {}
    if isinstance(fields := schema.get("properties"), dict):
        schema["properties"] = {wire_key(name): _named(held, name) for name, held in fields.items()}
        if isinstance(required := schema.get("required"), list):
            schema["required"] = [wire_key(name) if name in fields else name for name in required]
    if isinstance(reference := schema.get("$ref"), str):
        schema["$ref"] = re.sub(r"(?<=/properties/)[^/]+", _step_on_the_wire, reference)
    return schema


def _named(field: Any, name: str) -> Any:
    """A stand-in has lost the words of the name, so the description takes them."""
    if wire_key(name) == name or field is False:
        return field
    described = field if isinstance(field, dict) else {}
    return described | {"description": ": ".join(filter(None, [name, described.get("description")]))}


def _step_on_the_wire(step: re.Match[str]) -> str:
    return wire_key(unquote(step[0]).replace("~1", "/").replace("~0", "~"))


def _stand_in(name: str, noun: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")
    if not readable[:1].isalpha():
        readable = f"{noun}_{readable}".rstrip("_")
    return f"{readable[:55]}_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
