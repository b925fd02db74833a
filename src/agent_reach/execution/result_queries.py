"""Searches the lines of a stored result and selects parts of its JSON. A model writes both, so both are bounded."""

import json
import re
import time
from typing import Any, NamedTuple

import jmespath
import re2
from jmespath.exceptions import JMESPathError, JMESPathTypeError
from jmespath.visitor import TreeInterpreter

from agent_reach.errors import ReachToolError
from agent_reach.text import compact_json, shorten

MAX_SECONDS = 5.0
MAX_QUERY_CHARACTERS = 1000

_MAX_INSTRUCTIONS = 5000  # of a compiled pattern. The time for one byte grows with them.
_WINDOW_BYTES = 16_384  # the clock is read after each
_WHOLE_LINE_BYTES = 2000
_EXCERPT_BYTES = 150  # on either side of a match in a longer line
_CONTEXT_CHARACTERS = 200
_MAX_BUILT_CHARACTERS = 50_000_000
_LINE_END = re.compile(r"[ \t\r]*\n\s*")
_SYNTAX = 'Write JMESPath, such as rows[?price > `5`].name, and put a key like "名称" or "a-b" in double quotes.'


class Matches(NamedTuple):
    """What a search has found: the lines to show, how many lines match, and whether it took a regular expression."""

    lines: list[str]
    total: int
    is_regex: bool


def search_lines(text: str, query: str, *, with_context: bool, heading: str = "") -> Matches:
    """Find the lines that contain `query`, in any case, or if there are none, those that match it as a pattern.

    They are numbered as by `grep -n`. `heading` is searched too, as line 0, which is not counted.
    Raises `ReachToolError`.
    """
    data, deadline = f"{heading}\n{text}".encode(), time.monotonic() + MAX_SECONDS
    found = _excerpts(data, _compile(query, literal=True), deadline)
    if is_regex := not found and not set(query).isdisjoint(r"\^$.|?*+([{"):
        found = _excerpts(data, _compile(query, literal=False), deadline)
    if not heading:
        found.pop(0, None)
    shown = {number: [f"{number}: {excerpt}" for excerpt in excerpts] for number, excerpts in found.items()}
    if with_context and found:
        lines = text.removesuffix("\n").split("\n")
        for number in {near for each in found for near in (each - 1, each + 1) if 0 < near <= len(lines)}:
            shown.setdefault(number, [f"{number}- {shorten(lines[number - 1], _CONTEXT_CHARACTERS)}"])
    return Matches([line for number in sorted(shown) for line in shown[number]], len(found.keys() - {0}), is_regex)


def json_in(text: str) -> Any:
    """Return the JSON data that a text consists of, or None. Several values, each on lines of its own, make a list."""
    decoder, text = json.JSONDecoder(), text.removeprefix("\ufeff").strip() + "\n"
    values, at = [], 0
    while at < len(text):
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError):
            return None
        if (line_end := _LINE_END.match(text, at)) is None:
            return None
        values.append(value)
        at = line_end.end()
    return values[0] if len(values) == 1 else values


def select(data: Any, expression: str, deadline: float) -> Any:
    """Return what a JMESPath expression selects, or None. `deadline` is a `time.monotonic()`.

    Raises `ReachToolError`, whose message quotes none of the data.
    """
    if len(expression) > MAX_QUERY_CHARACTERS:
        raise ReachToolError(f"A selection may have {MAX_QUERY_CHARACTERS} characters.")
    try:
        tree = jmespath.compile(expression).parsed
    except (JMESPathError, ValueError, RecursionError):
        raise ReachToolError(f"{shorten(expression, 200)!r} is not a valid selection. {_SYNTAX}") from None
    interpreter = _BoundedInterpreter(deadline)
    try:
        selected = interpreter.visit(tree, data)
        compact_json(selected)  # `&name` is an expression, not data
    except JMESPathTypeError as error:
        expected = " or ".join(error.expected_types)
        raise ReachToolError(f"In that selection, {error.function_name}() must be given: {expected}.") from None
    except JMESPathError as error:
        raise ReachToolError(f"That selection cannot be made: {error}") from None
    except (TypeError, ValueError, OverflowError, RecursionError):
        raise ReachToolError(f"That selection does not fit the types in the data. {_SYNTAX}") from None
    if missing := [name for name, exists in interpreter.compared_with.items() if not exists and name != "null"]:
        name = shorten(missing[0], 100)
        raise ReachToolError(
            f"That selection compares with the field {name!r}, which no item has. "
            f"Write text as {name!r}, in single quotes, and other values as `true` or `5`."
        )
    return selected


