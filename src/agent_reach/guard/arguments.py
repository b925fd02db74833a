"""Validates a call's arguments: parses them, converts values that can mean only one thing, and checks the schema."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import jsonschema_rs

from agent_reach.catalog.json import ArgumentParseError, parse_arguments, parse_json
from agent_reach.catalog.schema import (
    MAX_DEPTH,
    Schema,
    ShapeCache,
    defaults_of,
    json_type,
    subschemas,
    tags_agree,
    types_of,
    values_in,
)
from agent_reach.catalog.tool import Tool, standard_form, wire_key
from agent_reach.config import ReachConfig
from agent_reach.errors import nearest
from agent_reach.guard.argument_errors import (
    MAX_PROBLEMS,
    ErrorFinder,
    FieldPath,
    UnknownField,
    bad_arguments,
    describe_unknown,
    field_name,
    misfit,
)
from agent_reach.guard.decimals import decimal_problems
from agent_reach.text import compact_json, split_words
from agent_reach.types.call import CallRejected, Status

log = logging.getLogger("agent_reach.guard")

_WRAPPERS = ("arguments", "args", "parameters", "params", "properties", "input", "kwargs")
_CONDITIONAL = ("if", "then", "else", "dependentSchemas")
_CHECKED_AGAIN = ("allOf", "anyOf", "oneOf", "contains", "unevaluatedProperties", "unevaluatedItems", *_CONDITIONAL)
_MAX_SUGGESTIONS = 20
_MAX_ADDED_LISTS = 4
_FEW_SHAPES = 32
_MAX_COMPARISONS = 1_000_000
_MAX_DEFAULTS = 100_000
_MAX_CLOSE_NUMBERS = 300
_MAX_NESTED_UNEVALUATED = 6
_MAX_BACKTRACKS = 1_000_000
_MIN_BACKTRACKS = 10_000
_BACKTRACKS_PER_CALL = 5_000_000
# Lookaround, backreferences and the like, in a schema's JSON. Other patterns are matched in linear time.
_MAY_BACKTRACK = re.compile(r"\(\?[^:]|\\\\[1-9bBgGkKZ]|[+*?}]\+")


class _TooComplex(Exception):
    """Checking the arguments would take too long. The message tells the model why."""


class ArgumentValidator:
    """Coerces arguments and checks them against a tool's schema, which is compiled once for each tool."""

    def __init__(self, config: ReachConfig) -> None:
        self._config = config
        self._schemas: WeakKeyDictionary[Tool, _CompiledSchema] = WeakKeyDictionary()

    def validate(self, tool: Tool, given: object) -> tuple[dict[str, Any], str]:
        """Return valid arguments, and a note for the model if some were dropped. Raises `CallRejected`."""
        return self.validate_parsed(tool, self.parse(tool, given))

    def parse(self, tool: Tool, given: object) -> dict[str, Any]:
        """Return arguments as JSON data that is within the limits of size and depth. Raises `CallRejected`."""
        try:
            return parse_arguments(given)
        except ArgumentParseError as reason:
            raise bad_arguments(tool, [f"The arguments cannot be read: {reason}."]) from None

    def by_parameter(self, tool: Tool, parsed: dict[str, Any]) -> dict[str, Any]:
        """Return parsed arguments under the names that they will have once they are valid."""
        shapes = self._schema(tool).shapes
        unwrapped = ArgumentCoercer(shapes, converting=not self._config.strict_schema).unwrap(parsed)
        return _with_original_names(unwrapped, shapes.of(shapes.root))

    def types_at(self, tool: Tool, path: FieldPath) -> set[str]:
        """Return the JSON types that a tool takes at this place in its arguments. Empty if the schema does not say."""
        cache = self._schema(tool).shapes
        shapes = cache.of(cache.root)
        for step in path:
            kind = "array" if isinstance(step, int) else "object"
            shapes = cache.of(
                *(
                    schema
                    for shape in shapes
                    if kind in types_of([shape])
                    for schema in (
                        [_item_schema(shape, step)] if isinstance(step, int) else _field_schemas(shape, step)
                    )
                )
            )
        return types_of(shapes)

    def validate_parsed(self, tool: Tool, parsed: dict[str, Any]) -> tuple[dict[str, Any], str]:
        """Like `validate`, for what `parse` has returned."""
        schema = self._schema(tool)
        coercer = ArgumentCoercer(schema.shapes, converting=not self._config.strict_schema)
        try:
            arguments = coercer.coerce(parsed)
            # Only now, since a default from one member of a union could spoil a value that fits another.
            if coercer.lacks_defaults and not schema.accepts(tool, arguments):
                coercer = ArgumentCoercer(schema.shapes, coercer.converting, filling=True)
                arguments = coercer.coerce(parsed)
            misfits = schema.problems(tool, arguments)
        except ArgumentParseError as reason:
            raise bad_arguments(tool, [f"The arguments cannot be read: {reason}."]) from None
        except _TooComplex as reason:
            raise bad_arguments(tool, [f"The arguments are too complex to check: {reason}."]) from None
        may_drop = not (self._config.forbid_unexpected_fields or tool.has_side_effects)
        problems = [describe_unknown(unknown) for unknown in coercer.unknown if unknown.suggestion or not may_drop]
        # pydantic would read 20240102 as seconds since 1970.
        problems += [f"{field_name(path)} must be written as ISO 8601: 2024-01-31." for path in coercer.numeric_dates]
        if tool.handler is not None and tool.handler.schema_is_derived:  # any other schema means just what it says
            problems += coercer.decimal_problems
        if problems := problems + misfits:
            raise bad_arguments(tool, problems)
        dropped = ", ".join(field_name(unknown.path) for unknown in coercer.unknown[:MAX_PROBLEMS])
        return arguments, dropped and f"Note: {tool.name} has no such parameter and ran without it: {dropped}."

    def _schema(self, tool: Tool) -> "_CompiledSchema":
        if (schema := self._schemas.get(tool)) is None:
            schema = self._schemas[tool] = _CompiledSchema(tool)
        return schema


