"""Turns one of OpenAPI's schemas into plain JSON Schema for a request. References stay as they are written."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import jsonschema_rs

from agent_reach.catalog.schema import MAX_DEPTH, Schema, nests_deeper, rewrite
from agent_reach.errors import DefinitionError
from agent_reach.sources.openapi.document import Document, prose

ANNOTATIONS = frozenset({"description", "default", "examples", "deprecated"})

# The rest say nothing to a model or a validator (title, xml, x-…), or would change what a $ref means ($id).
_KEPT = ANNOTATIONS | {
    *("$ref", "type", "enum", "const", "format", "pattern", "minLength", "maxLength", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "contentMediaType", "contentEncoding"),
    *("items", "prefixItems", "contains", "minContains", "maxContains", "minItems", "maxItems", "uniqueItems"),
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames", "minProperties"),
    *("maxProperties", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
}
_LONGEST_EXAMPLE = 80


def translated(written: object, document: Document) -> Schema:
    if isinstance(written, bool) or written is None:
        return {"not": {}} if written is False else {}
    if not isinstance(written, dict):
        raise DefinitionError(f"a schema must be an object, not {written!r:.60}.")
    if nests_deeper(written):
        raise DefinitionError(f"a schema nests more than {MAX_DEPTH} levels deep.")
    # Two passes, since a schema has to see the readOnly of its fields before that keyword is dropped.
    writable = rewrite(written, lambda schema: _without_read_only(schema, document))
    plain: Schema = rewrite(writable, lambda schema: _plain(schema, document))
    return plain


def _plain(written: Schema, document: Document) -> Schema:
    kept = ANNOTATIONS | {"$ref"} if document.is_3_0 and "$ref" in written else _KEPT
    schema = {
        keyword: held
        for keyword, held in written.items()
        if keyword in kept and (held is not None or keyword == "const")
    }
    _check_structure(schema)
    for mend in (_mend_bounds, _mend_slips, _loosen_one_of):
        mend(schema)
    if "description" in schema:
        schema["description"] = prose(written, "description")
    if examples := _short_examples(schema.pop("examples", None) or [written.get("example")]):
        schema["examples"] = examples
    return _or_null(schema) if written.get("nullable") is True else schema


def _check_structure(schema: Schema) -> None:
    """Only what is walked before the tool's whole schema is checked against the standard."""
    for keyword, kind in {"$ref": str, "properties": dict, "allOf": list, "anyOf": list, "oneOf": list}.items():
        if keyword in schema and not isinstance(schema[keyword], kind):
            raise DefinitionError(f"a schema's {keyword} cannot be {schema[keyword]!r:.60}.")


def _mend_bounds(schema: Schema) -> None:
    """In 3.0, `exclusiveMinimum` is a flag on `minimum`."""
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)


def _mend_slips(schema: Schema) -> None:
    """Mistakes that are common in real documents, and not worth an operation."""
    if schema.get("type") == "file":
        schema.update(type="string", format="binary")
    if isinstance(required := schema.pop("required", None), list) and required:
        schema["required"] = list(dict.fromkeys(map(str, required)))
    if "properties" in schema:
        schema["properties"] = {str(name): {} if held is None else held for name, held in schema["properties"].items()}
    if "pattern" in schema and not (isinstance(schema["pattern"], str) and _compiles(schema["pattern"])):
        del schema["pattern"]


def _loosen_one_of(schema: Schema) -> None:
    """Its members often overlap, told apart by a discriminator or not at all, and a good call would be refused."""
    if "oneOf" in schema and "anyOf" in schema:
        schema["allOf"] = [*schema.get("allOf", ()), {"anyOf": schema.pop("oneOf")}]
    elif "oneOf" in schema:
        schema["anyOf"] = schema.pop("oneOf")


def _short_examples(examples: object) -> list[Any]:
    listed = examples if isinstance(examples, list) else []
    return [example for example in listed if example is not None and len(str(example)) <= _LONGEST_EXAMPLE][:3]


def _or_null(schema: Schema) -> Schema:
    if schema.keys() & {"$ref", "allOf", "anyOf", "const"}:
        notes = {keyword: schema.pop(keyword) for keyword in sorted(ANNOTATIONS & schema.keys())}
        return {"anyOf": [*(schema["anyOf"] if schema.keys() == {"anyOf"} else [schema]), {"type": "null"}]} | notes
    if isinstance(kind := schema.get("type"), str) and kind != "null":
        schema["type"] = [kind, "null"]
    if isinstance(choices := schema.get("enum"), list) and None not in choices:
        schema["enum"] = [*choices, None]
    return schema


def _without_read_only(schema: Schema, document: Document) -> Schema:
    """Fields that only the server writes are not sent, even where they are required."""
    if schema.keys() & {"properties", "allOf"} and (names := _read_only_fields(schema, document)):
        parts = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
        for holder in (schema, *(part for part in parts if isinstance(part, dict))):
            if isinstance(fields := holder.get("properties"), dict):
                holder["properties"] = {name: held for name, held in fields.items() if name not in names}
            if isinstance(required := holder.get("required"), list):
                holder["required"] = [name for name in required if name not in names]
    return schema


def _read_only_fields(schema: Schema, document: Document) -> list[str]:
    return [
        name
        for part in _parts(schema, document)
        if isinstance(part.get("properties"), dict)
        for name, held in part["properties"].items()
        if any(inner.get("readOnly") is True for inner in _parts(held, document))
    ]


def _parts(schema: object, document: Document) -> list[Mapping[str, Any]]:
    """`schema`, and all that it takes in through `$ref` and `allOf`."""
    parts, waiting = {}, [schema]
    while waiting:
        if isinstance(part := waiting.pop(), dict) and id(part) not in parts:
            parts[id(part)] = part
            waiting += part["allOf"] if isinstance(part.get("allOf"), list) else []
            if "$ref" in part and part.get("readOnly") is not True:
                waiting.append(document.at(part["$ref"]))
    return list(parts.values())


@lru_cache(maxsize=1024)
def _compiles(pattern: str) -> bool:
    try:
        jsonschema_rs.validator_for({"pattern": pattern})
    except ValueError:
        return False
    return True
