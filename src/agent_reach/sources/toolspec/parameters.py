"""Reads the lines under `Parameters` into a JSON Schema."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from agent_reach.catalog.schema import Schema
from agent_reach.errors import DefinitionError, nearest
from agent_reach.sources.described import apply_description

_TYPES: dict[str, Schema] = {
    name: schema
    for names, schema in {
        "str string text url 字符串 文本": {"type": "string"},
        "int integer 整数 整型": {"type": "integer"},
        "float number double 数字 浮点数 小数": {"type": "number"},
        "bool boolean 布尔 布尔值": {"type": "boolean"},
        "list array 列表 数组": {"type": "array"},
        "dict object map json 对象 字典": {"type": "object"},
        "date": {"type": "string", "format": "date"},
        "datetime": {"type": "string", "format": "date-time"},
        "any 任意": {},
    }.items()
    for name in names.split()
}
_TYPE = re.compile(r"`?(?P<base>\w+)(?:[\[<](?P<inner>\w+(?:,\s*\w+)?)[\]>])?(?P<lists>(?:\[\])*)`?")
_AFTER_A_TYPE = re.compile(r"\s*(?:$|[(（)）,，:：=]|[-–—]\s)|\s+(?![a-z])")
_NAME = re.compile(r"(?:[-*•]\s*|\d+[.、)]\s*)?[`*]*(?P<name>\w[\w.-]*)[`*]*\s*(?=[:：(（]|$)[:：]?\s*")
_DEFAULT = r"(?:默认值?[为是]?|defaults?(?: to| is)?(?![a-z]))\s*[:：=]?\s*"
_VALUE = r"""(?P<value>"(?:[^"\\]|\\.)*"|'[^']*'|“[^”]*”|\[[^\]]*\]|\{[^}]*\}|\d{1,3}(?:,\d{3})+|[^,，;；。()（）]+)"""
_MARK = re.compile(
    r"[\s,，(（)）]*(?:(?:(?P<required>required|必须|必填|必选|必需)|(?P<optional>optional|可选|选填|非必[须填]))"
    rf"(?=\s*(?:$|[,，)）]))|(?:{_DEFAULT}|=\s*){_VALUE})",
    re.IGNORECASE,
)
_STATED_DEFAULT = re.compile(_DEFAULT + _VALUE, re.IGNORECASE)
_NO_PARAMETERS = re.compile(r"[-(（\s]*(?:none|n/a|no parameters|无|无参数)?[)）.。\s]*", re.IGNORECASE)
_NEXT_IN_A_ROW = re.compile(r"\s*[,，;；、]\s*(?=[A-Za-z_]\w*\s*(?:[(（:：]|[,，;；、]|$))(?![^(（]*[)）])")
_IN_WORDS = {"是": True, "否": False, "true": True, "false": False, "yes": True, "no": False}


def starts_with_a_type(text: str) -> bool:
    match = _TYPE.match(text)
    return bool(match and match["base"].lower() in _TYPES and _AFTER_A_TYPE.match(text, match.end()))


def read_parameters(lines: list[tuple[int, str]]) -> Schema:
    """A parameter is required, unless it is marked optional or has a default."""
    properties: dict[str, Schema] = {}
    required = []
    for number, entry in _entries(lines):
        try:
            name, schema, is_required = _parameter(entry)
            if name in properties:
                raise ValueError(f"the parameter {name!r} stands twice.")
        except ValueError as error:
            raise DefinitionError(f"line {number}: {error}") from None
        properties[name] = schema
        required += [name] * is_required
    return {"type": "object", "properties": properties} | ({"required": required} if required else {})


