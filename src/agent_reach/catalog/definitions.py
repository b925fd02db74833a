"""Writes the definition of a tool that a model sees, in full or shortened, in a form that every provider accepts."""

import re
from typing import Any
from urllib.parse import unquote

from agent_reach.catalog.returns import SHORT, USUAL, returns_note
from agent_reach.catalog.schema import Schema, alternatives, rewrite, subschemas, types_of
from agent_reach.catalog.tool import Tool, wire_key, wire_name
from agent_reach.text import compact_json, shorten

Definition = dict[str, Any]

MAX_DESCRIPTION = 1024  # some providers refuse more

_WORTH_ASKING_FOR = 400  # characters of description
_SHORTENED = 'Shortened: call find_tools("{name}") for the rest.'

_FIRST_SENTENCE = re.compile(r".+?(?:[。！？]|[.!?](?=\s+[^a-z])|$)", re.DOTALL)
_UNIONS = ("anyOf", "oneOf", "allOf", "$ref")
_NOT_AT_THE_ROOT = (*_UNIONS, "enum", "const", "not")


def full_description(tool: Tool, *, returns: bool = False) -> str:
    """Return all that a tool's author tells the model: its description, what it returns, advice and examples.

    With `returns`, which is for code mode, the text also has the type of the tool's value.
    """
    notes = {"Use when": tool.when_to_use, "Example input": tool.input_format, "Example output": tool.output_format}
    parts = [tool.description, tool.usage, *(f"{title}: {text}" for title, text in notes.items() if text)]
    text = "\n".join(filter(None, parts))
    if not (returns and (note := returns_note(tool))):
        return text
    # A long description may lose its end, to the budget or to a provider's limit.
    return f"{note}\n{text}" if len(text) + len(note) >= MAX_DESCRIPTION else f"{text}\n{note}".lstrip()


def full_definition(tool: Tool, *, returns: bool = False) -> Definition:
    """Return a tool's definition with its full description and its whole schema, in OpenAI's format."""
    return _definition(tool, full_description(tool, returns=returns), tool.parameters)


def abridged_definition(tool: Tool, *, returns: bool = False) -> Definition:
    """Return the full definition, but with only the start of a description that is longer than `MAX_DESCRIPTION`."""
    return with_short_description(full_definition(tool, returns=returns))


def with_short_description(definition: Definition) -> Definition:
    """Return a definition whose description keeps to `MAX_DESCRIPTION`, and says where the rest of it is."""
    function = definition["function"]
    if len(function["description"]) <= MAX_DESCRIPTION:
        return definition
    note = _SHORTENED.format(name=function["name"])
    text = f"{shorten(function['description'], MAX_DESCRIPTION - len(note) - 1)}\n{note}"
    return definition | {"function": function | {"description": text}}


def loses_much_in_brief(tool: Tool) -> bool:
    """Whether a model that has only the brief definition may need to ask for nested fields or a long description."""
    nested = (part for part in subschemas(tool.parameters) if part is not tool.parameters)
    return len(full_description(tool)) > _WORTH_ASKING_FOR or any(part.get("properties") for part in nested)


def brief_definition(tool: Tool, *, required_only: bool = False, returns: bool = False) -> Definition:
    """Return a definition with only the first sentence and the type of each parameter.

    Calls are still checked against the whole schema.
    """
    required = tool.parameters.get("required", [])
    properties = {
        name: _outline(schema, tool.parameters)
        for name, schema in _properties(tool).items()
        if name in required or not required_only
    }
    parameters = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    note = _SHORTENED.format(name=wire_name(tool.name)) if loses_much_in_brief(tool) else ""
    parts = [first_sentence(tool.description), returns_note(tool, SHORT) if returns else "", note]
    return _definition(tool, " ".join(filter(None, parts)), parameters)


def signature_line(tool: Tool) -> str:
    """Return a tool's signature, such as `find_invoices(customer_id: string, days?: integer)`."""
    required = tool.parameters.get("required", [])
    parts = [
        f"{name}{'' if name in required else '?'}: {describe_type(schema, tool.parameters)}"
        for name, schema in _properties(tool).items()
    ]
    return f"{tool.name}({shorten(', '.join(parts), 600)})"


def typed_signature(tool: Tool, limit: int = USUAL) -> str:
    """Return a tool's signature with the type of its value, such as `get_order(id: string) -> {total: number}`.

    That type takes at most `limit` characters, and is left out if it is not known.
    """
    return f"{signature_line(tool)} {returns_note(tool, limit)}".rstrip()


def describe_type(schema: Any, root: Schema) -> str:
    """Return a short form of a schema's type, such as `string[]` or `"asc" | "desc"`."""
    outline = _outline(schema, root)
    if "enum" in outline:
        return " | ".join(map(compact_json, outline["enum"]))
    if outline.get("type") == "array" and isinstance(item_type := outline["items"].get("type"), str):
        return f"{item_type}[]"
    kind = outline.get("type", "any")
    return kind if isinstance(kind, str) else " | ".join(kind)


