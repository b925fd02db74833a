"""Reads the type at the start of a parameter's line: `str`, `int[]`, `list[dict[str, str]]`, `str | None`."""

import re
from typing import NamedTuple

from agent_reach.catalog.schema import Schema
from agent_reach.errors import nearest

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
# Prose may start with any other, as in "number of rows" or "text to send".
_NEVER_PROSE = re.compile(r"(?:str|int|integer|float|bool|boolean|dict|datetime)$|.*[\[<|]", re.IGNORECASE)
_TYPE = re.compile(
    r"`?(?P<base>\w+)(?:[\[<](?P<inner>\w[\w\s,|]*(?:[\[<][\w\s,|\[\]<>]*[\]>])?)[\]>])?(?P<lists>(?:\[\])*)"
    r"(?P<nullable>\s*\|\s*(?i:none|null)\b|\?)?`?"
)
_AFTER_A_TYPE = re.compile(r"\s*(?:$|[(（)）,，:：=]|[-–—]\s)|\s+(?:(?![a-z|])|(?:required|optional|default)\b)")


class Typed(NamedTuple):
    schema: Schema
    rest: str
    nullable: bool = False


def starts_with_a_type(text: str) -> bool:
    match = _TYPE.match(text)
    return bool(match and _is_known(match) and _AFTER_A_TYPE.match(text, match.end()))


def read_type(text: str) -> Typed:
    """The schema is empty if `text` starts with prose. Raises `ValueError`."""
    inside = text.lstrip("(（ ")
    if (match := _TYPE.match(inside)) is None:
        return Typed({}, text)
    after = inside[match.end() :]
    is_union = after.lstrip().startswith("|")
    if _is_known(match) and not is_union and (_AFTER_A_TYPE.match(after) or _NEVER_PROSE.match(match[0].strip("`"))):
        return Typed(_schema(match[0]), after, bool(match["nullable"]) or match["base"].lower() == "optional")
    is_misspelt = _AFTER_A_TYPE.match(after) and nearest(match["base"], _TYPES, cutoff=0.8)
    if match["base"].isascii() and (match["lists"] or match["inner"] or is_misspelt or inside != text or is_union):
        raise _no_type(re.split(r"[(（)）,，]", inside)[0].strip())
    return Typed({}, text)


def _is_known(match: re.Match[str]) -> bool:
    return match["base"].lower() in _TYPES or (match["base"].lower() == "optional" and bool(match["inner"]))


def _schema(written: str) -> Schema:
    match = _TYPE.fullmatch(written.strip())
    if match is None or not _is_known(match):
        raise _no_type(written)
    base = match["base"].lower()
    schema = _schema(match["inner"]) if base == "optional" else dict(_TYPES[base])
    if match["inner"] and base != "optional" and schema.get("type") == "array":
        schema["items"] = _schema(match["inner"])
    for _ in range(len(match["lists"]) // 2):
        schema = {"type": "array", "items": schema}
    return schema


def _no_type(name: str) -> ValueError:
    return ValueError(f"{name[:40]!r} is no type. Use str, int, float, bool, list, dict, date or any; [] makes a list.")