def _entries(lines: list[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """One a line, or several in a row. A line that is indented further goes on with the one above."""
    joined: list[tuple[int, int, str]] = []
    for number, line in lines:
        indent = len(line) - len(line.lstrip())
        if _NO_PARAMETERS.fullmatch(line):
            continue
        if joined and joined[-1][0] != lines[0][0] and indent > joined[-1][1]:
            joined[-1] = *joined[-1][:2], f"{joined[-1][2]} {line.strip()}"
        else:
            joined.append((number, indent, line.strip()))
    for number, _, text in joined:
        parts = _NEXT_IN_A_ROW.split(text)
        typed = all(
            (name := _NAME.match(part)) and starts_with_a_type(part[name.end() :].lstrip("(（")) for part in parts
        )
        yield from ((number, part) for part in (parts if typed or re.fullmatch(r"[\w\s,，、]+", text) else [text]))


def _parameter(entry: str) -> tuple[str, Schema, bool]:
    named = _NAME.match(entry)
    if named is None:
        raise ValueError(f"{entry[:60]!r} is not a parameter. Write one as '- name: type (required) what it is'.")
    schema, rest = _typed(entry[named.end() :])
    required, default = None, None
    while mark := _MARK.match(rest):
        required = bool(mark["required"]) if mark["required"] or mark["optional"] else required
        default, rest = mark["value"] or default, rest[mark.end() :]
    description = re.sub(r"^(?:[\s)）,，:：]|[-–—]\s)+", "", rest).strip()
    if default is None and (stated := _STATED_DEFAULT.search(description)):
        default = stated["value"]
    elif default and re.fullmatch(r"[\d.]+\s*[^\d\s.]\S*\s*", default) and schema.get("type") != "string":
        description = f"{description} (default {default.strip()})".strip()  # the unit must not be lost
    if description:
        schema["description"] = description
    if default is not None and (value := _default(default.strip(), schema.get("type"))) is not None:
        schema["default"] = value
    apply_description(named["name"], schema)
    return named["name"], schema, default is None if required is None else required


def _typed(text: str) -> tuple[Schema, str]:
    inside = text.lstrip("(（ ")
    match = _TYPE.match(inside)
    if match and starts_with_a_type(inside):
        schema = dict(_TYPES[match["base"].lower()])
        if match["inner"] and schema.get("type") == "array":
            schema["items"] = _known(match["inner"])
        for _ in range(len(match["lists"]) // 2):
            schema = {"type": "array", "items": schema}
        return schema, inside[match.end() :]
    if match and not _MARK.match(text) and match["base"].isascii():
        after = inside[match.end() :]
        is_misspelt = _AFTER_A_TYPE.match(after) and nearest(match["base"], _TYPES, cutoff=0.8)
        if match["lists"] or is_misspelt or inside != text or after.lstrip().startswith("|"):
            _known(re.split(r"[(（)）,，]", inside)[0].strip())
    return {}, text


def _known(name: str) -> Schema:
    if name.lower() not in _TYPES:
        raise ValueError(
            f"{name[:40]!r} is no type. Use str, int, float, bool, list, dict, date or any; [] makes a list."
        )
    return dict(_TYPES[name.lower()])


def _default(written: str, kind: str | None) -> Any:
    """None for one that is put in words, such as "all of them": the parameter is then just optional."""
    if kind in ("integer", "number"):
        number = re.fullmatch(r"(-?[\d,]*\.?\d+)\s*(?![万千亿kKw%])[^\d.]{0,12}\.?", written)
        value = float(number[1].replace(",", "")) if number else None
        return int(value) if value is not None and value.is_integer() else value if kind == "number" else None
    if kind == "boolean":
        return _IN_WORDS.get(written.lower().rstrip("."))
    with suppress(ValueError, RecursionError):
        parsed = json.loads(written, parse_constant=int)
        if kind is None or type(parsed) is {"string": str, "array": list, "object": dict}[kind]:
            return parsed
    is_literal = written[:1] in "'“" or re.fullmatch(
        r"(?!(?:none|null|empty|today|now)\b)[!-~]+", written, re.IGNORECASE
    )
    return written.removesuffix(".").strip("'“”`") if kind == "string" and is_literal else None