class _CompiledSchema:
    """What is kept of one tool's schema between calls. It must not refer to the tool, which is its weak key."""

    def __init__(self, tool: Tool) -> None:
        self.shapes = ShapeCache(standard_form(tool.parameters))
        text = compact_json(tool.parameters)
        self._may_backtrack = '"pattern' in text and _MAY_BACKTRACK.search(text) is not None
        self._has_unique_items = '"uniqueItems"' in text
        self._validators: dict[int, jsonschema_rs.Validator] = {}
        self._finders: dict[int, ErrorFinder] = {}

    def accepts(self, tool: Tool, arguments: dict[str, Any]) -> bool:
        """Whether the arguments fit. Raises `_TooComplex` or `CallRejected`."""
        if self._has_unique_items:
            _check_close_numbers(arguments)
        if (backtracks := self._backtracks(arguments)) not in self._validators:
            self._validators[backtracks] = _compile(tool, backtracks)
        # Unlike the listing of errors, this checks a value against the target of a reference only once.
        return self._validators[backtracks].is_valid(arguments)

    def problems(self, tool: Tool, arguments: dict[str, Any]) -> list[str]:
        """Return the ways in which the arguments do not fit. Raises `_TooComplex` or `CallRejected`."""
        if self.accepts(tool, arguments):
            return []
        if (backtracks := self._backtracks(arguments)) not in self._finders:
            try:
                self._finders[backtracks] = ErrorFinder(self.shapes, _pattern_options(tool, backtracks))
            except (ValueError, TypeError, jsonschema_rs.ReferencingError) as error:
                log.warning("Errors cannot be explained with the schema of %s: %s", tool.key, error)
                return [misfit(())]
        return self._finders[backtracks].describe(arguments)

    def _backtracks(self, arguments: dict[str, Any]) -> int:
        return _backtrack_limit(arguments) if self._may_backtrack else _MAX_BACKTRACKS


