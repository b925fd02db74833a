"""Replaces each reference in a call's arguments with the stored result that it names."""

import re
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

from agent_reach.catalog.json import MAX_CHARACTERS, ArgumentParseError, parse_json
from agent_reach.catalog.schema import json_type, values_in
from agent_reach.errors import ReachToolError
from agent_reach.execution.results import PagedResult, load_result
from agent_reach.guard.argument_errors import FieldPath, field_name
from agent_reach.state.state import State
from agent_reach.text import compact_json, shorten
from agent_reach.types.context import ConversationKey
from agent_reach.types.references import OFFER, PREFIX, Substituted

MAX_SECONDS = 10.0

_REFERENCE = re.compile(rf"{PREFIX}(r_[0-9a-f]+)(?:#(.+))?", re.DOTALL)
_MISPLACED = re.compile(rf"(?<!{re.escape(OFFER)}){PREFIX}(r_[0-9a-f]+)")
_MAX_LOOKUPS = 20  # of the references that one text mentions
_QUOTED_VALUE = re.compile(r"(?<!characters)(?<!items); got .*|(?<='): .*|(?<=The arguments): .*")


def may_refer(value: Any) -> bool:
    """Whether any text in JSON data has the prefix of a reference."""
    return any(isinstance(each, str) and PREFIX in each for each in values_in(value))


def references_in(value: Any) -> set[str]:
    """Return the texts in JSON data that are written as references."""
    return {each for each in values_in(value) if isinstance(each, str) and each.lstrip().startswith(PREFIX)}


def without_quotes(rejection: str, written: Mapping[str, Any]) -> str:
    """Return the text of `bad_arguments` without the values that it quotes of these parameters. Lengths stay."""
    subject = re.compile("|".join(["The arguments", *(rf"'{re.escape(name)}['.\[]" for name in written)]))
    return "\n".join(
        _QUOTED_VALUE.sub(", but the value of the reference does not fit.", line)
        if line.startswith("- ") and subject.search(line)
        else line
        for line in rejection.split("\n")
    )


class Substitution:
    """Substitutes the references of one call. `types_at` gives the JSON types that its tool takes at a path."""

    def __init__(self, state: State, owner: ConversationKey, types_at: Callable[[FieldPath], set[str]]) -> None:
        self._load = cache(partial(load_result, state, owner))
        self._types_at = types_at
        self._deadline = time.monotonic() + MAX_SECONDS
        self._characters = 0

    def apply(self, arguments: dict[str, Any], settled: Collection[str]) -> Substituted:
        """Return the arguments with their values, leaving the `settled` parameters alone. This blocks.

        Raises `ReachToolError` or `StateError`.
        """
        values = {name: self._value(given, (name,)) for name, given in arguments.items() if name not in settled}
        written = {name: arguments[name] for name in values if values[name] != arguments[name]}
        return Substituted(arguments | values, written)

    def _value(self, given: Any, path: FieldPath) -> Any:
        if isinstance(given, dict):
            return {name: self._value(inner, (*path, name)) for name, inner in given.items()}
        if isinstance(given, list):
            return [self._value(inner, (*path, index)) for index, inner in enumerate(given)]
        if not isinstance(given, str) or PREFIX not in given:
            return given
        types = self._types_at(path)
        with suppress(ArgumentParseError):  # the validator would decode this text, and so reveal a reference
            if types and "string" not in types and references_in(decoded := parse_json(given)):
                return self._value(decoded, path)
        try:
            return self._referred(given.strip(), types) if references_in(given) else self._plain(given)
        except ReachToolError as error:
            raise ReachToolError(f"{field_name(path)} has a reference that cannot be used. {error.message}") from None

    def _plain(self, text: str) -> str:
        """Text may mention any reference but the caller's own, which was surely meant to be substituted."""
        if any(map(self._load, _MISPLACED.findall(text)[:_MAX_LOOKUPS])):
            raise ReachToolError("A reference must be a whole value, with no other text around it.")
        return text

    def _referred(self, reference: str, types: set[str]) -> Any:
        if (parts := _REFERENCE.fullmatch(reference)) is None:
            raise ReachToolError(f"Write {PREFIX}RESULT_ID, or {PREFIX}RESULT_ID#JMESPATH for a part, and no more.")
        if (stored := self._load(parts[1])) is None:
            raise ReachToolError(f"There is no stored result {shorten(parts[1], 40)!r}. Get the result again.")
        if not stored.is_exact:
            raise ReachToolError("That result was not stored whole and unchanged, so it cannot be passed on.")
        value = stored.select(parts[2], self._deadline) if parts[2] else _whole(stored, types)
        text = value if isinstance(value, str) else compact_json(value)
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise ReachToolError(f"With it, the arguments are longer than {MAX_CHARACTERS:,} characters.")
        fits = json_type(value) in types or (json_type(value) == "integer" and "number" in types)
        return text if "string" in types and not fits else value


def _whole(stored: PagedResult, types: set[str]) -> Any:
    """A result that a tool returned as text stays text wherever text is allowed. Otherwise data comes first."""
    if (stored.is_text and (not types or "string" in types)) or stored.data is None:
        return stored.text
    return stored.data if not types or json_type(stored.data) in types else stored.text