class _BoundedInterpreter(TreeInterpreter):
    """Stops an expression that runs too long or builds too much, as `[@,@]` does when it is repeated.

    `compared_with` says of each field on the right of a comparison whether any item has it. In `state != "paid"`,
    JMESPath takes "paid" for a field, and so would select every item.
    """

    def __init__(self, deadline: float) -> None:
        super().__init__()
        self._deadline = deadline
        self._built = 0
        self.compared_with: dict[str, bool] = {}

    def visit(self, node: Any, *arguments: Any, **options: Any) -> Any:
        """Evaluate one node of the expression."""
        if time.monotonic() > self._deadline:
            raise ReachToolError("That selection takes too long. Use a simpler one.")
        (value,) = arguments
        if node["type"] == "comparator":
            self._note_comparison(node, value)
        if node["type"] == "multi_select_list" and value is not None:
            return [self._counted(self.visit(child, value)) for child in node["children"]]
        if node["type"] == "function_expression":
            given = [self.visit(child, value) for child in node["children"]]
            match node["value"], given:
                case "join", [str(separator), list(parts)]:
                    self._count(len(separator) * len(parts))
            called = node | {"children": [{"type": "literal", "value": each} for each in given]}
            return self._counted(super().visit(called, value))
        result = super().visit(node, value)
        return self._counted(result) if node["type"] == "key_val_pair" else result

    def _note_comparison(self, comparison: Any, item: Any) -> None:
        left, right = comparison["children"]
        if right["type"] == "field" and left["type"] != "literal":
            exists = isinstance(item, dict) and right["value"] in item
            self.compared_with[right["value"]] = exists or self.compared_with.get(right["value"], False)

    def _counted(self, value: Any) -> Any:
        self._count(len(compact_json(value)) if isinstance(value, str | list | dict) else 1)
        return value

    def _count(self, characters: int) -> None:
        self._built += characters
        if self._built > _MAX_BUILT_CHARACTERS:
            raise ReachToolError("That selection builds too much data. Select less.")


def _compile(query: str, *, literal: bool) -> Any:
    if len(query) > MAX_QUERY_CHARACTERS:
        raise ReachToolError(f"A search may have {MAX_QUERY_CHARACTERS} characters.")
    options = re2.Options()
    options.literal, options.case_sensitive, options.never_capture, options.log_errors = literal, False, True, False
    try:
        pattern = re2.compile((query if literal else f"(?m){query}").encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace").partition(":")[0]
        raise ReachToolError(f"No line contains that text, and it is no valid RE2 pattern: {reason}.") from None
    if not literal and pattern.programsize > _MAX_INSTRUCTIONS:
        raise ReachToolError("No line contains that text, and as a pattern it is too complex. Use a simpler one.")
    return pattern


def _excerpts(data: bytes, pattern: Any, deadline: float) -> dict[int, list[str]]:
    """Return each matching line by its number from 0: whole, or if it is long, the parts around its matches."""
    found: dict[int, list[str]] = {}
    at, number, line_start, line_end = 0, -1, 0, -1
    while at < len(data):
        if time.monotonic() > deadline:
            raise ReachToolError("That search takes too long. Search for something simpler or rarer.")
        # Windows overlap by half, so that a match at the edge of one is found whole in the next.
        match = pattern.search(data, at, at + 2 * _WINDOW_BYTES)
        if match is None or (start := match.start()) >= min(at + _WINDOW_BYTES, len(data)):
            at += _WINDOW_BYTES
            continue
        if start > line_end:
            number += data.count(b"\n", line_end + 1, start) + 1
            line_start, line_end = data.rfind(b"\n", 0, start) + 1, data.find(b"\n", start)
            line_end = len(data) if line_end < 0 else line_end
        if match.end() > line_end and not pattern.search(data, start, line_end):  # it only matches across lines
            at = line_end + 1
            continue
        left, right = line_start, line_end
        if right - left > _WHOLE_LINE_BYTES:
            left, right = max(left, start - _EXCERPT_BYTES), min(right, match.end() + _EXCERPT_BYTES)
        excerpt = data[left:right].decode(errors="ignore")
        found.setdefault(number, []).append("…" * (left > line_start) + excerpt + "…" * (right < line_end))
        at = right + 1 if right == line_end else max(match.end(), right - _EXCERPT_BYTES // 2)
    return found
