"""Derives a tool from a function's annotations and docstring."""

import inspect
import json
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Generator, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache, partial
from types import GenericAlias
from typing import Any, get_args, get_origin

from pydantic import PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticSerializationError, to_json

from agent_reach.catalog.handler import Handler
from agent_reach.catalog.schema import Schema, json_type, rewrite, subschemas
from agent_reach.catalog.signature import (
    EMPTY,
    PLAIN_TYPES,
    Parameter,
    Signature,
    TypeHints,
    annotations_of,
    defining_function,
)
from agent_reach.catalog.tool import Tool
from agent_reach.errors import DefinitionError
from agent_reach.sources.constraints import apply_description
from agent_reach.sources.docstrings import ParameterDoc, read_docstring
from agent_reach.text import split_words

_TYPE_NAMES = {kind.__name__: name for kind, name in PLAIN_TYPES.items()} | {"list": "array", "dict": "object"}
_GENERATORS = (Iterator, Generator, AsyncIterable, AsyncIterator, AsyncGenerator)


def tool_from_function(function: Callable[..., Any], options: Mapping[str, Any]) -> Tool:
    """Build a tool from a function. An option whose value is None counts as not given."""
    if not callable(function):
        raise DefinitionError(f"A tool is made from a function, not from {function!r}. To name one, use name=.")
    signature = Signature(function)
    written = _docstring_of(function)
    docstring = read_docstring(written, signature.parameters)
    options = {key: value for key, value in options.items() if value is not None}
    name = options.pop("name") if "name" in options else _name_of(function)
    given = options.pop("description", None)
    description = docstring.description if given is None else given
    parameters = _parameters_schema(name, signature, docstring.parameters)
    handler = Handler(function, signature=signature, output_schema=_output_schema(function, _WithoutTitles))
    handler.value_schema = partial(_output_schema, function, _AsEncoded)
    tool = Tool(name, description, parameters, handler, **options)
    tool.usage = docstring.usage if given is None else ""
    stated = partial(_as_written, written, signature)
    tool.stated = tool.stated._replace(description="" if given is None else tool.description, parameters=stated)
    return tool


def _as_written(docstring: str | None, signature: Signature) -> object:
    """Return the docstring and the parameters as their author wrote them, for the tool's fingerprint."""

    def written(parameter: Parameter) -> object:
        kind = _validation_schema(parameter.adapter) if parameter.adapter else parameter.hint.__name__
        field = parameter.field
        texts = [field.description, *(text for text in field.metadata if isinstance(text, str))] if field else []
        return [kind, parameter.default is EMPTY, _default(parameter), texts]

    parameters = {name: written(parameter) for name, parameter in signature.parameters.items()}
    return [(docstring or "").split(), parameters, signature.extra and written(signature.extra)]


def _output_schema(function: Callable[..., Any], generator: type) -> Schema | None:
    """Return the schema of the return annotation, or None if there is none or JSON Schema cannot express it."""
    try:
        hint = TypeHints(function).resolve(annotations_of(defining_function(function))["return"])
        if get_origin(hint) in _GENERATORS:  # what a generator yields is collected into a list
            hint = GenericAlias(list, get_args(hint)[:1])
        return dict(_serialization_schema(hint, generator))
    except Exception:  # the output schema is optional, so a bad annotation must not keep the tool from loading
        return None


@lru_cache(maxsize=256)
def _serialization_schema(hint: Any, generator: type[GenerateJsonSchema]) -> Schema:
    return TypeAdapter(hint).json_schema(mode="serialization", schema_generator=generator)


def _name_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", None)
    if name is None and isinstance(function, partial):
        return _name_of(function.func)
    if name == "<lambda>":
        raise DefinitionError("A lambda has no name. Give it one with name=.")
    return name or "_".join(split_words(type(function).__name__)).lower()


def _docstring_of(function: Callable[..., Any]) -> str | None:
    if isinstance(function, partial) and "__doc__" not in vars(function):
        return _docstring_of(function.func)
    if inspect.isroutine(function) or inspect.isclass(function):
        return inspect.getdoc(function)
    call = type(function).__call__
    return (call.__doc__ if inspect.isfunction(call) else None) or function.__doc__


def _parameters_schema(tool_name: str, signature: Signature, docs: Mapping[str, ParameterDoc]) -> Schema:
    definitions: dict[str, Schema] = {}
    try:
        properties = {
            name: _property(parameter, docs.get(name, ParameterDoc("")), definitions)
            for name, parameter in signature.parameters.items()
        }
        extra = signature.extra and (_type_schema(signature.extra, definitions) or True)
    except PydanticUserError as error:
        raise DefinitionError(
            f"Tool {tool_name!r} has a parameter that JSON cannot express: {error.message}"
        ) from error
    schema: Schema = {"type": "object", "properties": properties}
    if required := [name for name, parameter in signature.parameters.items() if parameter.required]:
        schema["required"] = required
    if extra:
        schema["additionalProperties"] = extra
    if definitions:
        schema["$defs"] = definitions
    for part in subschemas(schema):
        for name, field_schema in part.get("properties", {}).items():
            apply_description(name, field_schema)
    return schema


