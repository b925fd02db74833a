"""Writes the type of a tool's value in a short form, such as `{id: string, items?: {sku: string}[]}`."""

import re
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from agent_reach.catalog.schema import Schema, alternatives, types_of
from agent_reach.catalog.tool import Tool
from agent_reach.text import compact_json

# The most characters of a type: in a list of tools, in a definition, and when the model asks about one tool.
SHORT, USUAL, LONG = 140, 400, 3000

_MAX_ENUM_CHARACTERS = 100
_MAX_MEMBERS = 8  # of a union or a tuple
_MAX_STEPS = 50  # for the arrays and unions of one field, which may nest without end
_IDENTIFIER = re.compile(r"[^\W\d]\w*")

_written: WeakKeyDictionary[Tool, dict[int, str]] = WeakKeyDictionary()


def return_type(tool: Tool, limit: int = USUAL) -> str:
    """Return the type of a tool's value in at most `limit` characters, or nothing if it is not known.

    Outer fields come before inner ones, and `…` stands for those that do not fit.
    """
    known = _written.setdefault(tool, {})
    if limit not in known:
        try:
            text = _TypeWriter(_value_schema(tool)).write(limit)
        except (TypeError, AttributeError):  # nothing has checked that the schema is valid
            text = ""
        known[limit] = "" if text == "any" or len(text) > limit else text
    return known[limit]


def returns_note(tool: Tool, limit: int = USUAL) -> str:
    """Return what a model that writes programs is told beside a tool, such as `-> string[]`. It may be nothing."""
    if tool.handler is not None and not tool.handler.runs_in_programs:
        return "(not callable in run_code)"
    return f"-> {kind}" if (kind := return_type(tool, limit)) else ""


def _value_schema(tool: Tool) -> Schema:
    exact = None if tool.handler is None or "output_schema" in tool.options else tool.handler.value_schema
    return dict((exact() if exact else tool.output_schema) or {})


@dataclass(eq=False)
class _Object:
    """An object type, with those of its fields that have found room."""

    shape: Schema
    name: str
    fields: list["_Parts"] = field(default_factory=list)


_Parts = list[str | _Object]


class _TypeWriter:
    """Writes one schema. An object that occurs twice is given a name, as in `Node{children: Node[]}`."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._objects: dict[object, _Object] = {}
        self._steps = 0

    def write(self, limit: int) -> str:
        """Add fields, breadth first, for as long as the text keeps within `limit`."""
        whole = self._start(self._root)
        text, done = _text_of(whole), 0
        while done < len(self._objects):
            owner = list(self._objects.values())[done]
            for name, schema in owner.shape["properties"].items():
                key = name if _IDENTIFIER.fullmatch(name) else compact_json(name)
                mark = "" if name in owner.shape.get("required", ()) else "?"
                owner.fields.append([f"{key}{mark}: ", *self._start(schema)])
                if len(longer := _text_of(whole)) > limit:
                    return text
                text = longer
            done += 1
        return text

    def _start(self, schema: Any) -> _Parts:
        self._steps = 0
        return _joined(self._members(schema, ()), " | ")

    def _members(self, schema: Any, around: tuple[int, ...]) -> list[_Parts]:
        """Return each type that a value may have. `around` identifies the schemas that led here."""
        self._steps += 1
        if id(schema) in around or self._steps > _MAX_STEPS:
            return [["any"]]
        members: list[_Parts] = []
        for shape in alternatives(schema, self._root):
            members += [each for each in self._types(shape, (*around, id(schema))) if each not in members]
            if len(members) > _MAX_MEMBERS:
                return [*members[:_MAX_MEMBERS], ["…"]]
        return [["any"]] if not members or ["any"] in members else members

    def _types(self, shape: Schema, around: tuple[int, ...]) -> list[_Parts]:
        values = " | ".join(map(compact_json, [shape["const"]] if "const" in shape else shape.get("enum", ())))
        if values or "type" in shape:
            kinds = sorted(types_of([shape]), key=lambda kind: (kind == "null", kind))
        else:
            kinds = ["object" if "properties" in shape else "array" if "items" in shape else "any"]
        kinds += ["null"] if shape.get("nullable") is True and "null" not in kinds else []
        if 0 < len(values) <= _MAX_ENUM_CHARACTERS:
            return [[values], ["null"]] if "null" in kinds and "null" not in values.split(" | ") else [[values]]
        writers = {"object": self._object, "array": self._array}
        return [writers[kind](shape, around) if kind in writers else [kind] for kind in kinds]

    def _object(self, shape: Schema, around: tuple[int, ...]) -> _Parts:
        if fields := shape.get("properties"):
            key = tuple((name, id(schema), name in shape.get("required", ())) for name, schema in fields.items())
            title = str(shape.get("title", ""))
            is_free = _IDENTIFIER.fullmatch(title) and all(each.name != title for each in self._objects.values())
            return [self._objects.setdefault(key, _Object(shape, title if is_free else f"T{len(self._objects) + 1}"))]
        values = self._members(shape.get("additionalProperties", True), around)
        return ["object"] if values == [["any"]] else ["{[key]: ", *_joined(values, " | "), "}"]

    def _array(self, shape: Schema, around: tuple[int, ...]) -> _Parts:
        items = shape.get("prefixItems") or shape.get("items", True)
        if isinstance(items, list):
            places = [_joined(self._members(item, around), " | ") for item in items[:_MAX_MEMBERS]]
            return ["[", *_joined(places, ", "), ", …]" if len(items) > _MAX_MEMBERS else "]"]
        parts = _joined(self._members(items, around), " | ")
        is_union = any(" | " in part for part in parts if isinstance(part, str))
        return ["(", *parts, ")[]"] if is_union else [*parts, "[]"]


def _joined(members: list[_Parts], separator: str) -> _Parts:
    return [part for member in members for part in (separator, *member)][1:]


def _text_of(whole: _Parts) -> str:
    pieces: list[str] = []
    name_places: dict[_Object, int] = {}
    waiting = whole[::-1]
    while waiting:
        if isinstance(part := waiting.pop(), str):
            pieces.append(part)
        elif not part.fields:
            pieces.append("{…}")
        elif part in name_places:
            pieces[name_places[part]] = part.name
            pieces.append(part.name)
        else:
            name_places[part] = len(pieces)
            ending = ", …}" if len(part.fields) < len(part.shape["properties"]) else "}"
            waiting += reversed(["", "{", *_joined(part.fields, ", "), ending])
    return "".join(pieces)
