"""The schema that holds a model's JSON to the shape of a call."""

from dataclasses import dataclass
from typing import Any

from agent_reach.catalog.portable import object_root
from agent_reach.catalog.schema import Schema, alternatives, types_of

_LEVELS_CONSTRAINED = 4


def call_shape(name: str, parameters: Schema, *, or_text: bool = False, or_null: bool = False) -> Schema:
    """`or_text` lets any value be text, and `or_null` lets a required one be null."""
    outliner, root = _Outliner(parameters, or_text), object_root(parameters)
    arguments = outliner.fields(root, _LEVELS_CONSTRAINED)
    arguments["additionalProperties"] |= not root["properties"] and "properties" not in parameters
    for required in arguments["required"] if or_null else ():
        held = arguments["properties"][required]
        arguments["properties"][required] = _either([*held.get("anyOf", [held]), {"type": "null"}])
    return closed({"tool": {"type": "string", "enum": [name]}, "arguments": arguments})


def closed(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@dataclass
class _Outliner:
    """Types, choices and fields alone. Servers that compile a schema into a grammar fail on patterns and bounds."""

    root: Schema
    or_text: bool

    def fields(self, shape: Schema, levels: int) -> Schema:
        inner = {name: self._value(held, levels - 1) for name, held in shape["properties"].items()}
        required = [name for name in inner if name in shape.get("required", ())]
        return closed(inner) | {"required": required, "additionalProperties": bool(shape.get("additionalProperties"))}

    def _value(self, schema: Any, levels: int) -> Schema:
        options: list[Schema] = []
        for shape in alternatives(schema, self.root) or [{}]:
            if "enum" in shape or "const" in shape:
                options.append({"enum": shape.get("enum", [shape.get("const")])})
            else:
                options += [self._of_type(kind, shape, levels) for kind in sorted(types_of([shape]))]
        return _either(options + [{"type": "string"}] * self.or_text)

    def _of_type(self, kind: str, shape: Schema, levels: int) -> Schema:
        if kind == "array":
            is_known = levels and isinstance(shape.get("items"), dict) and "prefixItems" not in shape
            return {"type": kind, "items": self._value(shape["items"], levels - 1) if is_known else {}}
        return self.fields(shape, levels) if kind == "object" and levels and shape.get("properties") else {"type": kind}


def _either(options: list[Schema]) -> Schema:
    distinct = [option for place, option in enumerate(options) if option not in options[:place]]
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
