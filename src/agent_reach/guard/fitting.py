"""Walks arguments beside their schema, converting values and setting aside the fields that it does not know."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agent_reach.catalog.portable import wire_key
from agent_reach.catalog.schema import Schema, alternatives, json_type, subschemas, types_of
from agent_reach.catalog.words import split_words
from agent_reach.errors import nearest
from agent_reach.guard.conversion import convert

Path = tuple[str | int, ...]

_WRAPPERS = ("arguments", "args", "parameters", "params", "properties", "input", "kwargs")
_CONDITIONAL = ("if", "then", "else", "dependentSchemas")
_MAX_SUGGESTIONS = 20


class Unknown(NamedTuple):
    """A field that the schema does not have. `meant` is the absent parameter that it looks like."""

    path: Path
    meant: str | None


@dataclass
class Fitting:
    """One walk. `unknown` fills as it goes, and so does `bare_dates`, for dates given as a mere number."""

    root: Schema
    converting: bool
    unknown: list[Unknown] = field(default_factory=list)
    bare_dates: list[Path] = field(default_factory=list)

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        shapes = alternatives(self.root, self.root)
        if self.converting and len(given) == 1:
            ((name, inner),) = given.items()
            if name in _WRAPPERS and isinstance(inner, dict) and not any(_holders(shape, name) for shape in shapes):
                given = inner
        return self._object(given, shapes, ())

    def _value(self, value: Any, schemas: list[Any], path: Path) -> Any:
        if len(schemas) == 1 and _plainly_fits(value, schemas[0]):
            return value
        shapes = self._shapes(schemas)
        if self.converting:
            value = convert(value, shapes)
        shapes = [shape for shape in shapes if json_type(value) in types_of([shape])]
        is_date = shapes and all(shape.get("format") in ("date", "date-time") for shape in shapes)
        if is_date and isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]+", value.strip()):
            self.bare_dates.append(path)
        if isinstance(value, dict) and shapes:
            return self._object(value, shapes, path)
        if isinstance(value, list) and shapes:
            return [
                self._value(item, [_item_schema(shape, index) for shape in shapes], (*path, index))
                for index, item in enumerate(value)
            ]
        return value

    def _object(self, given: dict[str, Any], shapes: list[Schema], path: Path) -> dict[str, Any]:
        given = _with_own_names(given, shapes)
        shapes = [shape for shape in shapes if _tags_agree(shape, given)] or shapes
        fitted = {}
        for name, value in given.items():
            schemas = [schema for shape in shapes for schema in _holders(shape, name, nested=bool(path))]
            if not schemas:
                absent = [known for shape in shapes for known in shape.get("properties", {}) if known not in given]
                meant = _meant(name, absent) if len(self.unknown) < _MAX_SUGGESTIONS else None
                self.unknown.append(Unknown((*path, name), meant))
            elif not (value is None and self._null_means_absent(name, schemas, shapes)):
                fitted[name] = self._value(value, schemas, (*path, name))
        return fitted

    def _null_means_absent(self, name: str, schemas: list[Any], owners: list[Schema]) -> bool:
        optional = not any(name in owner.get("required", ()) for owner in owners)
        declared = any(name in owner.get("properties", ()) for owner in owners)
        return self.converting and optional and declared and "null" not in types_of(self._shapes(schemas))

    def _shapes(self, schemas: list[Any]) -> list[Schema]:
        return [shape for schema in schemas for shape in alternatives(schema, self.root)]


def _with_own_names(given: dict[str, Any], shapes: list[Schema]) -> dict[str, Any]:
    """A parameter whose name a provider would refuse was shown under another."""
    known = {name for shape in shapes for name in shape.get("properties", ())}
    if given.keys() <= known:
        return given
    originals = {wire_key(name): name for name in known - given.keys()}
    return {originals.get(name, name): value for name, value in given.items()}


def _plainly_fits(value: Any, schema: Any) -> bool:
    if isinstance(value, list | dict) or not isinstance(schema, dict):
        return False
    return schema.get("type") == json_type(value) and "enum" not in schema and "format" not in schema


def _holders(shape: Schema, name: str, *, nested: bool = False) -> list[Any]:
    """The schemas in `shape` for a field of this name; none if it has no place for one."""
    properties = shape.get("properties")
    if properties and name in properties:
        return [properties[name]]
    patterned = [held for pattern, held in shape.get("patternProperties", {}).items() if _may_match(pattern, name)]
    is_free_form = "patternProperties" not in shape and (properties is None or (nested and not properties))
    extra = shape.get("additionalProperties", shape.get("unevaluatedProperties", is_free_form))
    if patterned or extra is not False:
        return patterned or [extra]
    conditional = subschemas([{keyword: shape[keyword]} for keyword in _CONDITIONAL if keyword in shape])
    mentioned = name in shape.get("required", ()) or any(name in part.get("properties", ()) for part in conditional)
    return [True] if mentioned else []


def _may_match(pattern: str, name: str) -> bool:
    try:
        return re.search(pattern, name) is not None
    except re.error:  # the validator reads JavaScript's dialect, and has the last word
        return True


def _tags_agree(shape: Schema, given: dict[str, Any]) -> bool:
    """Whether `given` can be this member of a tagged union."""
    properties = shape.get("properties", {})
    tags = {name: held["const"] for name, held in properties.items() if isinstance(held, dict) and "const" in held}
    return all(given.get(name, tag) == tag for name, tag in tags.items())


def _item_schema(shape: Schema, index: int) -> Any:
    items = shape.get("items", True)
    fixed, rest = (items, True) if isinstance(items, list) else (shape.get("prefixItems", []), items)
    return fixed[index] if index < len(fixed) else rest


def _meant(name: str, absent: Iterable[str]) -> str | None:
    """`num_days` means `days`, `customer` means `customer_id`, and `dayz` means `days`."""

    def words(text: str) -> set[str]:
        return {word.lower().removesuffix("s") for word in split_words(text[:200])}

    given = words(name)
    related = (known for known in absent if given and words(known) and (words(known) <= given or given <= words(known)))
    return nearest(name, absent, cutoff=0.75) or next(related, None)