@dataclass
class ArgumentCoercer:
    """Walks the arguments of one call, drops unknown fields and, if `converting`, converts values to fit the schema.

    It collects the dropped fields in `unknown`, and the paths of dates that are given as a number in `numeric_dates`.
    If `filling`, a required field that was left out gets its default. Otherwise `lacks_defaults` says that one could.
    """

    shapes: ShapeCache
    converting: bool
    filling: bool = False
    lacks_defaults: bool = False
    unknown: list[UnknownField] = field(default_factory=list)
    numeric_dates: list[FieldPath] = field(default_factory=list)
    decimal_problems: list[str] = field(default_factory=list)
    _comparisons: int = 0
    _defaults_filled: int = 0

    def coerce(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the coerced arguments."""
        return self._object(self.unwrap(given), self.shapes.of(self.shapes.root), ())

    def unwrap(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments themselves. When converting, a wrapper such as `{"arguments": {...}}` is removed."""
        shapes = self.shapes.of(self.shapes.root)
        if self.converting and len(given) == 1:
            ((name, inner),) = given.items()
            if (
                name in _WRAPPERS
                and isinstance(inner, dict)
                and not any(_field_schemas(shape, name) for shape in shapes)
            ):
                return inner
        return given

    def _value(self, given: Any, schemas: list[Any], path: FieldPath, added_lists: int = 0) -> Any:
        if len(schemas) == 1 and _plainly_fits(given, schemas[0]):
            return given
        shapes = self.shapes.of(*schemas)
        self._count(shapes, 1)
        # A list of such lists would be wrapped around one item for ever.
        value = convert(given, shapes) if self.converting and added_lists < _MAX_ADDED_LISTS else given
        if len(path) >= MAX_DEPTH and isinstance(value, list | dict):
            raise ArgumentParseError(f"they nest more than {MAX_DEPTH} levels deep")
        self.decimal_problems += decimal_problems(value, shapes, path)
        shapes = [shape for shape in shapes if json_type(value) in types_of([shape])]
        is_date = shapes and all(shape.get("format") in ("date", "date-time") for shape in shapes)
        if is_date and isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]+", value.strip()):
            self.numeric_dates.append(path)
        if isinstance(value, dict) and shapes:
            return self._object(value, shapes, path)
        if isinstance(value, list) and shapes:
            self._count(shapes, len(value))
            added_lists = 0 if isinstance(given, list) else added_lists + 1
            return [
                self._value(item, [_item_schema(shape, index) for shape in shapes], (*path, index), added_lists)
                for index, item in enumerate(value)
            ]
        return value

    def _object(self, given: dict[str, Any], shapes: list[Schema], path: FieldPath) -> dict[str, Any]:
        given = _with_original_names(given, shapes)
        shapes = [shape for shape in shapes if tags_agree(shape, given)] or shapes
        self._count(shapes, len(given))
        given = self._with_defaults(given, shapes)
        coerced = {}
        for name, value in given.items():
            schemas = [schema for shape in shapes for schema in _field_schemas(shape, name, nested=bool(path))]
            if not schemas:
                absent = (known for shape in shapes for known in shape.get("properties", {}) if known not in given)
                suggestion = _suggest_name(name, list(absent)) if len(self.unknown) < _MAX_SUGGESTIONS else None
                self.unknown.append(UnknownField((*path, name), suggestion))
            elif not (value is None and self._null_means_absent(name, schemas, shapes)):
                coerced[name] = self._value(value, schemas, (*path, name))
        return coerced

    def _with_defaults(self, given: dict[str, Any], shapes: list[Schema]) -> dict[str, Any]:
        """Add the defaults of missing required fields, if all the shapes that `given` may have agree on them."""
        shapes = [shape for shape in shapes if given.keys() <= shape.get("properties", {}).keys()] or shapes
        missing = [[name for name in shape.get("required", ()) if self._lacks(given, name, shape)] for shape in shapes]
        if not any(missing):
            return given
        offers = [defaults_of(names, shape, self.shapes) for names, shape in zip(missing, shapes, strict=True)]
        first, *others = [own for own, names in zip(offers, missing, strict=True) if own.keys() >= set(names)] or offers
        defaults = {name: value for name, value in first.items() if all((name, value) in own.items() for own in others)}
        self.lacks_defaults |= bool(defaults)
        if not self.filling:
            return given
        self._defaults_filled += len(defaults)
        if self._defaults_filled > _MAX_DEFAULTS:  # a default may itself lack fields that have defaults
            raise _TooComplex("too many required fields are left to their defaults. Give them yourself")
        return given | deepcopy(defaults)

    def _lacks(self, given: dict[str, Any], name: str, owner: Schema) -> bool:
        if name not in given or given[name] is not None or not self.converting:
            return name not in given
        return "null" not in types_of(self.shapes.of(owner.get("properties", {}).get(name, True)))

    def _null_means_absent(self, name: str, schemas: list[Any], owners: list[Schema]) -> bool:
        optional = not any(name in owner.get("required", ()) for owner in owners)
        declared = any(name in owner.get("properties", ()) for owner in owners)
        return self.converting and optional and declared and "null" not in types_of(self.shapes.of(*schemas))

    def _count(self, shapes: list[Schema], values: int) -> None:
        if len(shapes) > _FEW_SHAPES:
            self._comparisons += len(shapes) * values
            if self._comparisons > _MAX_COMPARISONS:
                raise _TooComplex(f"too many values can each take {len(shapes)} forms. Send fewer in one call")


