"""Walks JSON Schemas, telling keywords from the names of properties."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

Schema = dict[str, Any]

MAX_DEPTH = 64
MAX_UNION_STEPS = 5000
ROOT_URI = "https://agent-reach.invalid/parameters"

_MAX_SHAPES = 256
_HOLDS_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})
_HOLDS_SCHEMAS = frozenset(
    {"items", "prefixItems", "additionalItems", "contains", "additionalProperties", "propertyNames"}
    | {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}
)
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DEFERRED = (*_REFERENCES, "anyOf", "oneOf", "not")
_NOT_CHECKED = frozenset(
    {"$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$defs", "definitions"}
    | {"title", "description", "default", "examples", "contentSchema"}
)
_NOT_COMPARED = _NOT_CHECKED - {"default"}
_FIELDS_SHOWN = 20
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class Field(NamedTuple):
    """A property of an object. `owner` has the name of the property that holds that object, and the object's title."""

    name: str
    owner: str


class Deferred(NamedTuple):
    """A reference, a union or a `not` that was cut out of a schema. `targets` are the pointers to what it applies."""

    keyword: str
    targets: list[str]


class ShapeCache:
    """Remembers the `alternatives` of a schema's parts. Equal shapes are one object, so they are never listed twice."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._by_schema: dict[int, tuple[Any, list[Schema]]] = {}  # the schema is kept so that its id stays its own
        self._by_text: dict[str, Schema] = {}

    def of(self, *schemas: Any) -> list[Schema]:
        """Return the shapes that any of `schemas` allows. Do not change the list."""
        if len(schemas) != 1:
            distinct = {id(schema): schema for schema in schemas}.values()
            return list({id(shape): shape for schema in distinct for shape in self.of(schema)}.values())
        if (known := self._by_schema.get(id(schemas[0]))) is None:
            shapes = {id(shape): shape for shape in map(self._shared, alternatives(schemas[0], self.root))}
            known = self._by_schema[id(schemas[0])] = (schemas[0], list(shapes.values()))
        return known[1]

    def _shared(self, shape: Schema) -> Schema:
        text = repr({keyword: value for keyword, value in shape.items() if keyword not in _NOT_COMPARED})
        return self._by_text.setdefault(text, shape)


class SplitSchema:
    """A schema that is cut at its references and unions, so that errors can be listed for one part at a time.

    `parts` has each part under its pointer, and the root under `""`. A part allows the same values as the original,
    which it refers to as `ROOT_URI`. In place of each cut it has a `not`, which fails with a single error. The title
    of that `not` is the cut's key in `deferred`.
    """

    def __init__(self, root: Schema) -> None:
        self.root = root
        self.parts: dict[str, Any] = {}
        self.deferred: dict[str, Deferred] = {}
        self._ignores_siblings = "draft-0" in str(root.get("$schema"))  # of `$ref`, up to draft 7
        self._waiting = [""]
        while self._waiting:
            if (pointer := self._waiting.pop()) not in self.parts:
                self.parts[pointer] = self._part(self.at(pointer), pointer)

    def at(self, pointer: str) -> Any:
        """Return the subschema of the original that a pointer leads to."""
        return follow(f"#{pointer}", self.root)

    def _part(self, schema: Any, pointer: str) -> Any:
        if isinstance(schema, list):
            return [self._part(item, _child(pointer, index)) for index, item in enumerate(schema)]
        if not isinstance(schema, dict):
            return schema
        if self._ignores_siblings and "$ref" in schema:
            schema = {"$ref": schema["$ref"]}
        part = {key: value for key, value in schema.items() if key not in _NOT_CHECKED and key not in _DEFERRED}
        for keyword, value in part.items():
            inner = _child(pointer, keyword)
            if (keyword in _HOLDS_NAMED_SCHEMAS or keyword == "dependencies") and isinstance(value, dict):
                part[keyword] = {name: self._part(each, _child(inner, name)) for name, each in value.items()}
            elif keyword in _HOLDS_SCHEMAS:
                part[keyword] = self._part(value, inner)
        if cuts := [self._cut(keyword, schema[keyword], pointer) for keyword in _DEFERRED if keyword in schema]:
            part["allOf"] = [*part.get("allOf", ()), *cuts]
        return part

    def _cut(self, keyword: str, value: Any, pointer: str) -> Schema:
        inner = _child(pointer, keyword)
        check: Schema
        if keyword in _REFERENCES:
            targets = self._targets(value)
            check = _link(targets[0] if targets else pointer)
        elif keyword == "not":
            targets, check = [inner], {"not": _link(inner)}
        else:
            targets = [_child(inner, index) for index in range(len(value))]
            check = {keyword: list(map(_link, targets))}
        self._waiting += targets
        self.deferred[inner] = Deferred(keyword, targets)
        # Unlike `not`, the `if` tells `unevaluatedProperties` which fields were checked.
        return {"not": {"not": check, "title": inner}, "if": check}

    def _targets(self, reference: str) -> list[str]:
        """Return the pointer that a reference stands for, or nothing if it is not found."""
        if reference == "#" or reference.startswith("#/"):
            return [quote(unquote(reference[1:]))]
        return [
            pointer
            for pointer, schema in _objects(self.root, "")
            if reference in (schema.get("$id"), f"#{schema.get('$anchor', schema.get('$dynamicAnchor'))}")
        ][:1]


def rewrite(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Return a copy of `schema` with `change` applied to every subschema, innermost first."""
    if isinstance(schema, list):
        return [rewrite(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLDS_NAMED_SCHEMAS and isinstance(value, dict):
            copy[keyword] = {name: rewrite(inner, change) for name, inner in value.items()}
        elif keyword in _HOLDS_SCHEMAS:
            copy[keyword] = rewrite(value, change)
    return change(copy)


def subschemas(schema: Any) -> Iterator[Schema]:
    """Yield `schema` and everything under it, outermost first. References are not followed."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _HOLDS_NAMED_SCHEMAS and isinstance(value, dict):
                yield from subschemas(list(value.values()))
            elif keyword in _HOLDS_SCHEMAS:
                yield from subschemas(value)


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Return the plain shapes that a value may take, with references followed, unions expanded and `allOf` merged.

    The result loses constraints, so use it to read a schema and never to validate a call. If there are too many shapes
    to list, the last one allows any value and stands for the rest.
    """
    expander = _ShapeExpander(root)
    shapes = expander.shapes(schema, frozenset(), 0)
    return shapes if expander.is_complete else [*shapes, {}]


def fields_of(root: Schema, *, levels: int) -> list[Field]:
    """Return the properties in the first `levels` levels, outermost first. A broken schema gives those read so far."""
    fields: list[Field] = []
    queue: list[tuple[Any, str, int]] = [(root, "", 0)]
    with suppress(TypeError, AttributeError):
        for schema, parent, depth in islice(queue, _MAX_SHAPES):  # the loop appends to the queue
            for shape in alternatives(schema, root):
                if "items" in shape:
                    queue.append((shape["items"], parent, depth))
                for name, value in shape.get("properties", {}).items():
                    fields.append(Field(str(name), f"{parent} {shape.get('title', '')}"))
                    if depth + 1 < levels and _may_have_fields(value):
                        queue.append((value, name, depth + 1))
    return fields


def tags_agree(shape: Schema, given: dict[str, Any]) -> bool:
    """Whether `given` can be this member of a tagged union."""
    return all(
        given[name] == schema["const"]
        for name, schema in shape.get("properties", {}).items()
        if name in given and isinstance(schema, dict) and "const" in schema
    )


def defaults_of(names: Iterable[str], owner: Schema, shapes: ShapeCache) -> dict[str, Any]:
    """Return the defaults of these fields of `owner`. A null does not count for a field that cannot be null."""
    defaults = {}
    for name in names:
        own = shapes.of(owner.get("properties", {}).get(name, True))
        stated = [shape["default"] for shape in own if "default" in shape]
        if stated and stated.count(stated[0]) == len(stated) and (stated[0] is not None or "null" in types_of(own)):
            defaults[name] = stated[0]
    return defaults


def types_of(shapes: list[Schema]) -> set[str]:
    """Return the JSON types that `shapes` allow. A shape with no type, `enum` or `const` allows all of them."""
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
    """Return the JSON Schema type of a value. Anything that is not JSON data counts as a string."""
    return _JSON_TYPES.get(type(value), "string")


def shape_of(value: Any, depth: int = 2) -> str:
    """Describe a value by its types and field names, without its contents."""
    if isinstance(value, list) and value and depth:
        return f"array of {shape_of(value[0], depth - 1)}"
    keys = value if isinstance(value, dict) and depth else ()
    if fields := [key for key in keys if len(key) <= 40 and key.replace("-", "_").isidentifier()][:_FIELDS_SHOWN]:
        return "{" + ", ".join(f"{name}: {shape_of(value[name], depth - 1)}" for name in fields) + "}"
    return json_type(value)


def values_in(value: Any) -> Iterator[Any]:
    """Yield a JSON value, and every value and field name inside it."""
    waiting = [value]
    while waiting:
        yield (value := waiting.pop())
        if isinstance(value, dict):
            waiting += [*value, *value.values()]
        elif isinstance(value, list):
            waiting += value


def nests_deeper(value: Any, depth: int = MAX_DEPTH) -> bool:
    """Whether lists and objects go more than `depth` levels down. True for data that contains itself."""
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple):
        return False
    return depth == 0 or any(nests_deeper(item, depth - 1) for item in value)


class _ShapeExpander:
    """Expands unions in a bounded number of steps, since nested unions have exponentially many combinations."""

    def __init__(self, root: Schema) -> None:
        self.is_complete = True
        self._root = root
        self._steps = 0

    def shapes(self, schema: Any, followed: frozenset[str], depth: int) -> list[Schema]:
        """Return the shapes of `schema`. `followed` has the references that led here, so that a cycle ends."""
        if not isinstance(schema, dict):
            return [{}] if schema else []
        shapes = [{key: value for key, value in schema.items() if key not in ("$ref", "allOf", "anyOf", "oneOf")}]
        groups = [[part] for part in schema.get("allOf", ())]
        groups += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        if (reference := schema.get("$ref")) and reference not in followed:
            followed |= {reference}
            groups.append([follow(reference, self._root)])
        for group in groups:
            self._steps += len(group)
            if self._steps > MAX_UNION_STEPS or depth > 2 * MAX_DEPTH:  # a reference and its union are a level each
                self.is_complete = False
                break
            options = [shape for part in group for shape in self.shapes(part, followed, depth + 1)]
            self.is_complete &= len(shapes) * len(options) <= _MAX_SHAPES
            shapes = list(islice((_merged(shape, option) for shape in shapes for option in options), _MAX_SHAPES))
        return shapes


def _may_have_fields(schema: Any) -> bool:
    return isinstance(schema, dict) and not schema.keys().isdisjoint({"properties", "$ref", *_HOLDS_SCHEMAS})


def _child(pointer: str, step: str | int) -> str:
    return f"{pointer}/{quote(str(step).replace('~', '~0').replace('/', '~1'))}"


def _link(pointer: str) -> Schema:
    return {"$ref": f"{ROOT_URI}#{pointer}"}


def _objects(value: Any, pointer: str) -> Iterator[tuple[str, Schema]]:
    if isinstance(value, dict):
        yield pointer, value
    if isinstance(value, dict | list):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _objects(inner, _child(pointer, step))


def follow(reference: str, root: Schema) -> Any:
    """Return what a local reference points to. Anything else gives a schema that allows any value."""
    return {} if (target := find(reference, root)) is None else target


def find(reference: str, root: Schema) -> Any:
    """Return what a local reference points to, or None."""
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target if reference == "#" or reference.startswith("#/") else None


def _merged(outer: Schema, inner: Schema) -> Schema:
    merged = inner | outer
    if "properties" in outer and "properties" in inner:
        merged["properties"] = inner["properties"] | outer["properties"]
    if "required" in outer and "required" in inner:
        merged["required"] = [*outer["required"], *inner["required"]]
    return merged
