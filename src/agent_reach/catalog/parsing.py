"""Reads a model's arguments into JSON data. It forgives dress, and never supplies what is missing."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from agent_reach.catalog.schema import MAX_DEPTH, json_type, nests_deeper

MAX_CHARACTERS = 4_000_000

_FENCED = re.compile(r"(`{3,}|~{3,}|`)(?:[A-Za-z0-9]*)(.*)\1", re.DOTALL)
_STRING = r'"(?:[^"\\]|\\.)*+"'
_PYTHON_DRESS = re.compile(rf"""{_STRING}|'(?:[^'\\]|\\.)*+'|["'].*|\b(?:True|False|None)\b|,(?=\s*+[}}\]])""", re.S)
_IN_JSON = {"True": "true", "False": "false", "None": "null", ",": ""}
_TOO_DEEP = f"they nest more than {MAX_DEPTH} levels deep"


class Unreadable(ValueError):
    """Completes the sentence "The arguments cannot be read: …"."""


def parse_arguments(arguments: object) -> dict[str, Any]:
    """A private copy of `arguments`, which are a mapping, the model's raw text, or None."""
    value = _from_text(arguments) if isinstance(arguments, str) else _from_python(arguments)
    if isinstance(value, str):  # encoded twice
        value = _from_text(value)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]
    if value is None or value == []:
        return {}
    if not isinstance(value, dict):
        raise Unreadable(f"they must be a JSON object of names and values, not a JSON {json_type(value)}")
    return value


def parse_json(text: str) -> Any:
    """Also takes Python's quotes and constants, a comma before a bracket, and a raw line break in a string."""
    try:
        return _decode(text)
    except json.JSONDecodeError:
        pass
    try:
        return _decode(_PYTHON_DRESS.sub(_as_json, text))
    except json.JSONDecodeError as error:
        raise Unreadable(_explain(error)) from None


def _from_text(text: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise Unreadable(f"they are longer than {MAX_CHARACTERS:,} characters")
    text = text.strip().removeprefix("\ufeff")
    if text.startswith(("`", "~")) and (fenced := _FENCED.fullmatch(text)) and fenced[2].strip():
        text = fenced[2].strip()
    return parse_json(text) if text else None


def _from_python(arguments: object) -> Any:
    try:
        text = _ENCODER.encode(dict(arguments) if isinstance(arguments, Mapping) else arguments)
    except RecursionError:
        raise Unreadable(_TOO_DEEP) from None
    except (TypeError, ValueError, PydanticSerializationError) as error:
        raise Unreadable(f"they are not JSON data ({error})") from None
    return _from_text(text)


def _decode(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
        if text.count("[") + text.count("{") > MAX_DEPTH and nests_deeper(value):
            raise Unreadable(_TOO_DEEP)
        if "\\u" in text or not text.isascii():
            _ENCODER.encode(value).encode()
    except RecursionError:
        raise Unreadable(_TOO_DEEP) from None
    except UnicodeEncodeError:
        raise Unreadable("they hold half of a Unicode surrogate pair") from None
    return value


def _as_json(match: re.Match[str]) -> str:
    token = match.group()
    if len(token) > 1 and token.startswith("'") and token.endswith("'"):
        inside = re.sub(r"""\\.|\"""", lambda part: {"\\'": "'", '"': '\\"'}.get(part[0], part[0]), token[1:-1])
        return f'"{inside}"'
    return _IN_JSON.get(token, token)


def _explain(error: json.JSONDecodeError) -> str:
    outside_strings = re.sub(rf'{_STRING}|".*', "", error.doc, flags=re.DOTALL)
    if sum(map(outside_strings.count, "{[")) > sum(map(outside_strings.count, "}]")):
        return "they were cut off before their end. Send the whole call again, shorter if it was long"
    if error.msg == "Extra data":
        return "something follows the first JSON value. Send one object, and make one call for each"
    return f"they are not valid JSON ({error.msg} at {error.doc[error.pos : error.pos + 20]!r}). Send one JSON object"


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for name, value in pairs:
            if fields[name] != value:
                raise Unreadable(f"{name[:80]!r} is given twice, with different values")
    return fields


def _finite(written: str) -> float:
    if not math.isfinite(number := float(written)):
        raise Unreadable(f"{written[:20]} is not a finite number")
    return number


def _whole(written: str) -> int:
    if len(written) > 300:
        raise Unreadable("a number has more than 300 digits")
    return int(written)


_DECODER = json.JSONDecoder(
    strict=False, object_pairs_hook=_fields, parse_float=_finite, parse_constant=_finite, parse_int=_whole
)
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=to_jsonable_python)