def convert(value: Any, shapes: list[Schema]) -> Any:
    """Return `value` converted to fit one of `shapes`. It stays as it is if it fits already or is ambiguous."""
    types = types_of(shapes)
    if not _fits(value, types):
        value = _convert_type(value, types)
    return _match_choice(value, shapes) if isinstance(value, str) else value


def _compile(tool: Tool, backtracks: int = _MAX_BACKTRACKS) -> jsonschema_rs.Validator:
    try:
        if _nested_unevaluated(tool.parameters) > _MAX_NESTED_UNEVALUATED:
            raise ValueError(
                f"it nests unevaluatedProperties or unevaluatedItems over unions more than {_MAX_NESTED_UNEVALUATED} "
                "levels deep. Move the inner levels to $defs."
            )
        schema, patterns = standard_form(tool.parameters), _pattern_options(tool, backtracks)
        return jsonschema_rs.validator_for(schema, offline=True, validate_formats=False, pattern_options=patterns)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        log.error("The schema of %s cannot be used: %s", tool.key, error)
        reason = str(error).partition("\n")[0]
        raise CallRejected(
            Status.FAILED, f"{tool.name} cannot be called, because its schema is broken: {reason}"
        ) from None


def _nested_unevaluated(schema: Any) -> int:
    """Count the levels at which the validator checks the same subschemas again, which it does not do for a `$ref`."""
    if not isinstance(schema, dict | list):
        return 0
    if isinstance(schema, list):
        return max(map(_nested_unevaluated, schema), default=0)
    is_repeated = "unevaluatedProperties" in schema or "unevaluatedItems" in schema
    levels = (_nested_unevaluated(inner) + (is_repeated and key in _CHECKED_AGAIN) for key, inner in schema.items())
    return max(levels, default=0)


def _pattern_options(tool: Tool, backtracks: int) -> jsonschema_rs.FancyRegexOptions:
    # pydantic's patterns are written in Rust's dialect, and imported ones in JavaScript's.
    derived = tool.handler is not None and tool.handler.schema_is_derived
    return jsonschema_rs.FancyRegexOptions(backtrack_limit=backtracks, syntax="engine" if derived else "ecma262")