def for_anthropic(function: dict[str, Any]) -> dict[str, Any]:
    """Convert the `function` of a definition to the format of Anthropic's Messages API."""
    return {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}


def name_of(definition: Definition) -> str:
    """Return the name in a definition, which is the tool's wire name."""
    return str(definition["function"]["name"])


def first_sentence(text: str) -> str:
    """Return the first sentence of a text, on one line of at most 120 characters."""
    match = _FIRST_SENTENCE.match(" ".join(text.split("\n\n")[0].split()))
    return shorten(match.group(), 120) if match else ""


def portable_schema(schema: Schema) -> Schema:
    """Return a copy of `schema` that every provider accepts, and that may allow more values than the original.

    This matters because a provider that refuses one schema fails the whole request.
    """
    copy: Schema = rewrite(object_root(schema), _make_portable)
    return copy


def object_root(schema: Schema) -> Schema:
    """Return `schema` as a plain object with no union at its root, and with the fields of all its alternatives."""
    root = {keyword: value for keyword, value in schema.items() if keyword not in _NOT_AT_THE_ROOT}
    root = root | {"type": "object", "properties": root.get("properties", {})}
    if not schema.keys() & _UNIONS or not (shapes := alternatives(schema, schema)):
        return root
    options: dict[str, list[Any]] = {}
    for name, value in (field for shape in shapes for field in shape.get("properties", {}).items()):
        if value not in options.setdefault(name, []):
            options[name].append(value)
    root["properties"] = {name: own[0] if len(own) == 1 else {"anyOf": own} for name, own in options.items()}
    needs = [list(dict.fromkeys(shape.get("required", ()))) for shape in shapes]
    root["required"] = [name for name in needs[0] if all(name in need for need in needs)]
    if all(shape.get("additionalProperties") is False for shape in shapes):
        root["additionalProperties"] = False
    either = dict.fromkeys(" and ".join(name for name in need if name not in root["required"]) for need in needs)
    if all(either):
        root["description"] = f"{root.get('description', '')} Give {', or '.join(either)}.".strip()
    return root


def _definition(tool: Tool, description: str, parameters: Schema) -> Definition:
    name = wire_name(tool.name)
    if not tool.name.isascii():  # the wire name has lost the words
        description = f"{tool.name}: {description}"
    function = {"name": name, "description": description, "parameters": portable_schema(parameters)}
    return {"type": "function", "function": function}


def _properties(tool: Tool) -> dict[str, Any]:
    shapes = alternatives(tool.parameters, tool.parameters)
    return {name: schema for shape in shapes for name, schema in shape.get("properties", {}).items()}


def _outline(schema: Any, root: Schema, *, nested: bool = False) -> Schema:
    shapes = [shape for shape in alternatives(schema, root) if shape.get("type") != "null"]
    types = sorted(types_of(shapes) - {"null"})
    if not types or len(types) > 4:
        return {}
    outline: Schema = {"type": types[0] if len(types) == 1 else types}
    if len(shapes) == 1 and 0 < len(shapes[0].get("enum", ())) <= 8:
        outline["enum"] = shapes[0]["enum"]
    if "array" in types:
        alone = len(shapes) == 1 and not nested
        outline["items"] = _outline(shapes[0].get("items", {}), root, nested=True) if alone else {}
    return outline


def _make_portable(schema: Schema) -> Schema:
    schema.pop("$schema", None)
    if "type" in schema and "array" in types_of([schema]) and not isinstance(schema.get("items"), dict):
        if isinstance(fixed := schema.get("items"), list):
            schema["prefixItems"] = fixed
        schema["items"] = {}
    if isinstance(fields := schema.get("properties"), dict):
        schema["properties"] = {
            wire_key(name): _with_name_in_description(value, name) for name, value in fields.items()
        }
        if isinstance(required := schema.get("required"), list):
            schema["required"] = [wire_key(name) if name in fields else name for name in required]
    if isinstance(reference := schema.get("$ref"), str):
        schema["$ref"] = re.sub(r"(?<=/properties/)[^/]+", _wire_segment, reference)
    return schema


def _with_name_in_description(field: Any, name: str) -> Any:
    """Put a field's name in its description if its wire key differs, since the key may have lost the words."""
    if wire_key(name) == name or field is False:
        return field
    described = field if isinstance(field, dict) else {}
    return described | {"description": ": ".join(filter(None, [name, described.get("description")]))}


def _wire_segment(segment: re.Match[str]) -> str:
    return wire_key(unquote(segment[0]).replace("~1", "/").replace("~0", "~"))
