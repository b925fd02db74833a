"""Walks JSON Schemas, telling keywords from the names of properties."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]

MAX_DEPTH = 64
MAX_UNION_STEPS = 5000

_MAX_SHAPES = 256
_HOLDS_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})
_HOLDS_SCHEMAS = frozenset(
    {"items", "prefixItems", "additionalItems", "contains", "additionalProperties", "propertyNames"}
    | {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}
)
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def rewrite(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy of `schema` with `change` applied to every subschema, innermost first."""
    if isinstance(schema, list):
        return [rewrite(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword, held in schema.items():
        if keyword in _HOLDS_NAMED_SCHEMAS and isinstance(held, dict):
            copy[keyword] = {name: rewrite(inner, change) for name, inner in held.items()}
        elif keyword in _HOLDS_SCHEMAS:
            copy[keyword] = rewrite(held, change)
    return change(copy)


def subschemas(schema: Any) -> Iterator[Schema]:
    """`schema` and everything under it, outermost first. References are not followed."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, held in schema.items():
            if keyword in _HOLDS_NAMED_SCHEMAS and isinstance(held, dict):
                yield from subschemas(list(held.values()))
            elif keyword in _HOLDS_SCHEMAS:
                yield from subschemas(held)


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The plain shapes that a value of `schema` may take: references followed, unions opened, `allOf` merged.

    This is for reading a schema. It loses constraints, so it is never what a call is validated against.
    Where there is too much to read, the last shape allows any value, and stands for the rest.
    """
    opening = _Opening(root)
    shapes = opening.shapes(schema, frozenset(), 0)
    return shapes if opening.is_whole else [*shapes, {}]


class Field(NamedTuple):
    """A property of an object. `owner` holds that object's title and the name that it stands under."""

    name: str
    owner: str


def fields_of(root: Schema, *, levels: int) -> list[Field]:
    """The properties of the first `levels`, outermost first. Of a schema that is broken, those that can be read."""
    fields: list[Field] = []
    waiting: list[tuple[Any, str, int]] = [(root, "", 0)]
    with suppress(TypeError, AttributeError):
        for schema, holder, depth in islice(waiting, _MAX_SHAPES):  # it grows meanwhile
            for shape in alternatives(schema, root):
                if "items" in shape:
                    waiting.append((shape["items"], holder, depth))
                for name, held in shape.get("properties", {}).items():
                    fields.append(Field(str(name), f"{holder} {shape.get('title', '')}"))
                    waiting += [(held, name, depth + 1)] if depth + 1 < levels and _may_have_fields(held) else []
    return fields


def _may_have_fields(schema: Any) -> bool:
    return isinstance(schema, dict) and not schema.keys().isdisjoint({"properties", "$ref", *_HOLDS_SCHEMAS})


def is_tangled(root: Schema) -> bool:
    """Whether some value has so many ways through the unions that a validator would take for ever to explain it."""
    for schema in subschemas(root):
        (opening := _Opening(root)).shapes(schema, frozenset(), 0)
        if opening.steps > MAX_UNION_STEPS:
            return True
    return False


class _Opening:
    """Counts its steps, since unions of shared unions have exponentially many ways through them."""

    def __init__(self, root: Schema) -> None:
        self.is_whole = True
        self._root = root
        self.steps = 0

    def shapes(self, schema: Any, followed: frozenset[str], depth: int) -> list[Schema]:
        if not isinstance(schema, dict):
            return [{}] if schema else []
        shapes = [{key: held for key, held in schema.items() if key not in ("$ref", "allOf", "anyOf", "oneOf")}]
        groups = [[part] for part in schema.get("allOf", ())]
        groups += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        if (reference := schema.get("$ref")) and reference not in followed:
            followed |= {reference}
            groups.append([_follow(reference, self._root)])
        for group in groups:
            self.steps += len(group)
            if self.steps > MAX_UNION_STEPS or depth > 2 * MAX_DEPTH:  # a reference and its union are a level each
                self.is_whole = False
                break
            options = [shape for part in group for shape in self.shapes(part, followed, depth + 1)]
            self.is_whole &= len(shapes) * len(options) <= _MAX_SHAPES
            shapes = list(islice((_merged(shape, option) for shape in shapes for option in options), _MAX_SHAPES))
        return shapes


def types_of(shapes: list[Schema]) -> set[str]:
    """The JSON types that `shapes` allow; all of them for a shape that does not say."""
    types: set[str] = set()
    for shape in shapes:
        if declared := shape.get("type"):
            types.update([declared] if isinstance(declared, str) else declared)
        elif "enum" in shape or "const" in shape:
            types.update(map(json_type, shape.get("enum", [shape.get("const")])))
        else:
            types.update(_JSON_TYPES.values())
    return types


def json_type(value: object) -> str:
    return _JSON_TYPES.get(type(value), "string")


def nests_deeper(value: Any, depth: int = MAX_DEPTH) -> bool:
    """Whether lists and objects go more than `depth` levels down. True for data that contains itself."""
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple):
        return False
    return depth == 0 or any(nests_deeper(item, depth - 1) for item in value)


def _follow(reference: str, root: Schema) -> Any:
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return {}
    return target if reference == "#" or reference.startswith("#/") else {}


def _merged(outer: Schema, inner: Schema) -> Schema:
    merged = inner | outer
    if "properties" in outer and "properties" in inner:
        merged["properties"] = inner["properties"] | outer["properties"]
    if "required" in outer and "required" in inner:
        merged["required"] = [*outer["required"], *inner["required"]]
    return merged
