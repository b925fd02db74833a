"""Turns whatever a tool returns into text. It never fails, because the tool cannot be run again."""

import dataclasses
import json
import re
import reprlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from agent_reach.catalog.schema import MAX_DEPTH

# Python counts these as printable, and a browser draws nothing for them: fillers and variation selectors.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


def as_text(value: object) -> str:
    """Text stays as it is, and anything else becomes JSON."""
    if value is None:
        return "Done. The tool returned nothing."
    if isinstance(value, str):
        return encodable(str.__str__(value)) or "Done. The tool returned empty text."
    return as_json(value)


def as_json(value: object) -> str:
    try:
        return encodable(_ENCODER.encode(value))
    except Exception:  # a cycle, a key that is not text, or an object that breaks when it is read
        return encodable(_ENCODER.encode(_with_care(value, ())))


def encodable(text: str) -> str:
    """`text` with its lone surrogates spelt out, since neither a request nor a database can carry them."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def visible(text: str) -> str:
    """For a person who is to judge `text`: characters that would not show are spelt out, since a machine reads them."""
    return "".join(c if (c.isprintable() and not _BLANK.match(c)) or c == "\n" else ascii(c)[1:-1] for c in text)


def _plainer(value: Any) -> Any:
    """One step towards JSON."""
    if isinstance(value, bytes | bytearray | memoryview):
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := bytes(value).decode()):
                return text
        return f"<{len(value)} bytes of binary data>"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for method in ("model_dump", "tolist", "to_dict"):  # pydantic, NumPy, pandas
        if hasattr(type(value), method):
            return getattr(value, method)()
    if hasattr(type(value), "keys"):  # mappings, and database rows
        return dict(value)
    with suppress(PydanticSerializationError):
        return list(value) if isinstance(value, set | frozenset) else to_jsonable_python(value)
    if isinstance(value, Collection):
        return list(value)
    says_nothing = str(value) == object.__repr__(value)
    public = {name: held for name, held in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return public if says_nothing and public else str(value)


def _with_care(value: Any, within: tuple[int, ...]) -> Any:
    if id(value) in within or len(within) > MAX_DEPTH:
        return "…"
    within = (*within, id(value))
    try:
        if value is None or isinstance(value, str | int | float):
            _ENCODER.encode(value)  # Python refuses to write a very long integer
            return value
        if isinstance(value, Mapping):
            return {str(key): _with_care(held, within) for key, held in value.items()}
        if isinstance(value, list | tuple):
            return [_with_care(item, within) for item in value]
        return _with_care(_plainer(value), within)
    except Exception:
        return f"<{type(value).__name__}>" if isinstance(value, int) else reprlib.repr(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plainer)