def _property(parameter: Parameter, doc: ParameterDoc, definitions: dict[str, Schema]) -> Schema:
    schema = _guessed_type(parameter, doc) if parameter.hint is Any else _type_schema(parameter, definitions)
    field = parameter.field
    annotated = field and (field.description or next((text for text in field.metadata if isinstance(text, str)), None))
    if description := annotated or doc.text:
        schema["description"] = description
    if field and field.examples:
        schema["examples"] = json.loads(to_json(field.examples))
    if field and isinstance(field.json_schema_extra, dict):
        schema |= field.json_schema_extra
    return schema | _default(parameter)


def _default(parameter: Parameter) -> Schema:
    if parameter.default is not EMPTY and parameter.default is not None:
        # For a sentinel or an infinity, it is enough that the parameter shows as optional.
        with suppress(PydanticSerializationError, ValueError):
            return {"default": json.loads(to_json(parameter.default), parse_constant=int)}
    return {}


def _guessed_type(parameter: Parameter, doc: ParameterDoc) -> Schema:
    """For a parameter with no annotation, take the type from the docstring, or else from the default."""
    kind = _TYPE_NAMES.get(doc.type_name.removesuffix(", optional"))
    if kind is None and type(parameter.default) in PLAIN_TYPES:
        kind = json_type(parameter.default).replace("integer", "number")  # `price=0` does not rule out 9.5
    if kind is None:
        return {}
    return {"anyOf": [{"type": kind}, {"type": "null"}]} if parameter.default is None else {"type": kind}


def _type_schema(parameter: Parameter, definitions: dict[str, Schema]) -> Schema:
    if parameter.adapter is None:
        return {} if parameter.hint is Any else {"type": PLAIN_TYPES[parameter.hint]}
    return _inline_references(deepcopy(_validation_schema(parameter.adapter)), parameter.name, definitions)


@lru_cache(maxsize=256)
def _validation_schema(adapter: TypeAdapter[Any]) -> Schema:
    return adapter.json_schema(schema_generator=_WithoutTitles)


def _inline_references(schema: Schema, parameter_name: str, definitions: dict[str, Schema]) -> Schema:
    """Inline each `$ref`, since models read inline schemas best. Only recursive types go into `definitions`."""
    local: dict[str, Schema] = schema.pop("$defs", {})
    recursive = {name for name in local if name in _reachable(name, local, set())}
    prefix = f"{parameter_name}_" if recursive & definitions.keys() else ""

    def inline(part: Schema) -> Schema:
        part.pop("title", None)
        part.pop("discriminator", None)  # its mapping points into $defs
        if "$ref" not in part:
            return part
        name = _ref_name(part)
        if name in recursive:
            return part | {"$ref": f"#/$defs/{prefix}{name}"}
        del part["$ref"]
        return {**rewrite(local[name], inline), **part}

    definitions.update({prefix + name: rewrite(local[name], inline) for name in sorted(recursive)})
    return dict(rewrite(schema, inline))


def _reachable(name: str, local: Mapping[str, Schema], found: set[str]) -> set[str]:
    for part in subschemas(local[name]):
        if "$ref" in part and _ref_name(part) not in found:
            found.add(_ref_name(part))
            _reachable(_ref_name(part), local, found)
    return found


def _ref_name(part: Schema) -> str:
    return str(part["$ref"]).removeprefix("#/$defs/")


class _WithoutTitles(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class _AsEncoded(_WithoutTitles):
    """Describes a result as `as_json` writes it: with the fields that have defaults, and a named tuple as an object."""

    def field_is_required(self, field: Any, total: bool) -> bool:
        if field["type"] == "typed-dict-field":
            return super().field_is_required(field, total)
        return field.get("serialization_exclude_if") is None

    def named_tuple_schema(self, schema: Any) -> Schema:
        return self._object_of(schema["fields"])

    def call_schema(self, schema: Any) -> Schema:
        """Older versions of pydantic treat a named tuple as a call."""
        return self._object_of(schema["arguments_schema"]["arguments_schema"])

    def _object_of(self, fields: list[Any]) -> Schema:
        properties = {field["name"]: self.generate_inner(field["schema"]) for field in fields}
        return {"type": "object", "properties": properties, "required": list(properties)}
