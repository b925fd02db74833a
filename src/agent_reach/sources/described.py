"""Adds to a parameter's schema what its description states. What the schema already says wins."""

from collections.abc import Sized
from typing import Any

from agent_reach.catalog.schema import Schema
from agent_reach.sources.choices import find_choices
from agent_reach.sources.limits import find_limits, holds

_SIDES = (
    {"minimum", "exclusiveMinimum", "minLength", "minItems"},
    {"maximum", "exclusiveMaximum", "maxLength", "maxItems"},
)
_SCALARS = ("string", "integer", "number")


def apply_description(name: str, schema: Schema) -> None:
    """Changes `schema` in place."""
    shapes = [shape for shape in schema.get("anyOf", [schema]) if shape.get("type") != "null"]
    description = schema.get("description")
    if not description or len(shapes) != 1 or shapes[0].get("type") not in (*_SCALARS, "array"):
        return
    shape, default = shapes[0], schema.get("default")
    if shape.keys() & {"enum", "const"}:
        return
    items = shape.get("items", {})
    _add_limits(shape, find_limits(name, description, shape["type"], items.get("type", "")), default)
    if shape["type"] != "array":
        _add_choices(
            shape, find_choices(name, description, shape["type"]), [] if default is None else [default], schema
        )
    elif items.get("type") in _SCALARS and not items.keys() & {"enum", "const"}:
        _add_choices(items, find_choices(name, description, items["type"], in_list=True), default or [], schema)


def _add_limits(shape: Schema, limits: Schema, default: Any) -> None:
    measure = len(default) if isinstance(default, Sized) else default
    stated = set(shape)
    for keyword, bound in limits.items():
        own_side, other_side = _SIDES if keyword in _SIDES[0] else _SIDES[::-1]
        contradicted = [shape[other] for other in other_side & stated] + ([] if measure is None else [measure])
        if not own_side & stated and all(holds(keyword, bound, value) for value in contradicted):
            shape[keyword] = bound


def _add_choices(shape: Schema, choices: Schema, defaults: list[Any], whole: Schema) -> None:
    if "examples" in choices and "examples" not in whole:
        (shape if shape is whole.get("items") else whole).setdefault("examples", choices["examples"])
    elif "enum" in choices and not shape.keys() & {"pattern", "format"}:
        # An empty default means "not given"; any other shows that the list is not the whole story.
        unlisted = [value for value in defaults if value not in choices["enum"]]
        if unlisted in ([], [""]):
            shape["enum"] = choices["enum"] + unlisted
