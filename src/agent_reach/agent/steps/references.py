"""Finds and substitutes references such as `{{name}}` and `{{name.field}}`. They are looked up, never evaluated."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from agent_reach.catalog.schema import shape_of
from agent_reach.errors import did_you_mean
from agent_reach.text import compact_json

NAME = re.compile(r"[^\W\d][\w-]*")
REFERENCE = re.compile(rf"(?<!\\)\{{\{{ *({NAME.pattern})((?:\.[\w-]+|\[-?\d{{1,9}}\])*) *\}}\}}")

_REFERENCE_OR_ESCAPE = re.compile(rf"{REFERENCE.pattern}|\\\{{\{{")
_LIKE_A_REFERENCE = re.compile(r"(?<!\\)\{\{\s*\$?[^\W\d][^{}]{0,200}\}\}")


class BadReference(LookupError):
    """A reference names a variable or a field that does not exist. The text is a whole sentence."""


def names_in(value: Any) -> list[str]:
    """Return the names of the variables that `value` refers to, each once."""
    return list(dict.fromkeys(match[1] for text in texts_in(value) for match in REFERENCE.finditer(text)))


def malformed_in(value: Any) -> str | None:
    """Return the first text that looks like a reference but is not valid, such as `{{user.id | upper}}`."""
    likely = (match[0] for text in texts_in(value) for match in _LIKE_A_REFERENCE.finditer(text))
    return next((candidate for candidate in likely if not REFERENCE.fullmatch(candidate)), None)


def texts_in(value: Any) -> Iterator[str]:
    """Yield every string in JSON data, other than keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def substitute(value: Any, variables: Mapping[str, Any]) -> Any:
    """Return `value` with its references replaced. Raises `BadReference`.

    A reference that is a whole string keeps its value's type. Substituted text is not searched for references again.
    """

    def as_text(match: re.Match[str]) -> str:
        found = _look_up(match, variables) if match[1] else "{{"
        return found if isinstance(found, str) else compact_json(found)

    if isinstance(value, dict):
        return {key: substitute(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [substitute(item, variables) for item in value]
    if not isinstance(value, str):
        return value
    alone = REFERENCE.fullmatch(value.strip())
    return _look_up(alone, variables) if alone else _REFERENCE_OR_ESCAPE.sub(as_text, value)


def _look_up(reference: re.Match[str], variables: Mapping[str, Any]) -> Any:
    path = reference[1]
    if path not in variables:
        raise BadReference(f"{reference[0]} names no variable.{did_you_mean(path, variables)}")
    value = variables[path]
    for part in re.findall(r"[\w-]+", reference[2]):
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", part) and -len(value) <= int(part) < len(value):
            value = value[int(part)]
        else:
            description = f"has {len(value)} items" if isinstance(value, list) else f"is {shape_of(value, 1)}"
            raise BadReference(f"{reference[0]} finds no {part!r} in {path}, which {description}.")
        path += f".{part}"
    return value