def _backtrack_limit(arguments: dict[str, Any]) -> int:
    """Share the steps of one call among its strings. The limit is halved, so that few validators are compiled."""
    lengths = [len(value) for value in values_in(arguments) if isinstance(value, str)]
    needed = max(_BACKTRACKS_PER_CALL // (len(lengths) + 1), 10 * max(lengths, default=0), _MIN_BACKTRACKS)
    limit = _MAX_BACKTRACKS
    while limit // 2 >= needed:
        limit //= 2
    return limit


def _check_close_numbers(arguments: dict[str, Any]) -> None:
    """For `uniqueItems`, the validator slowly compares every pair of huge integers that round to the same float."""
    huge = [float(value) for value in values_in(arguments) if type(value) is int and value.bit_length() > 64]
    if huge and sum(count**2 for count in Counter(huge).values()) > _MAX_CLOSE_NUMBERS**2 + len(huge):
        raise _TooComplex("too many integers beyond 64 bits are nearly equal. Send fewer in one call")


def _with_original_names(given: dict[str, Any], shapes: list[Schema]) -> dict[str, Any]:
    """Restore the names of parameters that were shown under another name because a provider would refuse theirs."""
    known = {name for shape in shapes for name in shape.get("properties", ())}
    if given.keys() <= known:
        return given
    originals = {wire_key(name): name for name in known - given.keys()}
    return {originals.get(name, name): value for name, value in given.items()}


def _plainly_fits(value: Any, schema: Any) -> bool:
    if isinstance(value, list | dict) or not isinstance(schema, dict):
        return False
    return schema.get("type") == json_type(value) and "enum" not in schema and "format" not in schema


def _field_schemas(shape: Schema, name: str, *, nested: bool = False) -> list[Any]:
    """Return the schemas in `shape` for a field of this name. There are none if it allows no such field."""
    properties = shape.get("properties")
    if properties and name in properties:
        return [properties[name]]
    patterned = [schema for pattern, schema in shape.get("patternProperties", {}).items() if _may_match(pattern, name)]
    is_free_form = "patternProperties" not in shape and (properties is None or (nested and not properties))
    extra = shape.get("additionalProperties", shape.get("unevaluatedProperties", is_free_form))
    if patterned or extra is not False:
        return patterned or [extra]
    conditional = subschemas([{keyword: shape[keyword]} for keyword in _CONDITIONAL if keyword in shape])
    mentioned = name in shape.get("required", ()) or any(name in part.get("properties", ()) for part in conditional)
    return [True] if mentioned else []


def _may_match(pattern: str, name: str) -> bool:
    """Whether a pattern matches a name. If that cannot be told quickly, the tool's validator decides."""
    matcher = _matcher(pattern)
    return matcher is None or all(error.kind.name != "pattern" for error in matcher.iter_errors(name))


@lru_cache(maxsize=256)
def _matcher(pattern: str) -> jsonschema_rs.Validator | None:
    # Python's `re` cannot be given a limit.
    options = jsonschema_rs.FancyRegexOptions(backtrack_limit=_MIN_BACKTRACKS, syntax="engine")
    try:
        return jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=options)
    except ValueError:  # the pattern may be valid in JavaScript's dialect
        return None


def _item_schema(shape: Schema, index: int) -> Any:
    items = shape.get("items", True)
    fixed, rest = (items, True) if isinstance(items, list) else (shape.get("prefixItems", []), items)
    return fixed[index] if index < len(fixed) else rest


def _suggest_name(name: str, absent: Iterable[str]) -> str | None:
    """Guess the intended parameter: `days` for `num_days` or `dayz`, and `customer_id` for `customer`."""

    def words(text: str) -> set[str]:
        return {word.lower().removesuffix("s") for word in split_words(text[:200])}

    given = words(name)
    related = (known for known in absent if given and words(known) and (words(known) <= given or given <= words(known)))
    return nearest(name, absent, cutoff=0.75) or next(related, None)


def _fits(value: Any, types: set[str]) -> bool:
    kind = json_type(value)
    return kind in types or (kind == "integer" and "number" in types)


def _convert_type(value: Any, types: set[str]) -> Any:
    if isinstance(value, str):
        with suppress(ArgumentParseError):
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
    """Whether a value is surely one item. `"a, b"` might be two, and `"[1, 2"` is a list that was cut off."""
    if isinstance(value, str):
        return bool(value.strip()) and not re.search(r"[,;，；、|\n\[{]", value)
    return value is not None


def _match_choice(text: str, shapes: list[Schema]) -> str:
    """Return the only choice that differs from `text` just in case or surrounding spaces, or else `text`."""
    choices = []
    for shape in shapes:
        if "enum" in shape or "const" in shape:
            choices += [choice for choice in shape.get("enum", [shape.get("const")]) if isinstance(choice, str)]
        elif "string" in types_of([shape]):
            return text
    matches = {choice for choice in choices if choice.strip().casefold() == text.strip().casefold()}
    return matches.pop() if len(matches) == 1 and text not in choices else text
